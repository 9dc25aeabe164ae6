"""Every entry point refuses the same faulty input, and jobs that cannot fit in memory."""

import jax
import numpy as np
import pytest

import drmle_jax as dr
from drmle_jax.runtime.conversion import as_float
from tests.cases import CELLS, POISSON, random_problem

NOMINAL, _, _ = random_problem(POISSON, 0)
X = NOMINAL.x
Y = np.arange(CELLS) % 5
W = np.zeros(3)
TAKE_A_VECTOR = {
    "empirical_nominal y": lambda v: dr.empirical_nominal(POISSON, X, v),
    "empirical_nominal x": lambda v: dr.empirical_nominal(POISSON, v[:, None], Y),
    "mle_nominal weights": lambda v: dr.mle_nominal(POISSON, X, Y, weights=v),
    "solve mean": lambda v: dr.solve(POISSON, NOMINAL._replace(mean=v), 0.1, 0),
    "solve rho": lambda v: dr.solve(POISSON, NOMINAL, 0.1, v),
    "sweep shift": lambda v: dr.sweep(POISSON, NOMINAL, shift=v, rho=0),
    "sweep l2": lambda v: dr.sweep(POISSON, NOMINAL, 0, 0, l2=v[:, None]),
    "worst_case": lambda v: dr.worst_case(POISSON, NOMINAL, 0.1, 0, v),
    "min_eps": lambda v: dr.min_eps(NOMINAL._replace(p=v), 0),
    "score": lambda v: dr.score(POISSON, W, X, Y, offset=v),
    "robust_mean": lambda v: dr.robust_mean(v, 0.1),
    "robust_mean weights": lambda v: dr.robust_mean(Y, 0.1, weights=v),
    "psi": POISSON.psi,
    "binomial": dr.families.binomial,
    "coverage_radii": lambda v: dr.theory.coverage_radii(POISSON, v),
    "limit_law": lambda v: dr.theory.limit_law(POISSON, X, v, W),
    "simulate": lambda v: dr.consistency.simulate(jax.random.key(0), POISSON, X, v, W, 100, 2),
    "resolution": lambda v: dr.kltv.resolution(v, Y, 0.1),
    "worst_case_loss": lambda v: dr.kltv.worst_case_loss(v, Y, 0.1, 0.1),
    "huber_estimate": lambda v: dr.kltv.huber_estimate(v, 1.0),
    "location_interval": lambda v: dr.kltv.location_interval(v, 0.1),
    "mean_set": lambda v: dr.kltv.mean_set(POISSON, v, 0.1),
}


@pytest.mark.parametrize("name", TAKE_A_VECTOR)
def test_masked_entries_and_durations(name):
    with pytest.raises(ValueError, match="masked"):
        TAKE_A_VECTOR[name](np.ma.masked_equal(Y + 1, 1))
    with pytest.raises(ValueError, match="timedelta64"):
        TAKE_A_VECTOR[name](np.array([*Y[1:], "NaT"], "timedelta64[s]"))


@pytest.mark.parametrize("level", [0, 1, 95, -0.5, np.nan])
def test_a_level_outside_the_unit_interval(level):
    for call in (
        lambda: dr.theory.coverage_radii(POISSON, Y, level),
        lambda: dr.theory.LimitLaw(np.ones((1, 1))).quantile(level),
        lambda: dr.theory.wald_interval(POISSON, NOMINAL._replace(count=Y), W, level=level),
        lambda: dr.kltv.location_interval(Y, 0.1, level),
        lambda: dr.kltv.mean_set(POISSON, Y, 0.1, level),
    ):
        with pytest.raises(ValueError, match="level"):
            call()
    assert np.isnan(jax.jit(dr.theory.coverage_radii)(POISSON, Y + 1, level)).all()


def test_negative_counts():
    nominal = NOMINAL._replace(count=Y - 1)
    for call in (
        lambda: dr.theory.coverage_radii(POISSON, Y - 1),
        lambda: dr.theory.wald_interval(POISSON, nominal, W),
        lambda: POISSON.sample_mean(jax.random.key(0), np.zeros(CELLS), Y - 1),
    ):
        with pytest.raises(ValueError, match="count must be at least 0"):
            call()
    assert dr.worst_case(POISSON, nominal, 0.1, 0, np.zeros(CELLS)).status == dr.Status.INVALID_WEIGHTS


def test_an_array_may_be_changed_as_soon_as_the_call_returns():
    for size in range(10**5, 10**5 + 20):
        values = np.ones(size)
        found = as_float(values, np.float64)
        values[:] = 2
        assert np.all(np.asarray(found) == 1)


def test_jobs_beyond_any_memory_are_refused():
    radii = np.linspace(0, 1, 10**6)
    with pytest.raises(ValueError, match=r"1,000,000,000,000 fits.*GB.*part of the grid"):
        dr.sweep(POISSON, NOMINAL, shift=radii, rho=radii[:, None, None])
    with pytest.raises(ValueError, match=r"One fit.*merge columns or classes"):
        dr.solve(dr.families.categorical(10**6), dr.Nominal(X, NOMINAL.p, np.zeros((CELLS, 10**6 - 1))), 0, 0)
    with pytest.raises(ValueError, match="repeats would need"):
        dr.consistency.simulate(jax.random.key(0), POISSON, X, NOMINAL.p, W, 100, 10**12)


@pytest.mark.slow
def test_memory_grows_as_the_square_of_the_classes():
    def scratch(classes):
        x, p, mean = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((100, 5), (100,), (100, classes - 1)))
        program = jax.jit(dr.solve).lower(dr.families.categorical(classes), dr.Nominal(x, p, mean), 0.1, 0.01)
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch(200) < 4.5 * scratch(100) < 4.5 * 15 * 4 * 100 * 100**2
