"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.slow


@parametrize_with_checks(
    [RobustLogisticRegression(), *(RobustGLM(family) for family in ("gaussian", "poisson", "gamma"))]
)
def test_check_estimator(estimator, check):
    check(estimator)
