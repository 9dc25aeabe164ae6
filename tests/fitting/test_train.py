import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import CELLS, POISSON, random_problem, slow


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


def centred(params, x, stats):
    """A linear model of columns less their running mean, with its statistics in float32 as flax keeps them."""
    predictor = (x[:, 1:] - stats["mean"][None]) @ params["w"] + params["level"]
    return predictor, {"mean": 0.5 * stats["mean"] + 0.5 * x[:, 1:].mean(axis=0), "calls": stats["calls"] + 1}


@pytest.mark.parametrize(
    "optimizer", [optax.adamw(0.05, weight_decay=0.1), slow(optax.lbfgs())], ids=["weight decay", "line search"]
)
def test_state_moves_only_as_the_model_moves_it_once_in_each_step(optimizer):
    nominal, eps, rho = random_problem(POISSON, 0)
    params = {"w": np.zeros(2), "level": 0.0}
    stats = {"mean": np.zeros(2, np.float32), "calls": 0}
    trained = dr.train(POISSON, nominal, eps, rho, centred, params, state=stats, optimizer=optimizer, steps=12)

    best_step = np.argmin(trained.history)
    assert best_step > 0 and trained.state["calls"] == best_step
    column_means = nominal.x[:, 1:].mean(axis=0)
    assert_allclose(trained.state["mean"], column_means * (1 - 0.5**best_step), rtol=1e-5)
    natural, _ = centred(trained.params, nominal.x, trained.state)
    assert_allclose(dr.worst_case(POISSON, nominal, eps, rho, natural).value, trained.value)


class Normalised(eqx.Module):
    norm: eqx.nn.BatchNorm
    line: eqx.nn.Linear

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(2, axis_name="cells", mode="ema")
        self.line = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))

    def __call__(self, x, state):
        x, state = self.norm(x[1:], state)
        return self.line(x), state


def on_all_cells(network, x, state):
    return jax.vmap(network, in_axes=(0, None), out_axes=(0, None), axis_name="cells")(x, state)


@pytest.mark.slow
def test_an_equinox_batch_norm_learns_the_columns_and_in_inference_mode_is_left_alone():
    nominal, eps, rho = random_problem(POISSON, 0)
    network, state = eqx.nn.make_with_state(Normalised)()
    exact = dr.solve(POISSON, nominal, eps, rho)
    trained = dr.train(POISSON, nominal, eps, rho, on_all_cells, network, state=state)
    for_prediction = eqx.nn.inference_mode(trained.params)
    natural, _ = on_all_cells(for_prediction, nominal.x, trained.state)
    assert -1e-8 < dr.worst_case(POISSON, nominal, eps, rho, natural).value - exact.value < 1e-3

    tuned = dr.train(POISSON, nominal, 2 * eps, rho, on_all_cells, for_prediction, state=trained.state, steps=200)
    assert tuned.value < tuned.history[0]
    jax.tree.map(assert_array_equal, tuned.state, trained.state)


def test_statistics_among_the_parameters_and_a_model_that_drops_its_state_are_refused():
    problem = random_problem(POISSON, 0)
    flax_variables = {"params": {"w": np.zeros(3)}, "batch_stats": {"mean": np.zeros(3)}}
    for params in (flax_variables, eqx.nn.make_with_state(Normalised)()):
        with pytest.raises(ValueError, match="Pass them as state="):
            dr.train(POISSON, *problem, linear, params)
    with pytest.raises(ValueError, match="must return"):
        dr.train(POISSON, *problem, lambda params, x, state: x @ params, np.zeros(3), state=np.zeros(3))
