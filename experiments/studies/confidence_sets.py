"""Figures 1, 3, 4 and 5 of the second paper, all for the normal location family."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from drmle_jax import kltv
from experiments.common.study import COLOURS, Finding, Study, panels

X = np.linspace(-14, 16, 6001)
EPS, RATES = 0.1, (0.05, 0.4, 0.9)


def run(study: Study) -> None:
    study.findings += [_mixture(study), _least_favourable(study), _regimes(study), _almost_sure(study)]


def _normal(theta: Any, x: np.ndarray = X) -> Any:
    return jnp.exp(-((x - theta) ** 2) / 2)


def _draw_set(
    ax: Any, density: Any, x: np.ndarray, span: tuple[float, float], rates: tuple[float, ...], eps: float
) -> list[str]:
    """Plot the resolution against theta with the set at each rate, and return those sets as text."""
    thetas, texts = np.linspace(*span, 200), []
    ax.plot(thetas, kltv.resolution(density, _normal(thetas[:, None], x), eps), color="black")
    for r, colour in zip(rates, (COLOURS[2], COLOURS[1]), strict=False):
        found = kltv.confidence_set(density, lambda theta: _normal(theta, x), thetas, r, eps)
        pieces = np.asarray(found.intervals[: found.count])
        ax.hlines([r] * len(pieces), *pieces.T, colour, linewidth=4, label=f"set at r = {r:.3g}")
        texts.append(" and ".join(f"[{low:.3f}, {high:.3f}]" for low, high in pieces))
    ax.set(xlabel="theta", ylabel="resolution")
    return texts


def _draw_densities(ax: Any, x: np.ndarray, left: Any, right: Any, data: Any) -> None:
    for density, label, style in ((left, "q-", "--"), (right, "q+", ":"), (data, "data", "-")):
        ax.plot(x, density, style, label=label)
    ax.set(xlim=(-6, 6), xlabel="x", ylabel="density")


def _mixture(study: Study) -> Finding:
    figure, (ax,) = panels()
    sets = _draw_set(ax, 0.7 * _normal(0) + 0.3 * _normal(5), X, (-4, 8), (0.4, 0), 0.3)
    ax.legend()
    return Finding(
        "KL-TV Figure 1: a set in two pieces",
        "Within a parametric family the confidence set need not be an interval.",
        "The data are 0.7 N(0, 1) + 0.3 N(5, 1), and eps = 0.3. The sets come from quadrature, with no Monte Carlo "
        "error.",
        [{"r": r, "set": text} for r, text in zip((0.4, 0), sets, strict=True)],
        study.save(figure, "kltv_figure_1"),
    )


def _least_favourable(study: Study) -> Finding:
    radius, (figure, (left, right)) = 2.0, panels(2)
    pair, (h, k) = kltv.least_favourable(X, radius, EPS), kltv.huber_threshold(radius, EPS)
    rate = float(kltv.worst_case_rate(radius, EPS))
    _draw_densities(left, X, *pair)
    (text,) = _draw_set(right, pair[2], X, (-3, 3), (rate,), EPS)
    right.hlines(0.33, -radius, radius, COLOURS[1], linewidth=2, label="Huber's interval")
    left.legend()
    right.legend(loc="upper center")
    return Finding(
        "KL-TV Figure 3: the least favourable pair",
        "On the worst data the set has the radius of Huber's interval, 2 at r = 0.43 and eps = 0.1, but need not "
        "fill it.",
        f"Confirmed, at r = {rate:.6f}, which the paper truncates. At r = 0.43 itself the radius is "
        f"{kltv.worst_case_radius(0.43, EPS):.4f}.",
        [{"h": f"{h:.6f}", "c'": f"{np.exp(-k):.6f}", "r": f"{rate:.6f}", "set": text}],
        study.save(figure, "kltv_figure_3"),
    )


def _regimes(study: Study) -> Finding:
    levels, (figure, (ax,)) = (
        np.concatenate([np.geomspace(1e-3, 0.02, 6), np.linspace(0.03, 0.499, 25)]),
        panels(height=4),
    )
    (worst, almost), equal = (
        kltv.critical_rates(levels),
        np.array([kltv.equality_rate(eps) for eps in levels]),
    )
    ax.plot(equal, levels, color=COLOURS[3], label="the two radii part")
    ax.plot(worst, levels, ":", color=COLOURS[1], label="worst-case radius infinite")
    ax.plot(almost, levels, "--", color="black", label="almost-sure radius infinite")
    ax.hlines(0, 0, 2, COLOURS[2], linewidth=4, label="the mean")
    ax.vlines(0, 0, 0.5, COLOURS[0], linewidth=4, label="the median")
    ax.plot(RATES, [EPS] * len(RATES), "k*", label="Figure 5")
    ax.set(xlim=(-0.03, 2), xlabel="rate r", ylabel="corrupted fraction eps")
    ax.legend()
    return Finding(
        "KL-TV Figure 4: four regimes",
        "As r grows, the almost-sure radius first equals the worst-case one, then is smaller, and stays finite for "
        "longer.",
        "The three boundaries, from closed forms and quadrature.",
        [
            {"eps": eps, "radii part": f"{kltv.equality_rate(eps):.5f}"}
            | dict(
                zip(
                    ("worst-case infinite", "almost-sure infinite"),
                    (f"{r:.5f}" for r in kltv.critical_rates(eps)),
                    strict=True,
                )
            )
            for eps in (0.01, 0.1, 0.2, 0.3, 0.4)
        ],
        study.save(figure, "kltv_figure_4"),
    )


def _almost_sure(study: Study) -> Finding:
    table, (figure, axes) = [], panels(2, 3, height=2.4)
    for r, left, right in zip(RATES, axes[::2], axes[1::2], strict=True):
        radius: Any = kltv.almost_sure_radius(r, EPS)
        worst = kltv.almost_sure_rate(radius, EPS)
        x = np.asarray(worst.x)
        pair = [
            kltv.resolution_minimisers(worst.density, _normal(centre, x), EPS)[1] / (x[1] - x[0])
            for centre in (-radius, radius)
        ]
        _draw_densities(left, x, pair[0], pair[1], worst.density)
        (text,) = _draw_set(right, worst.density, x, (-1.4 * radius, 1.4 * radius), (r,), EPS)
        left.set_title(f"r = {r}")
        right.legend(loc="upper center")
        radii = {
            "almost-sure radius": f"{radius:.5f}",
            "worst-case radius": f"{kltv.worst_case_radius(r, EPS):.5f}",
        }
        table.append(
            {
                "r": r,
                **radii,
                "gap in the rate": f"{worst.gap:.0e}",
                "true theta": f"{worst.theta:.2f}",
                "set": text,
            }
        )
    axes[0].legend()
    return Finding(
        "KL-TV Figure 5: the almost-sure radius",
        "At eps = 0.1 the two radii agree at r = 0.05, differ at 0.4, and only the almost-sure one is finite at 0.9.",
        "The worst data that corruption can produce, and their sets. The densities need not be unique.",
        table,
        study.save(figure, "kltv_figure_5"),
    )
