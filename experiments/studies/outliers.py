"""Regression with a tenth of the rows corrupted, beside the MLE and the usual resistant fits."""

import warnings
from typing import Any

import jax
import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import HuberRegressor
from tqdm.auto import tqdm

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from experiments.common import robustbase
from experiments.common.outlier_designs import DESIGNS, FAR, FIXED, Design
from experiments.common.study import MARKERS, Finding, Study, panels

OURS, CORRUPTION, WORST_KEPT = "corruption=0.1", 0.1, 3
_SEARCH_SEED, _SCORE_SEED = 1, 2


def _samples(design: Design, n: int, d: int, attacks: list[Any], seed: int, repeats: int) -> list[np.ndarray]:
    drawn = [design.sample(n, d, attack, [seed, n, repeat]) for attack in attacks for repeat in range(repeats)]
    return [np.array(part) for part in zip(*drawn, strict=True)]


def _weighted_mle(design: Design, *fields: Any) -> Any:
    return jax.device_get(dr.sweep(design.family, dr.Nominal(*fields), 0, 0, chunk_size=8, progress=False))


def _fits(method: str, design: Design, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients for each data set, and the statuses of those that are our solver's."""
    if method in (OURS, "MLE"):
        weights = np.ones_like(y)
        if method == OURS:
            found = [dr.outliers.screen(design.family, *rows, CORRUPTION) for rows in zip(x, y, strict=True)]
            y, weights = np.array([each.y for each in found]), np.array([each.weights for each in found])
        fit = _weighted_mle(design, x, weights, y)
        return fit.w, fit.status
    if method == "robustbase":
        return robustbase.fit_each(design.name, x, y)[0], np.zeros(0)
    with warnings.catch_warnings(action="ignore"):
        w = [
            sm.RLM(y, x).fit().params if method == "RLM" else HuberRegressor(fit_intercept=False).fit(x, y).coef_
            for x, y in zip(x, y, strict=True)
        ]
    return np.array(w), np.zeros(0)


def measure(name: str, n: int, d: int, method: str, searches: int, repeats: int) -> tuple[dict[str, float], Any]:
    """A method's mean KL over that of the MLE on the clean rows: on clean data, the worse far attack and the worst."""
    design = DESIGNS[name]

    def ratios(attacks: list[Any], seed: int, repeats: int) -> tuple[np.ndarray, np.ndarray]:
        x, y, clean = _samples(design, n, d, attacks, seed, repeats)
        (w, status), oracle = _fits(method, design, x, y), _weighted_mle(design, x, 1.0 * clean, y).w
        # A peer's fit that failed is left out.
        own, best = (np.nanmean(design.divergence(each).reshape(len(attacks), -1), axis=1) for each in (w, oracle))
        return own / best, status

    # The worst clusters are chosen on data of their own, so that their scores are not flattered by chance.
    worst = np.argsort(-ratios(design.clusters, _SEARCH_SEED, searches)[0])[:WORST_KEPT]
    found, status = ratios([*FIXED, *(design.clusters[k] for k in worst)], _SCORE_SEED, repeats)
    far = [found[FIXED.index(attack)] for attack in _far_attacks(design)]
    return {"clean": ratios([None], _SCORE_SEED, 3 * repeats)[0][0], "far": max(far), "worst": found.max()}, status


def _far_attacks(design: Design) -> tuple[str, ...]:
    """A label that is flipped at random is not far from its mean."""
    return FAR[1:] if design.name == "bernoulli" else FAR


def coverage(name: str, n: int, d: int, attack: str | None, repeats: int) -> float:
    """The share of the true coefficients that `conf_int` covers."""
    design, hits = DESIGNS[name], []
    for x, y, _ in zip(*_samples(design, n, d, [attack], _SCORE_SEED, repeats), strict=True):
        with warnings.catch_warnings(action="ignore"):
            table = RobustGLM(design.name, radius=0, corruption=CORRUPTION).fit(x[:, 1:], y).conf_int()
        hits.append((table["lower"] <= design.truth(d)) & (design.truth(d) <= table["upper"]))
    return float(np.mean(hits))


def run(study: Study) -> None:
    sizes, searches, repeats = (((100, 3), (500, 10)), 3, 100) if study.full else (((100, 3),), 1, 20)
    methods = [OURS, "MLE", "RLM", "HuberRegressor", *["robustbase"] * robustbase.is_installed()]
    runs = [
        (name, n, d, method)
        for n, d in sizes
        for name in DESIGNS
        for method in methods
        if name == "Gaussian" or method not in ("RLM", "HuberRegressor")
    ]
    results = {at: study.resumable(measure)(*at, searches, repeats) for at in tqdm(runs, "outliers", leave=False)}
    table, (figure, axes) = [], panels(len(sizes), height=3.6, sharey=True)
    for (name, n, d, method), (ratios, status) in results.items():
        study.count(status)
        table.append({"design": name, "n": n, "d": d, "method": method} | {k: f"{v:,.2f}" for k, v in ratios.items()})
        place = methods.index(method)
        style = {"color": f"C{place}", "label": method if name == "Gaussian" and n == sizes[0][0] else None}
        axes[sizes.index((n, d))].semilogx(ratios["worst"], list(DESIGNS).index(name), MARKERS[place], **style)
    for (n, d), ax in zip(sizes, axes, strict=True):
        ax.set_yticks(range(len(DESIGNS)), list(DESIGNS))
        ax.set(title=f"n = {n}, d = {d}", xlabel="worst attack's KL / the clean MLE's", xlim=(1, None))
    axes[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3)
    study.findings.append(
        Finding(
            "Regression with corrupted rows",
            "Not in the papers: a regression should resist bad y and bad x, and cost little on clean data.",
            "Mean test KL over that of the MLE on the clean rows, with a tenth of the rows corrupted; "
            f"{repeats} repeats, and {3 * repeats} on clean data"
            + (". " if study.full else ", so ratios are uncertain by 0.1 or more. ")
            + "Far: the worse of gross errors in y and of distant "
            "rows with the opposite slope; for labels, only the second. Worst: of four fixed attacks and each method's "
            f"worst {WORST_KEPT} among 30 to 54 clusters, so a lower bound. robustbase is R's lmrob or glmrob"
            + ("." if robustbase.is_installed() else ", which is not installed here."),
            table,
            study.save(figure, "outliers"),
        )
    )
    if study.full:
        study.findings.append(_coverage(study, sizes, repeats))


def _coverage(study: Study, sizes: Any, repeats: int) -> Finding:
    table = [
        {"design": name, "n": n, "d": d}
        | {
            attack or "clean": f"{study.resumable(coverage)(name, n, d, attack, repeats):.3f}"
            for attack in (None, *_far_attacks(design))
        }
        for n, d in sizes
        for name, design in DESIGNS.items()
    ]
    return Finding(
        "Intervals with corrupted rows",
        "Not in the papers: conf_int should keep its level on clean data and under far attacks.",
        f"The coverage of 95% intervals, over all coefficients and {repeats} repeats.",
        table,
    )
