"""What each plot draws, read back from its axes."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from drmle_jax import plots
from drmle_jax.estimators import RobustGLM

RNG = np.random.default_rng(0)
# The second name is not valid mathematics, so it must be drawn as plain text.
FRAME = pd.DataFrame(RNG.normal(size=(60, 3)), columns=["noise", "$a^^b$", "age"])
COUNTS = RNG.poisson(np.exp(1 + FRAME.to_numpy() @ [0, -0.4, 0.8]))


@pytest.fixture
def ax():
    """Axes that must end up labelled and drawable, with any legend beside them."""
    figure = Figure(layout="constrained")
    ax = figure.subplots()
    yield ax
    figure.savefig(io.BytesIO())
    assert ax.get_xlabel() and ax.get_ylabel()
    if ax.get_legend() is not None:
        assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())


def legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_coefficient_path_shows_the_largest_slopes_and_the_chosen_radius(ax):
    model = RobustGLM().fit(FRAME, COUNTS)
    *slopes, chosen = plots.coefficient_path(model, ax, largest=2).lines
    assert legend_labels(ax)[:-1] == ["age", "$a^^b$"]
    for line, name in zip(slopes, ["age", "$a^^b$"], strict=True):
        assert_array_equal(line.get_xdata(), model.coef_path_.index)
        assert_array_equal(line.get_ydata(), model.coef_path_[name])
    assert_array_equal(chosen.get_xdata(), model.radius_)


def test_the_worst_case_law_has_the_nominal_means_across_and_the_worst_means_up(ax):
    weights = np.append(0, np.ones(59))
    model = RobustGLM(radius=0.01, shift=0.02).fit(FRAME, COUNTS, weights)
    (points,) = plots.worst_case_law(model, ax).collections
    across, up = points.get_offsets().T
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("nominal mean", "worst-case mean")
    # With a shift the nominal is empirical, so its means are the counts.
    assert_allclose(across, COUNTS[1:])
    assert_allclose(up, model.worst_mean_[1:])
    assert_allclose(points.get_array(), np.log2(59 * model.worst_weight_[1:]))


def test_the_validation_surface_marks_its_lowest_point(ax):
    deviance = np.array([[3.0, 2.0, 1.0], [4.0, np.nan, 2.5]])
    surface = pd.DataFrame(
        {"shift": np.repeat([0, 0.1], 3), "fraction": np.tile([0, 0.5, 1], 2), "deviance": deviance.ravel()}
    )
    (star,) = plots.validation_surface(surface, ax).lines
    assert_array_equal(ax.images[0].get_array().filled(np.nan), deviance)
    assert_array_equal(star.get_xydata(), [[2, 0]])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "0.5", "1"]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "0.1"]


def test_stress_curves_are_drawn_under_their_names(ax):
    curves = {
        "plain": pd.DataFrame({"shift": [0, 0.1, 1], "deviance": [1.0, 2.0, 5.0]}),
        "robust": pd.DataFrame({"shift": [0, 0.1, 1], "deviance": [1.2, 1.8, 3.0]}),
    }
    lines = plots.stress_curves(curves, ax).lines
    assert legend_labels(ax) == list(curves)
    for line, curve in zip(lines, curves.values(), strict=True):
        assert_array_equal(line.get_xydata(), curve[["shift", "deviance"]])


def test_row_weights_mark_the_distrusted_rows(ax):
    y = FRAME["age"].to_numpy() + np.random.default_rng(1).uniform(-1, 1, 60)
    y[[7, 30]] = 99
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(FRAME, y)
    model.set_params(corruption=0)
    trusted, distrusted = plots.row_weights(model, ax).collections
    assert_array_equal(distrusted.get_offsets(), [[7, 0], [30, 0]])
    assert_array_equal(trusted.get_offsets()[:, 1], np.delete(model.row_weight_, [7, 30]))


def test_group_shares_show_the_worst_groups_first(ax):
    groups = np.tile(["a", "$b^^c$", "d"], 20)
    model = RobustGLM(shift=0.1, shift_among="groups").fit(FRAME, COUNTS, groups=groups)
    in_sample, in_worst_case = plots.group_shares(model, ax, worst=2).containers
    expected = model.group_results_.nlargest(2, "deviance")
    assert [label.get_text() for label in ax.get_yticklabels()] == list(expected.index)
    assert_allclose(in_sample.datavalues, expected["share"])
    assert_allclose(in_worst_case.datavalues, expected["worst_case_share"])
    assert ax.yaxis_inverted()
    assert "worst 2 of 3" in ax.get_ylabel()


@pytest.mark.parametrize(
    ("plot", "cure"),
    [(plots.coefficient_path, 'radius="cv"'), (plots.row_weights, "corruption"), (plots.group_shares, "shift_among")],
)
def test_a_plot_with_nothing_to_show_says_what_to_fit(plot, cure):
    with pytest.raises(ValueError, match=cure):
        plot(RobustGLM(radius=0).fit(FRAME, COUNTS).set_params(radius="cv", corruption=0.1))
