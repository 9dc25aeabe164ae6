"""The style that all the figures share."""

import matplotlib as mpl
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, whose colours people with any common colour blindness can tell apart.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")

# Arbitrary: at these widths, in inches, the text stays readable in a README.
_MARGIN_WIDTH = 2.4
_PANEL_WIDTH = 3.2
_GREATEST_WIDTH = 9.6


def panels(columns: int = 1, rows: int = 1, height: float = 3.3, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes, row by row. Each row is `height` inches high."""
    width = min(_GREATEST_WIDTH, _MARGIN_WIDTH + _PANEL_WIDTH * columns)
    with mpl.rc_context(
        {"axes.prop_cycle": cycler(color=COLOURS), "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(width, height * rows), layout="constrained")
        axes = figure.subplots(rows, columns, squeeze=False, sharey=sharey)
    return figure, list(axes.ravel())


def mark_level(ax: Axes, level: float) -> None:
    """Draw a dashed line at the coverage that an interval should have."""
    ax.axhline(level, color="black", linestyle="--", linewidth=1)


def mark_diagonal(ax: Axes) -> None:
    """Draw the line on which the two coordinates agree."""
    ax.axline((0, 0), slope=1, color="black", linewidth=1)
