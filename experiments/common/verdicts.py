"""Where a claim comes from, and whether the measurements bear it out.

Every verdict is reached in one way. A claim is split into cases, such as sample sizes or data sets, and one rule is
applied to the numbers of each. The claim holds if all cases pass, fails if none does, and otherwise holds in part.
"""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

FAILED_MARK = " ✗"
"""What follows an entry of a table whose case did not pass."""

# Arbitrary: if a claim is true, chance fails one of its cases in about this share of runs.
_CHANCE_OF_A_FALSE_ALARM = 0.01


class Paper(enum.StrEnum):
    """Whose claim it is, in the order of the report."""

    ROBUST_MLE = "robust MLE"
    KL_TV = "KL-TV"
    OURS = "ours"


class Source(NamedTuple):
    """A paper, and the statement in it, such as "Theorem 4.3". For our own claims, that is their subject."""

    paper: Paper
    statement: str


class Verdict(NamedTuple):
    """A sentence with the figure that sums up the measurements, the rule that each case must meet, and how many did."""

    summary: str
    rule: str
    passed: int
    cases: int

    @staticmethod
    def of(passes: ArrayLike, summary: str, rule: str) -> "Verdict":
        """Return the verdict on cases, each of which passes or not."""
        passes = np.asarray(passes, bool)
        if not passes.size:
            raise ValueError("A verdict needs at least one case.")
        return Verdict(summary=summary, rule=rule, passed=int(passes.sum()), cases=passes.size)

    @property
    def outcome(self) -> str:
        """One of "holds", "holds in part" and "fails"."""
        if self.passed == self.cases:
            return "holds"
        return "holds in part" if self.passed else "fails"


def marked(entry: str, passes: bool | np.bool_) -> str:
    """Return an entry for a table, with a mark if its case did not pass."""
    return entry if passes else entry + FAILED_MARK


def chance_limit(cases: int) -> float:
    """Return how many standard errors chance may put the furthest of this many estimates from its true value.

    It is Bonferroni's bound for normal estimates, so that a true claim with many cases does not fail one by chance.
    """
    return float(stats.norm.isf(_CHANCE_OF_A_FALSE_ALARM / (2 * cases)))


def distance_by_chance(draws: int, samples: int) -> float:
    """Return the Kolmogorov distance from their law that chance may give the furthest of so many samples."""
    return float(stats.kstwo.isf(_CHANCE_OF_A_FALSE_ALARM / samples, draws))


def reaches_level(coverage: float, level: float, runs: int, cases: int) -> bool:
    """Return whether a coverage, measured over independent runs, is within `chance_limit` of the level or above it."""
    return bool(coverage >= level - chance_limit(cases) * coverage_error(level, runs))


def coverage_error(coverage: float, runs: int) -> float:
    """Return the standard error of a share of independent runs."""
    return float(np.sqrt(coverage * (1 - coverage) / runs))
