"""What `shift="cv"` does for a site that the fit has not seen."""

from typing import Any

import numpy as np
import statsmodels.datasets.grunfeld as grunfeld

from drmle_jax.estimators import RobustGLM
from experiments.common.study import Finding, Study, ratio_draws, with_error

SIZES, IS_MINORITY = np.array([900, 900, 70, 70, 70]), np.array([0, 0, 1, 1, 1])


def draw_sites(rng: np.random.Generator, sizes: np.ndarray, differ: bool) -> tuple[np.ndarray, ...]:
    """Columns, counts and each row's site. If the sites differ, the first slope is reversed in the small ones."""
    site = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(site), 3))
    return x, rng.poisson(np.exp(0.5 + x @ [0.5, 0.3, -0.3] - differ * IS_MINORITY[site] * x[:, 0])), site


def _compare(family: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray, *new: np.ndarray) -> list[float]:
    """The deviance on new rows with the shift chosen and with none, the shift, and whether both fits converged."""
    models = [RobustGLM(family, shift=shift).fit(x, y, groups=groups) for shift in ("cv", 0)]
    deviances = [model.stress_curve(*new, shifts=[0])["deviance"][0] * model.dispersion_ for model in models]
    return [*deviances, models[0].shift_, all(model.converged_ for model in models)]


def simulated(differ: bool, repeat: int) -> list[float]:
    """`_compare` on new sites, which are like any of the five with equal chance."""
    rng = np.random.default_rng([15, repeat])
    return _compare("poisson", *draw_sites(rng, SIZES, differ), *draw_sites(rng, np.full(5, 800), differ)[:2])


def investment(by: str) -> list[list[float]]:
    """`_compare` for each firm or period of Grunfeld's data, from the others."""
    data: Any = grunfeld.load_pandas().data
    x, y = np.log(data[["value", "capital"]].to_numpy()), np.log(data["invest"].to_numpy())
    groups = np.asarray(data["firm"] if by == "firm" else (data["year"] - 1935) // 4)
    held_out = [groups == group for group in np.unique(groups)]
    return [_compare("gaussian", x[~new], y[~new], groups[~new], x[new], y[new]) for new in held_out]


def run(study: Study) -> None:
    repeats, table = 40 if study.full else 5, []
    results = {
        f"five sites that {name}": [study.resumable(simulated)(differ, repeat) for repeat in range(repeats)]
        for name, differ in (("differ", True), ("are alike", False))
    } | {f"Grunfeld's investment, a new {by}": study.resumable(investment)(by) for by in ("period", "firm")}
    for name, rows in results.items():
        ours, plain, shift, converged = np.transpose(rows)
        study.count_flags(converged == 1)
        table.append(
            {
                "data": name,
                "deviance / that at shift 0": with_error(ratio_draws(ours, plain)),
                "a shift was chosen": f"{np.sum(shift > 0)} of {len(shift)}",
                "median shift": float(np.median(shift)),
            }
        )
    study.findings.append(
        Finding(
            "Choosing the shift for a new site",
            "Not in the papers: leaving out one group at a time should find a shift when groups differ, and none when "
            "they do not.",
            f"Poisson regression on five sites, over {repeats} repeats. Where they differ, three small sites with a "
            "tenth of the rows have one slope reversed. Grunfeld's data are 11 firms over five periods of four years, "
            "with log investment on log value and log capital; each group in turn is new. Errors are one standard "
            "error.",
            table,
        )
    )
