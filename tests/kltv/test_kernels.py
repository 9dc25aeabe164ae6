"""The kernels against conic programs, differences and closed forms."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import rel_entr

from drmle_jax import kltv
from tests.cases import slow

CELLS = 6


def random_case(seed):
    """Return two laws, a loss and two radii. They come from small whole numbers, so that zeros and ties are common."""
    rng = np.random.default_rng(seed)
    s, p = (rng.integers(0, 4, CELLS) + np.eye(CELLS)[rng.integers(CELLS)] for _ in range(2))
    return s / s.sum(), p / p.sum(), rng.integers(-2, 3, CELLS) * 1.0, *rng.choice([0, 0.02, 0.1, 0.3], 2)


def within(law, centre, radius):
    return [cp.sum(law) == 1, cp.norm1(law - centre) <= 2 * radius] if radius else [law == centre]


@pytest.mark.parametrize("seed", range(40))
def test_resolution_and_its_minimisers_agree_with_cvxpy(seed):
    s, p, _, eps, eta = random_case(seed)
    value, (data, model) = kltv.resolution(s, p, eps, eta), kltv.resolution_minimisers(s, p, eps, eta)
    if eps == 0 and s[p == 0].sum() > eta:
        assert value == np.inf
        return
    a, b = cp.Variable(CELLS, nonneg=True), cp.Variable(CELLS, nonneg=True)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(a, b))), within(a, s, eta) + within(b, p, eps))
    problem.solve("CLARABEL")
    assert_allclose(value, problem.solution.opt_val, atol=1e-6)
    assert_allclose([rel_entr(np.round(data, 15), model).sum(), data.sum(), model.sum()], [value, 1, 1], atol=1e-12)
    assert np.abs(data - s).sum() <= 2 * eta + 1e-12 and np.abs(model - p).sum() <= 2 * eps + 1e-12


@pytest.mark.parametrize("seed", range(40))
def test_worst_case_loss_and_its_maximiser_agree_with_cvxpy(seed):
    s, _, loss, r, eps = random_case(seed)
    q, law = cp.Variable(CELLS, nonneg=True), cp.Variable(CELLS, nonneg=True)
    near_data = [cp.sum(q) == 1, cp.sum(cp.rel_entr(s[s > 0], q[s > 0])) <= r] if r else [q == s]
    expected = cp.Problem(cp.Maximize(loss @ law), near_data + within(law, q, eps)).solve("CLARABEL")
    value, worst = jax.value_and_grad(kltv.worst_case_loss)(loss, s, r, eps)
    assert_allclose(value, expected, atol=1e-6)
    assert_allclose(worst, kltv.worst_case_distribution(loss, s, r, eps))
    assert_allclose(worst.sum(), 1)
    assert kltv.resolution(s, worst, eps + 1e-12) <= r + 1e-9


@pytest.mark.parametrize("kernel", [kltv.resolution, kltv.worst_case_loss])
def test_gradients_match_central_differences(kernel):
    rng = np.random.default_rng(0)
    point = (*rng.dirichlet(np.ones(CELLS), 2), np.array(0.05), np.array(0.03))
    for index, gradient in enumerate(jax.jit(jax.grad(kernel, (0, 1, 2, 3)))(*point)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        ahead, behind = (kernel(*point[:index], point[index] + sign * step, *point[index + 1 :]) for sign in (1, -1))
        assert_allclose(np.sum(gradient * step), (ahead - behind) / 2, rtol=1e-6)


def test_batches_vmap_and_float32_agree_with_single_calls():
    s, p, loss, eps, r = (np.array(part) for part in zip(*map(random_case, range(8)), strict=True))
    for kernel, args in ((kltv.resolution, (s, p, eps)), (kltv.worst_case_loss, (loss, s, r, eps))):
        expected = [kernel(*one) for one in zip(*args, strict=True)]
        assert_allclose(kernel(*args), expected, atol=1e-12)
        single = jax.vmap(kernel)(*map(np.float32, args))
        assert single.dtype == np.float32
        assert_allclose(single, expected, atol=1e-5)


def test_faulty_masses_give_nan_and_an_infinite_loss_is_reached_if_it_can_be():
    assert np.isnan(
        [kltv.resolution([0.5, -0.1], [0.5, 0.5], 0.1), kltv.worst_case_loss([1, 2], [0.5, 0.5], -1, 0.1)]
    ).all()
    assert [kltv.worst_case_loss([1, np.inf], [1, 0], 0, eps) for eps in (0, 0.1)] == [1, np.inf]


def test_the_set_of_a_coin_has_a_closed_form():
    def coin(theta):
        return jnp.stack([theta, 1 - theta])

    grid = np.linspace(0.01, 0.99, 50)
    found = jax.jit(lambda eps: kltv.confidence_set([30, 70], coin, grid, 0.0, eps))(0.1)
    assert found.count == 1 and not found.touches.any()
    assert_allclose([*found.intervals[0], found.radius], [0.2, 0.4, 0.1])
    assert_allclose(kltv.parametric_worst_case_loss([5, 0], [30, 70], coin, grid, 0.0, 0.1), [2, 0.4])


def test_the_smoothed_set_ends_where_the_smoothed_resolution_is_the_rate():
    data = np.append(stats.norm.ppf(np.linspace(0.05, 0.95, 12)), np.inf)
    found = kltv.smoothed_set(data, np.linspace(-4, 4, 33), 0.1, 0.1, 0.15)
    assert found.count == 1
    assert_allclose([kltv.smoothed_resolution(data, end, 0.1, 0.15) for end in found.intervals[0]], 0.1)
    assert_allclose(found.intervals[0].sum(), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "law"), [("normal", stats.norm), slow("laplace", stats.laplace), slow("logistic", stats.logistic)]
)
@pytest.mark.parametrize("eps", [0, 0.1])
def test_the_least_favourable_pair_attains_the_rate(family, law, eps):
    x, step = np.linspace(-30, 30, 60_001, retstep=True)
    left, right, data = kltv.least_favourable(x, 1.5, eps, family)
    rate = kltv.worst_case_rate(1.5, eps, family)
    assert_allclose(
        step * np.array([left.sum(), data.sum(), np.abs(right - law.pdf(x - 1.5)).sum() / 2]),
        [1, 1, eps],
        atol=1e-6,
    )
    assert_allclose(kltv.resolution(data, law.pdf(x + 1.5), eps), rate, atol=1e-6)
    assert_allclose(kltv.worst_case_radius(rate, eps, family), 1.5)


def test_the_almost_sure_rate_at_the_papers_example():
    # The reference cases give this radius for r = 0.9, where the best true location is not 0.
    worst = kltv.almost_sure_rate(2.266494, 0.1)
    assert_allclose(worst.rate, 0.9, atol=1e-5)
    assert 0 <= worst.gap < 1e-6
    step = worst.x[1] - worst.x[0]
    distance_from_truth = step * np.abs(worst.density - stats.norm.pdf(worst.x - worst.theta)).sum() / 2
    assert_allclose(distance_from_truth, 0.1, atol=1e-6)


def test_float64_is_got_eagerly_without_the_global_setting():
    with jax.enable_x64(False):
        radius = kltv.worst_case_radius(0.0, 0.1)
    assert radius.dtype == np.float64
    assert_allclose(radius, stats.norm.ppf(0.6), rtol=1e-14)


def test_the_resolution_curves_as_the_divergence_between_equal_laws():
    p = jnp.array([0.5, 0.3, 0.2])
    hessian = jax.hessian(lambda p_hat: kltv.resolution(p_hat, p, 0.0))(p)
    assert_allclose(hessian, np.diag(1 / p) - 1, atol=1e-12)
