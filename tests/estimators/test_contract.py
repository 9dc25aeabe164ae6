"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from tests.cases import slow

# These cover each part of the contract, on data small enough to share the other tests' programs.
QUICK_CHECKS = {
    "check_classifiers_one_label",
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimators_empty_data_messages",
    "check_estimators_nan_inf",
    "check_estimators_pickle",
    "check_estimators_unfitted",
    "check_get_params_invariance",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_pipeline_consistency",
    "check_requires_y_none",
    "check_set_params",
    "check_valid_tag_types",
}
# These give a classifier three classes, whose tuning takes long to compile.
QUICK_CHECKS_OF_A_REGRESSOR = {
    "check_dont_overwrite_parameters",
    "check_estimators_fit_returns_self",
    "check_fit_score_takes_y",
    "check_methods_subset_invariance",
    "check_n_features_in_after_fitting",
    "check_sample_weights_not_overwritten",
    "check_supervised_y_2d",
}


def checks_of(estimator, quick=()):
    for instance, check in estimator_checks_generator(estimator):
        name = check.func.__name__
        case = pytest.param if name in quick else slow
        yield case(instance, check, id=f"{estimator}-{name}")


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        *checks_of(RobustLogisticRegression(), QUICK_CHECKS),
        *checks_of(RobustGLM("gaussian"), QUICK_CHECKS | QUICK_CHECKS_OF_A_REGRESSOR),
        *checks_of(RobustGLM("poisson")),
        *checks_of(RobustGLM("gamma")),
    ],
)
def test_check_estimator(estimator, check):
    check(estimator)
