"""Whether a fit to a hard problem is right.

The judge works in float64, on well-scaled columns that span the given ones exactly. A linear programme (HiGHS) says
which problems surely have a minimiser. A converged fit is wrong if its value is not the risk of its w, if it has no
minimiser, or if any rival has a lower risk: the same problem solved on the well-scaled columns or in float64, random
neighbours, a long step along the programme's direction, or Clarabel's answer.
"""

import functools
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.optimize import linprog

import drmle_jax as dr
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.runtime.conversion import cast
from drmle_jax.solver.dual.fit import FEWEST_CELLS, fit_by_dual
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Problem, as_limits
from drmle_jax.solver.result import PER_CELL
from experiments.common import exact
from experiments.common.conic import Programme
from experiments.stress.hard_problems import FAMILIES, KINDS, Problems, spread_out

TOLERANCES = {"float64": 1e-7, "float32": 1e-4}
NEIGHBOURS, CONIC_CASES = 6, 50
CONIC = ("poisson", "bernoulli", "exponential", "categorical")


def escape_direction(name: str, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A direction of w along which some cell's loss falls for ever and none rises; 0 if there is none."""
    name = name.split(",")[0]
    top = {"bernoulli": 1, "binomial": 1000}.get(name, np.inf)
    none = np.zeros((x.shape[1], *mean.shape[1:]))
    if name == "categorical":
        masses, logits = np.column_stack([mean, 1 - mean.sum(axis=1)]), np.eye(3, 2)
        rows = np.array(
            [np.kron(x[c], logits[masses[c].argmax()] - logits[k]) for c in range(len(x)) for k in range(3)]
        )
        free = masses.ravel() < 1e-12
    elif name in ("poisson", "negative_binomial", "tweedie", "bernoulli", "binomial"):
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
    return found.x.reshape(none.shape) if found.success and found.fun < -1e-7 else none


@jax.jit
def _risks(family: Any, nominal: dr.Nominal, shift: Any, rho: Any, linear: Any) -> Any:
    def risk(nominal: Any, shift: Any, rho: Any, linear: Any) -> Any:
        return dr.worst_case(family, nominal, None, rho, family.natural_at(linear + nominal.offset), shift=shift).value

    return jax.vmap(risk)(nominal, shift, rho, linear)


def _objective(name: str, problems: Problems, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The exact risk of each w on the columns x, with its penalty."""
    value = np.asarray(_risks(FAMILIES[name], *problems[:3], exact.product(x, w)))
    if not problems.penalty:
        return value
    if name == "categorical":
        w = np.pad(w, [(0, 0), (0, 0), (0, 1)])
        w = w - w.mean(axis=2, keepdims=True)
    l1, l2, lower, upper = (
        problems.penalty[key].reshape(*w.shape[:2], *[1] * (w.ndim - 2)) for key in ("l1", "l2", "lower", "upper")
    )
    outside = (w < lower * (1 + 1e-6 * (name == "categorical"))) | (w > upper * (1 + 1e-6 * (name == "categorical")))
    with np.errstate(all="ignore"):
        return value + np.where(outside, np.inf, l1 * np.abs(w) + l2 * w**2).reshape(len(w), -1).sum(axis=1)


def _conic(name: str, problems: Problems, plain: np.ndarray, cases: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    w, (_, p, mean, *_) = np.full(shape, np.nan), problems.nominal
    for i in cases:
        used = np.asarray(p[i]) > 0
        one, rho = dr.Nominal._make([*(f[i][used] for f in (plain, p, mean)), None, None, None]), problems.rho[i][used]
        w[i] = Programme(name, one).solve(problems.shift[i] - np.log(one.p @ np.exp(-rho)), rho).w
    return w


def _by_dual(name: str, dtype: str, problems: Problems, rng: np.random.Generator) -> Any:
    """The quasi-Newton route alone, with no interior-point loop to finish what its certificate refuses."""
    fits = []
    for i, l2 in enumerate(problems.penalty["l2"]):
        nominal, rho = spread_out(problems, i, FEWEST_CELLS, rng)
        # A ridge on a column of zeros changes nothing, and spares the route a certain refusal.
        penalty = Penalty(None, l2 + ~nominal.x.any(axis=0), None, None)
        given = FAMILIES[name], nominal, rho, MarginalRadius(None, problems.shift[i]), penalty
        family, nominal, rho, radius, penalty = cast(given, np.dtype(dtype))
        fit = fit_by_dual(Problem(family, nominal, radius, rho, penalty, as_limits(rho.dtype), None))
        fits.append(fit._replace(**dict.fromkeys(PER_CELL)))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *fits)


def check(name: str, dtype: str, problems: Problems, rng: np.random.Generator, spread: bool = False) -> pd.DataFrame:
    """Solve one batch, after it is `spread` over many cells if that is set, and judge each fit."""
    nominal: Any = problems.nominal
    family, x, used = FAMILIES[name], nominal.x, nominal.p > 0

    def solve(x: np.ndarray, dtype: Any = "float64", **options: Any) -> Any:
        given = jax.tree.map(lambda leaf: leaf.astype(dtype), nominal._replace(x=x))
        options = {"shift": problems.shift, "rho": problems.rho, "progress": False} | problems.penalty | options
        return jax.device_get(dr.sweep(family, given, **options))

    fit = _by_dual(name, dtype, problems, rng) if spread else solve(x, dtype)
    objective = functools.partial(_objective, name, problems)
    if problems.penalty and dtype == "float32" and not spread:
        # Half are solved beside an unpenalised lane, whose coordinates they must share.
        paired = solve(
            x, dtype, **{key: np.stack([field, 0 * field]) for key, field in list(problems.penalty.items())[:2]}
        )
        fit = jax.tree.map(
            lambda alone, both: np.concatenate([alone[: len(x) // 2], both[0, len(x) // 2 :]]), fit, paired
        )
    w, value = fit.w.astype(float), fit.value.astype(float)
    underived = x * ~problems.derived[:, None, :]
    plain, change = exact.well_scaled(underived * used[:, :, None])
    escapes = np.stack([escape_direction(name, z[u], m[u]) for z, m, u in zip(plain, nominal.mean, used, strict=True)])
    finite = ~escapes.reshape(len(x), -1).any(axis=1)

    free = {"l1": 0, "l2": 0, "lower": -np.inf, "upper": np.inf}
    v = solve(plain, tol=1e-10, **{key: np.full_like(field, free[key]) for key, field in problems.penalty.items()}).w
    candidates = [v, v + 30 * escapes]
    if name in CONIC and nominal.baseline is None:
        cases = np.flatnonzero(finite & ~nominal.offset.reshape(len(x), -1).any(axis=1))[:CONIC_CASES]
        candidates.append(_conic(name, problems, plain, cases, v.shape))
    to_raw = functools.partial(np.einsum, "pde,pe...->pd...", change)
    rivals = [objective(x, to_raw(each)) if problems.penalty else objective(plain, each) for each in candidates]
    rivals.append(objective(x, solve(underived).w) if dtype == "float32" else rivals[0])
    for size in np.logspace(-1, -6, NEIGHBOURS):
        step = size * rng.normal(size=w.shape)
        reach = np.abs(v).max(axis=1, keepdims=True)
        rivals += [objective(x, w * (1 + step)), objective(x, w + to_raw(step * reach))]

    slack = TOLERANCES[dtype] * np.maximum(problems.size, np.abs(value))
    with np.errstate(invalid="ignore"):
        misstated = np.abs(objective(x, w) - value) / slack
        beaten = (value - np.fmin.reduce(rivals)) / slack
    # Columns that vary widely, and happen to be collinear to within two roundings, count as collinear.
    held = np.where(used[:, :, None], x, np.nan)
    peak = np.nanmax(np.abs(held), axis=1)
    wide = (np.nanmax(held, axis=1) - np.nanmin(held, axis=1) > peak / 8) * np.sqrt(
        np.nansum(held**2, axis=1) / x.shape[1]
    )
    beaten[np.linalg.norm(wide[:, :, None] * change, axis=1).max(axis=1) * 2 * np.finfo(dtype).eps > 1] = 0
    # At a shift of 0 every cell keeps its weight, so the programme's direction lowers the risk for ever.
    held = sum((field != free[key]).reshape(len(x), -1).any(axis=1) for key, field in problems.penalty.items())
    endless = ~finite & (problems.shift == 0) & (held == 0)
    return pd.DataFrame(
        {
            "family": name,
            "dtype": dtype,
            "columns": np.array(KINDS)[problems.kind],
            "status": fit.status,
            "misstated": misstated,
            "beaten": beaten,
            "with a minimiser": finite,
            "unfinished": finite & ~fit.converged,
            "wrong": fit.converged & (~(misstated <= 1) | (beaten > 1) | endless),
            "steps": np.where(fit.converged, fit.iterations, np.nan),
        }
    )
