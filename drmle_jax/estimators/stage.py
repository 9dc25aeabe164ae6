"""The robust step, once the ridge weight is settled."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from drmle_jax.estimators.engine import HELD, Centres, Engine
from drmle_jax.estimators.information import in_batches
from drmle_jax.estimators.intercept import best_intercept
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.subset import Subset
from drmle_jax.fitting import collapse

# With no ridge at all, the step would send the coefficients of nearly collinear columns far apart.
_KEPT_RIDGE_SHARE = 0.05
_TIE_BREAK = 1e-9


class Stage(NamedTuple):
    """F data sets, the nominals made of them, and the ridge weights (F, 1, D) of the robust step."""

    engine: Engine
    plan: Plan
    data: Centres
    nominal: Centres
    l2: np.ndarray

    @staticmethod
    def of(engine: Engine, plan: Plan, data: Centres, w: np.ndarray) -> "Stage":
        """The stage for empirical nominals whose penalised fits are `w` (F, D, K).

        With a fitted nominal the penalties shape that fit, and the robust step keeps the zeros that a 1-norm made.
        With the empirical one they act in the robust step itself.
        """
        data = data if plan.baseline else data._replace(baseline=None)
        l2 = np.full((len(w), 1, w.shape[1]), plan.l2, float)
        if not plan.fitted_nominal:
            return Stage(engine, plan, data, data, l2)
        l2 *= _KEPT_RIDGE_SHARE * (plan.radius != 0)
        if engine.l1:
            l2[..., 1:][(w[:, 1:] == 0).reshape(len(w), 1, w.shape[1] - 1, -1).all(axis=3)] = HELD
        return Stage(engine, plan, data, data._replace(mean=engine.response.mean(engine.eta(w))), l2)

    def join(self, other: "Stage") -> "Stage":
        """Both stages' data sets, to be solved in one sweep."""
        return Stage(self.engine, self.plan, *jax.tree.map(lambda *both: np.concatenate(both), self[2:], other[2:]))

    def for_tuning(self) -> "Stage":
        """For one data set: the stage that fits a `Subset`, if the nominal is fitted and its cells are many."""
        if not self.plan.fitted_nominal:
            return self
        subset = Subset.of(self.engine.table.x, self.nominal.count[0], self.nominal.mean[0])
        return self._replace(engine=dataclasses.replace(self.engine, subset=subset)) if subset else self

    def fits(self, radius: Any) -> Any:
        """The robust fits (F, L) at L radii.

        The worst law moves the level too, which nobody wants of a tuned fit to an unshifted population. Such a
        fit gets the intercept that is best for its slopes.
        """
        engine, plan = self.engine, self.plan
        fits = self.solve(plan.shift, radius)
        w = np.where((self.l2 >= HELD).reshape(self.l2.shape + (1,) * (fits.w.ndim - 3)), 0, fits.w)
        if plan.radius is None and not plan.shift and plan.baseline and engine.table.x[0, 0]:
            flat, lanes = w.reshape(-1, *w.shape[2:]), w.shape[1]
            for part in in_batches(len(flat), self.data.mean[0].size * w[0, 0, 0].size):
                own = np.arange(len(flat))[part] // lanes
                data = self.data.count[own], self.data.mean[own]
                # Fits that only guide a choice need fewer digits.
                flat[part, 0] += best_intercept(
                    engine.response, engine.eta(flat[part]), *data, 1e-11 if lanes == 1 else 1e-5
                )
            w = flat.reshape(w.shape)
        return fits._replace(w=w)

    def collapse_point(self, which: str, rounds: int) -> float:
        """The largest "radius" or "shift" found not to collapse the fit, with the other as planned."""
        size, ends = self.data.count.max() if which == "radius" else 1, np.array([0, np.inf])

        def fits_at(grid: np.ndarray) -> Any:
            return self.solve(self.plan.shift, size * grid) if which == "radius" else self.solve(grid, 0)

        for _ in range(rounds):
            ends = collapse.narrow(fits_at, ends)[0]
            if ends[0] == 0 or ends[1] == np.inf:
                return np.inf if ends[0] else 0.0
        return float(size * ends[0])

    def solve(self, shift: Any, radius: Any) -> Any:
        """The fits (F, L) at L settings, as the solver leaves them."""
        # A fold can lack a direction that the whole sample has.
        l2 = self.l2 + _TIE_BREAK * (len(self.l2) > 1 and not self.plan.l2)
        return self.engine.solve(self.nominal, shift, radius, l2, penalised=not self.plan.fitted_nominal)
