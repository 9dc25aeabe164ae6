"""Pictures of a fitted estimator. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Hashable, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

__all__ = ["coefficient_path", "group_shares", "row_weights", "stress_curves", "validation_surface", "worst_case_law"]

_Estimator = RobustGLM | RobustLogisticRegression

# Arbitrary: these are Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_GREY = "0.5"
# Arbitrary: the area of a marker, in square points.
_MARKER_AREA = 18
# Arbitrary: the area of a marker in a crowded plot.
_SMALL_MARKER_AREA = 3
# Arbitrary: a plot of this many rows is crowded.
_MANY_ROWS = 2000
# Arbitrary: a row that keeps less than this share of its weight is coloured as if it kept this much.
_LEAST_WEIGHT_RATIO = 1e-3
# Arbitrary: the colours span at least this change in log2 of the weight, so that rounding does not show.
_LEAST_COLOUR_RANGE = 0.1
# Derived: the axis of shifts is linear up to the least positive one that `stress_curve` takes by default.
_END_OF_LINEAR_SHIFTS = 1e-3
# Arbitrary: the two bars of a group are each this share of the distance between groups.
_BAR_HEIGHT = 0.38


def coefficient_path(model: _Estimator, ax: Axes | None = None, largest: int = 10) -> Axes:
    """Plot the `largest` slopes against the radius, and mark the chosen radius. The model needs radius="cv"."""
    check_is_fitted(model)
    if model.coef_path_ is None:
        raise ValueError('There is a path only if the radius was tuned. Fit with radius="cv".')
    ax = _axes(ax)
    intercepts = np.size(model.intercept_)
    slopes = model.coef_path_.iloc[:, intercepts:]
    by_size = np.argsort(-slopes.abs().max().to_numpy())
    shown = slopes.iloc[:, by_size[:largest]]
    radii = shown.index.to_numpy()

    lines = []
    for j in range(shown.shape[1]):
        # The style changes once the colours have all been used.
        lines.append(_plot_line(ax, radii, shown.iloc[:, j].to_numpy(), colour=j, style=j // len(_COLOURS)))
    lines.append(ax.axvline(model.radius_, color=_GREY, linewidth=1))
    labels = [*map(_coefficient_label, shown.columns), f"chosen radius, {model.radius_:.2g}"]
    _add_legend(ax, lines, labels)

    if radii[-1] > 0:
        # The radii tried are evenly spaced in their fourth root, and the chosen one is often among the smallest.
        ax.set_xscale("function", functions=(_fourth_root, _fourth_power))
        ax.set_xticks(radii, [f"{radius:.2g}" for radius in radii], rotation=45)
        ax.set_xlim(0, radii[-1])
    ax.set(xlabel="radius, on a fourth-root scale", ylabel="coefficient")
    return ax


def validation_surface(surface: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the table of an estimator's `validation_surface` as a heat map, and mark its lowest point."""
    ax = _axes(ax)
    grid = surface.pivot(index="shift", columns="fraction", values="deviance")
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap="viridis")
    best_row, best_column = np.unravel_index(np.nanargmin(grid.to_numpy()), grid.shape)
    ax.plot(best_column, best_row, "w*", markersize=12)
    ax.set_xticks(range(len(grid.columns)), [f"{fraction:.2g}" for fraction in grid.columns], rotation=45)
    ax.set_yticks(range(len(grid.index)), [f"{shift:g}" for shift in grid.index])
    ax.set(xlabel="radius, over the largest tried", ylabel="shift")
    ax.figure.colorbar(image, ax=ax, label="held-out deviance")
    return ax


def worst_case_law(model: _Estimator, ax: Axes | None = None) -> Axes:
    """Plot each row's worst-case mean against its nominal one, coloured by the change in its weight.

    For three classes or more, each row appears once for each class.
    """
    check_is_fitted(model)
    ax = _axes(ax)
    used = model.nominal_weight_ > 0
    nominal_mean = model.nominal_mean_[used]
    worst_mean = model.worst_mean_[used]
    weight_ratio = model.worst_weight_[used] / model.nominal_weight_[used]
    log_ratio = np.log2(np.maximum(weight_ratio, _LEAST_WEIGHT_RATIO))
    colour_range = max(np.abs(log_ratio).max(), _LEAST_COLOUR_RANGE)
    points_per_row = nominal_mean[0].size

    points = ax.scatter(
        x=nominal_mean,
        y=worst_mean,
        s=_MARKER_AREA,
        c=np.repeat(log_ratio, points_per_row),
        cmap="coolwarm",
        vmin=-colour_range,
        vmax=colour_range,
        edgecolors="0.4",
        linewidths=0.3,
    )
    ax.axline((nominal_mean.min(), nominal_mean.min()), slope=1, color=_GREY, linewidth=1)
    ax.set(xlabel="nominal mean", ylabel="worst-case mean")
    ax.figure.colorbar(points, ax=ax, label="log2(worst-case weight / nominal weight)")
    return ax


def group_shares(model: _Estimator, ax: Axes | None = None, worst: int = 15) -> Axes:
    """Plot each group's share of the sample beside its worst-case share, for a model with shift_among="groups".

    Up to `worst` groups are shown, from the largest mean deviance down. On the right stands that deviance, and the one
    with no shift.
    """
    check_is_fitted(model)
    results = model.group_results_
    if results is None:
        raise ValueError('Only a shift among groups gives them shares. Fit with shift_among="groups" and groups=.')
    ax = _axes(ax)
    shown = results.sort_values("deviance", ascending=False, kind="stable").head(worst)
    places = np.arange(len(shown))

    bars = [
        ax.barh(places - _BAR_HEIGHT / 2, shown["share"], _BAR_HEIGHT, color=_COLOURS[0]),
        ax.barh(places + _BAR_HEIGHT / 2, shown["worst_case_share"], _BAR_HEIGHT, color=_COLOURS[1]),
    ]
    labels = ["in the sample", f"in the worst case, at shift {model.shift_:.2g}"]
    ax.legend(bars, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    ax.set_yticks(places, [str(label) for label in shown.index], parse_math=False)
    ax.set(xlabel="share", ylim=(len(shown) - 0.5, -0.5))
    selection = f", the worst {len(shown)} of {len(results):,}" if len(shown) < len(results) else ""
    ax.set_ylabel(f"{results.index.name}{selection}", parse_math=False)

    pairs = zip(shown["deviance"], shown["unshifted_deviance"], strict=True)
    right = ax.secondary_yaxis("right")
    right.set_ticks(places, [f"{shifted:.3g}  ({unshifted:.3g})" for shifted, unshifted in pairs])
    right.set_ylabel("mean deviance  (with no shift)")
    return ax


def row_weights(model: _Estimator, ax: Axes | None = None, named: int = 12) -> Axes:
    """Plot what `corruption` left of each training row's weight, which is `row_weight_` times `distance_factor_`.

    Up to `named` distrusted rows are numbered.
    """
    check_is_fitted(model)
    if not model.corruption_:
        raise ValueError("Every row is trusted in full unless corruption is above 0. Fit with corruption=0.1, say.")
    ax = _axes(ax)
    weight = model.row_weight_ * model.distance_factor_
    trusted = np.flatnonzero(~model.distrusted_)
    distrusted = np.flatnonzero(model.distrusted_)
    area = _MARKER_AREA if len(weight) < _MANY_ROWS else _SMALL_MARKER_AREA

    points = [
        ax.scatter(trusted, weight[trusted], s=area, color=_COLOURS[0], marker="o"),
        ax.scatter(distrusted, weight[distrusted], s=area, color=_COLOURS[1], marker="x"),
    ]
    if len(distrusted) <= named:
        for row in distrusted:
            position = (row, weight[row])
            ax.annotate(str(row), position, xytext=(0, 5), textcoords="offset points", ha="center", fontsize="small")
    _add_legend(ax, points, ["trusted", f"distrusted, {len(distrusted):,}"])
    ax.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    ax.set(xlabel="row, counted from 0", ylabel="weight", ylim=(-0.05, 1.05))
    return ax


def stress_curves(curves: dict[str, pd.DataFrame], ax: Axes | None = None) -> Axes:
    """Plot the tables of several estimators' `stress_curve`, each under its name."""
    ax = _axes(ax)
    lines = [
        _plot_line(ax, curve["shift"].to_numpy(), curve["deviance"].to_numpy(), colour=j, style=j)
        for j, curve in enumerate(curves.values())
    ]
    _add_legend(ax, lines, list(curves))
    ax.set_xscale("symlog", linthresh=_END_OF_LINEAR_SHIFTS)
    ax.set(xlabel="shift", ylabel="worst-case mean deviance", xlim=(0, None))
    return ax


def _axes(ax: Axes | None) -> Axes:
    """Return the given axes, or those of a new figure."""
    if ax is not None:
        return ax
    _, new_axes = plt.subplots(layout="constrained")
    return new_axes


def _plot_line(ax: Axes, x: np.ndarray, y: np.ndarray, *, colour: int, style: int) -> Line2D:
    """Draw a line. The numbers of its colour and its style go around their lists."""
    (line,) = ax.plot(x, y, color=_COLOURS[colour % len(_COLOURS)], linestyle=_LINE_STYLES[style % len(_LINE_STYLES)])
    return line


def _add_legend(ax: Axes, handles: Sequence[Artist], labels: list[str]) -> None:
    """Put a legend beside the axes, where it covers no curve. A dollar sign in a label is not taken for mathematics."""
    legend = ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _coefficient_label(name: Hashable) -> str:
    """Return a column's name, followed by the class if there are three or more."""
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _fourth_root(values: np.ndarray) -> np.ndarray:
    """Return the root with the sign of the values, because matplotlib also transforms points left of 0."""
    return np.sign(values) * np.abs(values) ** 0.25


def _fourth_power(roots: np.ndarray) -> np.ndarray:
    return roots * np.abs(roots) ** 3
