"""The degrees of freedom of an estimated variance, by Satterthwaite's method, for one contrast or for several at once.

Let a_u be the share of a contrast's variance that is estimated from the residual of unit u, and let the rest come from
a dispersion that has n degrees of freedom. Then

    1 / dof = sum_u a_u^2 + (1 - (sum_u a_u)^2) / n.

For q contrasts the shares are matrices A_u, and the first term becomes

    1 / m = sum_u (tr A_u^2 + (tr A_u)^2) / (q (q + 1)).

For groups, Wald's statistic then has about the law of Hotelling's T^2 with m degrees of freedom (Tipton and
Pustejovsky, 2015). For rows, whose variances are moderated, that law leaves the test little power. They get the
law of Johansen (1980), which extends Welch's analysis of variance.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from drmle_jax.estimators.inference.leverage import WhiteDesign, unit_roots
from drmle_jax.estimators.model.information import batches

# Arbitrary: up to this many units, each one's share is counted.
_MOST_UNITS_IN_FULL = 4096
# Derived: all units of less leverage than this add less than this to 1 / dof, and so 0.12% to a 95% interval.
_NEGLIGIBLE_LEVERAGE = 1e-3
# Arbitrary: a covariance with no noise that matters gets this much, so that nothing is divided by 0.
_LEAST_SPREAD = 1e-12


class VarianceShares(NamedTuple):
    """What a covariance was estimated from. Contrasts are in the coordinates of `design`.

    Attributes:
        design: the cells.
        weight: with the cells' information, this gives the A_u of the U units that matter; shape (U, C).
        total, own: the sum of all shares, and of those that the units' own residuals estimate; shape (P, P).
        pooled_dof: the degrees of freedom of the dispersion, which estimates the rest. It is infinite if that is known.
        of_groups: whether the units are groups, which lose one degree of freedom to the fit. For rows, `weight` already
            allows for what each one loses.
        most_dof: the most that any contrast can have.
    """

    design: WhiteDesign
    weight: sparse.csr_array
    total: np.ndarray
    own: np.ndarray
    pooled_dof: float
    of_groups: bool
    most_dof: float

    def dof(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of each of the contrasts (M, P). None may be all zeros."""
        contrasts = contrasts / np.sqrt(quadratic_forms(self.total, contrasts))[:, None]
        coefficients = contrasts.shape[1]
        squared_shares = np.zeros(len(contrasts))
        for _, roots in unit_roots(self.design, self.weight):
            if coefficients < min(roots.shape[1], len(contrasts)):
                # A triangular factor is a root of the same matrix, with fewer rows.
                roots = np.asarray(np.linalg.qr(roots, mode="r"))
            for batch in batches(len(contrasts), roots[..., 0].size):
                shares = np.sum(_project(roots, contrasts[batch]) ** 2, axis=1)
                squared_shares[batch] += np.sum(shares**2, axis=0)
        with np.errstate(divide="ignore"):
            own_dof = np.maximum(1 / squared_shares - int(self.of_groups), 1)
        return self._with_pooled(own_dof, quadratic_forms(self.own, contrasts))

    def f_law(self, contrasts: np.ndarray) -> tuple[float, float]:
        """Return s and dof, for which s Wald / q has the law F(q, dof). The q contrasts must be independent.

        Both are NaN if the units are too few to estimate a covariance of that size.
        """
        rank = len(contrasts)
        if rank == 1:
            return 1.0, self.dof(contrasts).item()
        contrasts = np.linalg.solve(np.linalg.cholesky(contrasts @ self.total @ contrasts.T), contrasts)
        spread = _LEAST_SPREAD
        for _, roots in unit_roots(self.design, self.weight):
            projected = _project(roots, contrasts)
            if projected.shape[1] > rank:
                projected = projected.swapaxes(1, 2)
            shares = projected @ projected.swapaxes(1, 2)
            spread += np.sum(shares**2) + np.sum(np.trace(shares, axis1=1, axis2=2) ** 2)
        scale, own_dof = _hotelling_law(rank, spread) if self.of_groups else _johansen_law(rank, spread)
        if own_dof <= 0:
            return np.nan, np.nan
        own_share = quadratic_forms(self.own, contrasts).mean()
        return scale, float(self._with_pooled(own_dof, own_share))

    def _with_pooled(self, own_dof: np.ndarray | float, own_share: np.ndarray | float) -> np.ndarray:
        pooled_part = np.maximum(1 - np.square(own_share), 0) / self.pooled_dof
        with np.errstate(divide="ignore"):
            return np.minimum(1 / (1 / own_dof + pooled_part), self.most_dof)


def units_that_matter(design: WhiteDesign, weight: sparse.csr_array, total: np.ndarray) -> sparse.csr_array:
    """Return the rows of `weight` (U, C), less those with a negligible share of `total` if the units are many."""
    if np.diff(weight.indptr).size <= _MOST_UNITS_IN_FULL:
        return weight
    inverse = np.linalg.inv(total)
    by_batch = [quadratic_forms(inverse, design.root[cells]).sum(axis=1) for cells in design.cell_batches()]
    leverage = np.concatenate(by_batch)
    return weight[weight @ leverage > _NEGLIGIBLE_LEVERAGE]


def quadratic_forms(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return v' matrix v for each of the vectors (..., P)."""
    flat = vectors.reshape(-1, len(matrix))
    return np.einsum("mp,mp->m", flat @ matrix, flat).reshape(vectors.shape[:-1])


def _hotelling_law(rank: int, spread: float) -> tuple[float, float]:
    """Return the scale and the degrees of freedom of the F law, where `spread` is sum_u tr A_u^2 + (tr A_u)^2."""
    wishart_dof = max(rank * (rank + 1) / spread - 1, 1)
    dof = wishart_dof - rank + 1
    return dof / wishart_dof, dof


def _johansen_law(rank: int, spread: float) -> tuple[float, float]:
    """Return the same by Johansen's approximation."""
    dof = 2 * rank * (rank + 2) / (3 * spread)
    return 1 / (1 + spread * (rank - 1) / (rank * (rank + 2))), dof


def _project(roots: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Return each of the roots (B, r, P) times the contrasts (M, P), shape (B, r, M)."""
    units, rows, coefficients = roots.shape
    return (roots.reshape(-1, coefficients) @ contrasts.T).reshape(units, rows, -1)
