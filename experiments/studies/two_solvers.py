"""Test Theorem 3.3 by two methods side by side: the default, and jaxopt's BFGS on the joint dual.

The default solves the optimality conditions by an interior-point method, and BFGS minimises the dual objective, so
each is a check of the other.

1. Draw a sample of each size from the first paper's Poisson population.
2. Fit it at the authors' 400 pairs of radii, by each method.
3. Compare the values and the coefficients. Each method's value less its gap is a lower bound on the optimum, which
   the other's value must respect.
4. Evaluate Theorem 3.3's objective at each fit's (w, alpha, beta, gamma). It must equal that fit's value.
"""

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes

import drmle_jax as dr
from experiments.common.figures import panels
from experiments.common.named_solvers import BFGS, NAMED_SOLVER_TOL
from experiments.common.poisson_design import FAMILY, RADII, SAMPLE_SIZES, TRUTH_SEED, draw_truth, paper_grid
from experiments.common.study import Finding, Row, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict, marked
from experiments.studies.poisson import draw_nominals

# Arbitrary: the samples of each size in a full run. A quick one has one.
_FULL_REPEATS = 20


def run(study: Study) -> None:
    rng = np.random.default_rng(TRUTH_SEED)
    truth = draw_truth(rng)
    repeats = _FULL_REPEATS if study.full else 1
    table: Table = []
    passes = []
    largest_difference = 0.0
    figure, axes = panels(len(SAMPLE_SIZES), sharey=True)
    for n, ax in zip(SAMPLE_SIZES, axes, strict=True):
        nominal = draw_nominals(truth, rng, n, repeats)
        eps, rho = paper_grid(nominal)
        default = dr.sweep(FAMILY, nominal, eps, rho, progress=False)
        bfgs = dr.sweep(FAMILY, nominal, eps, rho, solver=BFGS, tol=NAMED_SOLVER_TOL, progress=False)
        for method, fit, other in (("default", default, bfgs), ("BFGS", bfgs, default)):
            objective = _objective_on_grid(nominal, eps, rho, fit)
            passes.append(_agrees(fit, other, objective))
            row: Row = {"N": n, "method": marked(method, passes[-1])}
            table.append(row | _checks(fit, other, objective) | study.count(fit.status))
        largest_difference = np.maximum(largest_difference, np.max(np.abs(default.value - bfgs.value)))
        _plot_path(ax, n, default.w[:, -1, 0], bfgs.w[:, -1, 0])
    axes[0].set_ylabel("w: default (lines), BFGS (dots)")

    finding = Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Theorem 3.3"),
        title="the joint dual",
        claim="The minimum of the joint dual in (w, alpha, beta, gamma) is the least worst-case risk.",
        measured=f"{len(SAMPLE_SIZES) * repeats} samples are fitted at 400 pairs of radii by the default method, and "
        f"by jaxopt's BFGS on the joint dual with a tolerance of {NAMED_SOLVER_TOL:g}. Each entry in exponent form is "
        "the largest on the grid.",
        verdict=Verdict.of(
            passes,
            summary=f"The least risk and the minimum of the dual differ by at most {largest_difference:.1e}.",
            rule=f"every fit of one method at one N is certified, and its value is within {NAMED_SOLVER_TOL:g} of the "
            "other method's and of the dual objective",
        ),
        table=table,
        figure=study.save(figure, "two_solvers"),
    )
    study.findings.append(finding)


@jax.jit
def _objective_on_grid(nominal: dr.Nominal, eps: Array, rho: Array, fit: dr.Fit) -> Array:
    """Return Theorem 3.3's objective at each fit, whose axes are rho, eps and the sample."""

    def objective(nominal: dr.Nominal, eps: Array, rho: Array, fit: dr.Fit) -> Array:
        return dr.dual_objective(FAMILY, nominal, eps, rho, fit.w, fit.alpha, fit.beta, fit.gamma)

    over_samples = jax.vmap(objective)
    over_eps = jax.vmap(over_samples, in_axes=(None, 0, None, 0))
    over_rho = jax.vmap(over_eps, in_axes=(None, 0, 0, 0))
    return over_rho(nominal, eps, rho[:, 0], fit)


def _agrees(fit: dr.Fit, other: dr.Fit, objective: Array) -> bool:
    distance = np.maximum(np.abs(fit.value - other.value), np.abs(fit.value - objective))
    return bool(np.all(fit.converged & (distance <= NAMED_SOLVER_TOL)))


def _checks(fit: dr.Fit, other: dr.Fit, objective: Array) -> Row:
    return {
        "median steps": float(np.median(fit.iterations)),
        "gap": f"{np.max(fit.gap):.1e}",
        "value above the other's": f"{np.max(fit.value - other.value, initial=0):.1e}",
        "w from the other's": f"{np.max(np.abs(fit.w - other.w)):.1e}",
        "dual objective from value": f"{np.max(np.abs(objective - fit.value)):.1e}",
        "lower bounds that the other beats": int(np.count_nonzero(other.value < fit.value - fit.gap)),
    }


def _plot_path(ax: Axes, n: int, default_w: Array, bfgs_w: Array) -> None:
    for by_default, by_bfgs in zip(default_w.T, bfgs_w.T, strict=True):
        (line,) = ax.plot(RADII, by_default, linewidth=1)
        ax.plot(RADII, by_bfgs, ".", color=line.get_color())
    ax.set(xscale="log", xlabel="a, in rho = a / N_c", title=f"N = {n}, eps = 1")
