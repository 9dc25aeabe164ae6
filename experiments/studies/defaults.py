"""Test the estimators' defaults against cross-validated ridge regression and the MLE. Neither paper does this.

Each comparison repeats a pair of fits, and reports the ratio of their mean losses:

1. The default against ridge, in small samples of simulated counts and of real labels. It is also set against its own
   ridge fit, which has the same tuning and no radius. That tells the tuning's gain from the radius's.
2. A fit with a shift against the MLE, when a hidden minority of the rows has one slope reversed.
3. The default against the MLE, on many rare counts with a weak signal.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm.auto import tqdm

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from experiments.common import labelled_data
from experiments.common.arrays import numpy_nominal, with_intercept
from experiments.common.figures import panels
from experiments.common.poisson_design import FAMILY, draw_truth
from experiments.common.study import (
    Finding,
    Row,
    Study,
    Table,
    is_clearly_positive,
    ratio_draws,
    standard_error,
    with_error,
)
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Arbitrary: the variations of the first paper's Poisson population, as keywords of `draw_truth`.
DESIGNS: dict[str, dict[str, float]] = {
    "the authors'": {},
    "intercept 2": {"intercept": 2},
    "intercept -1": {"intercept": -1},
    "1-norm of slopes 3": {"norm": 3},
    "columns correlated at 0.8": {"correlation": 0.8},
}
# Arbitrary: the repeats of each comparison. A full run makes this many times more.
POISSON_REPEATS = 200
LOGISTIC_REPEATS = 10
MINORITY_REPEATS = 4
RARE_REPEATS = 2
_FULL_FACTOR = 2

# Arbitrary: the small samples, and the ridge fits to them.
_POISSON_SEED = 6
_POISSON_ROWS = 50
_LOGISTIC_ROWS = (50, 200)
_LEAST_TEST_ROWS = 50
_RIDGE_WEIGHTS = np.logspace(-3, 2, 20)
_FOLDS = 5

# Arbitrary: the design with a hidden minority. Labels carry less information than counts, so their slopes are steeper.
SHIFT = 0.03
_MINORITY_SEED = 7
_MINORITY_INTERCEPT = 0.5
_MINORITY_SLOPES = np.array([0.5, 0.3, -0.3])
_STEEPER_FOR_LABELS = 3
_MINORITY_SHARE = 0.1
_MINORITY_ROWS = 2000
_MINORITY_TEST_ROWS = 20_000

# Arbitrary: the design with rare counts.
_RARE_SEED = 8
_RARE_MEAN = 0.06
_RARE_SLOPES = np.array([0.3, -0.2, 0.15, 0.1, 0.05, 0, 0, 0])
_RARE_ROWS = 20_000
_RARE_TEST_ROWS = 200_000


class RidgeTrial(NamedTuple):
    """The losses of the default, of ridge and of our own ridge fit; and the default's radius and convergence."""

    default: float
    ridge: float
    own_ridge: float
    radius: float
    converged: bool


class MinorityTrial(NamedTuple):
    """The deviances of the fit with a shift and of the MLE, and whether the first converged.

    They are measured on a population in which the minority has grown to half, and on the original one.
    """

    shifted_on_half: float
    mle_on_half: float
    shifted_on_original: float
    mle_on_original: float
    converged: bool


class RareTrial(NamedTuple):
    """The held-out deviances of the default and of the MLE, and the default's predicted total over the observed one."""

    default: float
    mle: float
    total_ratio: float
    converged: bool


def run(study: Study) -> None:
    factor = _FULL_FACTOR if study.full else 1
    study.findings.append(_small_samples(study, factor * POISSON_REPEATS, factor * LOGISTIC_REPEATS))
    study.findings.append(_shift_and_rare_counts(study, factor * MINORITY_REPEATS, factor * RARE_REPEATS))


def _small_samples(study: Study, poisson_repeats: int, logistic_repeats: int) -> Finding:
    problems: dict[str, Callable[[], list[RidgeTrial]]] = {}
    for design in DESIGNS:
        problems[f"Poisson, {design}"] = functools.partial(study.resumable(small_poisson), design, poisson_repeats)
    for name, (x, y) in labelled_data.load(study.data).items():
        for n in _LOGISTIC_ROWS:
            if len(y) >= n + _LEAST_TEST_ROWS:
                measure = functools.partial(study.resumable(small_logistic), x, y, n, logistic_repeats)
                problems[f"{name}, {n} rows"] = measure

    ratios: dict[str, np.ndarray] = {}
    passes = []
    table: Table = []
    for name, measure in tqdm(problems.items(), "small samples", leave=False):
        default, ridge, own_ridge, radii, converged = zip(*measure(), strict=True)
        study.count_flags(converged)
        ratios[name] = ratio_draws(default, ridge)
        over_own_ridge = ratio_draws(default, own_ridge)
        passes += [_is_no_worse(ratios[name]), _is_no_worse(over_own_ridge)]
        row: Row = {
            "problem": name,
            "default / ridge": marked(with_error(ratios[name]), _is_no_worse(ratios[name])),
            "default / its own ridge fit": marked(with_error(over_own_ridge), _is_no_worse(over_own_ridge)),
            "a radius was taken": f"{np.count_nonzero(radii)} of {len(radii)}",
        }
        table.append(row)

    least, *_, greatest = sorted(ratios.values(), key=np.mean)
    return Finding(
        source=Source(paper=Paper.OURS, statement="Estimators"),
        title="the default in small samples",
        claim="The default is no worse than cross-validated ridge regression, nor than its own ridge fit.",
        measured=f"Mean loss over ridge's, with one standard error: the true KL at N = {_POISSON_ROWS} over "
        f"{poisson_repeats} Poisson problems, and held-out log loss over {logistic_repeats} splits.",
        verdict=Verdict.of(
            passes,
            summary=f"Its loss is {with_error(least)} to {with_error(greatest)} of ridge's, and "
            f"{np.median([draws.mean() for draws in ratios.values()]):.3f} at the median.",
            rule="on one problem, the 95% interval of its loss over one rival's does not lie above 1",
        ),
        table=table,
        figure=study.save(_plot_ratios(ratios), "defaults"),
    )


def _is_no_worse(ratio: np.ndarray) -> bool:
    return not is_clearly_positive(ratio - 1)


def small_poisson(design: str, repeats: int) -> list[RidgeTrial]:
    """Return a trial on a new population and sample for each repeat."""
    return [poisson_trial(design, repeat) for repeat in range(repeats)]


def poisson_trial(design: str, repeat: int) -> RidgeTrial:
    """Score the three fits by their true KL divergence."""
    rng = np.random.default_rng([_POISSON_SEED, repeat])
    truth = draw_truth(rng, **DESIGNS[design])
    x, y = truth.sample(rng, _POISSON_ROWS)
    model = RobustGLM().fit(x[:, 1:], y)
    own_ridge = RobustGLM(radius=0, nominal="ridge").fit(x[:, 1:], y)
    w = np.array([_coefficients(model), poisson_ridge(x, y), _coefficients(own_ridge)])
    losses = np.asarray(truth.divergence(w))
    return RidgeTrial(
        default=losses[0], ridge=losses[1], own_ridge=losses[2], radius=model.radius_, converged=model.converged_
    )


def poisson_ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the ridge fit whose weight has the least held-out deviance over the folds."""
    # There is one data set without each fold, and then the whole sample.
    fold_of_row = np.arange(len(y)) * _FOLDS // len(y)
    held_out = fold_of_row == np.arange(_FOLDS + 1)[:, None]
    nominal = numpy_nominal(x=x, p=np.where(held_out, 0.0, 1.0), mean=y)
    is_slope = np.arange(x.shape[1]) > 0
    l2 = np.where(is_slope, _RIDGE_WEIGHTS[:, None, None], 0)
    w = np.asarray(dr.sweep(FAMILY, nominal, eps=0, rho=0, l2=l2).w)

    natural = w @ x.T
    held_out_loss = np.nansum(np.where(held_out, np.exp(natural) - y * natural, 0), axis=(1, 2))
    return w[held_out_loss.argmin(), _FOLDS]


def small_logistic(x: np.ndarray, y: np.ndarray, n: int, repeats: int) -> list[RidgeTrial]:
    """Return a trial on a new split for each repeat."""
    return [logistic_trial(x, y, n, seed) for seed in range(repeats)]


def logistic_trial(x: np.ndarray, y: np.ndarray, n: int, seed: int) -> RidgeTrial:
    """Make the three fits to n of the rows, and score them by their log loss on the rest."""
    train, test = train_test_split(np.arange(len(y)), train_size=n, stratify=y, random_state=seed)
    search = LogisticRegressionCV(Cs=20, scoring="neg_log_loss", max_iter=1000)
    search.set_params(l1_ratios=(0,), use_legacy_attributes=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        default = RobustLogisticRegression().fit(x[train], y[train])
        own_ridge = RobustLogisticRegression(radius=0, nominal="ridge").fit(x[train], y[train])
        ridge = make_pipeline(StandardScaler(), search).fit(x[train], y[train])
    return RidgeTrial(
        default=log_loss(y[test], default.predict_proba(x[test])),
        ridge=log_loss(y[test], ridge.predict_proba(x[test])),
        own_ridge=log_loss(y[test], own_ridge.predict_proba(x[test])),
        radius=default.radius_,
        converged=default.converged_,
    )


def _plot_ratios(ratios: dict[str, np.ndarray]) -> Figure:
    figure, (ax,) = panels(height=1.2 + 0.27 * len(ratios))
    means = [draws.mean() for draws in ratios.values()]
    errors = [standard_error(draws) for draws in ratios.values()]
    ax.errorbar(means, range(len(ratios)), xerr=errors, fmt="o")
    ax.set_yticks(range(len(ratios)), list(ratios), parse_math=False)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xlabel="default's loss / ridge's", ylim=(len(ratios), -1))
    return figure


def _shift_and_rare_counts(study: Study, minority_repeats: int, rare_repeats: int) -> Finding:
    values = {}
    passes = []
    on_half = []
    for family in ("poisson", "bernoulli"):
        trials = study.resumable(hidden_minority)(family, minority_repeats)
        shifted_on_half, mle_on_half, shifted_on_original, mle_on_original, converged = zip(*trials, strict=True)
        study.count_flags(converged)
        measure = f"{family}, shift {SHIFT}: deviance / MLE's"
        ratio = ratio_draws(shifted_on_half, mle_on_half)
        passes.append(is_clearly_positive(1 - ratio))
        on_half.append(with_error(ratio))
        values[f"{measure}, half-and-half"] = marked(with_error(ratio), passes[-1])
        values[f"{measure}, unshifted"] = with_error(ratio_draws(shifted_on_original, mle_on_original))

    default, mle, total_ratios, converged = zip(*study.resumable(rare_counts)(rare_repeats), strict=True)
    study.count_flags(converged)
    on_rare_counts = ratio_draws(default, mle)
    passes.append(_is_no_worse(on_rare_counts))
    values["rare counts: default's deviance / MLE's"] = marked(with_error(on_rare_counts, digits=5), passes[-1])
    values["rare counts: largest error in the total"] = f"{np.abs(np.array(total_ratios) - 1).max():.2%}"

    table: Table = [{"measure": measure, "value": value} for measure, value in values.items()]
    return Finding(
        source=Source(paper=Paper.OURS, statement="Estimators"),
        title="a hidden minority, and rare counts",
        claim="A shift among rows protects against a hidden minority that grows, and the default keeps a weak signal.",
        measured=f"In the shifted design a hidden tenth of {_MINORITY_ROWS:,} rows has one slope reversed. The rare "
        f"counts are {_RARE_ROWS:,} rows with mean {_RARE_MEAN}. Errors are one standard error.",
        verdict=Verdict.of(
            passes,
            summary=f"The deviance over the MLE's is {' and '.join(on_half)} once the minority is half, and "
            f"{with_error(on_rare_counts, digits=4)} on rare counts.",
            rule="the 95% interval of that ratio lies below 1 for a grown minority, and not above 1 for rare counts",
        ),
        table=table,
    )


def hidden_minority(family: str, repeats: int) -> list[MinorityTrial]:
    """Fit with a shift and by maximum likelihood, for the family "poisson" or "bernoulli", and score both."""
    law = dr.families.poisson() if family == "poisson" else dr.families.bernoulli()

    def deviances(w: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        x, y = _draw_with_minority(family, _MINORITY_TEST_ROWS, share, rng)
        return np.asarray(dr.score(law, w, with_intercept(x), y))

    trials = []
    for repeat in range(repeats):
        rng = np.random.default_rng([_MINORITY_SEED, repeat])
        x, y = _draw_with_minority(family, _MINORITY_ROWS, _MINORITY_SHARE, rng)
        shifted = RobustGLM(family, shift=SHIFT).fit(x, y)
        mle = RobustGLM(family, radius=0).fit(x, y)
        w = np.array([_coefficients(shifted), _coefficients(mle)])
        shifted_on_half, mle_on_half = deviances(w, 0.5, rng)
        shifted_on_original, mle_on_original = deviances(w, _MINORITY_SHARE, rng)
        trial = MinorityTrial(
            shifted_on_half=shifted_on_half,
            mle_on_half=mle_on_half,
            shifted_on_original=shifted_on_original,
            mle_on_original=mle_on_original,
            converged=shifted.converged_,
        )
        trials.append(trial)
    return trials


def _draw_with_minority(family: str, n: int, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw x and y, with the first slope reversed in a random `share` of the rows."""
    slopes = _MINORITY_SLOPES if family == "poisson" else _STEEPER_FOR_LABELS * _MINORITY_SLOPES
    x = rng.normal(size=(n, len(slopes)))
    minority = rng.random(n) < share
    natural = _MINORITY_INTERCEPT + x @ slopes
    natural[minority] -= 2 * slopes[0] * x[minority, 0]
    y = rng.poisson(np.exp(natural)) if family == "poisson" else rng.random(n) < expit(natural)
    return x, y.astype(float)


def rare_counts(repeats: int) -> list[RareTrial]:
    """Fit the default and the MLE to the first rows of each sample, and score them on the rest."""
    trials = []
    for repeat in range(repeats):
        rng = np.random.default_rng([_RARE_SEED, repeat])
        x = rng.normal(size=(_RARE_ROWS + _RARE_TEST_ROWS, len(_RARE_SLOPES)))
        # This lognormal factor has a mean of 1.
        relative_risk = np.exp(x @ _RARE_SLOPES - _RARE_SLOPES @ _RARE_SLOPES / 2)
        y = rng.poisson(_RARE_MEAN * relative_risk).astype(float)
        x_train, x_test = np.split(x, [_RARE_ROWS])
        y_train, y_test = np.split(y, [_RARE_ROWS])

        default = RobustGLM().fit(x_train, y_train)
        mle = RobustGLM(radius=0).fit(x_train, y_train)
        (default_deviance,) = default.stress_curve(x_test, y_test, shifts=[0])["deviance"]
        (mle_deviance,) = mle.stress_curve(x_test, y_test, shifts=[0])["deviance"]
        total_ratio = float(default.predicted_total_ / default.observed_total_)
        trials.append(
            RareTrial(default=default_deviance, mle=mle_deviance, total_ratio=total_ratio, converged=default.converged_)
        )
    return trials


def _coefficients(model: RobustGLM) -> np.ndarray:
    return np.append(model.intercept_, model.coef_)
