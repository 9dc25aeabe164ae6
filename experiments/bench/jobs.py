"""The jobs that are timed against the last release, in a process that may have either version of the package.

`python -m experiments.bench.jobs` reads one job's name from each line of its input, and prints the job's time. So it
uses only those public names that the release has too.
"""

import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, i0e
from scipy.special import expit
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from drmle_jax.families import Family
from experiments.common.conic import Programme
from experiments.common.poisson_design import draw_truth, paper_grid

Job = Callable[[], object]

# Arbitrary: radii of an ordinary size, and a grid of as many points as the paper's.
EPS = 0.05
RHO = 0.01
GRID_RADII = np.geomspace(1e-4, 1, 20)
POISSON = dr.families.poisson()
BERNOULLI = dr.families.bernoulli()


def _small_sample() -> tuple[np.ndarray, np.ndarray, dr.Nominal]:
    """Return x and y for 50 rows by 4, and the nominal of their true means."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(50), rng.normal(size=(50, 3))])
    mean = np.exp(x @ [0.5, 0.4, -0.3, 0.0])
    truth = dr.Nominal(x=x, p=np.full(50, 0.02), mean=mean)  # pyright: ignore[reportArgumentType]
    return x, rng.poisson(mean), truth


def _labels(rows: int, columns: int) -> dr.Nominal:
    """Return a nominal with one random label in each cell, on the device."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    y = rng.random(rows) < expit(x[:, 1] - x[:, 2])
    return dr.Nominal(x=jnp.asarray(x), p=jnp.ones(rows), mean=jnp.asarray(y, float))


def _converged(fit: dr.Fit) -> dr.Fit:
    if not np.all(np.asarray(fit.converged)):
        raise RuntimeError("A fit did not converge, so its time means nothing.")
    return fit


def _small_fit() -> Job:
    x, y, _ = _small_sample()
    return lambda: _converged(dr.solve(POISSON, dr.mle_nominal(POISSON, x, y), EPS, RHO))


def _small_sweep() -> Job:
    *_, truth = _small_sample()
    return lambda: _converged(dr.sweep(POISSON, truth, shift=GRID_RADII, rho=GRID_RADII[:, None, None], progress=False))


def _small_estimator() -> Job:
    x, y, _ = _small_sample()
    return lambda: RobustGLM().fit(x[:, 1:], y).coef_


def _custom_family() -> Job:
    x, y, _ = _small_sample()

    def psi(theta: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(theta * jnp.arange(4.0))

    def job() -> dr.Fit:
        family = dr.families.from_log_partition(psi)
        return _converged(dr.solve(family, dr.empirical_nominal(family, x, np.minimum(y, 3)), EPS, RHO))

    return job


def _rows_in_five_cells(rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([np.ones(150), np.linspace(-1, 1, 5)[rng.integers(5, size=150)]])


def _fit_to_rows(define_family: Callable[[], Family], x: np.ndarray, y: np.ndarray) -> Job:
    """Return a job whose first call also defines the family."""
    family = functools.cache(define_family)
    return lambda: _converged(dr.solve(family(), dr.empirical_nominal(family(), x, y), EPS, RHO))


def _von_mises_fit() -> Job:
    rng = np.random.default_rng(0)
    x = _rows_in_five_cells(rng)
    along, across = (x @ [[2, 1], [0.5, -1]]).T
    angles = rng.vonmises(np.arctan2(across, along), np.hypot(along, across))

    def psi(theta: jax.Array) -> jax.Array:
        # The tiny term keeps the norm differentiable at 0.
        concentration = jnp.sqrt(theta @ theta + 1e-30)
        return jnp.log(i0e(concentration)) + concentration

    def statistic(y: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(y), jnp.sin(y)], axis=-1)

    return _fit_to_rows(lambda: dr.families.from_log_partition(psi, dim=2, statistic=statistic), x, angles)


def _beta_fit() -> Job:
    rng = np.random.default_rng(0)
    x = _rows_in_five_cells(rng)
    shares = rng.beta(x @ [3, 1], x @ [4, -1])

    def psi(theta: jax.Array) -> jax.Array:
        return jnp.sum(gammaln(theta)) - gammaln(jnp.sum(theta))

    def statistic(y: jax.Array) -> jax.Array:
        return jnp.stack([jnp.log(y), jnp.log1p(-y)], axis=-1)

    define = functools.partial(dr.families.from_log_partition, psi, dim=2, domain=(0, np.inf), statistic=statistic)
    return _fit_to_rows(define, x, shares)


def _papers_grid(rows: int) -> Job:
    rng = np.random.default_rng(0)
    nominal = dr.mle_nominal(POISSON, *draw_truth(rng).sample(rng, rows))
    eps, rho = paper_grid(nominal)
    return lambda: _converged(dr.sweep(POISSON, nominal, eps, rho, progress=False))


def _logistic_sweep() -> Job:
    nominal = _labels(700, 15)
    radii = np.logspace(-4, -1, 10)
    return lambda: _converged(dr.sweep(BERNOULLI, nominal, 2 * radii, radii[:, None], progress=False))


def _logistic_fit(rows: int) -> Job:
    nominal = _labels(rows, 20)
    return lambda: _converged(dr.solve(BERNOULLI, nominal, shift=0.01, rho=0.001))


def _conic_fit() -> Job:
    *_, truth = _small_sample()
    return lambda: Programme("poisson", truth).solve(EPS, np.full(50, RHO))


def _conic_sweep() -> Job:
    *_, truth = _small_sample()

    def job() -> object:
        programme = Programme("poisson", truth)
        return [programme.solve(rho + shift, np.full(50, rho)) for rho in GRID_RADII for shift in GRID_RADII]

    return job


def _ridge_search() -> Job:
    x, y, _ = _small_sample()
    search = GridSearchCV(PoissonRegressor(solver="newton-cholesky"), {"alpha": np.logspace(-4, 1, 15)})
    return lambda: search.fit(x[:, 1:], y).best_score_


JOBS: dict[str, Callable[[], Job]] = {
    "mle_nominal and solve, 50 by 4": _small_fit,
    "a sweep of 400 radii, 50 by 4": _small_sweep,
    "RobustGLM().fit, 50 by 3": _small_estimator,
    "a custom family with a logsumexp": _custom_family,
    "von Mises, five cells": _von_mises_fit,
    "beta, five cells": _beta_fit,
    "the paper's grid, N = 50": functools.partial(_papers_grid, 50),
    "the paper's grid, N = 500": functools.partial(_papers_grid, 500),
    "logistic, ten radii, 700 by 15": _logistic_sweep,
    "logistic, one fit, 2,000 by 20": functools.partial(_logistic_fit, 2000),
    "logistic, one fit, 20,000 by 20": functools.partial(_logistic_fit, 20_000),
    "CVXPY": _conic_fit,
    "CVXPY on the grid": _conic_sweep,
    "a scikit-learn ridge search": _ridge_search,
}
"""For each job, a function that makes its data and returns the call to be timed."""


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    # Starting the backend is not part of any job.
    jax.devices()
    prepared = functools.cache(lambda name: JOBS[name]())
    for line in sys.stdin:
        job = prepared(line.strip())
        start = time.perf_counter()
        jax.block_until_ready(job())
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
