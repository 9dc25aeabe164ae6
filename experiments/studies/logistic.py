"""The authors' logistic regression table, on installed data or on a folder of CSV files."""

from typing import Any

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common import labelled_data
from experiments.common.baselines import mle_path, one_norm_path, robust_path, two_norm_path
from experiments.common.study import COLOURS, MARKERS, Finding, Study, panels, with_error

FAMILY = dr.families.bernoulli()
RADII = np.logspace(-4, 1, 10)
NOMINAL_PENALTY, SPLITS = 1e-3, 100
METHODS = ("robust", "MLE", "1-norm", "2-norm")


def auc(predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The area under the ROC curve along the last axis. A constant predictor gets exactly 1/2."""
    positives = y.sum(axis=-1)
    ranks = (rankdata(predictor, axis=-1) * y).sum(axis=-1)
    return (ranks - positives * (positives + 1) / 2) / (positives * (y.shape[-1] - positives))


def accuracy(predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The share classified correctly along the last axis. A predictor of 0 is half right."""
    return (1 + np.sign(predictor) * (2 * y - 1)).mean(axis=-1) / 2


def training_nominal(x: np.ndarray, y: np.ndarray) -> dr.Nominal:
    """Each row as a cell of its own."""
    fields: Any = (x, np.ones(y.shape), y)
    return dr.Nominal(*fields)


def fitted_nominal(data: dr.Nominal) -> dr.Nominal:
    """The authors' nominal: a fit with a small 1-norm penalty."""
    w = one_norm_path(FAMILY, data, np.full(len(RADII), NOMINAL_PENALTY)).w[0]
    return data._replace(mean=expit(np.einsum("...cd,...d->...c", data.x, w)))


def measure(features: np.ndarray, y: np.ndarray) -> tuple[dict[Any, np.ndarray], dict[str, np.ndarray]]:
    """Each method's test scores in every split, and its fits' statuses."""
    x, splits = np.column_stack([np.ones(len(y)), features]), []
    for seed in range(SPLITS):
        train, rest = train_test_split(np.arange(len(y)), test_size=0.5, stratify=y, random_state=seed)
        splits.append([train, *train_test_split(rest, test_size=0.5, stratify=y[rest], random_state=seed)])
    train, tune, test = (np.array(rows) for rows in zip(*splits, strict=True))
    data = training_nominal(x[train], y[train])
    paths = {
        "robust": robust_path(FAMILY, fitted_nominal(data), 2 * RADII, RADII),
        "MLE": mle_path(FAMILY, data, RADII),
        "1-norm": one_norm_path(FAMILY, data, RADII),
        "2-norm": two_norm_path(FAMILY, data, RADII),
    }
    scores = {}
    for name, path in paths.items():
        w, converged = path.w, path.converged
        for metric in (auc, accuracy):
            tuning, testing = (metric(np.einsum("snd,gsd->gsn", x[rows], w), y[rows]) for rows in (tune, test))
            scores[name, metric.__name__] = testing[np.where(converged, tuning, -1).argmax(axis=0), np.arange(SPLITS)]
    return scores, {name: path.status for name, path in paths.items()}


def run(study: Study) -> None:
    data = labelled_data.read_folder(study.data) if study.data else labelled_data.installed()
    results = {name: study.resumable(measure)(*rows) for name, rows in tqdm(data.items(), "data sets", leave=False)}
    table, losses = [], {"AUC": [], "% correct": []}
    figure, axes = panels(2, height=1.6 + 0.45 * len(data), sharey=True)
    for place, (name, (scores, statuses)) in enumerate(results.items()):
        counts = study.count(*statuses.values())
        for metric, label, ax in zip(("auc", "accuracy"), ("AUC", "% correct"), axes, strict=True):
            row = {method: with_error(100 * scores[method, metric], 2) for method in METHODS}
            table.append({"data": name, "score": label, **row} | (counts if metric == "auc" else {}))
            gains = {method: 100 * (scores["robust", metric] - scores[method, metric]) for method in METHODS[1:]}
            for k, (method, gain) in enumerate(gains.items()):
                style = {"marker": MARKERS[k], "color": COLOURS[k], "label": None if place else method}
                ax.errorbar(gain.mean(), place + 0.22 * (k - 1), xerr=gain.std() / SPLITS**0.5, **style)
            if better := [method for method, gain in gains.items() if gain.mean() < 0]:
                losses[label].append(f"{' and '.join(better)} on {name}")
            ax.set_xlabel(f"robust minus baseline, points of {label}")
    for ax in axes:
        ax.axvline(0, color="black", linewidth=1)
    axes[0].set_yticks(range(len(data)), list(data), parse_math=False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    study.findings.append(
        Finding(
            "Logistic regression",
            "The robust fit classifies as well as or better than the MLE and its penalised forms.",
            f"The authors' protocol, on {SPLITS} stratified splits: half to train, a quarter to tune, a quarter to "
            "test. Scores are percentages, with one standard error over splits that share their rows. Where the "
            "classes separate there is no MLE, and its last iterate is scored."
            + "".join(
                f" By {label} the robust fit loses to {'; '.join(lost) or 'no baseline'}."
                for label, lost in losses.items()
            ),
            table,
            study.save(figure, "logistic"),
        )
    )
