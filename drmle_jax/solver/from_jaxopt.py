"""The parts of jaxopt that the solver uses.

Importing jaxopt warns that it gets no new features. Importing this package must be silent, so that is done only here.
"""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from jaxopt import BFGS, LBFGS, NonlinearCG
    from jaxopt.base import IterativeSolver, OptStep

__all__ = ["BFGS", "LBFGS", "IterativeSolver", "NonlinearCG", "OptStep"]
