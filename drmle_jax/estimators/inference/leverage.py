"""Each unit's part of the information, in coordinates in which the whole information is the identity.

Unit u has the part H_u = R_u' R_u, whose eigenvalues are its leverages. The roots R_u are made a batch at a time from
those of the cells, so memory follows the cells, and not the rows times the coefficients. P is K D.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from drmle_jax.estimators.inference.refit import Refit
from drmle_jax.estimators.model.information import batches, fisher_information

# Arbitrary: a leverage above this is 1, up to rounding.
FULL_LEVERAGE = 1 - 1e-7


class WhiteDesign(NamedTuple):
    """The cells of a fit, in those coordinates.

    Attributes:
        whitener: the map from them to the fit's coefficients, (P, P). Times its transpose, it is the inverse
            information.
        x: the fit's own design, shape (C, D).
        root: the root of the information in one observation of each cell, shape (C, K, P).
    """

    whitener: np.ndarray
    x: np.ndarray
    root: np.ndarray

    @property
    def leverage(self) -> np.ndarray:
        """The sum of the leverages of one observation in each cell, shape (C,)."""
        return np.einsum("ckp,ckp->c", self.root, self.root)

    def cell_batches(self) -> list[slice]:
        """Return slices of the cells, by which no second array of the roots' size is needed."""
        return batches(len(self.root), self.root[0].size)

    def derivatives(self, cells: slice) -> np.ndarray:
        """Return the derivative of the predictor in a batch of cells, shape (B, K, P)."""
        by_class = self.whitener.reshape(-1, self.x.shape[1], len(self.whitener))
        return np.einsum("cd,kdp->ckp", self.x[cells], by_class, optimize=True)

    def information(self, count: np.ndarray) -> np.ndarray:
        """Return the information (P, P) in `count` (C,) observations of each cell."""
        coefficients = len(self.whitener)
        information = np.zeros((coefficients, coefficients))
        for cells in self.cell_batches():
            weighted = count[cells, None, None] * self.root[cells]
            information += weighted.reshape(-1, coefficients).T @ self.root[cells].reshape(-1, coefficients)
        return information


def whiten(fit: Refit) -> WhiteDesign:
    """Return the fit's cells in the coordinates in which its information is the identity."""
    x = fit.glm.x
    dim = fit.moments.mean.shape[1]
    (information,) = fisher_information(x, fit.glm.cells.count, fit.moments)
    whitener = np.linalg.inv(np.linalg.cholesky(information)).T
    design = WhiteDesign(whitener=whitener, x=x, root=np.empty((len(x), dim, len(whitener))))
    for cells in design.cell_batches():
        values, vectors = np.linalg.eigh(fit.moments.information[cells])
        root_on_predictor = (vectors * np.sqrt(values.clip(0))[:, None, :]).swapaxes(1, 2)
        design.root[cells] = root_on_predictor @ design.derivatives(cells)
    return design


def unit_roots(design: WhiteDesign, weight: sparse.csr_array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices (B,) and the roots (B, r, P) of batches of units, given their `weight` in the cells, (U, C).

    The units of a batch lie in equally many cells.
    """
    _, dim, coefficients = design.root.shape
    cells_of_unit = np.diff(weight.indptr)
    for cells in np.unique(cells_of_unit):
        alike = np.flatnonzero(cells_of_unit == cells)
        for batch in batches(len(alike), int(cells) * dim * coefficients):
            units = alike[batch]
            stored = weight.indptr[units, None] + np.arange(cells)
            roots = design.root[weight.indices[stored]]
            roots *= np.sqrt(weight.data[stored])[..., None, None]
            yield units, roots.reshape(len(units), -1, coefficients)
