"""A study's settings and findings, and the Monte Carlo errors with which it reports them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import joblib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from drmle_jax import Status
from experiments.common.verdicts import Source, Verdict

Row = dict[str, object]
"""One row of a table, by column name. The values are text or numbers that JSON can store."""

Table = list[Row]

# Derived: the 97.5% point of the normal law, so that this many standard errors make a 95% interval.
Z_95 = 1.96
# Arbitrary.
_DOTS_PER_INCH = 130

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclasses.dataclass
class Finding:
    """One claim, beside what was measured. `figure` is the name of a file in the study's folder.

    Only a finding that a release before 0.4.0 stored has no source and no verdict.
    """

    source: Source | None
    title: str
    claim: str
    measured: str
    verdict: Verdict | None
    table: Table
    figure: str | None = None


@dataclasses.dataclass
class Study:
    """A study's settings, and the findings and fits that it has recorded so far.

    Attributes:
        name: that of its module in `experiments.studies`, and of its file of results.
        folder: where the results are written.
        full: whether to make many more repeats.
        data: the user's folder of CSV files, if there is one.
        findings: the sections that the study adds to the report.
        fits: the number of fits counted.
        failed: how many of those stopped short, other than for want of a minimiser.
        no_minimiser: how many had no finite minimiser to find.
    """

    name: str
    folder: Path
    full: bool = False
    data: Path | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    fits: int = 0
    failed: int = 0
    no_minimiser: int = 0

    @property
    def checkpoint_folder(self) -> Path:
        """The folder in which the `resumable` functions keep their results."""
        return self.folder / "unfinished" / self.name

    def count(self, *statuses: ArrayLike) -> Row:
        """Add batches of fits to the totals, and return their own counts of failures as columns for a table."""
        status = np.concatenate([np.ravel(batch) for batch in statuses])
        no_minimiser = int(np.count_nonzero(status == Status.NO_MINIMISER))
        failed = int(np.count_nonzero(status != Status.CONVERGED)) - no_minimiser
        self.fits += len(status)
        self.failed += failed
        self.no_minimiser += no_minimiser
        return {"no minimiser": no_minimiser, "failed": failed}

    def count_flags(self, converged: ArrayLike) -> None:
        """Add fits that say only whether they converged to the totals."""
        self.count(np.where(converged, Status.CONVERGED, Status.STALLED))

    def resumable(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """Return `function` with its results kept on disk until the run ends, so that a killed run can resume."""
        memory = joblib.Memory(self.checkpoint_folder, verbose=0)
        return cast(Callable[_Arguments, _Result], memory.cache(function))

    def save(self, figure: Figure, name: str) -> str:
        """Write a figure, and return its file name."""
        file_name = f"{name}.png"
        figure.savefig(self.folder / file_name, dpi=_DOTS_PER_INCH)
        return file_name


def ratio_draws(numerators: ArrayLike, denominators: ArrayLike) -> np.ndarray:
    """Return draws whose mean is the ratio of two paired samples' means, and whose spread gives its standard error.

    This is the delta method. For samples a and b with r = mean(a) / mean(b), the draws are r + (a - r b) / mean(b).
    """
    a = np.asarray(numerators)
    b = np.asarray(denominators)
    ratio = a.mean() / b.mean()
    return ratio + (a - ratio * b) / b.mean()


def standard_error(draws: np.ndarray) -> float:
    """Return the standard error of the mean of independent draws."""
    return draws.std(ddof=1) / np.sqrt(len(draws))


def is_clearly_positive(draws: np.ndarray) -> bool:
    """Return whether the 95% interval for the mean of independent draws lies above 0."""
    return bool(draws.mean() > Z_95 * standard_error(draws))


def with_error(draws: ArrayLike, digits: int = 3, standard_errors: float = 1) -> str:
    """Return the mean of independent draws as text, plus or minus some standard errors."""
    values = np.asarray(draws, float)
    margin = standard_errors * standard_error(values)
    return f"{values.mean():.{digits}f} ± {margin:.{digits}f}"
