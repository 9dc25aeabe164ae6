"""A sweep over both radii on the RAND Health Insurance Experiment's counts of doctor visits."""

from typing import Any

import numpy as np
import statsmodels.datasets.randhie as randhie
from matplotlib.colors import TwoSlopeNorm

import drmle_jax as dr
from experiments.common.study import Finding, Study, panels, with_error

FAMILY = dr.families.poisson()
SHIFTS = np.concatenate([[0], np.logspace(-4, 0, 9)])
RADII = np.concatenate([[0], np.logspace(-4, 0, 9)])
SIZES = (500, 10_000)
HELD_OUT = 5000


def load() -> tuple[np.ndarray, np.ndarray]:
    """The 20,190 rows: covariates after an intercept column, and counts."""
    frame: Any = randhie.load_pandas().data
    y = frame.pop("mdvis").to_numpy(float)
    return np.column_stack([np.ones(len(y)), frame.to_numpy(float)]), y


def run(study: Study) -> None:
    x, y = load()
    order = np.random.default_rng(1).permutation(len(y))
    tune, test, pool = np.split(order, [HELD_OUT, 2 * HELD_OUT])
    table, (figure, axes) = [], panels(2, height=3.8)
    for n, ax in zip(SIZES, axes, strict=True):
        train = pool[:n]
        nominal = dr.empirical_nominal(FAMILY, x[train], y[train], baseline=np.log(y[train].mean()))
        assert nominal.count is not None
        fit = dr.sweep(FAMILY, nominal, shift=SHIFTS[:, None], rho=RADII[:, None] / nominal.count)
        tuning, testing = (np.asarray(dr.score(FAMILY, fit, x[rows], y[rows])) for rows in (tune, test))
        best = np.unravel_index(np.nanargmin(tuning), tuning.shape)
        chosen, mle = (FAMILY.kl_from_mean(y[test], x[test] @ fit.w[at]) for at in (best, (0, 0)))
        table.append(
            {
                "training rows": n,
                "cells": len(nominal.p),
                "tuned shift": float(f"{SHIFTS[best[0]]:.2g}"),
                "tuned a": float(f"{RADII[best[1]]:.2g}"),
                "test deviance, MLE": round(float(testing[0, 0]), 3),
                "robust": round(float(testing[best]), 3),
                "difference": with_error(2 * (chosen - mle)),
                **study.count(fit.status),
            }
        )
        ratio = testing / testing[0, 0]
        reach = np.nanmax(np.abs(ratio - 1))
        image = ax.imshow(ratio, origin="lower", cmap="RdBu_r", norm=TwoSlopeNorm(1, 1 - reach, 1 + reach))
        ax.plot(best[1], best[0], "k*", markersize=12)
        ax.set_xticks(range(1, 10, 2), [f"{a:g}" for a in RADII[1::2]])
        ax.set_yticks(range(1, 10, 2), [f"{shift:g}" for shift in SHIFTS[1::2]])
        ax.set(
            xlabel="a, in rho = a / N_c (first column: 0)",
            ylabel="eps - eps_min (first row: 0)",
            title=f"{n:,} rows; ★ is the tuned point",
        )
        figure.colorbar(image, ax=ax, label="test deviance / the MLE's", shrink=0.8)

    verdicts = [
        f"with {row['training rows']:,} rows the tuned robust fit "
        + ["loses to", "ties with", "beats"][int(np.sign(row["test deviance, MLE"] - row["robust"])) + 1]
        + " the MLE"
        for row in table
    ]
    study.findings.append(
        Finding(
            title="Doctor visits (RAND Health Insurance Experiment)",
            claim="Not in the paper: robustness should help a small real sample, and cost a large one little.",
            measured=(
                "Poisson regression from the empirical nominal, with the intercept-only fit as baseline. The radii "
                f"are tuned on {HELD_OUT:,} rows and scored on {HELD_OUT:,} others, with one standard error over "
                f"those rows: {'; '.join(verdicts)}."
            ),
            table=table,
            figure=study.save(figure, "doctor_visits"),
        )
    )
