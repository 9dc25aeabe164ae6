"""The coding in which coefficients are reported: each level less its reference level, as in R's treatment contrasts.

The fit keeps every level's indicator, so that its penalty favours none. Leaving out the references' columns gives the
same model of the data, with coefficients that the data determine.
"""

from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.footprint import check_table_memory
from drmle_jax.estimators.inputs.columns import Coding
from drmle_jax.estimators.inputs.standardising import StandardisedDesign, standardise
from drmle_jax.estimators.model.observations import Sample

# Arbitrary: a sum that moves by less than this share of its terms is still, up to the rounding of float32 columns.
_NEGLIGIBLE_MOVE = 1e-6


class ReferenceDesign(NamedTuple):
    """A sample's standardised design without the references, and what it says of the user's 1 + d coefficients.

    Attributes:
        x: the cells' design, shape (C, D). Column 0 is the intercept, or zeros.
        to_user: the map from coefficients on x to the user's, shape (1 + d, D).
        is_fixed: which coefficients are 0 by definition: the references, and an intercept that is left out.
        identified: which ones are fixed, or determined by the data.
        relations: column j is a change in the coefficients that moves no cell's predictor, shape (1 + d, 1 + d). That
            of a reference raises it by 1. That of any other identified coefficient is 0.
        peak: the largest absolute value in each of the user's columns, or 1 if it is all zeros.
    """

    x: np.ndarray
    to_user: np.ndarray
    is_fixed: np.ndarray
    identified: np.ndarray
    relations: np.ndarray
    peak: np.ndarray

    def from_references(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the same model, shape (1 + d, K), with 0 for each reference."""
        return coefficients - self.relations[:, self.is_fixed] @ coefficients[self.is_fixed]

    def identifies(self, weights: np.ndarray) -> np.ndarray:
        """Return whether the data determine each weighted sum of the coefficients, for weights (..., 1 + d).

        They do if no relation among collinear columns moves it, even if they determine none of its terms.
        """
        is_open = ~self.identified
        moves = np.abs(weights @ self.relations[:, is_open]) / self.peak[is_open]
        size = np.abs(weights) @ (1 / self.peak)
        is_unmoved = np.all(moves <= _NEGLIGIBLE_MOVE * size[..., None], axis=-1)
        return is_unmoved | ~weights[..., is_open].any(axis=-1)


def reference_design(model: FittedModel, sample: Sample) -> ReferenceDesign:
    """Return the design of a sample in the model's reference coding.

    Raises:
        ValueError: if the sample identifies no slope, or memory cannot hold a table of so many coefficients.
    """
    coding = model.coding
    is_fixed = np.append(not coding.has_intercept, coding.is_reference)
    # Only a design with an intercept shows which columns sum to a constant.
    design = _standardise_without(sample, is_fixed, fit_intercept=True)
    dummies = _reference_dummies(coding, design, is_fixed)
    if dummies or not coding.has_intercept:
        is_fixed[dummies] = True
        design = _standardise_without(sample, is_fixed, fit_intercept=coding.has_intercept)

    places = _places_in_design(is_fixed)
    to_user = np.zeros((len(is_fixed), design.x.shape[1]))
    to_user[places] = design.to_user
    identified = np.ones(len(is_fixed), bool)
    identified[places] = _identified_without_centring(design)
    identified |= is_fixed
    _require_a_slope(sample, design, identified[places[1:]])
    check_table_memory(model)

    peak = np.append(1, np.maximum(-sample.x.min(axis=0), sample.x.max(axis=0)))
    peak[peak == 0] = 1
    return ReferenceDesign(
        x=design.x,
        to_user=to_user,
        is_fixed=is_fixed,
        identified=identified,
        relations=_relations(sample, design.x, to_user, is_fixed | ~identified),
        peak=peak,
    )


def _standardise_without(sample: Sample, is_fixed: np.ndarray, *, fit_intercept: bool) -> StandardisedDesign:
    x = sample.x[:, ~is_fixed[1:]] if is_fixed[1:].any() else sample.x
    return standardise(sample._replace(x=x), fit_intercept=fit_intercept)


def _places_in_design(is_fixed: np.ndarray) -> np.ndarray:
    """Return the places among 1 + d of the coefficients that a design without the references has."""
    return np.append(0, 1 + np.flatnonzero(~is_fixed[1:]))


def _reference_dummies(coding: Coding, design: StandardisedDesign, is_fixed: np.ndarray) -> list[int]:
    """Return the place of the first in each set of the user's own columns that sum to a constant, as dummies do.

    A category's indicators get no reference here. If they sum to a constant beside an intercept, the sample lacks their
    reference level, and no other may stand in for it.
    """
    stands_alone = {1 + columns[0] for columns in coding.terms.values() if len(columns) == 1}
    places = _places_in_design(is_fixed)
    sets = [places[level_set.members] for level_set in design.level_sets]
    firsts = [int(members[0]) for members in sets if stands_alone.issuperset(members)]
    # With no intercept, one set takes its place and keeps all its levels: a category if there is one, or the first.
    first_is_whole = not coding.has_intercept and len(firsts) == len(sets)
    return firsts[1:] if first_is_whole else firsts


def _identified_without_centring(design: StandardisedDesign) -> np.ndarray:
    """Return which of a design's coefficients the data determine, with no convention for its level sets."""
    identified = design.identified.copy()
    for level_set in design.level_sets:
        identified[level_set.members] = False
        identified[0] = False
    return identified


def _require_a_slope(sample: Sample, design: StandardisedDesign, slopes_identified: np.ndarray) -> None:
    if len(slopes_identified) and not slopes_identified.any():
        raise ValueError(
            f"No slope is identified: the {len(slopes_identified)} coded columns span only {design.x.shape[1] - 1} "
            f"directions in {len(sample.x)} distinct rows. Select or merge columns."
        )


def _relations(sample: Sample, x: np.ndarray, to_user: np.ndarray, is_redundant: np.ndarray) -> np.ndarray:
    """Return `ReferenceDesign.relations`: each redundant column, less its least-squares fit by the design x."""
    redundant = np.flatnonzero(is_redundant)
    count = sample.observations.cell_count
    columns = sample.x[:, is_redundant[1:]]
    if is_redundant[0]:
        columns = np.column_stack([x[:, 0], columns])
    # The columns of x are uncorrelated, so least squares is one product.
    squared_lengths = np.einsum("c,cd,cd->d", count, x, x)
    fitted = x.T @ (count[:, None] * columns) / np.where(squared_lengths > 0, squared_lengths, 1)[:, None]

    relations = np.zeros((len(to_user), len(to_user)))
    relations[:, redundant] = -to_user @ fitted
    relations[redundant, redundant] += 1
    return relations
