"""Badly scaled problems for every family: `python -m experiments.stress [--count 3000] [--seed 0]`.

A linear programme (HiGHS) says which problems surely have a minimiser. A converged fit is wrong if its value
is not the risk of its w, or if any rival has a lower risk: the same problem solved with well-scaled columns,
random neighbours of both, a long step along the programme's direction, or Clarabel's answer.
"""

import argparse
import sys
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.optimize import linprog
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.conic import Programme
from experiments.hard_problems import FAMILIES, Problems, draw

TOLERANCE, NEIGHBOURS, CONIC_CASES = 1e-7, 12, 100
CONIC = ("poisson", "bernoulli", "exponential", "categorical")


def escape_direction(name: str, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A direction of w along which some cell's loss falls for ever and none rises; 0 if there is none."""
    top = {"bernoulli": 1, "binomial": 1000}.get(name, np.inf)
    none = np.zeros((x.shape[1], *mean.shape[1:]))
    if name == "categorical":
        masses, logits = np.column_stack([mean, 1 - mean.sum(axis=1)]), np.eye(3, 2)
        rows = np.array(
            [np.kron(x[c], logits[masses[c].argmax()] - logits[k]) for c in range(len(x)) for k in range(3)]
        )
        free = masses.ravel() < 1e-12
    elif name in ("poisson", "negative_binomial", "bernoulli", "binomial"):
        rows, free = np.where(mean == 0, -1, 1)[:, None] * x, (mean == 0) | (mean == top)
    else:
        return none
    if not free.any():
        return none
    found = linprog(
        -rows[free].sum(axis=0),
        -rows[free],
        np.zeros(free.sum()),
        rows[~free],
        np.zeros((~free).sum()),
        (-1, 1),
    )
    return found.x.reshape(none.shape) if found.fun < -1e-7 else none


def check(name: str, problems: Problems, rng: np.random.Generator) -> dict[str, Any]:
    """Solve one family's problems, and count failures and wrong answers."""
    family, (nominal, plain_x, shift, rho) = FAMILIES[name], problems
    fit = dr.sweep(family, nominal, shift=shift, rho=rho)
    plain = dr.sweep(family, nominal._replace(x=plain_x), shift=shift, rho=rho, tol=1e-10)
    used = np.asarray(nominal.p) > 0
    escapes = np.stack(
        [escape_direction(name, x[u], m[u]) for x, m, u in zip(plain_x, nominal.mean, used, strict=True)]
    )
    finite = ~escapes.reshape(len(used), -1).any(axis=1)

    @jax.jit
    def risk(x: Any, w: Any) -> Any:
        natural = jax.vmap(jax.numpy.matmul)(x, w)
        return jax.vmap(lambda n, s, r, at: dr.worst_case(family, n, None, r, at, shift=s).value)(
            nominal, shift, rho, natural
        )

    own = risk(nominal.x, fit.w)
    rivals = [risk(plain_x, plain.w), risk(plain_x, plain.w + 30 * escapes)]
    for size in np.logspace(-1, -6, NEIGHBOURS // 2):
        rivals += [
            risk(x, w * (1 + size * rng.normal(size=w.shape))) for x, w in ((nominal.x, fit.w), (plain_x, plain.w))
        ]
    if name in CONIC:
        conic = np.full(fit.w.shape, np.nan)
        for i in np.flatnonzero(finite)[:CONIC_CASES]:
            one = dr.Nominal._make(
                [*(field[i][used[i]] for field in (plain_x, nominal.p, nominal.mean)), None, None, None]
            )
            eps = shift[i] - np.log(one.p @ np.exp(-rho[i][used[i]]))
            conic[i] = Programme(name, one).solve(eps, rho[i][used[i]]).w
        rivals.append(risk(plain_x, conic))

    slack, converged = TOLERANCE * np.maximum(1, np.abs(fit.value)), np.asarray(fit.converged)
    wrong = converged & (
        ~(np.abs(own - fit.value) <= slack) | np.any(np.array(rivals) < np.asarray(fit.value - slack), axis=0)
    )
    return {
        "family": name,
        "finite optimum": int(finite.sum()),
        "of those, failed": int((finite & ~converged).sum()),
        "separable": int((~finite).sum()),
        "of those, no minimiser": int((~finite & (fit.status == dr.Status.NO_MINIMISER)).sum()),
        "converged but wrong": int(wrong.sum()),
        "median steps": int(np.median(fit.iterations[converged])),
        "most steps": int(fit.iterations[converged].max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.stress", description=__doc__)
    parser.add_argument("--count", type=int, default=3000, help="problems per family")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(args.seed)
    table = pd.DataFrame([check(name, draw(name, args.count, args.seed), rng) for name in tqdm(FAMILIES, leave=False)])
    print(table.to_string(index=False))
    if np.any(table["converged but wrong"]) or np.any(table["of those, failed"] > 1e-3 * table["finite optimum"]):
        sys.exit("Some fit was wrong, or more than 0.1% of a family's fits failed.")


if __name__ == "__main__":
    main()
