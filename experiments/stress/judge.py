"""Judge whether the fits to a batch of hard problems are right.

The judge works in float64, on orthogonal columns that span the given ones exactly. A linear programme (HiGHS) looks for
a direction of recession, along which some cell's loss falls for ever and none rises. A problem with no such direction
surely has a minimiser. A converged fit is wrong if any of these holds:

1. Its value is not the objective at its w.
2. A rival has a lower objective. The rivals are the same problem solved on the orthogonal columns, a long step from
   there along the direction of recession, Clarabel's answer, the fit in float64, and random neighbours of w.
3. The problem surely has no minimiser.

A textbook family is judged by the objective and the rivals of its built-in twin, so nothing rests on its own formula.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy.optimize import linprog

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.common import exact
from experiments.common.arrays import numpy_nominal
from experiments.common.conic import Programme
from experiments.stress import routes
from experiments.stress.hard_columns import KINDS
from experiments.stress.hard_problems import (
    CLASSES,
    COUNT_FAMILIES,
    FAMILIES,
    NO_PENALTY,
    TRIALS,
    Problems,
    without_link,
)
from experiments.stress.textbook import TEXTBOOK

# Arbitrary: the relative error that the judge allows in a value. Each is above the solver's default tolerance.
TOLERANCES = {"float64": 1e-7, "float32": 1e-4}
# Arbitrary: the tolerance of the rival fit on the orthogonal columns.
_RIVAL_TOLERANCE = 1e-10
# Arbitrary: the length of the step along a direction of recession.
_RECESSION_STEP = 30
# Arbitrary: the relative distances of the random neighbours.
_NEIGHBOUR_DISTANCES = np.logspace(-1, -6, 6)
# Arbitrary: Clarabel is slow, so it challenges only this many fits of a batch, in these families.
_CONIC_CASES = 50
_CONIC_FAMILIES = ("poisson", "bernoulli", "exponential", "categorical")
# Arbitrary: a class with less mass than this is absent from its cell.
_ABSENT_BELOW = 1e-12
# Arbitrary: a smaller optimum of the linear programme may be HiGHS's rounding.
_LEAST_RECESSION = 1e-7
# Arbitrary: centring the logits rounds them, so they may pass a bound by this relative amount.
_CENTRED_BOUND_SLACK = 1e-6
# Arbitrary: a column varies widely if its range is more than this share of its largest entry.
_WIDE_RANGE_SHARE = 1 / 8
# Arbitrary: such columns count as collinear if they are so to within this many roundings.
_COLLINEAR_ROUNDINGS = 2

_FAULTS_OF_THE_INPUT = (dr.Status.MEAN_OUTSIDE_DOMAIN, dr.Status.MODEL_OUTSIDE_DOMAIN, dr.Status.NOT_FINITE)


class _Geometry(NamedTuple):
    """What the judge knows of a batch's columns before it looks at any fit.

    Attributes:
        underived: x with zeros for the columns that are sums of others up to rounding, shape (P, C, d).
        orthogonal: orthogonal columns that span those in the cells of positive weight, shape (P, C, d).
        basis: the map from coefficients v on the orthogonal columns to w, shape (P, d, d).
        recession: a direction of recession in v, or 0 if there is none, shape (P, d, K).
    """

    underived: np.ndarray
    orthogonal: np.ndarray
    basis: np.ndarray
    recession: np.ndarray

    @property
    def has_minimiser(self) -> np.ndarray:
        """The mask of the problems that surely have a minimiser."""
        return ~_any_per_problem(self.recession)

    def to_w(self, v: np.ndarray) -> np.ndarray:
        """Return the coefficients on x that give the same predictor as v does on the orthogonal columns."""
        return np.einsum("pde,pe...->pd...", self.basis, v)


def check(name: str, dtype: str, problems: Problems, rng: np.random.Generator, spread: bool = False) -> pd.DataFrame:
    """Solve one batch, after it is `spread` over many cells if that is set, and return a row for each fit.

    `misstated` and `beaten` measure faults 1 and 2 of the module's list, as multiples of the allowed error.
    """
    fits = _solve(FAMILIES[name], dtype, problems, rng, spread=spread)
    return _verdicts(name, dtype, problems, fits, rng)


def check_textbook(
    name: str, dtype: str, problems: Problems, rng: np.random.Generator, spread: bool = False
) -> pd.DataFrame:
    """Do as `check` does for a family of `TEXTBOOK`, on problems that were drawn for its twin.

    Where the twin too stops short, the formula is not to blame. Where it finds a minimiser, a fit that says that there
    is none is wrong. One that gives another fault of the problem as its status has `blamed the input`, though it
    claims no value. The rest have `failed honestly`.
    """
    textbook = TEXTBOOK[name]
    fits = _solve(textbook.family(), dtype, problems, rng, spread=spread)
    twin = routes.by_sweep(FAMILIES[textbook.twin], problems, dtype)
    rows = _verdicts(textbook.twin, dtype, problems, fits, rng, twins_w=twin.w)

    failed = rows.pop("unfinished") & twin.converged
    blames_input = failed & np.isin(fits.status, _FAULTS_OF_THE_INPUT)
    denies_minimiser = failed & (fits.status == dr.Status.NO_MINIMISER)
    rows["family"] = name
    rows["twin unfinished"] = rows["with a minimiser"] & ~twin.converged
    rows["failed honestly"] = failed & ~blames_input & ~denies_minimiser
    rows["blamed the input"] = blames_input
    rows["wrong"] |= denies_minimiser
    return rows


def _verdicts(
    name: str,
    dtype: str,
    problems: Problems,
    fits: routes.Solutions,
    rng: np.random.Generator,
    twins_w: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return the rows of `check` for fits of the family `name`. Any `twins_w` is one more rival."""
    geometry = _geometry(name, problems)
    rivals = list(_rival_objectives(name, dtype, problems, geometry, fits.w, rng))
    if twins_w is not None:
        rivals.append(_objective(name, problems, problems.x, twins_w))

    allowed_error = TOLERANCES[dtype] * np.maximum(problems.loss_scale, np.abs(fits.value))
    with np.errstate(invalid="ignore"):
        misstated = np.abs(_objective(name, problems, problems.x, fits.w) - fits.value) / allowed_error
        beaten = (fits.value - np.fmin.reduce(rivals)) / allowed_error
    beaten[_is_collinear_to_rounding(problems, geometry.basis, dtype)] = 0
    # At a shift of 0 every cell keeps its weight, so a direction of recession lowers an unpenalised risk for ever.
    has_no_minimiser = ~geometry.has_minimiser & (problems.shift == 0) & ~_is_penalised(problems)
    is_misstated = np.isnan(misstated) | (misstated > 1)

    return pd.DataFrame(
        {
            "family": name,
            "dtype": dtype,
            "columns": np.array(KINDS)[problems.kind],
            "status": fits.status,
            "misstated": misstated,
            "beaten": beaten,
            "with a minimiser": geometry.has_minimiser,
            "unfinished": geometry.has_minimiser & ~fits.converged,
            "wrong": fits.converged & (is_misstated | (beaten > 1) | has_no_minimiser),
            "steps": np.where(fits.converged, fits.iterations, np.nan),
        }
    )


def _solve(family: Family, dtype: str, problems: Problems, rng: np.random.Generator, spread: bool) -> routes.Solutions:
    """Return the fits that are to be judged."""
    if spread:
        return routes.by_dual(family, problems, dtype, rng)
    if problems.penalty and dtype == "float32":
        return routes.by_sweep_with_half_paired(family, problems, dtype)
    return routes.by_sweep(family, problems, dtype)


def _geometry(name: str, problems: Problems) -> _Geometry:
    used = problems.p > 0
    underived = np.where(problems.derived[:, None, :], 0, problems.x)
    orthogonal, basis = exact.well_scaled(np.where(used[:, :, None], underived, 0))
    directions = [
        recession_direction(without_link(name), columns[cells], mean[cells])
        for columns, mean, cells in zip(orthogonal, problems.mean, used, strict=True)
    ]
    return _Geometry(underived=underived, orthogonal=orthogonal, basis=basis, recession=np.stack(directions))


def recession_direction(name: str, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return a direction of w along which some cell's loss falls for ever and none rises, or 0 if there is none.

    Each margin is a linear function of the direction. One that belongs to a mean on the boundary may rise, which
    lowers that cell's loss. The others must stay at 0. The linear programme maximises the sum of the first kind.
    """
    zero = np.zeros((x.shape[1], *mean.shape[1:]))
    if name == "categorical":
        margins, on_boundary = _class_margins(x, mean)
    elif name in COUNT_FAMILIES or name in TRIALS:
        margins = np.where(mean[:, None] == 0, -x, x)
        on_boundary = (mean == 0) | (mean == TRIALS.get(name, np.inf))
    else:
        return zero
    if not on_boundary.any():
        return zero

    may_rise = margins[on_boundary]
    must_stay = margins[~on_boundary]
    found = linprog(
        c=-may_rise.sum(axis=0),
        A_ub=-may_rise,
        b_ub=np.zeros(len(may_rise)),
        A_eq=must_stay,
        b_eq=np.zeros(len(must_stay)),
        bounds=(-1, 1),
    )
    if found.success and found.fun < -_LEAST_RECESSION:
        return found.x.reshape(zero.shape)
    return zero


def _class_margins(x: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each cell and class, return the commonest class's logit less that class's, and whether that one is absent."""
    masses = np.column_stack([mean, 1 - mean.sum(axis=1)])
    # The last class's logit is 0.
    logits = np.eye(CLASSES, CLASSES - 1)
    margins = []
    for covariates, commonest in zip(x, masses.argmax(axis=1), strict=True):
        margins += [np.kron(covariates, logits[commonest] - logit) for logit in logits]
    return np.array(margins), masses.ravel() < _ABSENT_BELOW


def _rival_objectives(
    name: str, dtype: str, problems: Problems, geometry: _Geometry, w: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield each rival's objective in every problem. It is NaN where the rival has no answer."""
    family = FAMILIES[name]
    no_penalty = {key: np.full_like(field, NO_PENALTY[key]) for key, field in problems.penalty.items()}
    easy_problems = problems._replace(x=geometry.orthogonal, penalty=no_penalty)
    v = routes.by_sweep(family, easy_problems, tol=_RIVAL_TOLERANCE).w

    candidates = [v, v + _RECESSION_STEP * geometry.recession]
    if name in _CONIC_FAMILIES and problems.baseline is None:
        candidates.append(_conic_answers(name, problems, geometry))
    for candidate in candidates:
        # A penalty acts on w. With none, the candidate keeps the digits that mapping it to w would lose.
        if problems.penalty:
            yield _objective(name, problems, problems.x, geometry.to_w(candidate))
        else:
            yield _objective(name, problems, geometry.orthogonal, candidate)

    if dtype == "float32":
        in_float64 = routes.by_sweep(family, problems._replace(x=geometry.underived))
        yield _objective(name, problems, problems.x, in_float64.w)

    size_of_v = np.abs(v).max(axis=1, keepdims=True)
    for distance in _NEIGHBOUR_DISTANCES:
        step = distance * rng.normal(size=w.shape)
        yield _objective(name, problems, problems.x, w * (1 + step))
        yield _objective(name, problems, problems.x, w + geometry.to_w(step * size_of_v))


def _conic_answers(name: str, problems: Problems, geometry: _Geometry) -> np.ndarray:
    """Return Clarabel's v for the first problems that have a minimiser and no offset, and NaN for the rest."""
    v = np.full(geometry.recession.shape, np.nan)
    eligible = geometry.has_minimiser & ~_any_per_problem(problems.offset)
    for index in np.flatnonzero(eligible)[:_CONIC_CASES]:
        used = problems.p[index] > 0
        p = problems.p[index, used]
        rho = problems.rho[index, used]
        nominal = numpy_nominal(x=geometry.orthogonal[index, used], p=p, mean=problems.mean[index, used])
        eps_min = -np.log(p @ np.exp(-rho))
        v[index] = Programme(name, nominal).solve(eps_min + problems.shift[index], rho).w
    return v


def _objective(name: str, problems: Problems, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Return the exact worst-case risk of each problem's w on the columns x, plus its penalty."""
    risk = np.asarray(_risks(FAMILIES[name], problems.nominal, problems.shift, problems.rho, exact.product(x, w)))
    if not problems.penalty:
        return risk
    with np.errstate(all="ignore"):
        return risk + _penalty(name, problems.penalty, w)


@jax.jit
def _risks(family: Family, nominal: dr.Nominal, shift: Array, rho: Array, linear: Array) -> Array:
    def risk(nominal: dr.Nominal, shift: Array, rho: Array, linear: Array) -> Array:
        assert nominal.offset is not None
        natural = family.natural_at(linear + nominal.offset)
        return dr.worst_case(family, nominal, None, rho, natural, shift=shift).value

    return jax.vmap(risk)(nominal, shift, rho, linear)


def _penalty(name: str, penalty: dict[str, np.ndarray], w: np.ndarray) -> np.ndarray:
    """Return each problem's penalty, which is infinite outside its bounds."""
    penalised = w
    widening = 1.0
    if name == "categorical":
        # The penalty acts on the centred logits of all the classes.
        logits = np.pad(w, [(0, 0), (0, 0), (0, 1)])
        penalised = logits - logits.mean(axis=2, keepdims=True)
        widening = 1 + _CENTRED_BOUND_SLACK

    shape = w.shape[:2] + (1,) * (w.ndim - 2)
    l1, l2, lower, upper = (penalty[key].reshape(shape) for key in ("l1", "l2", "lower", "upper"))
    outside = (penalised < lower * widening) | (penalised > upper * widening)
    terms = np.where(outside, np.inf, l1 * np.abs(penalised) + l2 * penalised**2)
    return terms.reshape(len(w), -1).sum(axis=1)


def _is_collinear_to_rounding(problems: Problems, basis: np.ndarray, dtype: str) -> np.ndarray:
    """Return the mask of the problems in which widely varying columns happen to be collinear to within rounding.

    The solver may treat those as collinear, so a rival that tells them apart does not count.
    """
    used = problems.p > 0
    x = np.where(used[:, :, None], problems.x, np.nan)
    column_range = np.nanmax(x, axis=1) - np.nanmin(x, axis=1)
    varies_widely = column_range > _WIDE_RANGE_SHARE * np.nanmax(np.abs(x), axis=1)
    root_mean_square = np.sqrt(np.nansum(x**2, axis=1) / x.shape[1])
    sizes = np.where(varies_widely, root_mean_square, 0)
    # An orthogonal column has size 1, and is a sum of terms this large.
    cancellation = np.linalg.norm(sizes[:, :, None] * basis, axis=1).max(axis=1)
    return cancellation * _COLLINEAR_ROUNDINGS * np.finfo(dtype).eps > 1


def _is_penalised(problems: Problems) -> np.ndarray:
    """Return the mask of the problems that have any penalty or bound."""
    penalised = np.zeros(len(problems.x), bool)
    for key, field in problems.penalty.items():
        penalised |= _any_per_problem(field != NO_PENALTY[key])
    return penalised


def _any_per_problem(array: np.ndarray) -> np.ndarray:
    return np.count_nonzero(array.reshape(len(array), -1), axis=1) > 0
