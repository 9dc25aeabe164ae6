"""scikit-learn estimators over the exact solver."""

from drmle_jax.estimators.classifier import RobustLogisticRegression
from drmle_jax.estimators.corrupted import CorruptionWarning
from drmle_jax.estimators.regressor import RobustGLM
from drmle_jax.estimators.robust_fit import CollapseWarning

__all__ = ["CollapseWarning", "CorruptionWarning", "RobustGLM", "RobustLogisticRegression"]
