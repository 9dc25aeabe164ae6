"""The robust generalised linear model."""

from collections.abc import Hashable, Mapping

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from drmle_jax.estimators.base import RobustEstimator
from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inputs.rows import InputRows, Target, number_per_row
from drmle_jax.estimators.interface import SplitsLike, TableLike, ValuesLike, warn_user
from drmle_jax.estimators.model.intercept import null_intercept
from drmle_jax.estimators.model.response import (
    DEFAULT_POWER,
    FAMILIES_WITH_DISPERSION,
    HOW_TO_GIVE_TRIALS,
    LINKS,
    ResponseDistribution,
)
from drmle_jax.families import ScalarFamily
from drmle_jax.nominal.pooling import CellMeans

# Arbitrary: a mean deviance below this, from residuals of about 1e-10, is that of a perfect fit.
_NEGLIGIBLE_DEVIANCE = 1e-20

_FAMILIES_WITH_PARAMETER = {"dispersion": FAMILIES_WITH_DISPERSION, "power": ("tweedie",), "trials": ("binomial",)}


class RobustGLM(RegressorMixin, RobustEstimator):
    """A generalised linear model fitted against the worst law within KL radii of the data (Theorem 3.3).

    The loss is measured from the intercept-only fit, so the model shrinks towards that, and predictions do not
    depend on the units of the columns, of the exposure or of y. Everything is computed in float64.

    Args:
        family: "gaussian", "poisson", "bernoulli", "binomial", "exponential", "gamma", "negative_binomial",
            "tweedie", "inverse_gaussian", or a scalar family from `drmle_jax.families`.
        radius: a in rho_c = a / N_c, which guards against a small sample. "cv" tunes it; beside a tuned ridge it
            is 0 unless a radius clearly helps on held-out rows. "coverage" takes Lemma 4.4's value, which is for
            cells with many rows. 0 with shift 0 is the plain MLE. A tuned fit with no shift ends with the intercept
            that is best for its slopes; a given radius does not.
        shift: eps - eps_min: how far, in KL, the population may move. "cv" tunes it, and needs the `groups` given
            to `fit`. Among rows, it predicts each group from the others. Among groups, it tunes for the worst group's
            deviance on rows held out within the groups.
        nominal: "empirical", "mle" or "ridge" (a cross-validated ridge fit). "auto" is "empirical" if
            shift > 0 or the radius is 0 or "coverage"; "ridge" if the radius is "cv"; and otherwise "mle".
        cv: a number of folds, to which the observations are assigned at random whatever the order of the rows; or
            a splitter or a list of splits, which is used as it is.
        shift_among: whose shares a shift moves: those of the "rows", or those of whole "groups". The second protects
            the group that is fitted worst. It takes the groups as fixed and their rows as independent, so the errors
            are not clustered.
        formula: the right side of a formula, such as "arm * age + bs(weight, df=4)", for interactions, splines and
            other functions of the columns of X. With None, each column is one term.
        reference: the level from which `conf_int`, `summary` and the other tables measure each category, such as
            {"arm": "control"}; by default its first. Predictions and `coef_` do not depend on it.
        weights_are: what `sample_weight` holds. "frequency" makes each row that many independent observations.
            "trials" makes it one proportion or average, and "exposure" one rate. With "survey", only the weights'
            ratios count. None takes the plain reading, and refuses weights that have none.
        corruption: the largest share of the rows that may be arbitrary, in y or in X. `outliers.screen` weighs them
            down, and all else acts on the result. It is not for the Tweedie, inverse Gaussian or a custom family.
        exposure: the name or position of a column of X that multiplies the mean, and is not a feature. It needs
            the log link.
        link: "auto" is log for counts and positive y, logit for proportions, and otherwise canonical. Proportions
            also take "probit", and exponential and gamma "inverse".
        dispersion: s in Var(y) = s mu^power, or in mu + s mu^2 for the negative binomial. None estimates it.
        power: the Tweedie power, between 1 and 2; by default 1.5.
        trials: the binomial's number of trials; by default 1. For a number per row, fit "bernoulli" to the
            proportions, with the trials as weights. A family refuses a dispersion, power or trials that it lacks.
        l1, l2: penalties on the slopes of standardised columns, in units of the information of one row:
            l2 = 0.5 about halves uncorrelated slopes. With None, l2 is tuned if the nominal is "ridge", or if
            it is "auto" and the radius is tuned; otherwise it is 0.
        coverage: the level for radius="coverage".
        fit_intercept: whether to add an intercept. Without one the baseline is the offset alone.
        shrink_to: "zero" gives the paper's own loss, which shrinks the intercept too.
        progress: whether a fit that takes more than two seconds shows a progress bar.

    Attributes:
        coef_, intercept_: one slope for each coded column, and a number. With an intercept and l1 = 0, the levels
            of a category sum to 0.
        coef_names_: the name of each slope. A level's is "column_level", or "column[level]" if two would clash.
        radius_, shift_, l2_, corruption_, dispersion_: the values that the fit used. The dispersion is 1 for a family
            that has none. The standard errors estimate their own, which `summary` prints.
        row_weight_, distrusted_: the trust in each row, from 0 to 1, and whether it is below 0.1. It is 1 without
            `corruption`, and NaN in a row of `sample_weight` 0.
        distance_factor_: a further factor on each row's weight. With `corruption` and a Gaussian y whose spread
            changes with the mean, it is below 1 in rows whose mean is so far out that their y cannot be judged.
        converged_, n_iter_: of the final fit. A fit that did not converge also warns.
        cv_results_, coef_path_, collapse_radius_: the tuning table, the coefficients at each radius tried, and
            the largest radius that keeps a slope; None unless tuned. The table's deviances are means over held-out
            observations, and are not divided by the dispersion. If `fit` found no radius worth trying, the radii are
            tried when one of these is first read, which takes longer than `fit` did.
        nominal_weight_, worst_weight_, nominal_mean_, worst_mean_: each row's probability and mean of y, under
            the nominal and under the least favourable law.
        group_results_: with shift_among="groups", a data frame with each group's `rows`, `share`, `worst_case_share`,
            mean `deviance` in the training rows, and `unshifted_deviance`, which is that of the fit with no shift.
            Otherwise it is None.
        observed_total_, predicted_total_: the weighted sums of y and of its fitted mean, less any
            rows that `corruption` leaves out.
    """

    def __init__(
        self,
        family: str | ScalarFamily = "poisson",
        radius: float | str = "cv",
        shift: float | str = 0.0,
        nominal: str = "auto",
        cv: SplitsLike = 5,
        *,
        shift_among: str = "rows",
        formula: str | None = None,
        reference: Mapping[str, Hashable] | None = None,
        weights_are: str | None = None,
        corruption: float = 0.0,
        exposure: str | int | None = None,
        link: str = "auto",
        dispersion: float | None = None,
        power: float | None = None,
        trials: int | None = None,
        l1: float = 0.0,
        l2: float | None = None,
        coverage: float = 0.95,
        fit_intercept: bool = True,
        shrink_to: str = "baseline",
        progress: bool = True,
    ) -> None:
        self.family = family
        self.radius = radius
        self.shift = shift
        self.nominal = nominal
        self.cv = cv
        self.shift_among = shift_among
        self.formula = formula
        self.reference = reference
        self.weights_are = weights_are
        self.corruption = corruption
        self.exposure = exposure
        self.link = link
        self.dispersion = dispersion
        self.power = power
        self.trials = trials
        self.l1 = l1
        self.l2 = l2
        self.coverage = coverage
        self.fit_intercept = fit_intercept
        self.shrink_to = shrink_to
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags

    def predict(self, X: TableLike, offset: ValuesLike = None) -> np.ndarray:
        """Return the mean of y, shape (N,). After a fit with an offset, give one, or 0 for one unit of exposure."""
        eta = self._predictor(X, offset)
        mean = self._model.response.mean_or_limit(eta)
        if not np.all(np.isfinite(mean)):
            warn_user("Some rows are so far from the training data that the link gives no finite mean.", RuntimeWarning)
        return mean

    def score(self, X: TableLike, y: ValuesLike, sample_weight: ValuesLike = None, offset: ValuesLike = None) -> float:
        """Return D^2 = 1 - deviance / null deviance. The null model has these rows' best intercept and their offset."""
        rows = self._read_new_rows(X, y, sample_weight, offset)
        weights = rows.weights[rows.weights > 0]
        deviance = weights @ self._deviances(rows)
        null_deviance = _null_deviance(self._model.response, rows)
        negligible = _NEGLIGIBLE_DEVIANCE * weights.sum()
        if null_deviance > negligible:
            return float(1 - deviance / null_deviance)
        # As in scikit-learn, a y that the null model fits perfectly scores 1 or 0.
        return 1.0 if deviance <= negligible else 0.0

    def _read_target(self, y: ValuesLike, weights: np.ndarray, model: FittedModel | None) -> Target:
        response = self._stated_response() if model is None else model.response
        if response.has_trials and np.asarray(y).shape[1:] == (2,):
            raise ValueError(f"y has two columns, but must have one. {HOW_TO_GIVE_TRIALS}")
        y = number_per_row("y", y, len(weights))
        response.check(y[weights > 0])
        return Target(y=y, statistic=y, response=response)

    def _stated_response(self) -> ResponseDistribution:
        """Return the distribution that the arguments state. A dispersion that is to be estimated is 1 in it."""
        links = LINKS[self.family] if isinstance(self.family, str) else ("own",)
        if self.link not in ("auto", *links):
            raise ValueError(
                f"link must be 'auto' or one of {links} for the family {self.family}, but is {self.link!r}."
            )
        for name, families in _FAMILIES_WITH_PARAMETER.items():
            if getattr(self, name) is not None and self.family not in families:
                raise ValueError(
                    f"The family {self.family} has no {name} to set. Leave {name}= out, or choose a family that has: "
                    f"{', '.join(families)}."
                )
        link = links[0] if self.link == "auto" else self.link
        if self.exposure is not None and link != "log":
            raise ValueError(f"exposure multiplies the mean, so it needs the log link, but the link is {link!r}.")
        return ResponseDistribution(
            name=self.family,
            link=link,
            dispersion=1.0 if self.dispersion is None else self.dispersion,
            power=DEFAULT_POWER if self.power is None else self.power,
            size=1 if self.trials is None else self.trials,
        )


def _null_deviance(response: ResponseDistribution, rows: InputRows) -> float:
    """Return the weighted deviance of the model that has only an intercept and the offset."""
    used = rows.weights > 0
    y = rows.target.y[used]
    weights = rows.weights[used]
    offset = rows.offset[used]
    intercept = null_intercept(response, offset, CellMeans(count=weights[None], mean=y[None]))
    if not np.isfinite(intercept).all():
        # Every y is on the boundary, so the null model fits perfectly in the limit.
        return 0.0
    return float(weights @ response.deviance(y, intercept + offset))
