"""Regression when a share of the rows is arbitrary, in y or in x."""

from drmle_jax.outliers.screening import Screened, screen, screened_nominal

__all__ = ["Screened", "screen", "screened_nominal"]
