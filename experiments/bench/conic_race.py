"""A sweep beside Clarabel, which is charged its own solve time only. Every w is scored by its exact risk."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.bench.timing import Timing, figures, in_turns, timed
from experiments.common.conic import Programme

_TURNS = 10


def race(
    work: str, kind: str, family: Family, nominal: dr.Nominal, eps: Any, rho: Any, **others: Callable[..., Any]
) -> list[dict[str, Any]]:
    """One row for each solver. `others` map the lanes' eps and rho to their w."""
    each_eps, cells = np.ravel(eps), len(nominal.p)
    each_rho = np.broadcast_to(rho, (*np.shape(eps), cells)).reshape(-1, cells)
    radii = jax.device_put((eps, rho))

    def ours() -> dr.Fit:
        return dr.sweep(family, nominal, *radii, progress=False)

    jax.clear_caches()
    first, programme, answers, seconds = timed(ours, 1), Programme(kind, nominal), [], []
    # The two take turns, so that a slow spell of the machine falls on both.
    for lanes in np.array_split(np.arange(len(each_eps)), _TURNS):
        answers += [programme.solve(each_eps[lane], each_rho[lane]) for lane in lanes]
        seconds += in_turns(ours, turns=1, calls=5)
    conic_seconds = float(np.nanmean([answer.seconds for answer in answers])) * len(answers)
    found = np.reshape(first.result.w, (len(answers), -1))
    timings = {
        "drmle_jax": Timing(
            np.where(np.reshape(first.result.converged, (-1, 1)), found, np.nan),
            float(np.mean(seconds)),
            first.compile_seconds,
        ),
        "Clarabel": Timing(np.stack([answer.w for answer in answers]), conic_seconds, 0),
        **{name: timed(lambda solve=solve: solve(each_eps, each_rho), 1) for name, solve in others.items()},
    }

    risk = jax.jit(jax.vmap(lambda e, r, w: dr.worst_case(family, nominal, e, r, nominal.x @ w).value))
    risks = {name: np.asarray(risk(each_eps, each_rho, timing.result)) for name, timing in timings.items()}
    best = np.nanmin(list(risks.values()), axis=0)
    return [
        {
            "work": work,
            "solver": name,
            "ms per fit": figures(1e3 * timing.seconds / len(answers)),
            "worst excess risk": figures(np.nanmax(risks[name] - best), 2),
            "off by 1e-6 or failed": int(np.sum(~(risks[name] - best <= 1e-6))),
            "compile s": round(timing.compile_seconds, 1),
        }
        | ({"peer": "Clarabel", "peer / ours": figures(conic_seconds / timing.seconds)} if name == "drmle_jax" else {})
        for name, timing in timings.items()
    ]
