"""The paper's 400-point Poisson grid, beside Clarabel: by the default method, and by jaxopt's on the joint dual."""

from pathlib import Path

import numpy as np

import drmle_jax as dr
from experiments.bench.conic_race import race
from experiments.common.named_solvers import BFGS, LBFGS
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid
from experiments.common.study import Table

# Derived: the least and the greatest sample size of the authors' protocol.
SAMPLE_SIZES = (50, 500)


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    table: Table = []
    for n in SAMPLE_SIZES:
        nominal = dr.mle_nominal(FAMILY, *truth.sample(rng, n))
        eps, rho = paper_grid(nominal)
        table += race(f"Poisson grid, N = {n}", "poisson", FAMILY, nominal, eps, rho, solvers=(BFGS, LBFGS))
    return table
