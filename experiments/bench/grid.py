"""The paper's 400-point Poisson grid, beside Clarabel and beside L-BFGS on the dual."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from experiments.bench.timing import Timing, figures, timed
from experiments.conic import Programme
from experiments.poisson_design import FAMILY, draw_truth, paper_grid

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

LBFGS_STEPS = 500


def run() -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    return [row for n in (50, 500) for row in _compare(n, dr.mle_nominal(FAMILY, *truth.sample(rng, n)))]


def _compare(n: int, nominal: dr.Nominal) -> list[dict[str, Any]]:
    eps, rho = paper_grid(nominal)
    each_eps, each_rho = eps.ravel(), jnp.repeat(rho[:, 0], eps.shape[1], axis=0)
    jax.clear_caches()
    ours = timed(lambda: dr.sweep(FAMILY, nominal, eps, rho), 31)

    programme = Programme("poisson", nominal)
    answers = [programme.solve(e, r) for e, r in zip(np.asarray(each_eps), np.asarray(each_rho), strict=True)]
    conic_seconds = float(np.nanmean([answer.seconds for answer in answers])) * eps.size
    lbfgs = jax.jit(jax.vmap(_lbfgs, in_axes=(None, 0, 0)))
    timings = {
        "drmle_jax": ours._replace(result=ours.result.w.reshape(eps.size, -1)),
        "Clarabel": Timing(np.stack([answer.w for answer in answers]), conic_seconds, 0),
        "jaxopt.LBFGS": timed(lambda: lbfgs(nominal, each_eps, each_rho), 1),
    }

    risk = jax.jit(jax.vmap(lambda e, r, w: dr.worst_case(FAMILY, nominal, e, r, nominal.x @ w).value))
    risks = {name: np.asarray(risk(each_eps, each_rho, timing.result)) for name, timing in timings.items()}
    best = np.nanmin(list(risks.values()), axis=0)
    return [
        {
            "N": n,
            "cells": len(nominal.p),
            "solver": name,
            "ms per fit": figures(1e3 * timing.seconds / eps.size),
            "Clarabel / this": figures(conic_seconds / timing.seconds),
            "worst excess risk": figures(np.nanmax(risks[name] - best), 2),
            "off by 1e-6 or failed": int(np.sum(~(risks[name] - best <= 1e-6))),
            "compile s": round(timing.compile_seconds, 1),
        }
        for name, timing in timings.items()
    ]


def _lbfgs(nominal: dr.Nominal, eps: Array, rho: Array) -> Array:
    def objective(point: tuple[Array, ...]) -> Array:
        w, alpha, log_beta, log_gamma = point
        return dr.dual_objective(FAMILY, nominal, eps, rho, w, alpha, jnp.exp(log_beta), jnp.exp(log_gamma))

    start = (jnp.zeros(nominal.x.shape[1]), jnp.zeros(()), jnp.zeros(()), jnp.zeros_like(rho))
    return jaxopt.LBFGS(objective, maxiter=LBFGS_STEPS, tol=1e-8, unroll=False, verbose=False).run(start).params[0]
