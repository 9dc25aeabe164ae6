"""Memory follows the job, and what cannot be held is refused before anything large is allocated."""

import contextlib
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from drmle_jax.estimators.inputs.columns import check_design
from drmle_jax.outliers import screening

ROWS = 100_000


@pytest.fixture
def four_gigabytes(monkeypatch):
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 4e9)


@contextlib.contextmanager
def refused_within_100_megabytes(cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1e8


def sites(levels, rows=ROWS):
    return pd.DataFrame({"site": pd.Categorical(np.arange(rows) % levels)})


def distinct_sparse_rows():
    row = np.arange(ROWS)
    return sparse.coo_array((1.0 + row, (row, row % 5000)))


@pytest.mark.usefixtures("four_gigabytes")
@pytest.mark.parametrize(
    ("make_table", "options", "cause"),
    [
        (lambda: pd.DataFrame({"id": [f"p{i}" for i in range(ROWS)]}), {}, "'id' is a category of 100,000.*groups"),
        (lambda: pd.DataFrame({"id": np.arange(ROWS)}), {"formula": "C(id)"}, "'id' is a category of 100,000"),
        (lambda: pd.DataFrame({"age": [f"{i}.5" for i in range(ROWS - 1)] + ["?"]}), {}, r"'\?' among them"),
        (lambda: sites(2000).assign(age=np.arange(ROWS)), {}, "100,000 distinct rows of 2,001.*rounding"),
        (lambda: sites(2000).assign(years=1.0 + np.arange(ROWS)), {"exposure": "years"}, "100,000 distinct rows"),
        (distinct_sparse_rows, {}, "solver is dense"),
        (distinct_sparse_rows, {"formula": "x0"}, "Pass a data frame"),
    ],
)
def test_a_table_too_large_is_refused_with_its_cure(make_table, options, cause):
    table = make_table()
    with refused_within_100_megabytes(cause):
        RobustGLM(**options).fit(table, np.ones(ROWS))


@pytest.mark.usefixtures("four_gigabytes")
def test_only_the_distinct_rows_count():
    level = np.arange(ROWS) % 2000
    indicators = sparse.csr_array((np.ones(ROWS), (np.arange(ROWS), level)))
    check_design(indicators, offset=np.log1p(level))
    with pytest.raises(ValueError, match="100,000 distinct rows"):
        check_design(indicators, offset=np.log1p(np.arange(ROWS)))


@pytest.mark.parametrize("outlier", [0, 1e200])
def test_too_wide_a_table_is_refused_before_the_screening_runs(monkeypatch, outlier):
    monkeypatch.delattr(screening, "_screen")
    x = np.random.default_rng(0).normal(size=(100, 1000))
    x[0] += outlier
    with pytest.raises(ValueError, match=r"there are 100 for (99|100) or more.*without corruption"):
        RobustGLM("gaussian", corruption=0.1).fit(x, x[:, 0])


@pytest.mark.usefixtures("four_gigabytes")
def test_a_screening_too_large_is_refused():
    x = np.outer(np.arange(20.0), np.ones(30_000))
    with refused_within_100_megabytes("Screening 20 rows of 30,000 columns"):
        dr.outliers.screen(dr.families.gaussian(), x, x[:, 0], 0.1)


@pytest.mark.slow
def test_a_screening_in_cells_is_that_of_their_rows():
    rng = np.random.default_rng(0)
    # With this many columns and rows, the candidates and the weighted laws are also taken in parts.
    x = np.column_stack([rng.normal(size=300), np.eye(70)[np.arange(300) % 70]])
    cell = rng.integers(300, size=30_000)
    trials = rng.integers(20, 40, len(cell))
    y = rng.binomial(trials, 1 / (1 + np.exp(2 - 0.3 * x[cell, 0]))).astype(float)
    y[:1000] = trials[:1000]
    family = dr.families.binomial(trials)
    rows = {"weights": rng.integers(3, size=len(cell)), "offset": np.zeros(len(cell))}

    in_cells = screening.screen_in_cells(family, x, cell, y, 0.1, **rows)
    assert_allclose(in_cells.distrusted[:1000], rows["weights"][:1000] > 0)
    assert in_cells.distrusted[1000:].mean() < 0.002
    expected = dr.outliers.screen(family, x[cell], y, 0.1, **rows)
    assert_allclose(in_cells.weights * in_cells.y, expected.weights * expected.y, atol=1e-8)
    assert_allclose(in_cells.weights, expected.weights, atol=1e-8)


def test_intervals_too_large_are_refused_and_the_summary_says_why(monkeypatch):
    table = sites(3, rows=60)
    model = RobustGLM("gaussian", radius=0).fit(table, np.random.default_rng(0).normal(size=60))
    monkeypatch.setattr("drmle_jax.runtime.memory._BYTES_ALWAYS_THERE", 0)
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 0)
    with pytest.raises(ValueError, match=r"Intervals for 3 coefficients.*Merge rare levels"):
        model.conf_int()
    assert "No intervals. Intervals for 3 coefficients" in model.summary()
