"""What we use of jaxopt, imported without its notice that it gets no new features."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from jaxopt import BFGS
    from jaxopt.base import IterativeSolver, OptStep

__all__ = ["BFGS", "IterativeSolver", "OptStep"]
