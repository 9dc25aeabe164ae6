"""Test whether a regression with `corruption=0.1` resists bad y and bad x, and costs little on clean data.

Neither paper does this. A method's score is its mean KL divergence from the truth, over that of the MLE on the clean
rows. For each design, with a tenth of the rows corrupted, and for ours, the MLE and the usual resistant fits:

1. Search a grid of clusters of bad rows for those that hurt the method most.
2. On new samples, score it under those clusters, under four fixed attacks, and on clean data.
3. In a full run, also measure the coverage of our intervals.

The last part, on good rows that are not normal, is in `irregular_slopes`.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm
from matplotlib.figure import Figure
from sklearn.linear_model import HuberRegressor
from tqdm.auto import tqdm

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from drmle_jax.families import Family
from experiments.common import robustbase
from experiments.common.arrays import numpy_nominal
from experiments.common.figures import MARKERS, panels
from experiments.common.outlier_designs import DESIGNS, FIXED_ATTACKS, SKEWED, Attack, AttackedSample
from experiments.common.study import Finding, Row, Study, Table, ratio_draws, with_error
from experiments.common.verdicts import Paper, Source, Verdict, coverage_error, marked, reaches_level
from experiments.studies.irregular_slopes import irregular_slopes

ATTACKED_DESIGNS = DESIGNS | {"skewed": SKEWED}


class _Plan(NamedTuple):
    """What a run measures.

    Attributes:
        families: the designs of other families are left out, since each family has its own programs to compile.
        shapes: the pairs of n and d of the attacked designs.
        search_repeats, repeats: the samples for each attack, in the search and in the scoring.
    """

    families: tuple[str, ...]
    shapes: tuple[tuple[int, int], ...]
    search_repeats: int
    repeats: int


# Arbitrary: the sizes of a default run and of a full one. Clean data get this many times the repeats of an attack.
PLAN = _Plan(families=("gaussian",), shapes=((100, 3),), search_repeats=1, repeats=20)
FULL_PLAN = _Plan(
    families=("gaussian", "poisson", "bernoulli", "gamma"), shapes=((100, 3), (500, 10)), search_repeats=3, repeats=100
)
_CLEAN_REPEATS_FACTOR = 3
# Arbitrary: the share of bad rows that our fit allows for, and the number of clusters that the search keeps.
CORRUPTION = 0.1
WORST_KEPT = 3
# Arbitrary: the clusters are chosen on samples of their own, so that chance does not inflate their scores.
# No constant of the method was tuned on these seeds.
_SEARCH_SEED = 26_001
_SCORE_SEED = 26_002
# Arbitrary: on clean data, our mean divergence may be this many times the MLE's.
_MOST_CLEAN_RATIO = 1.25
# Derived: the default level of `conf_int`.
_LEVEL = 0.95

SOURCE = Source(paper=Paper.OURS, statement="Corrupted rows")
OURS = f"corruption={CORRUPTION}"
_GAUSSIAN_ONLY = ("RLM", "HuberRegressor")


class _Case(NamedTuple):
    design: str
    n: int
    d: int
    method: str


class _Fits(NamedTuple):
    """The coefficients for each sample, and the statuses if the solver was ours. A peer's statuses are empty."""

    w: np.ndarray
    status: np.ndarray


class LossRatios(NamedTuple):
    """A method's score on clean data, under the worse far attack and under the worst attack found.

    Each is given by its `ratio_draws`. `status` holds the statuses of the method's fits under attack.
    """

    clean: np.ndarray
    far: np.ndarray
    worst: np.ndarray
    status: np.ndarray


def run(study: Study) -> None:
    plan = FULL_PLAN if study.full else PLAN
    methods = [OURS, "MLE", *_GAUSSIAN_ONLY]
    if robustbase.is_installed():
        methods.append("robustbase")
    cases = [
        _Case(design=design, n=n, d=d, method=method)
        for n, d in plan.shapes
        for design in _attacked_designs(plan)
        for method in methods
        if ATTACKED_DESIGNS[design].name == "gaussian" or method not in _GAUSSIAN_ONLY
    ]
    results: dict[_Case, LossRatios] = {}
    for case in tqdm(cases, "outliers", leave=False):
        results[case] = study.resumable(measure)(case, plan.search_repeats, plan.repeats)
        study.count(results[case].status)

    study.findings.append(_losses(study, plan, methods, results))
    if study.full:
        study.findings.append(_interval_coverage(study, plan))
    study.findings.append(irregular_slopes(study, SOURCE, plan.families, _CLEAN_REPEATS_FACTOR * plan.repeats))


def _attacked_designs(plan: _Plan) -> list[str]:
    return [name for name, design in ATTACKED_DESIGNS.items() if design.name in plan.families]


def measure(case: _Case, search_repeats: int, repeats: int) -> LossRatios:
    """Find the clusters that hurt a method most, and then score it."""
    design = ATTACKED_DESIGNS[case.design]
    search_ratios, _ = _loss_ratios(case, design.clusters, _SEARCH_SEED, search_repeats)
    from_worst = np.argsort([-draws.mean() for draws in search_ratios])
    worst_clusters = [design.clusters[k] for k in from_worst[:WORST_KEPT]]

    ratios, status = _loss_ratios(case, [*FIXED_ATTACKS, *worst_clusters], _SCORE_SEED, repeats)
    far = max((ratios[FIXED_ATTACKS.index(attack)] for attack in design.far_attacks), key=np.mean)
    (clean,), _ = _loss_ratios(case, [None], _SCORE_SEED, _CLEAN_REPEATS_FACTOR * repeats)
    return LossRatios(clean=clean, far=far, worst=max(ratios, key=np.mean), status=status)


def _loss_ratios(
    case: _Case, attacks: Sequence[Attack], seed: int, repeats: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the draws of the method's score under each attack, and the statuses of its fits."""
    name, n, d, method = case
    samples = [sample for attack in attacks for sample in _draw(name, n, d, attack, seed, repeats)]
    fits = _fit_each(method, name, samples)
    divergences = ATTACKED_DESIGNS[name].divergence(fits.w).reshape(len(attacks), repeats)
    ratios = []
    for attack, of_method in zip(attacks, divergences, strict=True):
        of_oracle = _oracle_divergences(name, n, d, attack, seed, repeats)
        # A peer's fit that failed is NaN, and is left out.
        was_fitted = ~np.isnan(of_method + of_oracle)
        ratios.append(ratio_draws(of_method[was_fitted], of_oracle[was_fitted]))
    return ratios, fits.status


@functools.cache
def _oracle_divergences(name: str, n: int, d: int, attack: Attack, seed: int, repeats: int) -> np.ndarray:
    """Return the divergence of the MLE on the clean rows of each sample, which all methods share."""
    design = ATTACKED_DESIGNS[name]
    x, y, clean = _stack(_draw(name, n, d, attack, seed, repeats))
    return design.divergence(_weighted_mle(design.family, x, y, weights=clean.astype(float)).w)


def _draw(name: str, n: int, d: int, attack: Attack, seed: int, repeats: int) -> list[AttackedSample]:
    return [ATTACKED_DESIGNS[name].sample(n, d, attack, seed=[seed, n, repeat]) for repeat in range(repeats)]


def _stack(samples: list[AttackedSample]) -> AttackedSample:
    return AttackedSample._make(np.array(field) for field in zip(*samples, strict=True))


def _fit_each(method: str, name: str, samples: list[AttackedSample]) -> _Fits:
    design = ATTACKED_DESIGNS[name]
    x, y, _ = _stack(samples)
    if method == OURS:
        screened = [dr.outliers.screen(design.family, *sample, CORRUPTION) for sample in zip(x, y, strict=True)]
        screened_y = np.array([sample.y for sample in screened])
        weights = np.array([sample.weights for sample in screened])
        return _weighted_mle(design.family, x, screened_y, weights)
    if method == "MLE":
        return _weighted_mle(design.family, x, y, weights=np.ones_like(y))
    if method == "robustbase":
        w = robustbase.fit_each(design.name, x, y).w
    else:
        w = np.array([_fit_gaussian_peer(method, *sample) for sample in zip(x, y, strict=True)])
    return _Fits(w=w, status=np.zeros(0))


def _weighted_mle(family: Family, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> _Fits:
    """Fit the samples one by one, which compiles in half the time of a sweep."""
    nominals = [numpy_nominal(x=x[index], p=weights[index], mean=y[index]) for index in range(len(x))]
    fits = [dr.solve(family, nominal, eps=0, rho=0) for nominal in nominals]
    return _Fits(w=np.array([fit.w for fit in fits]), status=np.array([fit.status for fit in fits]))


def _fit_gaussian_peer(method: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        if method == "RLM":
            return sm.RLM(y, x).fit().params
        return HuberRegressor(fit_intercept=False).fit(x, y).coef_


def _losses(study: Study, plan: _Plan, methods: list[str], results: dict[_Case, LossRatios]) -> Finding:
    ours = {case: ratios for case, ratios in results.items() if case.method == OURS}
    costs_little = {case: ratios.clean.mean() <= _MOST_CLEAN_RATIO for case, ratios in ours.items()}
    resists_best = {case: _has_least_worst(case, results) for case in ours}
    table: Table = [
        {
            **case._asdict(),
            "clean": marked(with_error(ratios.clean, digits=2), costs_little.get(case, True)),
            "far": with_error(ratios.far, digits=2),
            "worst": marked(with_error(ratios.worst, digits=1), resists_best.get(case, True)),
        }
        for case, ratios in results.items()
    ]
    worst = max((ratios.worst for ratios in ours.values()), key=np.mean)
    clean = max((ratios.clean for ratios in ours.values()), key=np.mean)
    absence = "" if "robustbase" in methods else ", which is not installed here"
    return Finding(
        source=SOURCE,
        title="resisting attacks",
        claim="With corruption=0.1, a regression resists bad y and bad x, and costs little on clean data.",
        verdict=Verdict.of(
            [costs_little[case] and resists_best[case] for case in ours],
            summary=f"Our error over that of the MLE on the clean rows is at most {with_error(clean, digits=2)} on "
            f"clean data, and {with_error(worst, digits=1)} under the worst attack found.",
            rule=f"in one design, that ratio is at most {_MOST_CLEAN_RATIO} on clean data, and under the worst attack "
            "is below every other method's",
        ),
        measured="Mean test KL over that of the MLE on the clean rows, with a tenth of the rows corrupted; "
        f"{plan.repeats} repeats, and {_CLEAN_REPEATS_FACTOR * plan.repeats} on clean data, with one standard error. "
        "Far: the worse of gross errors in y and of distant rows with the opposite slope; for labels, only the second. "
        f"Worst: of four fixed attacks and each method's worst {WORST_KEPT} among 30 to 72 clusters, so a lower bound. "
        "The skewed design is fitted as Gaussian, so its MLE is least squares, and its KL the squared error. "
        f"robustbase is R's lmrob or glmrob{absence}.",
        table=table,
        figure=study.save(_plot_worst(plan, methods, results), "outliers"),
    )


def _has_least_worst(case: _Case, results: dict[_Case, LossRatios]) -> bool:
    """Return whether no method on the case's design and shape has a lower score under its worst attack."""
    rivals = [ratios for other, ratios in results.items() if other._replace(method=case.method) == case]
    return all(results[case].worst.mean() <= ratios.worst.mean() for ratios in rivals)


def _plot_worst(plan: _Plan, methods: list[str], results: dict[_Case, LossRatios]) -> Figure:
    figure, axes = panels(len(plan.shapes), height=3.6, sharey=True)
    designs = _attacked_designs(plan)
    for case, ratios in results.items():
        panel = plan.shapes.index((case.n, case.d))
        k = methods.index(case.method)
        # Every method is fitted to the Gaussian design, so its first panel gives the legend.
        label = case.method if case.design == "Gaussian" and panel == 0 else None
        axes[panel].semilogx(ratios.worst.mean(), designs.index(case.design), MARKERS[k], color=f"C{k}", label=label)
    for (n, d), ax in zip(plan.shapes, axes, strict=True):
        ax.set_yticks(range(len(designs)), designs)
        ax.set(title=f"n = {n}, d = {d}", xlabel="worst attack's KL / the clean MLE's", xlim=(1, None))
    axes[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _interval_coverage(study: Study, plan: _Plan) -> Finding:
    covered = {
        (name, n, d, attack): study.resumable(coverage)(name, n, d, attack, plan.repeats)
        for n, d in plan.shapes
        for name, design in ATTACKED_DESIGNS.items()
        for attack in (None, *design.far_attacks)
    }
    passes = {key: reaches_level(share, _LEVEL, plan.repeats, len(covered)) for key, share in covered.items()}
    rows: dict[tuple[str, int, int], Row] = {}
    for key, share in covered.items():
        name, n, d, attack = key
        row = rows.setdefault((name, n, d), {"design": name, "n": n, "d": d})
        row[str(attack or "clean")] = marked(f"{share:.3f}", passes[key])
    return Finding(
        source=SOURCE,
        title="intervals",
        claim="conf_int keeps its level on clean data and under far attacks.",
        measured=f"The coverage of 95% intervals, over all coefficients and {plan.repeats} repeats.",
        verdict=Verdict.of(
            list(passes.values()),
            summary=f"The coverage is from {min(covered.values()):.3f} to {max(covered.values()):.3f}, with a standard "
            f"error of at most {coverage_error(min(covered.values()), plan.repeats):.3f}.",
            rule=f"in one design and attack, the coverage reaches {_LEVEL}, up to chance",
        ),
        table=list(rows.values()),
    )


def coverage(name: str, n: int, d: int, attack: Attack, repeats: int) -> float:
    """Return the share of the true coefficients that `conf_int` covers in the named design."""
    design = ATTACKED_DESIGNS[name]
    truth = design.truth(d)
    hits = []
    for sample in _draw(name, n, d, attack, _SCORE_SEED, repeats):
        with warnings.catch_warnings(action="ignore"):
            model = RobustGLM(design.name, radius=0, corruption=CORRUPTION, progress=False)
            intervals = model.fit(sample.x[:, 1:], sample.y).conf_int()
        hits.append((intervals["lower"] <= truth) & (truth <= intervals["upper"]))
    return float(np.mean(hits))
