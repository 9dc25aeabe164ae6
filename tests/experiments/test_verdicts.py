"""The rules that turn measurements into verdicts. Each must be able to fail."""

import numpy as np
import pytest

from experiments.common.verdicts import Verdict, chance_limit, distance_by_chance, reaches_level
from experiments.studies.poisson import verdict_on_gains


def test_a_verdict_needs_a_case():
    with pytest.raises(ValueError, match="at least one case"):
        Verdict.of([], summary="", rule="")


@pytest.mark.parametrize(
    ("means", "outcome"), [((5, 9), "holds"), ((5, 0.1), "holds in part"), ((-5, 0.1, np.nan), "fails")]
)
def test_a_gain_counts_only_if_chance_cannot_explain_it(means, outcome):
    noise = np.tile([-1.0, 1.0], 50)
    assert verdict_on_gains([mean + noise for mean in means]).outcome == outcome


def test_chance_fails_a_true_claim_once_in_a_hundred_runs():
    rng = np.random.default_rng(0)
    furthest = np.abs(rng.normal(size=(100_000, 20))).max(axis=1)
    assert np.mean(furthest > chance_limit(20)) == pytest.approx(0.01, abs=0.001)
    # Far out, Kolmogorov's law has the tail 2 exp(-2 t^2).
    assert distance_by_chance(10**6, 200) == pytest.approx(np.sqrt(np.log(2 * 200 / 0.01) / 2) / 1000, rel=1e-3)


def test_the_same_shortfall_in_coverage_passes_in_few_runs_and_not_in_many():
    assert reaches_level(0.93, 0.95, runs=100, cases=1)
    assert not reaches_level(0.93, 0.95, runs=10_000, cases=1)
