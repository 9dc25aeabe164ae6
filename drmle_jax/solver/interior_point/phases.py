"""The phases of the interior-point loop, and every transition between them.

Each iteration measures its point, changes phase, and takes one step unless the new phase is a stopped one.

    Phase            Meaning                                  Next phase, by the first rule that holds
    -------------    -------------------------------------    ----------------------------------------
    Forced phases take a step whatever the point's measures are.
    FORCED_STEP      the start, or a retry along the path     HALTED if stuck; otherwise FOLLOWING
    FORCED_CENTRING  a retry that centres the point           as from FORCED_STEP
    FORCED_GRADIENT  a retry that only cancels the gradient   as from FORCED_STEP

    Free phases first ask whether to stop.
    FOLLOWING        following the central path               OPTIMAL if the stopping rule is met, and the model is
                                                              not near the baseline; HALTED if stuck; NEAR_BASELINE
                                                              if it is near; otherwise FOLLOWING
    NEAR_BASELINE    the step into this phase only            AT_BASELINE if the model is still near the baseline;
                     cancelled the gradient in v              otherwise as from FOLLOWING

    Stopped phases hand the point to the certificate.
    OPTIMAL          the stopping rule is met                 a forced phase, if the certificate refuses the point
                                                              and there are steps and retries left
    AT_BASELINE      the fit has collapsed to the baseline    as from OPTIMAL
    HALTED           no more steps can be taken               none

The loop is stuck if its residuals are not finite or it has used all its steps. A step of length 0 also leads to HALTED.

At the baseline all laws have the same risk, so any law that leaves no gradient certifies it, however large the loop's
own duality gap is. That is why one step suffices there. After a refusal the model no longer counts as near it.
Nor does it ever if the loss has an offset, by which the laws differ even there.

The certificate may refuse such a point because the worst law, where it is not unique, still drifts after w has
stopped. The retries come in cycles of six:

    1        FORCED_GRADIENT cancels the gradient that the drift has left. After AT_BASELINE that has just been done,
             so this retry is a FORCED_CENTRING too.
    2 to 5   FORCED_CENTRING centres the law.
    6        FORCED_STEP moves along the path, in case the gap is just too wide.

If the certificate's gap is not finite, every retry is a FORCED_STEP.
"""

import enum

import jax.numpy as jnp
from jax import Array

# Arbitrary: the length of a cycle of retries.
_RETRIES_PER_CYCLE = 6
# Arbitrary: five cycles.
_MOST_RETRIES = 30


class Phase(enum.IntEnum):
    """A phase of the loop, which holds it as an int32. The forced phases come first, and the stopped ones last."""

    FORCED_STEP = 0
    FORCED_CENTRING = 1
    FORCED_GRADIENT = 2
    FOLLOWING = 3
    NEAR_BASELINE = 4
    OPTIMAL = 5
    AT_BASELINE = 6
    HALTED = 7


def has_stopped(phase: Array) -> Array:
    """Return whether the loop takes no step in this phase."""
    return phase >= Phase.OPTIMAL


def seems_optimal(phase: Array) -> Array:
    """Return whether the loop stopped because it takes its point to be optimal."""
    return (phase == Phase.OPTIMAL) | (phase == Phase.AT_BASELINE)


def answers_refusal(phase: Array) -> Array:
    """Return whether the step out of this phase treats the gap that the certificate refused as infeasibility."""
    return (phase == Phase.FORCED_CENTRING) | (phase == Phase.FORCED_GRADIENT)


def only_cancels_gradient(phase: Array, next_phase: Array) -> Array:
    """Return whether the step between these phases leaves the duality gap and the blocks' residuals as they are."""
    return (phase == Phase.FORCED_GRADIENT) | (next_phase == Phase.NEAR_BASELINE)


def phase_after_measuring(phase: Array, *, meets_rule: Array, is_near_baseline: Array, is_stuck: Array) -> Array:
    """Return the phase that follows from the measures of the current point."""
    is_free = (phase == Phase.FOLLOWING) | (phase == Phase.NEAR_BASELINE)
    return _first_that_holds(
        (has_stopped(phase), phase),
        ((phase == Phase.NEAR_BASELINE) & is_near_baseline, Phase.AT_BASELINE),
        (is_free & meets_rule & ~is_near_baseline, Phase.OPTIMAL),
        (is_stuck, Phase.HALTED),
        (is_free & is_near_baseline, Phase.NEAR_BASELINE),
        otherwise=Phase.FOLLOWING,
    )


def phase_after_step(phase: Array, length: Array) -> Array:
    """Return the phase after a step of this length. A length that is NaN counts as 0."""
    return _first_that_holds((has_stopped(phase) | (length > 0), phase), otherwise=Phase.HALTED)


def phase_after_certificate(phase: Array, *, accepted: Array, gap: Array, retries: Array, has_steps: Array) -> Array:
    """Return the phase in which the loop resumes, or else the stopped phase that it is in.

    Args:
        phase: the phase in which the loop stopped.
        accepted, gap: the certificate's verdict, and its gap.
        retries: how often the loop has resumed so far.
        has_steps: whether the limit on steps allows another.
    """
    resumes = seems_optimal(phase) & ~accepted & (retries < _MOST_RETRIES) & has_steps
    place_in_cycle = retries % _RETRIES_PER_CYCLE
    return _first_that_holds(
        (~resumes, phase),
        ((place_in_cycle == _RETRIES_PER_CYCLE - 1) | ~jnp.isfinite(gap), Phase.FORCED_STEP),
        ((place_in_cycle == 0) & (phase != Phase.AT_BASELINE), Phase.FORCED_GRADIENT),
        otherwise=Phase.FORCED_CENTRING,
    )


def _first_that_holds(*rules: tuple[Array, Array | Phase], otherwise: Phase) -> Array:
    """Return the phase of the first (condition, phase) rule whose condition holds."""
    chosen = jnp.int32(otherwise)
    for condition, phase in reversed(rules):
        chosen = jnp.where(condition, jnp.int32(phase), chosen)
    return chosen
