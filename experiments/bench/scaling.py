"""Ten times the cells, and ten times the grid."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench import large
from experiments.bench.timing import figures, in_turns
from experiments.common import poisson_design


def run(_: Path | None) -> list[dict[str, Any]]:
    rng, family = np.random.default_rng(0), poisson_design.FAMILY
    nominal = dr.mle_nominal(family, *poisson_design.draw_truth(rng).sample(rng, 500))

    def cells(count: int) -> Any:
        data = large.on_device(*large.sample(count, 20))
        return lambda: dr.solve(large.FAMILY, data, large.EPS, large.RHO)

    def grid(count: int) -> Any:
        radii = jax.device_put((np.geomspace(1e-4, 1, count // 20), np.geomspace(1e-4, 1, 20)[:, None, None]))
        return lambda: dr.sweep(family, nominal, shift=radii[0], rho=radii[1], progress=False)

    table = []
    for name, make, count in (
        ("cells", cells, 20_000),
        ("cells", cells, 100_000),
        ("fits", grid, 4000),
    ):
        pair = make(count), make(10 * count)
        failed = sum(int(np.sum(~np.asarray(call().converged))) for call in pair)
        small, big = in_turns(*pair, turns=3, calls=1)
        work = f"{count:,} to {10 * count:,} {name}"
        table.append(
            {"work": work, "seconds before": figures(small), "times as long": figures(big / small), "failed": failed}
        )
    return table
