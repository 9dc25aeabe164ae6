"""scikit-learn estimators over the exact solver.

Each part imports only from those above it.

| Part | Holds |
|---|---|
| `interface` | the types of a user's arguments, and the warnings |
| `model` | the distribution of y, the observations, and what a GLM says about them. It solves no robust problem |
| `settings` | what the constructor's arguments ask for |
| `inputs` | the steps from a user's table to a standardised sample |
| `tuning` | the choice of the ridge weight, the radius and the shift, and the fit there. Only it calls `sweep` |
| `fitted` | what an estimator keeps of a fit |
| `inference` | the unshrunken refit, and its standard errors |
| `report`, `summary` | the fitted attributes, and the text of `summary` |
| `diagnostics` | the residuals and the log likelihood of the model that predicts |
| `reader`, `inference_methods` | the estimators' methods that read a user's rows, and that give intervals and tests |
| `base`, `regressor`, `classifier` | the scikit-learn classes |
"""

from drmle_jax.estimators.classifier import RobustLogisticRegression
from drmle_jax.estimators.interface import CollapseWarning, CorruptionWarning
from drmle_jax.estimators.regressor import RobustGLM

__all__ = ["CollapseWarning", "CorruptionWarning", "RobustGLM", "RobustLogisticRegression"]
