"""What the judge knows of a batch's columns before it looks at any fit.

It works in float64, on orthogonal columns that span the given ones exactly. A linear programme (HiGHS) looks for a
direction of recession, along which some cell's loss falls for ever and none rises. A problem with no such direction
surely has a minimiser. The added columns of a wide problem are left out: their penalty holds their coefficients.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from experiments.common import exact
from experiments.stress.hard_columns import COLUMNS
from experiments.stress.hard_problems import COUNT_FAMILIES, TRIALS, Problems, without_link

# Arbitrary: a class with less mass than this is absent from its cell.
_ABSENT_BELOW = 1e-12
# Arbitrary: a smaller optimum of the linear programme may be HiGHS's rounding.
_LEAST_RECESSION = 1e-7
# Arbitrary: a column varies widely if its range is more than this share of its largest entry.
_WIDE_RANGE_SHARE = 1 / 8
# Arbitrary: such columns count as collinear if they are so to within this many roundings.
_COLLINEAR_ROUNDINGS = 2


class Geometry(NamedTuple):
    """The geometry of a batch, whose first m = `COLUMNS` of d columns are made orthogonal.

    Attributes:
        underived: x with zeros for the columns that are sums of others up to rounding, shape (P, C, d).
        orthogonal: orthogonal columns that span those in the cells of positive weight, shape (P, C, m).
        basis: the map from coefficients v on the orthogonal columns to w, shape (P, d, m).
        recession: a direction of recession in v, or 0 if there is none, shape (P, m, K).
    """

    underived: np.ndarray
    orthogonal: np.ndarray
    basis: np.ndarray
    recession: np.ndarray

    @property
    def has_minimiser(self) -> np.ndarray:
        """The mask of the problems that surely have a minimiser."""
        return ~any_per_problem(self.recession)

    def to_w(self, v: np.ndarray) -> np.ndarray:
        """Return the coefficients on x that give the same predictor as v does on the orthogonal columns."""
        return np.einsum("pde,pe...->pd...", self.basis, v)


def find_geometry(name: str, problems: Problems) -> Geometry:
    """Return the geometry of a batch of the family `name`."""
    used = problems.p > 0
    underived = np.where(problems.derived[:, None, :], 0, problems.x)
    orthogonal, basis = exact.well_scaled(np.where(used[:, :, None], underived[:, :, :COLUMNS], 0))
    basis = np.pad(basis, [(0, 0), (0, underived.shape[2] - COLUMNS), (0, 0)])
    directions = [
        recession_direction(without_link(name), columns[cells], mean[cells])
        for columns, mean, cells in zip(orthogonal, problems.mean, used, strict=True)
    ]
    return Geometry(underived=underived, orthogonal=orthogonal, basis=basis, recession=np.stack(directions))


def recession_direction(name: str, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return a direction of w along which some cell's loss falls for ever and none rises, or 0 if there is none.

    Each margin is a linear function of the direction. One that belongs to a mean on the boundary may rise, which
    lowers that cell's loss. The others must stay at 0. The linear programme maximises the sum of the first kind.
    """
    zero = np.zeros((x.shape[1], *mean.shape[1:]))
    if name == "categorical":
        margins, on_boundary = _class_margins(x, mean)
    elif name in COUNT_FAMILIES or name in TRIALS:
        margins = np.where(mean[:, None] == 0, -x, x)
        on_boundary = (mean == 0) | (mean == TRIALS.get(name, np.inf))
    else:
        return zero
    if not on_boundary.any():
        return zero

    may_rise = margins[on_boundary]
    must_stay = margins[~on_boundary]
    found = linprog(
        c=-may_rise.sum(axis=0),
        A_ub=-may_rise,
        b_ub=np.zeros(len(may_rise)),
        A_eq=must_stay,
        b_eq=np.zeros(len(must_stay)),
        bounds=(-1, 1),
    )
    if found.success and found.fun < -_LEAST_RECESSION:
        return found.x.reshape(zero.shape)
    return zero


def _class_margins(x: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each cell and class, return the commonest class's logit less that class's, and whether that one is absent."""
    masses = np.column_stack([mean, 1 - mean.sum(axis=1)])
    # The last class's logit is 0.
    classes = masses.shape[1]
    logits = np.eye(classes, classes - 1)
    margins = []
    for covariates, commonest in zip(x, masses.argmax(axis=1), strict=True):
        margins += [np.kron(covariates, logits[commonest] - logit) for logit in logits]
    return np.array(margins), masses.ravel() < _ABSENT_BELOW


def is_collinear_to_rounding(problems: Problems, basis: np.ndarray, dtype: str) -> np.ndarray:
    """Return the mask of the problems in which widely varying columns happen to be collinear to within rounding.

    The solver may treat those as collinear, so a rival that tells them apart does not count.
    """
    used = problems.p > 0
    x = np.where(used[:, :, None], problems.x, np.nan)
    column_range = np.nanmax(x, axis=1) - np.nanmin(x, axis=1)
    varies_widely = column_range > _WIDE_RANGE_SHARE * np.nanmax(np.abs(x), axis=1)
    root_mean_square = np.sqrt(np.nansum(x**2, axis=1) / x.shape[1])
    sizes = np.where(varies_widely, root_mean_square, 0)
    # An orthogonal column has size 1, and is a sum of terms this large.
    cancellation = np.linalg.norm(sizes[:, :, None] * basis, axis=1).max(axis=1)
    return cancellation * _COLLINEAR_ROUNDINGS * np.finfo(dtype).eps > 1


def any_per_problem(array: np.ndarray) -> np.ndarray:
    """Return the mask of the problems that have an entry other than 0."""
    return np.count_nonzero(array.reshape(len(array), -1), axis=1) > 0
