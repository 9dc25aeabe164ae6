"""The authors' Poisson study in full: 120,000 robust fits, tuned as they tune them."""

import jax
import numpy as np
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.baselines import mle_path, one_norm_path, two_norm_path
from experiments.common.poisson_design import CELLS, FAMILY, RADII, Truth, draw_truth, paper_grid
from experiments.common.study import Finding, Study, panels, with_error

SIZES, REPEATS = (50, 100, 500), 100
BASELINES = ("MLE", "1-norm", "2-norm")


def draw_nominals(truth: Truth, rng: np.random.Generator, n: int, repeats: int) -> dr.Nominal:
    """The MLE nominals of `repeats` samples, padded to the number of cells in the population."""
    # Rows of weight 0 give every n the same shape, and so one compilation.
    rows = np.arange(max(SIZES))
    x, y = (np.stack(part)[:, rows % n] for part in zip(*(truth.sample(rng, n) for _ in range(repeats)), strict=True))
    return _mle_nominals(x, y, 1.0 * (rows < n))


@jax.jit
def _mle_nominals(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dr.Nominal:
    return jax.vmap(lambda x, y: dr.mle_nominal(FAMILY, x, y, weights=weights, cells=CELLS))(x, y)


def run(study: Study) -> None:
    rng = np.random.default_rng(2020)
    truth, table = draw_truth(rng), []
    figure, axes = panels(3, sharey=True)
    for n, ax in zip(tqdm(SIZES, "sample sizes", leave=False), axes, strict=True):
        nominal = draw_nominals(truth, rng, n, REPEATS)
        fits = {
            "robust": dr.sweep(FAMILY, nominal, *paper_grid(nominal)),
            # The MLE nominal has the same score equations as the data, so these are fits to the data.
            "MLE": mle_path(FAMILY, nominal, RADII),
            "1-norm": one_norm_path(FAMILY, nominal, RADII),
            "2-norm": two_norm_path(FAMILY, nominal, RADII),
        }
        counts = study.count(*(fit.status for fit in fits.values()))
        scores = {name: np.where(fit.converged, truth.divergence(fit.w), np.nan) for name, fit in fits.items()}
        best = {name: np.nanmin(score.reshape(-1, REPEATS), axis=0) for name, score in scores.items()}
        gains = {
            f"% better than {name}": with_error(100 * (1 - best["robust"] / best[name]), 1, 1.96) for name in BASELINES
        }
        tails = {
            f"CVaR {name}": round(float(np.sort(score)[-REPEATS // 20 :].mean()), 4) for name, score in best.items()
        }
        table.append({"N": n, **gains, **tails, **counts})

        low, median, high = np.nanpercentile(scores["robust"][:, -1], [10, 50, 90], axis=-1)
        ax.fill_between(RADII, low, high, alpha=0.25, label="robust, 10-90%")
        ax.plot(RADII, median, label="robust, median")
        ax.axhline(np.median(best["MLE"]), color="black", linestyle="--", label="MLE, median")
        ax.set(xscale="log", yscale="log", xlabel="a, in rho = a / N_c", title=f"N = {n}, eps = 1")
    axes[0].set_ylabel("expected KL from the truth")
    axes[-1].legend(loc="upper left")

    losses = [
        f"{name} at N = {row['N']}"
        for row in table
        for name in BASELINES
        if row[f"% better than {name}"].startswith("-")
    ]
    study.findings.append(
        Finding(
            title="Poisson regression, tuned by the true score",
            claim="In small samples the robust fit is nearer the truth than the MLE and its penalised forms.",
            measured=(
                f"{REPEATS} repeats per N, with 95% intervals; CVaR is the mean of the worst 5% of scores. Every "
                "method gets the best point of its grid by the true score, which no user can do, and the robust "
                "fit has 400 points to the others' 20. "
                + (f"It loses to {', '.join(losses)}." if losses else "It loses to no baseline on average.")
            ),
            table=table,
            figure=study.save(figure, "poisson"),
        )
    )
