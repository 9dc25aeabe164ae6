"""The test for separation, under each kind of penalty."""

import numpy as np
import pytest

import drmle_jax as dr
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import prepare
from drmle_jax.solver.prepare.separation import separable_cells
from tests.cases import POISSON

# The last two cells form a group with no events, whose loss falls for ever as its coefficient goes to -inf. The first
# cell has no event either, but the rest of its group holds it.
IN_GROUP = np.arange(6) >= 4
NOMINAL = dr.Nominal(x=np.column_stack([np.ones(6), IN_GROUP]), p=np.ones(6), mean=np.array([0.0, 1, 2, 3, 0, 0]))


@program(work=little_work)
def separable(nominal, penalty):
    design = prepare(POISSON, nominal, None, penalty.weakest(POISSON))
    return separable_cells(POISSON, design, penalty)


@pytest.mark.parametrize(
    ("on_the_group", "separates"),
    [
        ({}, True),
        ({"l1": 0.1}, False),
        ({"l2": 0.1}, False),
        ({"lower": -5}, False),
        ({"upper": 5}, True),
        ({"lower": -5, "upper": 5}, False),
    ],
    ids=str,
)
def test_a_group_with_no_events_is_separable_unless_the_penalty_holds_it(on_the_group, separates):
    no_effect = {"l1": 0.0, "l2": 0.0, "lower": -np.inf, "upper": np.inf}
    penalty = Penalty(**{name: np.array([none, on_the_group.get(name, none)]) for name, none in no_effect.items()})
    assert separable(NOMINAL, penalty).tolist() == (IN_GROUP & separates).tolist()
