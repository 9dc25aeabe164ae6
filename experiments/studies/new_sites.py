"""Test whether `shift="cv"` finds a shift when groups differ, and none when they do not. Neither paper does this.

Each comparison fits `RobustGLM` to some groups, with the shift chosen and with none, and scores both on a new group.
The groups are simulated sites, which differ or are alike, and the firms or periods of Grunfeld's investment data.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.datasets.grunfeld as grunfeld

from drmle_jax.estimators import RobustGLM
from experiments.common.study import Finding, Row, Study, is_clearly_positive, ratio_draws, with_error
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Arbitrary: two large sites, and three small ones that hold a tenth of the rows.
SIZES = np.array([900, 900, 70, 70, 70])
IS_MINORITY = np.array([False, False, True, True, True])
# Arbitrary: the new rows come equally from five sites like those.
_NEW_SIZES = np.full(len(SIZES), 800)
# Arbitrary: the true model, the seed and the numbers of repeats.
_INTERCEPT = 0.5
_SLOPES = np.array([0.5, 0.3, -0.3])
_SEED = 15
REPEATS = 5
FULL_REPEATS = 40
# Derived: Grunfeld's data begin in this year.
_FIRST_YEAR = 1935
# Arbitrary: this cuts their 20 years into five periods.
_YEARS_PER_PERIOD = 4

_DIFFERENT_SITES = "five sites that differ"


class Grouped(NamedTuple):
    """Rows of features and responses, with each row's group."""

    x: np.ndarray
    y: np.ndarray
    group: np.ndarray

    def where(self, mask: np.ndarray) -> "Grouped":
        """Return the rows at which the mask is true."""
        return Grouped(x=self.x[mask], y=self.y[mask], group=self.group[mask])


class ShiftTrial(NamedTuple):
    """The deviance on new rows with the chosen shift and with none, that shift, and whether both fits converged."""

    tuned_deviance: float
    unshifted_deviance: float
    shift: float
    converged: bool


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    simulate = study.resumable(simulated)
    trials = {
        _DIFFERENT_SITES: [simulate(differ=True, repeat=repeat) for repeat in range(repeats)],
        "five sites that are alike": [simulate(differ=False, repeat=repeat) for repeat in range(repeats)],
        "Grunfeld's investment, a new period": study.resumable(investment)("period"),
        "Grunfeld's investment, a new firm": study.resumable(investment)("firm"),
    }
    study.count_flags([trial.converged for same_data in trials.values() for trial in same_data])
    other_ratios = [_ratio(same_data) for name, same_data in trials.items() if name != _DIFFERENT_SITES]
    finding = Finding(
        source=Source(paper=Paper.OURS, statement="Shift among rows"),
        title="tuning it for a new site",
        claim="Leaving out one group at a time finds a shift that helps where a minority of the groups differs, and "
        "does no harm elsewhere.",
        measured=f"Poisson regression on five sites, over {repeats} repeats. Where they differ, three small sites with "
        "a tenth of the rows have one slope reversed. Grunfeld's data are 11 firms over five periods of four years, "
        "with log investment on log value and log capital; each group in turn is new. Errors are one standard error.",
        verdict=Verdict.of(
            [_passes(name, same_data) for name, same_data in trials.items()],
            summary=f"The deviance over that with no shift is {with_error(_ratio(trials[_DIFFERENT_SITES]))} where the "
            f"sites differ, and elsewhere at most {with_error(max(other_ratios, key=np.mean))}.",
            rule="the 95% interval of that ratio lies below 1 where the sites differ, and not above 1 elsewhere",
        ),
        table=[_row(name, same_data) for name, same_data in trials.items()],
    )
    study.findings.append(finding)


def draw_sites(rng: np.random.Generator, sizes: np.ndarray, differ: bool) -> Grouped:
    """Draw counts at five sites. If the sites differ, the first slope is reversed in the minority."""
    site = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(site), len(_SLOPES)))
    eta = _INTERCEPT + x @ _SLOPES
    if differ:
        minority = IS_MINORITY[site]
        eta[minority] -= 2 * _SLOPES[0] * x[minority, 0]
    return Grouped(x=x, y=rng.poisson(np.exp(eta)), group=site)


def simulated(differ: bool, repeat: int) -> ShiftTrial:
    """Fit to five simulated sites, and score on new rows that are like any of the five with equal chance."""
    rng = np.random.default_rng([_SEED, repeat])
    seen = draw_sites(rng, SIZES, differ)
    new = draw_sites(rng, _NEW_SIZES, differ)
    return _compare("poisson", seen, new)


def investment(by: str) -> list[ShiftTrial]:
    """Hold out each "firm" or each "period" of Grunfeld's data in turn, and fit to the others."""
    frame = pd.DataFrame(grunfeld.load_pandas().data)
    group = frame["firm"] if by == "firm" else (frame["year"] - _FIRST_YEAR) // _YEARS_PER_PERIOD
    data = Grouped(
        x=np.log(frame[["value", "capital"]].to_numpy()), y=np.log(frame["invest"].to_numpy()), group=np.asarray(group)
    )
    return [
        _compare("gaussian", seen=data.where(data.group != label), new=data.where(data.group == label))
        for label in np.unique(data.group)
    ]


def _compare(family: str, seen: Grouped, new: Grouped) -> ShiftTrial:
    tuned = RobustGLM(family, shift="cv").fit(seen.x, seen.y, groups=seen.group)
    unshifted = RobustGLM(family, shift=0).fit(seen.x, seen.y, groups=seen.group)
    return ShiftTrial(
        tuned_deviance=_mean_deviance(tuned, new),
        unshifted_deviance=_mean_deviance(unshifted, new),
        shift=tuned.shift_,
        converged=tuned.converged_ and unshifted.converged_,
    )


def _mean_deviance(model: RobustGLM, new: Grouped) -> float:
    (deviance,) = model.stress_curve(new.x, new.y, shifts=[0])["deviance"]
    return deviance


def _ratio(trials: list[ShiftTrial]) -> np.ndarray:
    return ratio_draws([trial.tuned_deviance for trial in trials], [trial.unshifted_deviance for trial in trials])


def _passes(name: str, trials: list[ShiftTrial]) -> bool:
    if name == _DIFFERENT_SITES:
        return is_clearly_positive(1 - _ratio(trials))
    return not is_clearly_positive(_ratio(trials) - 1)


def _row(name: str, trials: list[ShiftTrial]) -> Row:
    shifts = np.array([trial.shift for trial in trials])
    return {
        "data": name,
        "deviance / that at shift 0": marked(with_error(_ratio(trials)), _passes(name, trials)),
        "a shift was chosen": f"{np.count_nonzero(shifts > 0)} of {len(shifts)}",
        "median shift": float(np.median(shifts)),
    }
