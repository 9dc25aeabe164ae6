"""The constraints of the inner maximisation, each as one `Block`."""

from drmle_jax.solver.interior_point.blocks.classes import Classes
from drmle_jax.solver.interior_point.blocks.interval import Interval
from drmle_jax.solver.interior_point.blocks.smooth import Smooth

BALLS = {"interval": Interval.of, "simplex": Classes.of, "smooth": Smooth.of}
"""For each `Family.ball`, the block of the conditional balls, from the family and those balls."""
