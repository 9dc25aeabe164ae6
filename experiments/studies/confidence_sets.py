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
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Derived: the settings of the paper's figures. EPS serves Figures 3 and 5.
EPS = 0.1
_FIGURE_1_EPS = 0.3
_FIGURE_1_RATES = (0.4, 0)
_FIGURE_3_RADIUS = 2.0
_FIGURE_3_RATE = 0.43
_FIGURE_5_RATES = (0.05, 0.4, 0.9)
# Derived: the almost-sure and worst-case radii at those rates, as the paper prints them.
_PRINTED_RADII = (("0.66", "0.66"), ("1.48", "1.8"), ("2.27", "inf"))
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
    at_positive_rate, _ = sets
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Example 2.6"),
        title="a set in two pieces (Figure 1)",
        claim="Within a parametric family the confidence set need not be an interval.",
        measured=f"The data are 0.7 N(0, 1) + 0.3 N(5, 1), and eps = {_FIGURE_1_EPS}. The sets come from quadrature, "
        "with no Monte Carlo error.",
        verdict=Verdict.of(
            [len(at_positive_rate) == 2],
            summary=f"At r = {_FIGURE_1_RATES[0]} the set is {_as_text(at_positive_rate)}. Nothing is simulated.",
            rule="that set has two pieces",
        ),
        table=[{"r": r, "set": _as_text(pieces)} for r, pieces in zip(_FIGURE_1_RATES, sets, strict=True)],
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
    (pieces,) = _draw_sets(right, data, span=(-3, 3), rates=(rate,), eps=EPS)
    right.hlines(0.33, -radius, radius, VERMILION, linewidth=2, label="Huber's interval")
    right.legend(loc="upper center")
    set_radius = np.ptp(pieces) / 2
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Example 3.9"),
        title="the least favourable pair (Figure 3)",
        claim=f"On the worst data the set has the radius of Huber's interval, {radius:g} at r = {_FIGURE_3_RATE} and "
        f"eps = {EPS}, but need not fill it.",
        measured=f"The rate is {rate:.6f}, which the paper truncates. At r = {_FIGURE_3_RATE} itself the radius "
        f"is {kltv.worst_case_radius(_FIGURE_3_RATE, EPS):.4f}.",
        verdict=Verdict.of(
            [_matches(rate, f"{_FIGURE_3_RATE}"), _matches(set_radius, f"{radius:.2f}")],
            summary=f"At r = {rate:.4f} the set is {_as_text(pieces)}. Nothing is simulated.",
            rule="its number, the rate or the set's radius, is within 0.01 of the paper's",
        ),
        table=[{"h": f"{h:.6f}", "c'": f"{np.exp(-k):.6f}", "r": f"{rate:.6f}", "set": _as_text(pieces)}],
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
    in_order = (equality_rates < worst_case_rates) & (worst_case_rates < almost_sure_rates)
    worst_case_rate, almost_sure_rate = kltv.critical_rates(EPS)
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Theorem 4.2"),
        title="four regimes (Figure 4)",
        claim="As r grows, the almost-sure radius first equals the worst-case one, then is smaller, and stays finite "
        "for longer.",
        measured="The three boundaries, from closed forms and quadrature.",
        verdict=Verdict.of(
            in_order,
            summary=f"At eps = {EPS} the radii part at r = {kltv.equality_rate(EPS):.3f}, and become infinite at "
            f"{worst_case_rate:.3f} and {almost_sure_rate:.3f}. Nothing is simulated.",
            rule="at one eps, the three rates come in that order",
        ),
        table=table,
        figure=study.save(figure, "kltv_figure_4"),
    )


def _almost_sure(study: Study) -> Finding:
    table: Table = []
    radii = []
    passes = []
    figure, axes = panels(columns=2, rows=len(_FIGURE_5_RATES), height=2.4)
    for r, printed, left, right in zip(_FIGURE_5_RATES, _PRINTED_RADII, axes[::2], axes[1::2], strict=True):
        radius = kltv.almost_sure_radius(r, EPS)
        assert not isinstance(radius, tuple)
        worst = kltv.almost_sure_rate(radius, EPS)
        data = _Density(x=np.asarray(worst.x), values=worst.density)

        _draw_densities(left, data, q_minus=_nearest_law(data, -radius), q_plus=_nearest_law(data, radius))
        left.set_title(f"r = {r}")
        half_span = 1.4 * float(radius)
        (pieces,) = _draw_sets(right, data, span=(-half_span, half_span), rates=(r,), eps=EPS)
        right.legend(loc="upper center")
        worst_case_radius = kltv.worst_case_radius(r, EPS)
        matches = list(map(_matches, [float(radius), float(worst_case_radius)], printed))
        radii.append(f"{radius:.3f} and {worst_case_radius:.3f} at r = {r}")
        passes.append(matches)
        table.append(
            {
                "r": r,
                "almost-sure radius": marked(f"{radius:.5f}", matches[0]),
                "worst-case radius": marked(f"{worst_case_radius:.5f}", matches[1]),
                "gap in the rate": f"{worst.gap:.0e}",
                "true theta": f"{worst.theta:.2f}",
                "set": _as_text(pieces),
            }
        )
    axes[0].legend()
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Examples 4.3 and 4.4"),
        title="the almost-sure radius (Figure 5)",
        claim="At eps = 0.1 the almost-sure and worst-case radii are both 0.66 at r = 0.05, are 1.48 and 1.8 at 0.4, "
        "and are 2.27 and infinite at 0.9.",
        measured="The worst data that corruption can produce, and their sets. The densities need not be unique.",
        verdict=Verdict.of(
            np.array(passes),
            summary=f"They are {', '.join(radii)}. Nothing is simulated.",
            rule="one radius is the paper's, to a unit of its last digit",
        ),
        table=table,
        figure=study.save(figure, "kltv_figure_5"),
    )


def _matches(value: float, printed: str) -> bool:
    """Return whether a value is within a unit of the last digit that the paper prints. It truncates some."""
    _, _, decimals = printed.partition(".")
    return bool(np.isclose(value, float(printed), rtol=0, atol=10.0 ** -len(decimals)))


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


def _draw_sets(
    ax: Axes, data: _Density, span: tuple[float, float], rates: tuple[float, ...], eps: float
) -> list[np.ndarray]:
    """Plot the resolution against theta with the set at each rate, and return the ends of each set's pieces."""
    thetas = np.linspace(*span, _THETA_POINTS)
    ax.plot(thetas, kltv.resolution(data.values, _normal(data.x, thetas[:, None]), eps), color="black")
    sets = []
    for r, colour in zip(rates, (GREEN, VERMILION), strict=False):
        found = kltv.confidence_set(data.values, lambda theta: _normal(data.x, theta), thetas, r, eps)
        pieces = np.asarray(found.intervals[: found.count])
        lower_ends, upper_ends = pieces.T
        ax.hlines([r] * len(pieces), lower_ends, upper_ends, colour, linewidth=4, label=f"set at r = {r:.3g}")
        sets.append(pieces)
    ax.set(xlabel="theta", ylabel="resolution")
    return sets


def _as_text(pieces: np.ndarray) -> str:
    return " and ".join(f"[{lower:.3f}, {upper:.3f}]" for lower, upper in pieces)
