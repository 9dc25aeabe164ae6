import numpy as np
import optax
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import POISSON, random_problem


def linear(params, x):
    return x @ params["w"]


def test_training_a_linear_model_reaches_the_exact_value():
    for seed in range(4):
        problem = random_problem(POISSON, seed)
        trained, exact = dr.train(POISSON, *problem, linear, {"w": np.zeros(3)}), dr.solve(POISSON, *problem)
        assert -1e-8 < trained.value - exact.value < 1e-3
        assert_allclose(dr.worst_case(POISSON, *problem, problem[0].x @ trained.params["w"]).value, trained.value)


def test_training_says_whether_it_ran_all_its_steps_or_diverged():
    problem = random_problem(POISSON, 0)
    for rate, status in ((0.01, dr.Status.RAN_ALL_STEPS), (100.0, dr.Status.DIVERGED)):
        trained = dr.train(POISSON, *problem, linear, {"w": np.zeros(3)}, optimizer=optax.sgd(rate), steps=5)
        assert trained.status == status
        assert_allclose(trained.value, np.nanmin(trained.history))


def test_an_empty_set_trains_nothing():
    nominal, _, rho = random_problem(POISSON, 0)
    trained = dr.train(POISSON, nominal, 0.0, rho, linear, {"w": np.zeros(3)})
    assert trained.status == dr.Status.EMPTY_SET and np.isnan(trained.params["w"]).all()
