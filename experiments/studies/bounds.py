"""Lemma C.2 and Proposition 4.2 beside the exact quantities, and a picture of Theorem 4.5's worst law."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from experiments.common.study import COLOURS, Finding, Study, panels

RADII = np.logspace(-5, 0, 21)
BALLS = {"Poisson": (1.0, -1.0), "Bernoulli": (0.4, 1.0), "categorical": ([0.25, 0.5], [1.0, -0.5])}


def run(study: Study) -> None:
    family, x, p, w0 = POPULATIONS["Poisson"]
    nominal = dr.Nominal(*jax.device_put((x, p, np.exp(x @ w0))))
    study.findings += [
        _conditional(study),
        _surrogate(study, family, nominal, w0),
        _worst_law(study, family, nominal),
    ]


def _conditional(study: Study) -> Finding:
    table, (figure, axes) = [], panels(3, sharey=True)
    for (name, ball), ax in zip(BALLS.items(), axes, strict=True):
        lower, exact, upper = jax.vmap(_one_ball, (None, None, None, 0))(
            POPULATIONS[name].family, *map(np.array, ball), RADII
        )
        for label, values, style in (
            ("upper bound", upper, "--"),
            ("exact", exact, "-"),
            ("lower bound", lower, ":"),
        ):
            ax.semilogx(RADII, values / np.sqrt(RADII), style, label=label)
        ax.set(title=name, xlabel="rho")
        table += [
            {"family": name, "rho": RADII[i]}
            | {k: f"{v[i]:.4f}" for k, v in (("lower", lower), ("exact", exact), ("upper", upper))}
            for i in (4, 16)
        ]
        table[-1]["radii where a bound fails"] = table[-2]["radii where a bound fails"] = int(
            np.sum((lower > exact) | (exact > upper))
        )
    axes[0].set_ylabel("(worst loss - nominal loss) / √rho")
    axes[0].legend()
    return Finding(
        "Lemma C.2: what one conditional ball adds",
        "The ball adds between sqrt(2 rho / M) |lambda| and sqrt(2 rho / m) |lambda| to the cell's loss.",
        f"Exact values at {len(RADII)} radii, with no Monte Carlo error. m and M are taken over the whole ball. The "
        "lower bound falls to 0 once the ball touches the boundary of the means.",
        table,
        study.save(figure, "bounds_conditional"),
    )


@jax.jit
def _one_ball(family: Any, mean: Any, natural: Any, rho: Any) -> tuple[Any, Any, Any]:
    cell = dr.Nominal(jnp.ones((1, 1)), jnp.ones(1), mean[None])
    lower, upper = dr.theory.gap_bounds(family, mean, rho, natural)
    worst = dr.worst_case(family, cell, rho, rho, natural[None]).value
    return lower, worst - family.psi(natural) + family.inner(mean, natural), upper


def _surrogate(study: Study, family: Any, nominal: dr.Nominal, w0: np.ndarray) -> Finding:
    natural = nominal.x @ w0

    def at(rho: Any) -> tuple[Any, ...]:
        exact = dr.worst_case(family, nominal, 2 * rho, rho, natural).value
        fit = dr.theory.minimise_surrogate(family, nominal, 2 * rho, rho)
        regret = dr.worst_case(family, nominal, 2 * rho, rho, nominal.x @ fit.w).value - fit.exact.value
        return exact, dr.theory.surrogate(family, nominal, 2 * rho, rho, natural), fit, regret

    exact, bound, fit, regret = jax.jit(jax.vmap(at))(RADII)
    study.count(fit.exact.status)
    risk = nominal.p @ (family.psi(natural) - nominal.mean * natural)
    figure, (left, right) = panels(2)
    left.loglog(RADII, bound - risk, "--", RADII, exact - risk, "-")
    left.legend(["surrogate", "exact"])
    left.set(xlabel="rho, with eps = 2 rho", ylabel="excess over the nominal risk, at w0")
    right.semilogx(RADII, fit.w[:, 1], "--", RADII, fit.exact.w[:, 1], "-")
    right.legend(["surrogate's minimiser", "exact robust fit"])
    right.set(xlabel="rho, with eps = 2 rho", ylabel="fitted slope")
    return Finding(
        "Proposition 4.2: the variance-regularised surrogate",
        "The robust risk is at most the nominal risk plus k1 sd(loss) plus k2 max |lambda_c|.",
        f"In the three-cell Poisson population the bound holds at {int(np.sum(bound >= exact))} of {len(RADII)} "
        f"radii, but adds {np.min((bound - risk) / (exact - risk)):.1f} or more times the true excess, so its "
        "minimiser shrinks much sooner than the exact fit. These values are exact.",
        [
            {
                "rho": f"{RADII[i]:.0e}",
                "exact excess": f"{exact[i] - risk:.4f}",
                "surrogate's": f"{bound[i] - risk:.4f}",
                "exact slope": f"{fit.exact.w[i, 1]:.3f}",
                "surrogate's slope": f"{fit.w[i, 1]:.3f}",
                "its extra robust risk": f"{regret[i]:.4f}",
            }
            for i in range(0, len(RADII), 4)
        ],
        study.save(figure, "bounds_surrogate"),
    )


def _worst_law(study: Study, family: Any, nominal: dr.Nominal) -> Finding:
    eps, rho, y = 0.1, 0.05, np.arange(11.0)
    fit = dr.solve(family, nominal, eps, rho)
    study.count(fit.status)
    figure, axes = panels(3, sharey=True)
    laws = (
        ("nominal", nominal.p, nominal.mean, -0.2, COLOURS[0]),
        ("worst case", fit.q, fit.mean, 0.2, COLOURS[1]),
    )
    for cell, ax in enumerate(axes):
        for label, weights, means, side, colour in laws:
            masses = np.diff(family.cdf(y, family.natural(means[cell])), prepend=0)
            ax.bar(y + side, weights[cell] * masses, 0.4, label=label, color=colour)
        ax.set(title=f"cell x = {nominal.x[cell, 1]:g}", xlabel="count y")
    axes[0].set_ylabel("joint probability of the cell and y")
    axes[-1].legend()
    divergence = fit.q @ (np.log(fit.q / nominal.p) + rho)
    own = family.kl_from_mean(fit.mean, family.natural(nominal.mean))
    return Finding(
        "Theorem 4.5: the worst-case law",
        "The worst law reweights the cells exponentially, and moves each conditional law to the edge of its ball.",
        f"At the robust fit with eps = {eps} and rho = {rho}, the law uses {divergence:.6f} of eps. It moves weight to "
        "the cells with the highest loss, and each mean against the sign of lambda.",
        [
            {"x": float(nominal.x[c, 1])}
            | {
                k: f"{v[c]:.4f}"
                for k, v in {
                    "p": nominal.p,
                    "q": fit.q,
                    "mean": nominal.mean,
                    "worst mean": fit.mean,
                    "KL": own,
                }.items()
            }
            for c in range(3)
        ],
        study.save(figure, "worst_law"),
    )
