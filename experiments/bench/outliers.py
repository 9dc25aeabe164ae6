"""A Gaussian fit to 10,000 rows by 20, a tenth of them corrupted, beside R's `lmrob` if it is installed."""

from pathlib import Path

import numpy as np

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import significant, timed
from experiments.common import robustbase
from experiments.common.outlier_designs import DESIGNS, AttackedSample
from experiments.common.study import Row, Table

DESIGN = DESIGNS["Gaussian"]
# Arbitrary: the shape of the data. The share of bad rows is a little below that which the fit allows for.
ROWS = 10_000
COLUMNS = 20
_BAD_SHARE = 0.09
_CORRUPTION = 0.1
# Arbitrary: each method is timed over this many fits, after a first.
_WARM_FITS = 5


def run(_: Path | None) -> Table:
    sample = DESIGN.sample(ROWS, COLUMNS, "lever", seed=0, share=_BAD_SHARE)
    table: Table = []
    peer_seconds = None
    if robustbase.is_installed():
        w, peer_seconds = _time_lmrob(sample)
        table.append(
            {"work": "lmrob", "seconds": significant(peer_seconds), "test KL": significant(DESIGN.divergence(w))}
        )
    table.append(_our_row("radius=0", sample, radius=0, peer_seconds=peer_seconds))
    table.append(_our_row("tuned", sample, radius="cv", peer_seconds=peer_seconds))
    return table


def _time_lmrob(sample: AttackedSample) -> tuple[np.ndarray, float]:
    """Return the coefficients of `lmrob`, and the median time of its warm fits."""
    copies = 1 + _WARM_FITS
    fits = robustbase.fit_each(DESIGN.name, np.stack([sample.x] * copies), np.stack([sample.y] * copies))
    return fits.w[0], float(np.median(fits.seconds[1:]))


def _our_row(name: str, sample: AttackedSample, radius: float | str, peer_seconds: float | None) -> Row:
    def fit() -> RobustGLM:
        return RobustGLM("gaussian", radius=radius, corruption=_CORRUPTION).fit(sample.x[:, 1:], sample.y)

    timing = timed(fit, repeats=_WARM_FITS)
    w = np.append(timing.result.intercept_, timing.result.coef_)
    row: Row = {
        "work": f"corruption, {name}, {ROWS:,} by {COLUMNS}",
        "seconds": significant(timing.seconds),
        "compile s": round(timing.compile_seconds, 1),
        "test KL": significant(DESIGN.divergence(w)),
    }
    if peer_seconds is not None:
        row |= {"peer": "lmrob", "peer / ours": significant(peer_seconds / timing.seconds)}
    return row
