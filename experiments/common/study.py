"""What a study is given, and what it hands back."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import joblib
import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.figure import Figure

from drmle_jax import Status

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette, which people with any common colour blindness can tell apart."""
MARKERS = ("o", "s", "^", "D", "v", "P", "X")

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass
class Finding:
    """One claim, beside what was measured."""

    title: str
    claim: str
    measured: str
    table: list[dict[str, Any]]
    figure: str | None = None


@dataclasses.dataclass
class Study:
    """A study's settings, and the findings and fits that it has recorded so far."""

    folder: Path
    full: bool = False
    data: Path | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    fits: int = 0
    failed: int = 0
    no_minimiser: int = 0

    def count(self, *statuses: Any) -> dict[str, int]:
        """Record batches of fits. Returns how many had no finite minimiser to find, and how many others failed."""
        status = np.concatenate([np.ravel(batch) for batch in statuses])
        missing = int(np.sum(status == Status.NO_MINIMISER))
        failed = int(np.sum(status != Status.CONVERGED)) - missing
        self.fits += len(status)
        self.failed, self.no_minimiser = self.failed + failed, self.no_minimiser + missing
        return {"no minimiser": missing, "failed": failed}

    def count_flags(self, converged: Any) -> None:
        """`count`, for fits that say only whether they converged."""
        self.count(np.where(converged, Status.CONVERGED, Status.STALLED))

    def resumable(self, fn: _Function) -> _Function:
        """`fn`, with its results kept on disk until the run ends, so that a killed run need not repeat them."""
        return cast(_Function, joblib.Memory(self.folder / "unfinished" / fn.__module__, verbose=0).cache(fn))

    def save(self, figure: Figure, name: str) -> str:
        """Write a figure, and return its file name."""
        figure.savefig(self.folder / f"{name}.png", dpi=130)
        return f"{name}.png"


def panels(columns: int = 1, rows: int = 1, height: float = 3.3, **shared: Any) -> tuple[Figure, list[Any]]:
    """A figure whose text stays readable at the width of a README, and its axes."""
    style = {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with mpl.rc_context(cast(Any, style)):
        figure = Figure(figsize=(min(9.6, 2.4 + 3.2 * columns), height * rows), layout="constrained")
        return figure, list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())


def ratio_draws(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Draws whose mean is the ratio of two paired samples' means, and whose spread gives its standard error."""
    ratio = ours.mean() / theirs.mean()
    return ratio + (ours - ratio * theirs) / theirs.mean()


def with_error(values: Any, digits: int = 3, spread: float = 1) -> str:
    """The mean of independent draws, plus or minus `spread` standard errors."""
    values = np.asarray(values, float)
    return f"{values.mean():.{digits}f} ± {spread * values.std(ddof=1) / np.sqrt(len(values)):.{digits}f}"
