"""The jaxopt solvers that the experiments pass as `solver=`, and the tolerance that they ask of them."""

import warnings

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from jaxopt import BFGS, LBFGS

__all__ = ["BFGS", "LBFGS", "NAMED_SOLVER_TOL"]

# Arbitrary: a method that sees only gradients resolves fewer digits than the default one.
NAMED_SOLVER_TOL = 1e-6
