"""Test Lemma C.2 and Proposition 4.2 against the exact quantities that they bound, and draw Theorem 4.5's worst law.

Nothing is simulated. Each bound and each exact value is computed on a grid of radii:

1. Lemma C.2 bounds what one conditional ball adds to a cell's loss. It is checked for three families.
2. Proposition 4.2 bounds the robust risk by a surrogate. It is checked in the three-cell Poisson population, and the
   minimisers of the two are compared.
3. Theorem 4.5 describes the worst law. It is drawn at one robust fit to that population.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.common.arrays import device_nominal
from experiments.common.figures import BLUE, VERMILION, panels
from experiments.common.populations import POPULATIONS
from experiments.common.study import Finding, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict


class _Cell(NamedTuple):
    """A cell's nominal mean, and the model's natural parameter there."""

    mean: np.ndarray
    natural: np.ndarray


# Arbitrary: the grid has four radii to a decade, and the first table shows those at 1e-4 and 0.1.
RADII = np.logspace(-5, 0, 21)
_RADII_PER_DECADE = 4
_TABULATED = (4, 16)
# Arbitrary: the cell in which Lemma C.2 is checked, for each family.
_CELLS = {
    "Poisson": _Cell(mean=np.array(1.0), natural=np.array(-1.0)),
    "Bernoulli": _Cell(mean=np.array(0.4), natural=np.array(1.0)),
    "categorical": _Cell(mean=np.array([0.25, 0.5]), natural=np.array([1.0, -0.5])),
}
# Arbitrary: the radii of the worst law, and the counts at which it is drawn.
_WORST_LAW_EPS = 0.1
_WORST_LAW_RHO = 0.05
_DRAWN_COUNTS = np.arange(11.0)
# Arbitrary: how closely the worst law must meet its equations.
_TOLERANCE = 1e-6


def run(study: Study) -> None:
    family, x, p, w0 = POPULATIONS["Poisson"]
    nominal = device_nominal(x=x, p=p, mean=np.exp(x @ w0))
    study.findings += [
        _conditional_bounds(study),
        _surrogate(study, family, nominal, w0),
        _worst_law(study, family, nominal),
    ]


def _conditional_bounds(study: Study) -> Finding:
    table: Table = []
    passes = []
    upper_ratios = []
    figure, axes = panels(len(_CELLS), sharey=True)
    over_radii = jax.vmap(_added_loss, in_axes=(None, None, 0))
    for (name, cell), ax in zip(_CELLS.items(), axes, strict=True):
        lower, exact, upper = over_radii(POPULATIONS[name].family, cell, RADII)
        ax.semilogx(RADII, upper / np.sqrt(RADII), "--", label="upper bound")
        ax.semilogx(RADII, exact / np.sqrt(RADII), "-", label="exact")
        ax.semilogx(RADII, lower / np.sqrt(RADII), ":", label="lower bound")
        ax.set(title=name, xlabel="rho")
        passes.append((lower <= exact) & (exact <= upper))
        upper_ratios.append(upper / exact)
        violations = int(np.count_nonzero(~passes[-1]))
        for i in _TABULATED:
            table.append(
                {
                    "family": name,
                    "rho": RADII[i],
                    "lower": f"{lower[i]:.4f}",
                    "exact": f"{exact[i]:.4f}",
                    "upper": f"{upper[i]:.4f}",
                    "radii where a bound fails": violations,
                }
            )
    axes[0].set_ylabel("(worst loss - nominal loss) / √rho")
    axes[0].legend()
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Lemma C.2"),
        title="what one conditional ball adds",
        claim="The ball adds between sqrt(2 rho / M) |lambda| and sqrt(2 rho / m) |lambda| to the cell's loss.",
        measured=f"Exact values at {len(RADII)} radii, with no Monte Carlo error. m and M are taken over the whole "
        "ball. The lower bound falls to 0 once the ball touches the boundary of the means.",
        verdict=Verdict.of(
            np.array(passes),
            summary=f"The upper bound is {np.min(upper_ratios):.3f} to {np.max(upper_ratios):.2f} times the exact "
            "value. Nothing is simulated.",
            rule="the exact value for one family and radius lies between the bounds",
        ),
        table=table,
        figure=study.save(figure, "bounds_conditional"),
    )


class _AddedLoss(NamedTuple):
    """A cell's worst loss less its nominal loss, between Lemma C.2's bounds."""

    lower: Array
    exact: Array
    upper: Array


@jax.jit
def _added_loss(family: Family, cell: _Cell, rho: Array) -> _AddedLoss:
    mean = jnp.asarray(cell.mean)
    natural = jnp.asarray(cell.natural)
    lower, upper = dr.theory.gap_bounds(family, mean, rho, natural)
    # With one cell, the least eps is rho, and no weight can move.
    nominal = dr.Nominal(x=jnp.ones((1, 1)), p=jnp.ones(1), mean=mean[None])
    worst_loss = dr.worst_case(family, nominal, rho, rho, natural[None]).value
    return _AddedLoss(lower=lower, exact=worst_loss - family.psi(natural) + family.inner(mean, natural), upper=upper)


class _SurrogateCheck(NamedTuple):
    """The surrogate beside the robust risk, at one rho and eps = 2 rho.

    Attributes:
        robust_risk: the exact worst case at the true w0.
        bound: the surrogate at w0.
        fit: the minimiser of the surrogate, with the exact robust fit.
        regret: the robust risk of the first less that of the second.
    """

    robust_risk: Array
    bound: Array
    fit: dr.theory.SurrogateFit
    regret: Array


def _surrogate(study: Study, family: Family, nominal: dr.Nominal, w0: np.ndarray) -> Finding:
    natural = nominal.x @ w0

    def check_at(rho: Array) -> _SurrogateCheck:
        eps = 2 * rho
        robust_risk = dr.worst_case(family, nominal, eps, rho, natural).value
        fit = dr.theory.minimise_surrogate(family, nominal, eps, rho)
        regret = dr.worst_case(family, nominal, eps, rho, nominal.x @ fit.w).value - fit.exact.value
        bound = dr.theory.surrogate(family, nominal, eps, rho, natural)
        return _SurrogateCheck(robust_risk=robust_risk, bound=bound, fit=fit, regret=regret)

    check: _SurrogateCheck = jax.jit(jax.vmap(check_at))(RADII)
    study.count(check.fit.exact.status)
    nominal_risk = nominal.p @ (family.psi(natural) - nominal.mean * natural)
    exact_excess = check.robust_risk - nominal_risk
    surrogate_excess = check.bound - nominal_risk
    _, exact_slope = check.fit.exact.w.T
    _, surrogate_slope = check.fit.w.T

    figure, (left, right) = panels(2)
    left.loglog(RADII, surrogate_excess, "--", label="surrogate")
    left.loglog(RADII, exact_excess, "-", label="exact")
    left.legend()
    left.set(xlabel="rho, with eps = 2 rho", ylabel="excess over the nominal risk, at w0")
    right.semilogx(RADII, surrogate_slope, "--", label="surrogate's minimiser")
    right.semilogx(RADII, exact_slope, "-", label="exact robust fit")
    right.legend()
    right.set(xlabel="rho, with eps = 2 rho", ylabel="fitted slope")

    table: Table = [
        {
            "rho": f"{RADII[i]:.0e}",
            "exact excess": f"{exact_excess[i]:.4f}",
            "surrogate's": f"{surrogate_excess[i]:.4f}",
            "exact slope": f"{exact_slope[i]:.3f}",
            "surrogate's slope": f"{surrogate_slope[i]:.3f}",
            "its extra robust risk": f"{check.regret[i]:.4f}",
        }
        for i in range(0, len(RADII), _RADII_PER_DECADE)
    ]
    looseness = surrogate_excess / exact_excess
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Proposition 4.2"),
        title="the variance-regularised surrogate",
        claim="The robust risk is at most the nominal risk plus k1 sd(loss) plus k2 max |lambda_c|.",
        measured="The bound is compared with the exact risk in the three-cell Poisson population. It is loose, so its "
        "minimiser shrinks much sooner than the exact fit.",
        verdict=Verdict.of(
            check.bound >= check.robust_risk,
            summary=f"The bound adds {np.min(looseness):.1f} to {np.max(looseness):.1f} times the true excess over the "
            "nominal risk. Nothing is simulated.",
            rule="the bound at one radius is at least the exact risk",
        ),
        table=table,
        figure=study.save(figure, "bounds_surrogate"),
    )


def _worst_law(study: Study, family: Family, nominal: dr.Nominal) -> Finding:
    fit = dr.solve(family, nominal, _WORST_LAW_EPS, _WORST_LAW_RHO)
    study.count(fit.status)
    _, covariate = nominal.x.T
    conditional_kl = family.kl_from_mean(fit.mean, family.natural(nominal.mean))

    def masses(mean: Array) -> np.ndarray:
        return np.diff(family.cdf(_DRAWN_COUNTS, family.natural(mean)), prepend=0)

    table: Table = []
    figure, axes = panels(len(covariate), sharey=True)
    for c, ax in enumerate(axes):
        ax.bar(_DRAWN_COUNTS - 0.2, nominal.p[c] * masses(nominal.mean[c]), width=0.4, label="nominal", color=BLUE)
        ax.bar(_DRAWN_COUNTS + 0.2, fit.q[c] * masses(fit.mean[c]), width=0.4, label="worst case", color=VERMILION)
        ax.set(title=f"cell x = {covariate[c]:g}", xlabel="count y")
        table.append(
            {
                "x": float(covariate[c]),
                "p": f"{nominal.p[c]:.4f}",
                "q": f"{fit.q[c]:.4f}",
                "mean": f"{nominal.mean[c]:.4f}",
                "worst mean": f"{fit.mean[c]:.4f}",
                "KL": f"{conditional_kl[c]:.4f}",
            }
        )
    axes[0].set_ylabel("joint probability of the cell and y")
    axes[-1].legend()

    eps_used = fit.q @ (np.log(fit.q / nominal.p) + _WORST_LAW_RHO)
    natural = nominal.x @ fit.w
    worst_loss = family.psi(natural) - fit.mean * natural
    tilted = nominal.p * np.exp(worst_loss / fit.beta)
    errors = [
        np.max(np.abs(fit.q - tilted / tilted.sum())),
        np.max(np.abs(conditional_kl - _WORST_LAW_RHO)),
        abs(eps_used - _WORST_LAW_EPS),
    ]
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Theorem 4.5"),
        title="the worst-case law",
        claim="The worst law reweights the cells exponentially, and moves each conditional law to the edge of its "
        "ball.",
        measured=f"At the robust fit with eps = {_WORST_LAW_EPS} and rho = {_WORST_LAW_RHO}, the law uses "
        f"{eps_used:.6f} of eps. It moves weight to the cells with the highest loss, and each mean against the sign "
        "of lambda.",
        verdict=Verdict.of(
            np.array(errors) <= _TOLERANCE,
            summary=f"The law meets its equations to {np.max(errors):.0e}. Nothing is simulated.",
            rule=f"its equation is met to {_TOLERANCE:g}. The three say that the weights are proportional to "
            "p exp(t / beta), that each cell's KL is rho, and that all of eps is used",
        ),
        table=table,
        figure=study.save(figure, "worst_law"),
    )
