"""Pictures of a fitted estimator. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

__all__ = ["coefficient_path", "row_weights", "stress_curves", "validation_surface", "worst_case_law"]

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = ("-", "--", ":")


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _legend(ax: Axes, lines: list[Any], labels: list[str]) -> None:
    """Beside the axes, where it covers no curve."""
    for text in ax.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set_parse_math(False)


def coefficient_path(model: Any, ax: Axes | None = None, largest: int = 10) -> Axes:
    """The `largest` slopes against the radius, with the chosen radius marked. The model needs radius="cv"."""
    check_is_fitted(model)
    if model.coef_path_ is None:
        raise ValueError('There is a path only if the radius was tuned. Fit with radius="cv".')
    ax, path = _axes(ax), model.coef_path_.iloc[:, np.size(model.intercept_) :]
    path = path.iloc[:, np.argsort(-path.abs().max().to_numpy())[:largest]]
    lines = [
        ax.plot(path.index, path.iloc[:, j], color=_COLOURS[j % 7], linestyle=_STYLES[j // 7 % 3])[0]
        for j in range(path.shape[1])
    ]
    labels = [", ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in path.columns]
    chosen = f"chosen radius, {model.radius_:.2g}"
    _legend(ax, [*lines, ax.axvline(model.radius_, color="0.5", linewidth=1)], [*labels, chosen])
    if path.index[-1] > 0:
        # The radii tried are evenly spaced in their fourth root, and the chosen one is often among the smallest.
        ax.set_xscale("function", functions=(lambda a: np.sign(a) * np.abs(a) ** 0.25, lambda r: r * np.abs(r) ** 3))
        ax.set_xticks(path.index, [f"{radius:.2g}" for radius in path.index], rotation=45)
        ax.set_xlim(0, path.index[-1])
    ax.set(xlabel="radius, on a fourth-root scale", ylabel="coefficient")
    return ax


def validation_surface(surface: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The table of an estimator's `validation_surface`, as a heat map with its lowest point marked."""
    ax, grid = _axes(ax), surface.pivot(index="shift", columns="fraction", values="deviance")
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap="viridis")
    row, column = np.unravel_index(np.nanargmin(grid.to_numpy()), grid.shape)
    ax.plot(column, row, "w*", markersize=12)
    ax.set_xticks(range(grid.shape[1]), [f"{fraction:.2g}" for fraction in grid.columns], rotation=45)
    ax.set_yticks(range(len(grid)), [f"{shift:g}" for shift in grid.index])
    ax.set(xlabel="radius, over the largest tried", ylabel="shift")
    ax.figure.colorbar(image, ax=ax, label="held-out deviance")
    return ax


def worst_case_law(model: Any, ax: Axes | None = None) -> Axes:
    """Each row's worst-case mean against its nominal one, coloured by the change in its weight.

    For three classes or more, each row appears once for each class.
    """
    check_is_fitted(model)
    ax, used = _axes(ax), model.nominal_weight_ > 0
    nominal, worst = model.nominal_mean_[used], model.worst_mean_[used]
    change = np.log2(np.maximum(model.worst_weight_[used] / model.nominal_weight_[used], 1e-3))
    reach = max(np.abs(change).max(), 0.1)
    colours = np.repeat(change, nominal[0].size)
    points = ax.scatter(
        nominal, worst, 18, colours, cmap="coolwarm", vmin=-reach, vmax=reach, edgecolors="0.4", linewidths=0.3
    )
    ax.axline((nominal.min(), nominal.min()), slope=1, color="0.5", linewidth=1)
    ax.set(xlabel="nominal mean", ylabel="worst-case mean")
    ax.figure.colorbar(points, ax=ax, label="log2(worst-case weight / nominal weight)")
    return ax


def row_weights(model: Any, ax: Axes | None = None, named: int = 12) -> Axes:
    """The trust in each training row of a model with `corruption`. Up to `named` distrusted rows are numbered."""
    check_is_fitted(model)
    if not model.corruption:
        raise ValueError("Every row is trusted in full unless corruption is above 0. Fit with corruption=0.1, say.")
    ax, weight, bad = _axes(ax), model.row_weight_, np.flatnonzero(model.distrusted_)
    good, size = np.flatnonzero(~model.distrusted_), 18 if len(weight) < 2000 else 3
    points = [
        ax.scatter(rows, weight[rows], size, color=colour, marker=marker)
        for rows, colour, marker in ((good, _COLOURS[0], "o"), (bad, _COLOURS[1], "x"))
    ]
    for row in bad if len(bad) <= named else ():
        ax.annotate(str(row), (row, weight[row]), (0, 5), textcoords="offset points", ha="center", fontsize="small")
    _legend(ax, points, ["trusted", f"distrusted, {len(bad):,}"])
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.set(xlabel="row, counted from 0", ylabel="weight", ylim=(-0.05, 1.05))
    return ax


def stress_curves(curves: dict[str, pd.DataFrame], ax: Axes | None = None) -> Axes:
    """The tables of several estimators' `stress_curve`, by name."""
    ax = _axes(ax)
    lines = [
        ax.plot(curve["shift"], curve["deviance"], color=_COLOURS[j % 7], linestyle=_STYLES[j % 3])[0]
        for j, curve in enumerate(curves.values())
    ]
    _legend(ax, lines, list(curves))
    ax.set_xscale("symlog", linthresh=1e-3)
    ax.set(xlabel="shift", ylabel="worst-case mean deviance", xlim=(0, None))
    return ax
