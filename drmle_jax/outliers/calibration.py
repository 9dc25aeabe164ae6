"""The level and the spread of the rows that follow the first fit. Its slopes hardly move, so no cluster draws them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, machine_eps, total
from drmle_jax.numerics.linalg import apply, transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.design import Design
from drmle_jax.outliers.law import Law, Thinned
from drmle_jax.runtime.loops import fori_loop

_MEDIAN_STEPS, _STEPS, _FREE_STEP = 10, 6, 2
_MEDIAN_OF_CHI_SQUARED = 0.455
_SIGNIFICANT = 1.5
"""In standard errors."""


class Judged(NamedTuple):
    """Each row beside a fit: its mean and that mean's slope in the predictor, its deviance, w(y), and its law."""

    mean: Array
    slope: Array
    deviance: Array
    weight: Array
    thinned: Thinned


def calibrate(law: Law, design: Design, w: Array, rank: Array) -> tuple[Law, Judged]:
    """The law with its excess estimated, and the rows' standing once the intercept and the levels are refitted.

    A level is a column with one value in half of the rows. The first fit can lose a rare one whole.
    """
    count = design.count
    ends = [sign * jnp.min(jnp.where(count[:, None] > 0, sign * design.x, jnp.inf), axis=0) for sign in (1, -1)]
    shares = jnp.stack([transpose_apply(jnp.equal(design.x, at).astype(w.dtype), count) for at in (0, *ends)])
    is_level = jnp.any(shares >= 0.499 * total(count), axis=0)
    levels = design._replace(x=design.x * is_level)
    w = w + _median_shift(levels, design.z + design.offset - design.eta(w), count * design.vote * (law.bounds[1] > 1))

    mean = law.inside(design.eta(w))[0]
    reach, spare = law.reach(mean), jnp.maximum(1 - rank / total(count), 0.5)
    # A count cannot equal its mean, and that is no sign of spread.
    nearer = design.y - law.floor * jnp.clip(design.y - mean, -0.25, 0.25)
    excess = jnp.maximum(law.own_deviance(nearer, mean) / (_MEDIAN_OF_CHI_SQUARED * spare) - law.floor, 0)
    excess = quantile(divide_or_zero(excess, reach), count * (reach > 0), 0.5)[0]
    # Below this, an exact fit's residuals are rounding.
    rounding = machine_eps(w) ** 1.5 * (mean**2 + design.offset**2) / law.own_variance(mean)
    least = 0 if law.floor else jnp.maximum(quantile(rounding, count, 0.99)[0], jnp.finfo(w.dtype).tiny ** 0.5)
    typical, rare = quantile(jnp.stack([law.floor * reach, law.rarity(mean)]), count, 0.5)[:, 0]

    # One step frees the slopes, on the inner rows. It is heeded far out, where the tournament has few votes to go by,
    # and for labels, whose trimmed fits are too sure of themselves.
    heeded = jnp.where(law.bounds[1] == 1, 1, (1 - design.vote) ** 2)

    def step(index: Array, state: tuple[Array, Array, Law, Judged]) -> tuple[Array, Array, Law, Judged]:
        eta, excess, *_ = state
        leniency = jnp.clip((excess * typical - 1) * (index == _STEPS - 1), rare, 1)
        now, free = Law(law.family, jnp.maximum(excess, least), leniency), index == _FREE_STEP
        rows = _judge(now, design.y, eta)
        weight, gain = count * rows.weight * jnp.where(free, design.vote**2, 1), rows.slope / now.variance(rows.mean)
        curvature, score = (
            jnp.where(weight > 0, weight * gain * each, 0)
            for each in (rows.thinned.variance_ratio * rows.slope, design.y - now.mean(rows.thinned.predictor))
        )
        change = design._replace(x=design.x * (is_level | free)).regress(curvature, score)
        eta += jnp.where(free, heeded, 1) * apply(design.x, design.shortened(law, change))
        return eta, _next_excess(now, design, rows, rank), now, rows

    blank = Judged(mean, mean, mean, mean, Thinned(mean, mean, mean))
    return fori_loop(0, _STEPS, step, (design.eta(w), excess, law, blank))[2:]


def _next_excess(law: Law, design: Design, rows: Judged, rank: Array) -> Array:
    """One scoring step towards the excess at which the weighted misfit is as the thinned law expects."""
    misfit, weight = law.misfit(design.y, rows.mean, rows.deviance)
    weight *= design.count * design.vote * (rows.weight > 0)
    sensitivity = law.reach(rows.mean) / law.inflation(rows.mean)
    spare = jnp.maximum(1 - rank / jnp.sum(design.count * rows.weight), 0.5)
    miss, pull = (
        jnp.sum(jnp.where(weight > 0, weight * sensitivity * each, 0))
        for each in (misfit / spare - rows.thinned.misfit, sensitivity * rows.thinned.misfit)
    )
    excess = law.excess + divide_or_zero(miss, pull)
    if not law.floor:
        return jnp.maximum(excess, law.excess / 2)
    # A little excess makes a long tail, so counts get none that chance could explain.
    return jnp.where(excess * jnp.sqrt(pull / 2) > _SIGNIFICANT, excess, 0)


def _judge(law: Law, y: Array, eta: Array) -> Judged:
    mean, slope = law.inside(eta)
    deviance, thinned = law.deviance(y, mean), law.thinned(mean)
    return Judged(mean, slope, deviance, jnp.where(jnp.isfinite(sum(thinned)), law.weight(deviance), 0), thinned)


def _median_shift(levels: Design, residual: Array, weights: Array) -> Array:
    """The change in the levels that leaves each with a median residual like the typical row's, which stays put."""
    residual -= median(residual, levels.count)
    scale = quantile(jnp.abs(residual), levels.count, 0.5)

    def step(_: Array, shift: Array) -> Array:
        distance = jnp.abs(residual - apply(levels.x, shift))
        weight = jnp.where(distance <= scale, weights, weights * scale / distance)
        return levels.regress(weight, weight * residual)

    shift = fori_loop(0, _MEDIAN_STEPS, step, jnp.zeros_like(levels.x[0]))
    return shift.at[0].add(-median(apply(levels.x, shift), levels.count)[0])
