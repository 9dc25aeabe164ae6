"""Test whether robustness helps a small real sample of counts, and costs a large one little. Neither paper does this.

The data are the RAND Health Insurance Experiment's counts of doctor visits.

1. Set aside one part of the rows for tuning, and another for testing.
2. For a small and a large training set, sweep both radii around the empirical nominal. The baseline is the
   intercept-only fit, and the grid's first point is the MLE.
3. Choose the radii of least deviance on the tuning rows, and compare with the MLE on the test rows.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.datasets.randhie as randhie
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

import drmle_jax as dr
from experiments.common.arrays import with_intercept
from experiments.common.figures import panels
from experiments.common.poisson_design import FAMILY, Counts
from experiments.common.study import Finding, Study, Table, is_clearly_positive, with_error
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Arbitrary: the grid, the sizes of the parts, and the seed that splits the rows.
SHIFTS = np.concatenate([[0], np.logspace(-4, 0, 9)])
RADII = np.concatenate([[0], np.logspace(-4, 0, 9)])
TRAINING_SIZES = (500, 10_000)
HELD_OUT = 5000
_SEED = 1


class _GridPoint(NamedTuple):
    """An index into `SHIFTS` and one into `RADII`."""

    shift: int
    radius: int


_MLE = _GridPoint(shift=0, radius=0)


def run(study: Study) -> None:
    data = load()
    order = np.random.default_rng(_SEED).permutation(len(data.y))
    tuning_rows, test_rows, training_pool = np.split(order, [HELD_OUT, 2 * HELD_OUT])
    tuning = _take(data, tuning_rows)
    test = _take(data, test_rows)

    table: Table = []
    passes = []
    differences = []
    figure, axes = panels(len(TRAINING_SIZES), height=3.8)
    for n, ax in zip(TRAINING_SIZES, axes, strict=True):
        fit = _sweep_radii(_take(data, training_pool[:n]))
        tuned = _least(np.asarray(dr.score(FAMILY, fit, tuning.x, tuning.y)))
        deviance = np.asarray(dr.score(FAMILY, fit, test.x, test.y))
        robust_deviance = round(float(deviance[tuned]), 3)
        mle_deviance = round(float(deviance[_MLE]), 3)
        robust_kl = FAMILY.kl_from_mean(test.y, test.x @ fit.w[tuned])
        mle_kl = FAMILY.kl_from_mean(test.y, test.x @ fit.w[_MLE])
        difference = np.asarray(2 * (robust_kl - mle_kl))
        passes.append(
            is_clearly_positive(-difference) if n == min(TRAINING_SIZES) else not is_clearly_positive(difference)
        )
        differences.append(f"{with_error(difference)} with {n:,} rows")
        table.append(
            {
                "training rows": n,
                "cells": fit.q.shape[-1],
                "tuned shift": float(f"{SHIFTS[tuned.shift]:.2g}"),
                "tuned a": float(f"{RADII[tuned.radius]:.2g}"),
                "test deviance, MLE": mle_deviance,
                "robust": robust_deviance,
                "difference": marked(with_error(difference), passes[-1]),
                **study.count(fit.status),
            }
        )
        _plot_grid(figure, ax, n, deviance / deviance[_MLE], tuned)

    finding = Finding(
        source=Source(paper=Paper.OURS, statement="Real counts"),
        title="doctor visits",
        claim="Robustness helps a small real sample, and costs a large one little.",
        measured="Poisson regression on the RAND Health Insurance Experiment's data, from the empirical nominal, with "
        f"the intercept-only fit as baseline. The radii are tuned on {HELD_OUT:,} rows and scored on {HELD_OUT:,} "
        "others, with one standard error over those rows.",
        verdict=Verdict.of(
            passes,
            summary=f"The test deviance less the MLE's is {', and '.join(differences)}.",
            rule="the 95% interval of that difference lies below 0 for the small sample, and not above 0 for the large",
        ),
        table=table,
        figure=study.save(figure, "doctor_visits"),
    )
    study.findings.append(finding)


def load() -> Counts:
    """Return all 20,190 rows."""
    frame = pd.DataFrame(randhie.load_pandas().data)
    visits = frame.pop("mdvis")
    return Counts(x=with_intercept(frame.to_numpy(float)), y=visits.to_numpy(float))


def _take(data: Counts, rows: np.ndarray) -> Counts:
    return Counts(x=data.x[rows], y=data.y[rows])


def _sweep_radii(training: Counts) -> dr.Fit:
    nominal = dr.empirical_nominal(FAMILY, training.x, training.y, baseline=np.log(training.y.mean()))
    assert nominal.count is not None
    return dr.sweep(FAMILY, nominal, shift=SHIFTS[:, None], rho=RADII[:, None] / nominal.count)


def _least(deviance: np.ndarray) -> _GridPoint:
    shift, radius = np.unravel_index(np.nanargmin(deviance), deviance.shape)
    return _GridPoint(shift=int(shift), radius=int(radius))


def _plot_grid(figure: Figure, ax: Axes, n: int, ratio: np.ndarray, tuned: _GridPoint) -> None:
    half_range = np.nanmax(np.abs(ratio - 1))
    norm = TwoSlopeNorm(vcenter=1, vmin=1 - half_range, vmax=1 + half_range)
    image = ax.imshow(ratio, origin="lower", cmap="RdBu_r", norm=norm)
    ax.plot(tuned.radius, tuned.shift, "k*", markersize=12)
    ax.set_xticks(range(1, len(RADII), 2), [f"{a:g}" for a in RADII[1::2]])
    ax.set_yticks(range(1, len(SHIFTS), 2), [f"{shift:g}" for shift in SHIFTS[1::2]])
    ax.set(
        xlabel="a, in rho = a / N_c (first column: 0)",
        ylabel="eps - eps_min (first row: 0)",
        title=f"{n:,} rows; ★ is the tuned point",
    )
    figure.colorbar(image, ax=ax, label="test deviance / the MLE's", shrink=0.8)
