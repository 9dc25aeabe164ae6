"""The estimators' defaults beside cross-validated ridge regression and the MLE."""

import warnings
from typing import Any

import numpy as np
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
from experiments.common.poisson_design import FAMILY, draw_truth
from experiments.common.study import Finding, Study, panels, ratio_draws

DESIGNS = {
    "the authors'": {},
    "intercept 2": {"intercept": 2},
    "intercept -1": {"intercept": -1},
    "1-norm of slopes 3": {"norm": 3},
    "columns correlated at 0.8": {"correlation": 0.8},
}
RIDGE_WEIGHTS, FOLDS, SHIFT = np.logspace(-3, 2, 20), 5, 0.03


def poisson_ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The ridge fit with the least held-out deviance over five folds."""
    fold = np.arange(len(y)) * FOLDS // len(y)
    train: Any = 1.0 * (fold != np.arange(FOLDS + 1)[:, None])
    rows: Any = (x, train, y)
    w = np.asarray(
        dr.sweep(FAMILY, dr.Nominal(*rows), 0, 0, l2=RIDGE_WEIGHTS[:, None, None] * (np.arange(x.shape[1]) > 0)).w
    )
    natural = w @ x.T
    return w[np.nansum((1 - train) * (np.exp(natural) - y * natural), axis=(1, 2)).argmin(), FOLDS]


def small_poisson(design: str, repeats: int) -> np.ndarray:
    """For each repeat at N = 50: the default's and ridge's scores, and convergence."""
    rows = []
    for repeat in range(repeats):
        rng = np.random.default_rng([6, repeat])
        truth = draw_truth(rng, **DESIGNS[design])
        x, y = truth.sample(rng, 50)
        model = RobustGLM().fit(x[:, 1:], y)
        fits = np.array([np.append(model.intercept_, model.coef_), poisson_ridge(x, y)])
        rows.append([*np.asarray(truth.divergence(fits)), model.converged_])
    return np.array(rows)


def small_logistic(x: np.ndarray, y: np.ndarray, n: int, repeats: int) -> np.ndarray:
    """For each repeat: the default's and ridge's held-out log loss, and convergence."""
    rows = []
    for seed in range(repeats):
        train, test = train_test_split(np.arange(len(y)), train_size=n, stratify=y, random_state=seed)
        ridge = LogisticRegressionCV(Cs=20, scoring="neg_log_loss", max_iter=1000)
        ridge.set_params(l1_ratios=(0,), use_legacy_attributes=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            models: Any = [
                model.fit(x[train], y[train])
                for model in (RobustLogisticRegression(), make_pipeline(StandardScaler(), ridge))
            ]
        rows.append([*(log_loss(y[test], model.predict_proba(x[test])) for model in models), models[0].converged_])
    return np.array(rows)


def hidden_minority(family: str, repeats: int) -> np.ndarray:
    """For each repeat: deviances with a shift and of the MLE, on a half-and-half population and on the original."""
    law, rows = dr.families.poisson() if family == "poisson" else dr.families.bernoulli(), []
    slopes = np.array([0.5, 0.3, -0.3]) * (1 if family == "poisson" else 3)

    def sample(rng: np.random.Generator, n: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(n, 3))
        natural = 0.5 + x @ slopes - 2 * slopes[0] * x[:, 0] * (rng.random(n) < share)
        return x, 1.0 * (rng.poisson(np.exp(natural)) if family == "poisson" else rng.random(n) < expit(natural))

    for repeat in range(repeats):
        rng = np.random.default_rng([7, repeat])
        data = sample(rng, 2000, 0.1)
        models = [model.fit(*data) for model in (RobustGLM(family, shift=SHIFT), RobustGLM(family, radius=0))]
        w = np.array([np.append(model.intercept_, model.coef_) for model in models])
        scores = [
            dr.score(law, w, np.insert(x, 0, 1, axis=1), y)
            for x, y in (sample(rng, 20_000, share) for share in (0.5, 0.1))
        ]
        rows.append([*np.concatenate(scores), models[0].converged_])
    return np.array(rows)


def rare_counts(repeats: int) -> np.ndarray:
    """For each repeat of 20,000 rows with mean 0.06: held-out deviances of the default and the MLE, and totals."""
    slopes, rows = np.array([0.3, -0.2, 0.15, 0.1, 0.05, 0, 0, 0]), []
    for repeat in range(repeats):
        rng = np.random.default_rng([8, repeat])
        x = rng.normal(size=(220_000, len(slopes)))
        y = 1.0 * rng.poisson(0.06 * np.exp(x @ slopes - slopes @ slopes / 2))
        models = [model.fit(x[:20_000], y[:20_000]) for model in (RobustGLM(), RobustGLM(radius=0))]
        deviances = [model.stress_curve(x[20_000:], y[20_000:], shifts=[0])["deviance"][0] for model in models]
        rows.append([*deviances, models[0].predicted_total_ / models[0].observed_total_, models[0].converged_])
    return np.array(rows)


def _ratio(study: Study, rows: np.ndarray, column: int = 0) -> tuple[float, float]:
    """The ratio of two columns' means, and its standard error."""
    draws = ratio_draws(rows[:, column], rows[:, column + 1])
    study.count_flags(rows[: 0 if column else None, -1] == 1)
    return draws.mean(), draws.std(ddof=1) / np.sqrt(len(draws))


def run(study: Study) -> None:
    size, kept = 2 if study.full else 1, study.resumable
    data = labelled_data.read_folder(study.data) if study.data else labelled_data.installed()
    cases: list[Any] = [(f"Poisson, {design}", small_poisson, (design, 200 * size)) for design in DESIGNS]
    cases += [
        (f"{name}, {n} rows", small_logistic, (x, y, n, 10 * size))
        for name, (x, y) in data.items()
        for n in (50, 200)
        if len(y) >= n + 50
    ]
    ratios = {
        name: _ratio(study, kept(measure)(*args)) for name, measure, args in tqdm(cases, "small samples", leave=False)
    }
    figure, (ax,) = panels(height=1.2 + 0.27 * len(ratios))
    values, errors = np.transpose(list(ratios.values()))
    ax.errorbar(values, range(len(ratios)), xerr=errors, fmt="o")
    ax.set_yticks(range(len(ratios)), list(ratios), parse_math=False)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xlabel="default's loss / ridge's", ylim=(len(ratios), -1))
    losses = [name for name, (ratio, _) in ratios.items() if ratio > 1]
    study.findings.append(
        Finding(
            "The estimators' default in small samples",
            "Not in the paper: the default should be no worse than cross-validated ridge regression.",
            f"Mean loss over ridge's, with one standard error: the true KL at N = 50 over {200 * size} Poisson "
            f"problems, and held-out log loss over {10 * size} splits. It loses on: {'; '.join(losses) or 'none'}.",
            [{"problem": name, "default / ridge": "{:.3f} ± {:.3f}".format(*ratio)} for name, ratio in ratios.items()],
            study.save(figure, "defaults"),
        )
    )

    table = []
    for family in ("poisson", "bernoulli"):
        rows = kept(hidden_minority)(family, 4 * size)
        for population, column in (("half-and-half", 0), ("unshifted", 2)):
            table.append(
                {
                    "measure": f"{family}, shift {SHIFT}: deviance / MLE's, {population}",
                    "value": "{:.3f} ± {:.3f}".format(*_ratio(study, rows, column)),
                }
            )
    rows = kept(rare_counts)(2 * size)
    table.append(
        {"measure": "rare counts: default's deviance / MLE's", "value": "{:.5f} ± {:.5f}".format(*_ratio(study, rows))}
    )
    table.append({"measure": "rare counts: largest error in the total", "value": f"{np.abs(rows[:, 2] - 1).max():.2%}"})
    study.findings.append(
        Finding(
            "The estimators under a shift, and on rare counts",
            "Not in the paper: a shift should protect against a changed population, and the default should keep a "
            "weak signal.",
            "In the shifted design a hidden tenth of 2,000 rows has one slope reversed. The rare counts are 20,000 "
            "rows with mean 0.06. Errors are one standard error.",
            table,
        )
    )
