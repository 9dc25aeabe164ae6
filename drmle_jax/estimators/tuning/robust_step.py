"""The robust fits of F data sets, once the ridge weight is settled.

With the empirical nominal, the penalties act in the robust step itself. With a fitted nominal they shape that fit. The
robust step then keeps a little of the ridge, and the zeros that a 1-norm made. At a radius of 0 it gives that fit back.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.intercept import INTERCEPT_TOLERANCE, best_intercept
from drmle_jax.estimators.model.observations import Subsamples
from drmle_jax.estimators.model.scoring import loss_offsets
from drmle_jax.estimators.settings import Plan
from drmle_jax.estimators.tuning.solver import GridFits, GridSolver, Nominals, empirical_nominals, take_datasets
from drmle_jax.fitting import collapse
from drmle_jax.nominal.pooling import CellMeans
from drmle_jax.status import Status

# Arbitrary: with no ridge at all, the step would send the coefficients of nearly collinear columns far apart.
SHARE_OF_L2_KEPT = 0.05
# Arbitrary: a ridge weight so large that it holds a coefficient at 0.
_PINNING_L2 = 1e12
# Arbitrary: a fold can lack a direction that the whole sample has. This ridge settles it, and changes nothing else.
_TIE_BREAKING_L2 = 1e-9
# Arbitrary: the intercepts of fits that only guide a choice need fewer digits.
_ROUGH_INTERCEPT_TOLERANCE = 1e-5


class StepData(NamedTuple):
    """What differs among the data sets of a robust step. Every array has a leading axis of length F.

    Attributes:
        observed: the data's counts and means.
        nominals: the centres of the ambiguity sets.
        column_l2: the step's own ridge weight on each column, shape (F, 1, D).
        nominal_w: the coefficients of a fitted nominal, shape (F, D, K); or None for the empirical one.
    """

    observed: CellMeans[np.ndarray]
    nominals: Nominals
    column_l2: np.ndarray
    nominal_w: np.ndarray | None


class RobustStep(NamedTuple):
    """The robust problems of F data sets, under a plan and at the ridge weight `l2`. Only the radius is left open."""

    solver: GridSolver
    plan: Plan
    l2: float
    data: StepData

    @staticmethod
    def of(solver: GridSolver, plan: Plan, l2: float, datasets: Subsamples, w: np.ndarray | None) -> "RobustStep":
        """Return the step for some data sets. A fitted nominal needs their penalised fits `w`, shape (F, D, K)."""
        glm = solver.glm
        observed = datasets.cell_means(glm.response.bounds)
        nominals = empirical_nominals(glm, observed, with_baseline=plan.shrink_to_baseline)
        if glm.sample.cell_group is not None and not plan.fitted_nominal:
            baseline = glm.null_predictor(observed) if plan.shrink_to_baseline else None
            nominals = nominals._replace(loss_offset=loss_offsets(glm, datasets, baseline))
        column_l2 = np.full((len(observed.count), 1, glm.x.shape[1]), l2, float)
        if plan.fitted_nominal:
            assert w is not None
            fitted = CellMeans(count=observed.count, mean=glm.response.mean(glm.predictor(w)))
            nominals = Nominals(cells=fitted, baseline=nominals.baseline)
            column_l2 *= SHARE_OF_L2_KEPT
            if solver.l1:
                column_l2[:, 0][zero_slopes(w)] = _PINNING_L2
        nominal_w = w if plan.fitted_nominal else None
        data = StepData(observed=observed, nominals=nominals, column_l2=column_l2, nominal_w=nominal_w)
        return RobustStep(solver=solver, plan=plan, l2=l2, data=data)

    def join(self, other: "RobustStep") -> "RobustStep":
        """Return a step that has this one's data sets and then the other's."""
        data = jax.tree.map(lambda *both: np.concatenate(both), self.data, other.data)
        return RobustStep(solver=self.solver, plan=self.plan, l2=self.l2, data=data)

    def solve(
        self, *, shift: np.ndarray | float, radius: np.ndarray | float, ridge_factor: np.ndarray | float = 1.0
    ) -> GridFits:
        """Return the fits (F, L) at L settings, as the solver leaves them. The ridge weight takes a factor in each."""
        column_l2 = self.data.column_l2 * np.reshape(ridge_factor, (-1, 1))
        has_folds = len(column_l2) > 1
        if has_folds and self.l2 == 0:
            column_l2 = column_l2 + _TIE_BREAKING_L2
        return self.solver.robust_fits(
            self.data.nominals, shift=shift, radius=radius, l2=column_l2, apply_l1=not self.plan.fitted_nominal
        )

    def fit(self, radius: np.ndarray | float) -> GridFits:
        """Return the fits (F, L) at L radii and the plan's shift, as the estimator reports them."""
        fits = self.solve(shift=self.plan.shift, radius=radius)
        if self.data.nominal_w is not None:
            fits = self._true_to_nominal(fits, np.atleast_1d(radius), self.data.nominal_w)
        return self.with_final_intercepts(fits)

    def with_final_intercepts(self, fits: GridFits) -> GridFits:
        """Return the fits with the intercepts that the estimator reports.

        The worst law moves the level too, which nobody wants of a tuned fit to an unshifted population. Such a
        fit gets the intercept that is best for its slopes.
        """
        plan = self.plan
        if plan.radius is None and plan.shift == 0 and plan.shrink_to_baseline and self.solver.glm.has_intercept:
            fits = fits._replace(w=self._with_best_intercepts(fits.w))
        return fits

    def collapse_radius(self, rounds: int) -> float:
        """Return the largest radius found not to collapse the fit of one data set, at the plan's shift."""
        largest_count = self.data.observed.count.max() * self.solver.glm.observations_per_weight
        rho = self._collapse_point(lambda rho: self.solve(shift=self.plan.shift, radius=largest_count * rho), rounds)
        return float(largest_count * rho)

    def collapse_shift(self, rounds: int) -> float:
        """Return the largest shift found not to collapse the fit of one data set, at a radius of 0."""
        return self._collapse_point(lambda shift: self.solve(shift=shift, radius=0), rounds)

    def _collapse_point(self, fits_at: Callable[[np.ndarray], GridFits], rounds: int) -> float:
        """Return the lower end of a bracket around that point; 0 if the fit collapses at once, and inf if never."""
        bracket = np.array([0, np.inf])
        for _ in range(rounds):
            bracket, _ = collapse.narrow_bracket(
                functools.partial(_which_collapse, fits_at, self.solver.lanes_per_tile), bracket
            )
            low, high = bracket
            if low == 0:
                return 0.0
            if high == np.inf:
                return np.inf
        return float(bracket[0])

    def _true_to_nominal(self, fits: GridFits, radii: np.ndarray, nominal_w: np.ndarray) -> GridFits:
        """Return the fits with the nominal's own at a radius of 0, and with its 1-norm's zeros at every radius."""
        is_nominal = (radii == 0) & np.isfinite(fits.value)
        w = fits.w.copy()
        w[:, radii == 0] = nominal_w[:, None]
        if self.solver.l1:
            w.swapaxes(1, 2)[zero_slopes(nominal_w)] = 0
        status = np.where(is_nominal, Status.CONVERGED, fits.status)
        return fits._replace(w=w, status=status, converged=fits.converged | is_nominal)

    def _with_best_intercepts(self, w: np.ndarray) -> np.ndarray:
        glm = self.solver.glm
        observed = self.data.observed
        datasets, radii = w.shape[:2]
        tolerance = INTERCEPT_TOLERANCE if radii == 1 else _ROUGH_INTERCEPT_TOLERANCE
        each_w = w.reshape(datasets * radii, *w.shape[2:]).copy()
        dataset_of_fit = np.repeat(np.arange(datasets), radii)
        for batch in batches(len(each_w), observed.mean[0].size):
            cells = take_datasets(observed, dataset_of_fit[batch])
            each_w[batch, 0] += best_intercept(glm.response, glm.predictor(each_w[batch]), cells, tolerance)
        return each_w.reshape(w.shape)


def zero_slopes(w: np.ndarray) -> np.ndarray:
    """Return whether each column (F, D) is a slope that is 0 for every class."""
    is_zero = np.all(w.reshape(*w.shape[:2], -1) == 0, axis=2)
    is_zero[:, 0] = False
    return is_zero


class _Collapses(NamedTuple):
    collapsed: np.ndarray


def _which_collapse(fits_at: Callable[[np.ndarray], GridFits], lanes: int, radii: np.ndarray) -> _Collapses:
    """Return which of some rising radii collapse the fit. All beyond the first do, so it is sought a tile at a time."""
    first_unknown = 0
    first_collapsed = len(radii)
    while first_unknown < first_collapsed:
        unknown = np.arange(first_unknown, first_collapsed)
        tried = np.unique(unknown[len(unknown) * np.arange(1, lanes + 1) // (lanes + 1)])
        (collapsed,) = fits_at(radii[tried]).collapsed
        first_collapsed = tried[collapsed].min(initial=first_collapsed)
        first_unknown = tried[tried < first_collapsed].max(initial=first_unknown - 1) + 1
    return _Collapses(collapsed=np.arange(len(radii)) >= first_collapsed)
