"""Fits whose weights move only from group to group, and fits whose loss has an offset."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import drmle_jax as dr
from experiments.common.conic import Programme
from tests.cases import (
    BERNOULLI,
    CELLS,
    FAMILIES,
    GAUSSIAN,
    POISSON,
    CompileCounter,
    central_difference,
    random_problem,
    relative_direction,
    slow,
    slow_except,
)

# Groups of 1, 2, 4 and 7 cells, with gaps between their labels.
LABELS = np.array([13, 5, 0, 13, 2, 5, 13, 13, 2, 5, 13, 5, 13, 13])
SHIFT = 0.1
SATURATING_SHIFT = 50.0


def grouped_problem(family, seed=0):
    """A nominal whose loss is half the deviance, and its rho."""
    nominal, _, rho = random_problem(family, seed)
    return nominal._replace(group=LABELS, loss_offset=np.asarray(family.phi(nominal.mean))), rho


def conic_answer(name, nominal, shift, rho, extra=None):
    # With its own long steps, Clarabel can stall 1e-7 from the value where the worst groups tie.
    return Programme(name, nominal, extra).solve(dr.min_eps(nominal, rho) + shift, rho, tol=1e-11, step_fraction=0.8)


def totals(nominal, values):
    return np.bincount(nominal.group, values)[np.unique(nominal.group)]


def location_problem(y, group, p=None):
    """One Gaussian mean for all the cells, whose loss is half the squared error."""
    y = np.asarray(y, float)
    x = np.zeros((len(y), 3))
    x[:, 0] = 1
    p = np.ones(len(y)) if p is None else np.asarray(p, float)
    return dr.Nominal(x, p, y, group=np.asarray(group), loss_offset=y**2 / 2)


def in_float32(nominal):
    return jax.tree.map(lambda field: field.astype(np.float32), nominal._replace(group=None))._replace(
        group=nominal.group
    )


@pytest.mark.parametrize(
    "name", slow_except(["poisson", "gaussian", "bernoulli", "exponential", "categorical"], "poisson")
)
@pytest.mark.parametrize("shift", [1e-3, 0.3, 3.0])
def test_a_grouped_fit_agrees_with_cvxpy(name, shift):
    nominal, rho = grouped_problem(FAMILIES[name])
    fit = dr.solve(FAMILIES[name], nominal, shift=shift, rho=rho)
    answer = conic_answer(name, nominal, shift, rho)
    assert fit.converged
    assert_allclose(fit.value, answer.value, atol=1e-7)
    assert_allclose(fit.w, answer.w, atol=1e-3)


def test_the_worst_law_keeps_the_shares_within_groups_and_spends_the_radius():
    nominal, rho = grouped_problem(POISSON)
    eps = dr.min_eps(nominal, rho) + SHIFT
    fit = dr.solve(POISSON, nominal, eps, rho)
    ratio = np.asarray(fit.q) / nominal.p
    for label in np.unique(LABELS):
        assert np.ptp(ratio[label == LABELS]) < 1e-13
    assert_allclose(fit.q @ (np.log(ratio) + rho), eps, atol=1e-7)
    assert_allclose(dr.worst_case(POISSON, nominal, eps, rho, nominal.x @ fit.w).value, fit.value, rtol=1e-12)


def test_min_eps_takes_each_groups_mean_of_rho():
    nominal, rho = grouped_problem(POISSON)
    rho = 100 * rho
    weights = totals(nominal, nominal.p)
    expected = -np.log(weights @ np.exp(-totals(nominal, nominal.p * rho) / weights))
    assert_allclose(dr.min_eps(nominal, rho), expected, rtol=1e-13)
    assert dr.solve(POISSON, nominal, expected * 0.999, rho).status == dr.Status.EMPTY_SET


SHAPES = {
    "poisson": POISSON,
    "categorical": FAMILIES["categorical"],
    "gaussian_mean_variance": FAMILIES["gaussian_mean_variance"],
    "gamma with a log link": dr.families.gamma(2.5, "log"),
}


@pytest.mark.parametrize("name", slow_except(list(SHAPES), "poisson"))
def test_one_cell_to_a_group_is_the_papers_problem_and_one_group_moves_no_weight(name):
    family = SHAPES[name]
    plain, _, rho = random_problem(family, 1)
    grouped = plain._replace(loss_offset=np.zeros(CELLS))

    alone = dr.solve(family, grouped._replace(group=np.arange(CELLS)[::-1]), shift=SHIFT, rho=rho)
    expected = dr.solve(family, plain, shift=SHIFT, rho=rho)
    assert alone.converged
    assert_allclose(alone.value, expected.value, rtol=2e-8)
    assert_allclose(alone.w, expected.w, atol=1e-5)
    assert_allclose(alone.q, expected.q, atol=1e-5)

    together = dr.solve(family, grouped._replace(group=np.full(CELLS, 3)), shift=SHIFT, rho=0.01)
    assert together.converged
    assert_allclose(together.q, plain.p, rtol=1e-12)
    assert_allclose(together.w, dr.solve(family, plain, shift=0, rho=0.01).w, atol=1e-5)


def test_a_large_shift_finds_the_model_that_is_best_for_the_worst_group():
    # Two groups have the same spread, around -1 and 5. The third lies between them, and does not count.
    nominal = location_problem([-2, 0, 4, 6, 1, 2], [0, 0, 1, 1, 2, 2], p=[1e-9, 1e-9, 1, 1, 1e3, 1e3])
    fit = dr.solve(GAUSSIAN, nominal, shift=SATURATING_SHIFT, rho=0)
    assert fit.converged
    assert_allclose(fit.w[0], 2, atol=1e-7)
    assert_allclose(fit.value, (3**2 + 1) / 2, rtol=1e-8)
    assert_allclose(totals(nominal, fit.q), [0.5, 0.5, 0], atol=1e-6)


def test_a_group_that_is_always_the_worst_gets_its_own_mle():
    nominal = location_problem([-9, 11, 2, 3, 0], [0, 0, 1, 1, 2])
    fit = dr.solve(GAUSSIAN, nominal, shift=SATURATING_SHIFT, rho=0)
    assert fit.converged
    assert_allclose(fit.w[0], 1, atol=1e-7)
    assert_allclose(fit.value, 50, rtol=1e-8)


@pytest.mark.parametrize("share", [0.5, 1e-3, 1e-12])
def test_two_groups_however_unequal_have_the_value_of_a_scalar_search(share):
    nominal = location_problem([-1, 1, 30], [0, 0, 1], p=[(1 - share) / 2, (1 - share) / 2, share])

    def divergence(moved):
        return special.rel_entr(moved, share) + special.rel_entr(1 - moved, 1 - share)

    def least_risk(moved):
        return (1 - moved) * (1 + moved * 30**2) / 2

    most = optimize.brentq(lambda moved: divergence(moved) - SHIFT, share, 1, xtol=1e-15)
    least = optimize.brentq(lambda moved: divergence(moved) - SHIFT, 0, share) if divergence(0) > SHIFT else 0
    best = np.clip((1 - 1 / 30**2) / 2, least, most)
    fit = dr.solve(GAUSSIAN, nominal, shift=SHIFT, rho=0)
    assert fit.converged
    assert_allclose(fit.value, least_risk(best), rtol=2e-8)
    assert_allclose(fit.w[0], 30 * best, atol=1e-5)


@pytest.mark.parametrize("shift", [SHIFT, SATURATING_SHIFT])
def test_groups_that_are_copies_of_each_other_give_the_fit_with_no_shift(shift):
    nominal, _ = grouped_problem(POISSON)
    copies = jax.tree.map(lambda field: np.concatenate([field] * 3), nominal)._replace(
        group=np.repeat([0, 1, 2], CELLS)
    )
    fit = dr.solve(POISSON, copies, shift=shift, rho=0.01)
    expected = dr.solve(POISSON, nominal, shift=0, rho=0.01)
    assert fit.converged
    assert_allclose(fit.value, expected.value, rtol=2e-8)
    assert_allclose(fit.w, expected.w, atol=1e-5)


def test_separation_counts_only_where_the_worst_law_has_weight():
    # The first group's classes overlap, with a slope of 0. The second's are separated, and only it has the last column.
    x = np.column_stack([np.ones(8), [-1, -1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, -2, -1, 1, 2]])
    y = np.array([0, 1, 0, 1, 0, 0, 1, 1.0])
    nominal = dr.Nominal(x, np.ones(8), y, group=np.repeat([0, 1], 4), loss_offset=np.zeros(8))
    assert dr.solve(BERNOULLI, nominal, shift=SHIFT, rho=0).status == dr.Status.NO_MINIMISER
    fit = dr.solve(BERNOULLI, nominal, shift=SATURATING_SHIFT, rho=0)
    assert fit.converged
    assert_allclose(fit.value, np.log(2), rtol=1e-8)


def test_groups_that_are_separated_in_opposite_directions_hold_each_other_in_place():
    x = np.column_stack([np.ones(8), np.tile([-2, -1, 1, 2], 2), np.zeros(8)])
    y = np.array([0, 0, 1, 1, 1, 1, 0, 0.0])
    nominal = dr.Nominal(x, np.repeat([9.0, 1], 4), y, group=np.repeat([0, 1], 4), loss_offset=np.zeros(8))
    most = optimize.brentq(lambda q: special.rel_entr([q, 1 - q], [0.1, 0.9]).sum() - SHIFT, 0.1, 0.5, xtol=1e-15)
    fit = dr.solve(BERNOULLI, nominal, shift=SHIFT, rho=0)
    expected = dr.solve(BERNOULLI, nominal._replace(p=np.repeat([1 - most, most], 4)), shift=0, rho=0)
    assert fit.converged
    assert_allclose(fit.w, expected.w, atol=1e-6)


@pytest.mark.parametrize("group", [LABELS, slow(None)])
def test_a_fit_that_collapses_has_the_worst_mean_of_the_offsets_for_its_value(group):
    nominal, _ = grouped_problem(POISSON)
    nominal = nominal._replace(group=group)
    fit = dr.solve(POISSON, nominal, shift=SHIFT, rho=5.0)
    assert fit.converged
    assert fit.collapsed
    assert_array_equal(fit.w, 0)
    assert_allclose(fit.value, conic_answer("poisson", nominal, SHIFT, 5.0).value, atol=1e-7)


def test_a_constant_offset_moves_only_the_value():
    nominal, rho = grouped_problem(POISSON)
    fit = dr.solve(POISSON, nominal, shift=3.0, rho=rho)
    moved = dr.solve(POISSON, nominal._replace(loss_offset=nominal.loss_offset + 1e6), shift=3.0, rho=rho)
    assert moved.converged
    assert_allclose(moved.value - 1e6, fit.value, atol=3e-8)
    assert_allclose(moved.w, fit.w, atol=1e-5)


@pytest.mark.slow
def test_the_deviance_gives_one_fit_whether_or_not_it_is_measured_from_a_baseline():
    nominal, _ = grouped_problem(POISSON)
    baseline = np.linspace(-1, 1, CELLS)
    divergence = special.kl_div(nominal.mean, np.exp(baseline))
    fit = dr.solve(POISSON, nominal._replace(baseline=baseline, loss_offset=divergence), shift=SHIFT, rho=0)
    expected = dr.solve(POISSON, nominal, shift=SHIFT, rho=0)
    assert fit.converged
    assert_allclose(fit.value, expected.value, atol=2e-8)
    assert_allclose(fit.w, expected.w, atol=1e-5)


def test_an_offset_that_cancels_a_large_loss_leaves_only_its_rounding():
    nominal = location_problem(np.array([-2, 0, 4, 6]) + 1e5, [0, 0, 1, 1], p=[1, 1, 3, 3])
    fit = dr.solve(GAUSSIAN, nominal, shift=SATURATING_SHIFT, rho=0)
    assert fit.converged
    assert abs(fit.value - 5) <= fit.gap < 1e-4
    assert_allclose(fit.w[0], 1e5 + 2, rtol=0, atol=1e-5)


def test_neither_order_nor_names_nor_padding_matter_and_nothing_recompiles():
    nominal, rho = grouped_problem(POISSON)
    fit = dr.solve(POISSON, nominal, shift=SHIFT, rho=rho)
    order = np.random.default_rng(0).permutation(CELLS)
    other = jax.tree.map(lambda field: np.concatenate([field[order], np.full_like(field[:2], -7)]), nominal)
    other.p[CELLS:] = 0
    other.group[:CELLS] = CELLS - other.group[:CELLS]
    other.loss_offset[CELLS:] = np.nan
    with CompileCounter() as compiled:
        again = dr.solve(POISSON, other, shift=SHIFT, rho=np.append(rho[order], [1, 1]))
        dr.solve(POISSON, nominal._replace(group=np.arange(CELLS)), shift=SHIFT, rho=rho)
    assert compiled.count == 0
    assert_allclose(again.w, fit.w, atol=1e-10)
    assert_allclose(again.q, np.append(np.asarray(fit.q)[order], [0, 0]), atol=1e-10)


@pytest.mark.parametrize("label", [-1, CELLS, 0.5, np.nan, 2**32])
def test_a_bad_label_gives_its_status(label):
    nominal, rho = grouped_problem(POISSON)
    nominal = nominal._replace(group=np.append(LABELS[1:], label))
    fit = dr.solve(POISSON, nominal, shift=SHIFT, rho=rho)
    assert fit.status == dr.Status.INVALID_GROUPS
    assert np.isnan(fit.value)
    assert np.isnan(dr.min_eps(nominal, rho))
    assert np.isnan(jax.jit(dr.min_eps)(nominal, rho))


def test_a_bad_offset_gives_its_status_and_a_bad_shape_an_error():
    nominal, rho = grouped_problem(POISSON)
    infinite = nominal._replace(loss_offset=np.full(CELLS, np.inf))
    assert dr.solve(POISSON, infinite, shift=SHIFT, rho=rho).status == dr.Status.NOT_FINITE
    for name, field in [("group", LABELS[1:]), ("group", 0), ("group", ["a"] * CELLS), ("loss_offset", np.ones(3))]:
        with pytest.raises(ValueError, match=f"{name} must"):
            dr.solve(POISSON, nominal._replace(**{name: field}), shift=SHIFT, rho=rho)


@pytest.mark.slow
def test_each_lane_may_have_its_own_labels():
    nominal, rho = grouped_problem(POISSON)
    labels = np.stack([LABELS, np.arange(CELLS), np.arange(CELLS) % 2, LABELS + 1])

    def fit_with(group):
        return dr.solve(POISSON, nominal._replace(group=group), shift=SHIFT, rho=rho)

    fits = jax.jit(jax.vmap(fit_with))(labels)
    assert_array_equal(fits.status, [0, 0, 0, dr.Status.INVALID_GROUPS])
    assert_allclose(fits.w, [fit_with(group).w for group in labels], atol=1e-8)


@pytest.mark.parametrize(("name", "columns"), [slow("poisson", 3), slow("poisson", 100), slow("categorical", 100)])
def test_a_penalised_fit_agrees_with_cvxpy_whether_tall_or_wide(name, columns):
    family = FAMILIES[name]
    nominal, rho = grouped_problem(family)
    more_columns = np.random.default_rng(0).normal(size=(CELLS, columns - 3))
    nominal = nominal._replace(x=np.column_stack([nominal.x, more_columns]))

    def extra(w):
        if name == "categorical":
            w = cp.hstack([w, np.zeros((columns, 1))]) @ (np.eye(3) - 1 / 3)
        return 0.03 * cp.sum(cp.abs(w)) + 0.1 * cp.sum_squares(w), [w >= -0.02]

    for shift in (SHIFT, 3.0):
        fit = dr.solve(family, nominal, shift=shift, rho=rho, l1=0.03, l2=0.1, lower=-0.02)
        answer = conic_answer(name, nominal, shift, rho, extra)
        assert fit.converged
        assert fit.iterations < 25
        assert_allclose(fit.value, answer.value, atol=1e-7)
        assert_allclose(fit.w, answer.w, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [SHIFT, SATURATING_SHIFT])
def test_float32_keeps_its_digits_in_groups_of_many_cells(shift):
    nominal, rho = grouped_problem(POISSON)
    nominal = in_float32(nominal)
    copies = 7000
    many = jax.tree.map(lambda field: np.repeat(field, copies, axis=0), nominal)
    fit = dr.solve(POISSON, many, shift=shift, rho=np.repeat(rho, copies))
    expected = dr.solve(POISSON, nominal._replace(x=nominal.x.astype(float)), shift=shift, rho=rho)
    assert fit.w.dtype == np.float32
    assert fit.converged
    assert abs(fit.value - expected.value) <= fit.gap + 1e-6
    assert_allclose(np.sum(np.asarray(fit.q, float)), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("poisson", 3), slow("poisson", 100), slow("categorical", 3), slow("gaussian_mean_variance", 3)],
)
def test_derivatives_agree_with_central_differences(name, columns):
    family = FAMILIES[name]
    nominal, rho = grouped_problem(family)
    rng = np.random.default_rng(0)
    x = np.column_stack([nominal.x, rng.normal(size=(CELLS, columns - 3))])
    numbers = nominal._replace(x=x, group=None, offset=rng.normal(size=nominal.mean.shape) / 50)

    def summary(numbers, shift, rho, l2, tol=None):
        fit = dr.solve(family, numbers._replace(group=LABELS), shift=shift, rho=rho, l2=l2, tol=tol)
        return jnp.stack([fit.value, jnp.sum(fit.w), fit.q @ np.arange(CELLS)])

    jacobian = jax.jit(jax.jacrev(lambda inputs: summary(*inputs)))
    # At the larger shifts the worst groups tie, and rounding differs from one to the next.
    for shift in (0.01, 2.9, 3.0, 3.1):
        inputs = (numbers, shift, rho, 0.001 * columns)
        direction = relative_direction(inputs)
        slopes = jax.tree.map(
            lambda slope, change: np.tensordot(slope, change, np.ndim(change)), jacobian(inputs), direction
        )
        expected = central_difference(functools.partial(summary, tol=1e-12), inputs, direction)
        assert_allclose(sum(jax.tree.leaves(slopes)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_derivatives_of_a_collapsed_fit_follow_its_offsets():
    nominal, _ = grouped_problem(POISSON)

    @jax.jit
    @jax.grad
    def slopes(inputs):
        loss_offset, shift = inputs
        return dr.solve(POISSON, nominal._replace(loss_offset=loss_offset), shift=shift, rho=5.0).value

    worst = dr.worst_case(POISSON, nominal, shift=SHIFT, rho=5.0, natural=np.zeros(CELLS))
    in_offset, in_shift = slopes((nominal.loss_offset, SHIFT))
    assert_allclose(in_offset, worst.q, atol=1e-8)
    assert_allclose(in_shift, worst.beta, rtol=1e-6)
    assert slopes((nominal.loss_offset, 0.0))[1] == np.inf

    # With equal offsets all weights are as bad as each other, so the value has a kink in them and none in the shift.
    equal = np.full(CELLS, 0.3)
    in_offset, in_shift = slopes((equal, SHIFT))
    assert np.all(np.isnan(in_offset))
    assert_allclose(in_shift, 0, atol=1e-8)
    assert slopes((equal, 0.0))[1] == 0
