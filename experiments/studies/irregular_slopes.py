"""The last part of the `outliers` study: designs whose good rows are tied, exact, unequally spread, skewed or few.

For our fit, `lmrob` and least squares, it measures the share of the good rows that is distrusted, the bias of the slope
and the coverage of its interval.
"""

from typing import NamedTuple

import numpy as np

from experiments.common import robustbase, slope_fits
from experiments.common.irregular_designs import IRREGULAR_DESIGNS
from experiments.common.study import Finding, Row, Study, standard_error, with_error
from experiments.common.verdicts import Source, Verdict, chance_limit, marked, reaches_level

# Arbitrary: no constant of the method was tuned on this seed.
_SEED = 26_003
# Arbitrary: an interval covers if it misses by less than this share of the slope, as an exact fit's may by rounding.
_ROUNDING = 1e-9
# Arbitrary: the bias of the slope that is allowed, and the coverage that a 95% interval must reach.
_MOST_BIAS = 0.03
_LEAST_COVERAGE = 0.9

_OURS = "ours"
_METHODS = {_OURS: slope_fits.fit_ours, "lmrob": slope_fits.fit_lmrob, "least squares": slope_fits.fit_least_squares}


class SlopeTrials(NamedTuple):
    """A method's results on the samples of one design.

    Attributes:
        ratio: the slope over the true one, in each sample for which there was an estimate.
        covers: whether each sample's interval holds the true slope.
        distrusted: the share of the good rows that was distrusted, over all samples.
    """

    ratio: np.ndarray
    covers: np.ndarray
    distrusted: float


def irregular_slopes(study: Study, source: Source, families: tuple[str, ...], repeats: int) -> Finding:
    """Fit that many samples of each design that has one of the families."""
    methods = [method for method in _METHODS if method != "lmrob" or robustbase.is_installed()]
    names = [name for name, design in IRREGULAR_DESIGNS.items() if design.family in families]
    trials = {(name, method): study.resumable(measure)(name, method, repeats) for name in names for method in methods}
    ours = [trials[name, _OURS] for name in names]
    most_biased = max((found.ratio for found in ours), key=lambda ratio: abs(ratio.mean() - 1))
    least_covering = min((found.covers for found in ours), key=np.mean)
    return Finding(
        source=source,
        title="good rows that are not normal",
        claim="Ties, skew, unequal spread and small samples are not taken for corruption.",
        measured=f"Means over {repeats} samples, with standard errors. The ratings have 10 bad rows in 500, the exact "
        "fits 2 in 30, and the others none. Least squares is told which they are. The coverage is that of the slope's "
        "95% interval, and a missing interval is a miss. The peers are marked by the same rule as ours.",
        verdict=Verdict.of(
            [_is_unbiased(found, len(names)) and _covers(found, len(names)) for found in ours],
            summary=f"At worst, our slope is {with_error(most_biased)} of the true one, and its interval covers "
            f"{with_error(least_covering, digits=2)}.",
            rule=f"in one design, the slope is within {_MOST_BIAS:.0%} of the true one, and the coverage reaches "
            f"{_LEAST_COVERAGE}, both up to chance",
        ),
        table=[
            {"design": name, "method": method} | _row(found, len(names)) for (name, method), found in trials.items()
        ],
    )


def measure(name: str, method: str, repeats: int) -> SlopeTrials:
    """Return how well a method finds the slope of an irregular design, and how many good rows it distrusts."""
    design = IRREGULAR_DESIGNS[name]
    samples = [design.draw(np.random.default_rng([_SEED, repeat])) for repeat in range(repeats)]
    fits = _METHODS[method](design, samples)
    estimate, lower, upper, distrusted = (np.array(field) for field in zip(*fits, strict=True))
    is_good = np.array([sample.clean for sample in samples])
    return SlopeTrials(
        ratio=estimate[np.isfinite(estimate)] / design.slope,
        covers=(lower / design.slope <= 1 + _ROUNDING) & (upper / design.slope >= 1 - _ROUNDING),
        distrusted=float(distrusted[is_good].mean()),
    )


def _is_unbiased(found: SlopeTrials, cases: int) -> bool:
    return bool(abs(found.ratio.mean() - 1) <= _MOST_BIAS + chance_limit(cases) * standard_error(found.ratio))


def _covers(found: SlopeTrials, cases: int) -> bool:
    return reaches_level(found.covers.mean(), _LEAST_COVERAGE, len(found.covers), cases)


def _row(found: SlopeTrials, cases: int) -> Row:
    return {
        "good rows distrusted": f"{found.distrusted:.2%}",
        "slope / truth": marked(with_error(found.ratio), _is_unbiased(found, cases)),
        "its RMS error": f"{np.sqrt(np.mean((found.ratio - 1) ** 2)):.3f}",
        "coverage": marked(with_error(found.covers, digits=2), _covers(found, cases)),
        "no estimate": len(found.covers) - len(found.ratio),
    }
