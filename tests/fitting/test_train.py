import numpy as np
import optax
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import CELLS, POISSON, random_problem


def linear(params, x):
    return x @ params["w"]


def test_training_a_linear_model_reaches_the_exact_value():
    for seed in range(4):
        nominal, eps, rho = random_problem(POISSON, seed)
        trained = dr.train(POISSON, nominal, eps, rho, linear, {"w": np.zeros(3)})
        exact = dr.solve(POISSON, nominal, eps, rho)
        assert -1e-8 < trained.value - exact.value < 1e-3
        natural = nominal.x @ trained.params["w"]
        assert_allclose(dr.worst_case(POISSON, nominal, eps, rho, natural).value, trained.value)


def test_training_uses_the_offset_and_the_link_and_a_line_search_and_keeps_other_leaves():
    # At radius 0, the MLE of a constant in a gamma model with a log link is log E[y exp(-offset)].
    nominal, _, _ = random_problem(POISSON, 0)
    nominal = nominal._replace(offset=np.linspace(0, 1, CELLS))
    expected = np.log(nominal.p @ (nominal.mean * np.exp(-nominal.offset)))

    def constant(params, x):
        return params["level"] * x[:, params["column"]]

    family = dr.families.gamma(2.0, link="log")
    start = {"level": 0.0, "column": 0, "name": "intercept"}
    trained = dr.train(family, nominal, None, 0, constant, start, shift=0, optimizer=optax.lbfgs(), steps=20)
    assert_allclose(trained.params["level"], expected, atol=1e-6)
    assert trained.params["column"] == 0
    assert trained.params["name"] == "intercept"


def test_training_says_whether_it_ran_all_its_steps_or_diverged():
    problem = random_problem(POISSON, 0)
    for rate, status in ((0.01, dr.Status.RAN_ALL_STEPS), (100.0, dr.Status.DIVERGED)):
        trained = dr.train(POISSON, *problem, linear, {"w": np.zeros(3)}, optimizer=optax.sgd(rate), steps=5)
        assert trained.status == status
        assert_allclose(trained.value, np.nanmin(trained.history))


def test_an_empty_set_trains_nothing():
    nominal, _, rho = random_problem(POISSON, 0)
    trained = dr.train(POISSON, nominal, 0.0, rho, linear, {"w": np.zeros(3)})
    assert trained.status == dr.Status.EMPTY_SET
    assert np.isnan(trained.params["w"]).all()
