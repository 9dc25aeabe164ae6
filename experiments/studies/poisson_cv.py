"""The Poisson study with honest cross-validation beside the authors' tuning, and with other intercepts."""

from typing import Any

import jax
import numpy as np
from matplotlib.ticker import LogLocator
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.baselines import Path, mle_path, one_norm_path, two_norm_path
from experiments.common.poisson_design import CELLS, FAMILY, RADII, draw_truth, paper_grid
from experiments.common.study import MARKERS, Finding, Study, panels, ratio_draws, with_error

INTERCEPTS, SIZES, FOLDS, BATCH = (-1, 0, 2), (50, 100, 500), 5, 10
BASELINES = ("MLE", "1-norm", "2-norm")


@jax.jit
def _nominals(x: Any, y: Any, weights: Any) -> tuple[dr.Nominal, dr.Nominal]:
    def both(x: Any, y: Any, weights: Any) -> tuple[dr.Nominal, dr.Nominal]:
        return tuple(
            build(FAMILY, x, y, weights=weights, cells=CELLS) for build in (dr.empirical_nominal, dr.mle_nominal)
        )  # pyright: ignore

    return jax.vmap(both)(x, y, weights)


@jax.jit
def _held_out(w: Any, x: Any, y: Any, weights: Any) -> Any:
    return jax.vmap(lambda w, x, y, weights: dr.score(FAMILY, w, x, y, weights=weights), (1, 0, 0, 0), 1)(
        w, x, y, weights
    )


def measure(intercept: float, n: int, batch: int) -> tuple[dict[Any, np.ndarray], np.ndarray]:
    """The true scores of a batch of repeats for each method and tuning, and the fits' statuses."""
    truth, rng = draw_truth(np.random.default_rng(2020), intercept), np.random.default_rng([n, batch])
    samples = [truth.sample(rng, n) for _ in range(BATCH)]
    # Each sample comes FOLDS + 1 times: once without each fold, and once whole. Padding gives all N one shape.
    x, y = (
        np.repeat([part[np.arange(max(SIZES)) % n] for part in parts], FOLDS + 1, axis=0)
        for parts in zip(*samples, strict=True)
    )
    row, fold = np.arange(max(SIZES)), np.tile(np.arange(FOLDS + 1), BATCH)[:, None]
    train, test = 1.0 * (row < n) * (row % FOLDS != fold), 1.0 * (row < n) * (row % FOLDS == fold % FOLDS)
    empirical, fitted = _nominals(x, y, train)
    robust = jax.device_get(dr.sweep(FAMILY, fitted, *paper_grid(fitted), progress=False))
    mle = mle_path(FAMILY, empirical, RADII)
    # With no MLE there is no nominal to be robust around.
    status = np.where(mle.converged, robust.status.reshape(-1, len(x)), mle.status)
    paths = {
        "robust": Path(robust.w.reshape(-1, *robust.w.shape[2:]), status),
        "MLE": mle,
        "1-norm": one_norm_path(FAMILY, empirical, RADII),
        "2-norm": two_norm_path(FAMILY, empirical, RADII),
    }
    scores = {}
    for name, path in paths.items():
        w, converged = path.w, path.converged
        true, held = (
            np.where(converged, v, np.nan).reshape(len(w), BATCH, -1)
            for v in (truth.divergence(w), _held_out(w, x, y, test))
        )
        # A fold with no fit at all says nothing; a grid point that failed where others did not is ruled out.
        loss = np.where(np.isnan(held).all(axis=0), 0, np.nan_to_num(held, nan=np.inf))[..., :FOLDS].sum(axis=-1)
        scores[name, "cross-validation"] = true[loss.argmin(axis=0), np.arange(BATCH), FOLDS]
        scores[name, "true score"] = np.fmin.reduce(true[..., FOLDS], axis=0)
    return scores, np.concatenate([np.ravel(path.status) for path in paths.values()])


def run(study: Study) -> None:
    repeats = 50 if study.full else 20
    runs = [(intercept, n, batch) for intercept in INTERCEPTS for n in SIZES for batch in range(repeats // BATCH)]
    results = {at: study.resumable(measure)(*at) for at in tqdm(runs, "cross-validation", leave=False)}
    table, losses, (figure, axes) = [], [], panels(3, height=3.6)
    for intercept, ax in zip(INTERCEPTS, axes, strict=True):
        means = []
        for n in SIZES:
            batches = [results[intercept, n, batch] for batch in range(repeats // BATCH)]
            counts = study.count(*(status for _, status in batches))
            scores = {key: np.concatenate([part[key] for part, _ in batches]) for key in batches[0][0]}
            whole = np.isfinite(list(scores.values())).all(axis=0)
            means.append({key: values[whole].mean() for key, values in scores.items()})
            for tuning in ("true score", "cross-validation"):
                row: dict[str, Any] = {
                    "intercept": intercept,
                    "N": n,
                    "tuned by": tuning,
                    "repeats": int(whole.sum()),
                }
                for name in BASELINES:
                    gain = 100 * (1 - ratio_draws(scores["robust", tuning][whole], scores[name, tuning][whole]))
                    row[f"% better than {name}"] = with_error(gain, 0, 1.96)
                    if gain.mean() < 0 and tuning == "cross-validation":
                        losses.append(f"{name} (intercept {intercept}, N = {n})")
                table.append(row | (counts if tuning == "true score" else {}))
        for name, marker in zip(("robust", *BASELINES), MARKERS, strict=False):
            ax.loglog(SIZES, [mean[name, "cross-validation"] for mean in means], marker=marker, label=name)
        ax.set_xticks(SIZES, map(str, SIZES))
        ax.set_xticks([], minor=True)
        ax.yaxis.set_major_locator(LogLocator(subs=(1,) if np.ptp(np.log10(ax.get_ylim())) > 2 else (1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("")
        ax.set(title=f"true intercept {intercept}", xlabel="N")
    axes[0].set_ylabel("mean KL from the truth, cross-validated")
    axes[-1].legend()
    study.findings.append(
        Finding(
            "Poisson regression, tuned honestly",
            "The robust fit beats the MLE and its penalised forms. The authors tune by the true score, with a true "
            "intercept of 0.",
            "The fall in mean score against each baseline, with 95% intervals, under their tuning and under "
            f"{FOLDS}-fold cross-validation. The paper's fit shrinks lambda towards 0, which an intercept of 0 "
            "flatters. A sample with no MLE has no robust fit either, and that fold or "
            "repeat is left out. Cross-validated, the robust fit "
            + (f"loses on average to: {'; '.join(losses)}." if losses else "loses to no baseline on average."),
            table,
            study.save(figure, "poisson_cv"),
        )
    )
