"""Judge whether the fits to a batch of hard problems are right.

A converged fit is wrong if any of these holds:

1. Its value is not the objective at its w.
2. A rival has a lower objective. The rivals are the same problem solved on the orthogonal columns of `geometry.py`,
   a long step from there along the direction of recession, Clarabel's answer, the fit in float64, and random neighbours
   of w. A wide problem is also solved with its cells repeated until it is tall, which factors another matrix.
3. The problem surely has no minimiser.

A textbook family is judged by the objective and the rivals of its built-in twin, so nothing rests on its own formula.
With groups or loss offsets, the objective does not rest on the library's handling of either.
"""

import operator
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.common import exact
from experiments.common.conic import Programme
from experiments.stress import routes
from experiments.stress.geometry import Geometry, any_per_problem, find_geometry, is_collinear_to_rounding
from experiments.stress.hard_columns import COLUMNS, KINDS
from experiments.stress.hard_groups import grouped_risk
from experiments.stress.hard_penalties import NO_PENALTY
from experiments.stress.hard_problems import FAMILIES, Problems, made_tall, without_link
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
# Arbitrary: centring the logits rounds them, so they may pass a bound by this relative amount.
_CENTRED_BOUND_SLACK = 1e-6

_FAULTS_OF_THE_INPUT = (dr.Status.MEAN_OUTSIDE_DOMAIN, dr.Status.MODEL_OUTSIDE_DOMAIN, dr.Status.NOT_FINITE)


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
    geometry = find_geometry(name, problems)
    rivals = list(_rival_objectives(name, dtype, problems, geometry, fits.w, rng))
    if twins_w is not None:
        rivals.append(_objective(name, problems, problems.x, twins_w))

    allowed_error = TOLERANCES[dtype] * np.maximum(problems.loss_scale, np.abs(fits.value))
    with np.errstate(invalid="ignore"):
        misstated = np.abs(_objective(name, problems, problems.x, fits.w) - fits.value) / allowed_error
        beaten = (fits.value - np.fmin.reduce(rivals)) / allowed_error
    beaten[is_collinear_to_rounding(problems, geometry.basis, dtype)] = 0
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
    if problems.penalty and dtype == "float32" and problems.x.shape[2] == COLUMNS:
        return routes.by_sweep_with_half_paired(family, problems, dtype)
    return routes.by_sweep(family, problems, dtype)


def _rival_objectives(
    name: str, dtype: str, problems: Problems, geometry: Geometry, w: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield each rival's objective in every problem. It is NaN where the rival has no answer."""
    family = FAMILIES[name]
    no_penalty = {key: np.full_like(field[:, :COLUMNS], NO_PENALTY[key]) for key, field in problems.penalty.items()}
    easy_problems = problems._replace(x=geometry.orthogonal, penalty=no_penalty)
    v = routes.by_sweep(family, easy_problems, tol=_RIVAL_TOLERANCE).w

    candidates = [v, v + _RECESSION_STEP * geometry.recession]
    meets_clarabel = problems.baseline is None or (problems.loss_offset is not None and not problems.penalty)
    if without_link(name) in _CONIC_FAMILIES and meets_clarabel and family.is_canonical:
        candidates.append(_conic_answers(without_link(name), problems, geometry))
    for candidate in candidates:
        # A penalty acts on w. With none, the candidate keeps the digits that mapping it to w would lose.
        if problems.penalty:
            yield _objective(name, problems, problems.x, geometry.to_w(candidate))
        else:
            yield _objective(name, problems, geometry.orthogonal, candidate)

    if dtype == "float32":
        in_float64 = routes.by_sweep(family, problems._replace(x=geometry.underived))
        yield _objective(name, problems, problems.x, in_float64.w)

    _, cells, columns = problems.x.shape
    if columns > cells:
        # This rival is in float64, and must not gain from how float32 rounded a sum of other columns.
        tall = made_tall(problems._replace(x=geometry.underived) if dtype == "float32" else problems)
        yield _objective(name, problems, problems.x, routes.by_sweep(family, tall).w)

    size_of_v = np.abs(v).max(axis=1, keepdims=True)
    for distance in _NEIGHBOUR_DISTANCES:
        step = distance * rng.normal(size=w.shape)
        yield _objective(name, problems, problems.x, w * (1 + step))
        yield _objective(name, problems, problems.x, w + geometry.to_w(step[:, :COLUMNS] * size_of_v))


def _conic_answers(name: str, problems: Problems, geometry: Geometry) -> np.ndarray:
    """Return Clarabel's v for the first problems that have a minimiser and no offset, and NaN for the rest."""
    v = np.full(geometry.recession.shape, np.nan)
    on_orthogonal_columns = problems._replace(x=geometry.orthogonal).nominal
    eps = np.asarray(dr.min_eps(problems.nominal, problems.rho)) + problems.shift
    eligible = geometry.has_minimiser & ~any_per_problem(problems.offset)
    for index in np.flatnonzero(eligible)[:_CONIC_CASES]:
        used = problems.p[index] > 0
        rho = problems.rho[index, used]
        nominal = jax.tree.map(operator.itemgetter((index, used)), on_orthogonal_columns)
        v[index] = Programme(name, nominal).solve(eps[index], rho).w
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
        if nominal.loss_offset is not None:
            return grouped_risk(family, nominal, shift, rho, natural)
        return dr.worst_case(family, nominal, None, rho, natural, shift=shift).value

    return jax.vmap(risk)(nominal, shift, rho, linear)


def _penalty(name: str, penalty: dict[str, np.ndarray], w: np.ndarray) -> np.ndarray:
    """Return each problem's penalty, which is infinite outside its bounds."""
    penalised = w
    widening = 1.0
    if without_link(name) == "categorical":
        # The penalty acts on the centred logits of all the classes.
        logits = np.pad(w, [(0, 0), (0, 0), (0, 1)])
        penalised = logits - logits.mean(axis=2, keepdims=True)
        widening = 1 + _CENTRED_BOUND_SLACK

    shape = w.shape[:2] + (1,) * (w.ndim - 2)
    l1, l2, lower, upper = (penalty[key].reshape(shape) if key in penalty else none for key, none in NO_PENALTY.items())
    outside = (penalised < lower * widening) | (penalised > upper * widening)
    terms = np.where(outside, np.inf, l1 * np.abs(penalised) + l2 * penalised**2)
    return terms.reshape(len(w), -1).sum(axis=1)


def _is_penalised(problems: Problems) -> np.ndarray:
    """Return the mask of the problems that have any penalty or bound."""
    penalised = np.zeros(len(problems.x), bool)
    for key, field in problems.penalty.items():
        penalised |= any_per_problem(field != NO_PENALTY[key])
    return penalised
