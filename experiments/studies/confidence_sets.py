"""Redraw Figures 1, 3, 4 and 5 of the second paper, and check the numbers that it gives with them.

All four are for the normal location family. Nothing is simulated: the data are densities on a grid, and the confidence
set at the rate r holds each theta whose resolution is at most r. The resolution is the least KL divergence from the
data to a law within TV distance eps of N(theta, 1).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from drmle_jax import kltv
from experiments.common.arrays import AnyArray
from experiments.common.figures import BLUE, GREEN, PURPLE, VERMILION, panels
from experiments.common.study import Finding, Study, Table

# Derived: the settings of the paper's figures. EPS serves Figures 3 and 5.
EPS = 0.1
_FIGURE_1_EPS = 0.3
_FIGURE_1_RATES = (0.4, 0)
_FIGURE_3_RADIUS = 2.0
_FIGURE_3_RATE = 0.43
_FIGURE_5_RATES = (0.05, 0.4, 0.9)
# Arbitrary: the grid of the densities, and the number of values of theta at which a resolution is computed.
_X = np.linspace(-14, 16, 6001)
_THETA_POINTS = 200
# Arbitrary: the values of eps at which Figure 4's boundaries are drawn, and those at which they are tabulated.
_DRAWN_EPS = np.concatenate([np.geomspace(1e-3, 0.02, 6), np.linspace(0.03, 0.499, 25)])
_TABULATED_EPS = (0.01, 0.1, 0.2, 0.3, 0.4)


class _Density(NamedTuple):
    """A density's values at the evenly spaced points x. It need not be normalised."""

    x: np.ndarray
    values: AnyArray


def run(study: Study) -> None:
    study.findings += [_set_in_two_pieces(study), _least_favourable(study), _regimes(study), _almost_sure(study)]


def _set_in_two_pieces(study: Study) -> Finding:
    mixture = _Density(x=_X, values=0.7 * _normal(_X, 0) + 0.3 * _normal(_X, 5))
    figure, (ax,) = panels()
    sets = _draw_sets(ax, mixture, span=(-4, 8), rates=_FIGURE_1_RATES, eps=_FIGURE_1_EPS)
    ax.legend()
    return Finding(
        title="KL-TV Figure 1: a set in two pieces",
        claim="Within a parametric family the confidence set need not be an interval.",
        measured=f"The data are 0.7 N(0, 1) + 0.3 N(5, 1), and eps = {_FIGURE_1_EPS}. The sets come from quadrature, "
        "with no Monte Carlo error.",
        table=[{"r": r, "set": text} for r, text in zip(_FIGURE_1_RATES, sets, strict=True)],
        figure=study.save(figure, "kltv_figure_1"),
    )


def _least_favourable(study: Study) -> Finding:
    radius = _FIGURE_3_RADIUS
    q_minus, q_plus, worst_data = kltv.least_favourable(_X, radius, EPS)
    data = _Density(x=_X, values=worst_data)
    h, k = kltv.huber_threshold(radius, EPS)
    rate = float(kltv.worst_case_rate(radius, EPS))

    figure, (left, right) = panels(2)
    _draw_densities(left, data, q_minus, q_plus)
    left.legend()
    (text,) = _draw_sets(right, data, span=(-3, 3), rates=(rate,), eps=EPS)
    right.hlines(0.33, -radius, radius, VERMILION, linewidth=2, label="Huber's interval")
    right.legend(loc="upper center")
    return Finding(
        title="KL-TV Figure 3: the least favourable pair",
        claim=f"On the worst data the set has the radius of Huber's interval, {radius:g} at r = {_FIGURE_3_RATE} and "
        f"eps = {EPS}, but need not fill it.",
        measured=f"Confirmed, at r = {rate:.6f}, which the paper truncates. At r = {_FIGURE_3_RATE} itself the radius "
        f"is {kltv.worst_case_radius(_FIGURE_3_RATE, EPS):.4f}.",
        table=[{"h": f"{h:.6f}", "c'": f"{np.exp(-k):.6f}", "r": f"{rate:.6f}", "set": text}],
        figure=study.save(figure, "kltv_figure_3"),
    )


def _regimes(study: Study) -> Finding:
    worst_case_rates, almost_sure_rates = kltv.critical_rates(_DRAWN_EPS)
    equality_rates = np.array([kltv.equality_rate(eps) for eps in _DRAWN_EPS])
    figure, (ax,) = panels(height=4)
    ax.plot(equality_rates, _DRAWN_EPS, color=PURPLE, label="the two radii part")
    ax.plot(worst_case_rates, _DRAWN_EPS, ":", color=VERMILION, label="worst-case radius infinite")
    ax.plot(almost_sure_rates, _DRAWN_EPS, "--", color="black", label="almost-sure radius infinite")
    ax.hlines(0, 0, 2, GREEN, linewidth=4, label="the mean")
    ax.vlines(0, 0, 0.5, BLUE, linewidth=4, label="the median")
    ax.plot(_FIGURE_5_RATES, [EPS] * len(_FIGURE_5_RATES), "k*", label="Figure 5")
    ax.set(xlim=(-0.03, 2), xlabel="rate r", ylabel="corrupted fraction eps")
    ax.legend()

    table: Table = []
    for eps in _TABULATED_EPS:
        worst_case_rate, almost_sure_rate = kltv.critical_rates(eps)
        table.append(
            {
                "eps": eps,
                "radii part": f"{kltv.equality_rate(eps):.5f}",
                "worst-case infinite": f"{worst_case_rate:.5f}",
                "almost-sure infinite": f"{almost_sure_rate:.5f}",
            }
        )
    return Finding(
        title="KL-TV Figure 4: four regimes",
        claim="As r grows, the almost-sure radius first equals the worst-case one, then is smaller, and stays finite "
        "for longer.",
        measured="The three boundaries, from closed forms and quadrature.",
        table=table,
        figure=study.save(figure, "kltv_figure_4"),
    )


def _almost_sure(study: Study) -> Finding:
    table: Table = []
    figure, axes = panels(columns=2, rows=len(_FIGURE_5_RATES), height=2.4)
    for r, left, right in zip(_FIGURE_5_RATES, axes[::2], axes[1::2], strict=True):
        radius = kltv.almost_sure_radius(r, EPS)
        assert not isinstance(radius, tuple)
        worst = kltv.almost_sure_rate(radius, EPS)
        data = _Density(x=np.asarray(worst.x), values=worst.density)

        _draw_densities(left, data, q_minus=_nearest_law(data, -radius), q_plus=_nearest_law(data, radius))
        left.set_title(f"r = {r}")
        half_span = 1.4 * float(radius)
        (text,) = _draw_sets(right, data, span=(-half_span, half_span), rates=(r,), eps=EPS)
        right.legend(loc="upper center")
        table.append(
            {
                "r": r,
                "almost-sure radius": f"{radius:.5f}",
                "worst-case radius": f"{kltv.worst_case_radius(r, EPS):.5f}",
                "gap in the rate": f"{worst.gap:.0e}",
                "true theta": f"{worst.theta:.2f}",
                "set": text,
            }
        )
    axes[0].legend()
    return Finding(
        title="KL-TV Figure 5: the almost-sure radius",
        claim="At eps = 0.1 the two radii agree at r = 0.05, differ at 0.4, and only the almost-sure one is finite at "
        "0.9.",
        measured="The worst data that corruption can produce, and their sets. The densities need not be unique.",
        table=table,
        figure=study.save(figure, "kltv_figure_5"),
    )


def _normal(x: np.ndarray, theta: AnyArray | float) -> Array:
    """Return the density of N(theta, 1) at x, up to a constant factor."""
    return jnp.exp(-((x - theta) ** 2) / 2)


def _nearest_law(data: _Density, theta: Array) -> Array:
    """Return the density within TV distance `EPS` of N(theta, 1) that is nearest to the data."""
    _, masses = kltv.resolution_minimisers(data.values, _normal(data.x, theta), EPS)
    spacing = data.x[1] - data.x[0]
    return masses / spacing


def _draw_densities(ax: Axes, data: _Density, q_minus: Array, q_plus: Array) -> None:
    ax.plot(data.x, q_minus, "--", label="q-")
    ax.plot(data.x, q_plus, ":", label="q+")
    ax.plot(data.x, data.values, "-", label="data")
    ax.set(xlim=(-6, 6), xlabel="x", ylabel="density")


def _draw_sets(ax: Axes, data: _Density, span: tuple[float, float], rates: tuple[float, ...], eps: float) -> list[str]:
    """Plot the resolution against theta with the set at each rate, and return those sets as text."""
    thetas = np.linspace(*span, _THETA_POINTS)
    ax.plot(thetas, kltv.resolution(data.values, _normal(data.x, thetas[:, None]), eps), color="black")
    texts = []
    for r, colour in zip(rates, (GREEN, VERMILION), strict=False):
        found = kltv.confidence_set(data.values, lambda theta: _normal(data.x, theta), thetas, r, eps)
        pieces = np.asarray(found.intervals[: found.count])
        lower_ends, upper_ends = pieces.T
        ax.hlines([r] * len(pieces), lower_ends, upper_ends, colour, linewidth=4, label=f"set at r = {r:.3g}")
        texts.append(" and ".join(f"[{lower:.3f}, {upper:.3f}]" for lower, upper in pieces))
    ax.set(xlabel="theta", ylabel="resolution")
    return texts
