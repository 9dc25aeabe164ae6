"""The constraints of the inner maximisation, each as one `Block`. `base.py` says what a block is."""

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, SimplexBall
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.solver.interior_point.blocks.base import BallBlock
from drmle_jax.solver.interior_point.blocks.categorical import CategoricalBlock
from drmle_jax.solver.interior_point.blocks.interval import IntervalBlock
from drmle_jax.solver.interior_point.blocks.smooth import SmoothBlock


def ball_block(family: Family, ball: ConditionalBall) -> BallBlock:
    """Return the block for the conditional balls of all cells, whichever shape they have."""
    if isinstance(ball, IntervalBall):
        return IntervalBlock.of(ball)
    if isinstance(ball, SimplexBall):
        assert isinstance(family, Categorical)
        return CategoricalBlock.of(family, ball)
    return SmoothBlock.of(family, ball)
