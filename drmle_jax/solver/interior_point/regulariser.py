"""Penalties and bounds on w, as the interior-point method sees them.

They act on the coefficients c of w = basis v, and add to the objective

    sum l2 c^2 + sum stiffness (c - fixed_at)^2 + the blocks "l1", "lower" and "upper"

The 1-norm is a block because l1 |c| is the maximum of m c over |m| <= l1. Bounds that meet would leave the method no
interior, so a stiff square takes their place. In each block, n coefficients count 1/n each on the central path.

Throughout, `y` holds the blocks' unknowns by name, and `eta_size` is the order of magnitude of the predictor.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import divide_or_zero, expand, machine_eps
from drmle_jax.numerics.normal_matrix import PenaltyHessian
from drmle_jax.solver.interior_point.blocks.base import AnyBlock, ByBlock, step_along
from drmle_jax.solver.interior_point.blocks.bound import LOWER_SIGN, UPPER_SIGN, BoundBlock
from drmle_jax.solver.interior_point.blocks.interval import IntervalBlock
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.basis import Basis
from drmle_jax.solver.prepare.coordinates import Coordinates
from drmle_jax.solver.prepare.design import Design

# Arbitrary: a bound's slack starts at no less than the change in c that moves eta by its size over this.
_ETA_PER_LEAST_SLACK = 10
# Derived: the gradient and the Hessian double the stiffness, and this leaves as much room again before overflow.
_OVERFLOW_MARGIN = 4
# Arbitrary: in one step, a coordinate that nothing else holds may drift by about this many times the size of eta.
_MOST_DRIFT = 3
# Measured: the same for any other coordinate of a wide x. From 30 to 1,000, about as many hard fits finish.
_MOST_WIDE_DRIFT = 300
# Arbitrary: a coefficient counts as part of a coordinate unless its part is this many times below the largest.
_NEGLIGIBLE_PART = 100
# Arbitrary: the factor by which each test for snapping a coefficient differs from the scale that `tol` gives it.
_SNAP_MARGIN = 10


class FixedCoefficients(NamedTuple):
    """The term sum stiffness (c - fixed_at)^2. The stiffness is 0 except where the bounds leave c one value."""

    stiffness: Array
    fixed_at: Array


class Regulariser(NamedTuple):
    """One fit's penalties and bounds.

    Attributes:
        family: the exponential family.
        penalty: the penalties and bounds, in the shape of c.
        basis: the map from v to w.
        scales: the change in each row of w that moves eta by about 1, shape (d,).
        null: the coordinates that move no predictor, shape (d,).
        may_drift: the coordinates that a bound can push away with little to hold them, shape (d,).
        l2: the weights of the squares, which are 0 if none were given.
        l1_block: the block of the 1-norm, if there is one.
        bound_blocks: the blocks "lower" and "upper", if there are such bounds.
        fixed: the term for the bounds that meet, if there are any bounds.
    """

    family: Family
    penalty: Penalty
    basis: Basis
    scales: Array
    null: Array
    may_drift: Array
    l2: Array
    l1_block: IntervalBlock | None
    bound_blocks: dict[str, BoundBlock]
    fixed: FixedCoefficients | None

    @staticmethod
    def of(family: Family, penalty: Penalty, design: Design) -> "Regulariser":
        """Return the regulariser for a penalty that has been cleaned, in the coordinates of `design`."""
        l1, l2, _, _ = penalty.filled()
        scales = 1 / design.coordinates.root_mean_squares
        share = 1 / l1.size

        l1_block = None
        if penalty.l1 is not None:
            l1_block = IntervalBlock(lo=-l1, h=2 * l1, share=jnp.asarray(share, l1.dtype))
        bound_blocks = {}
        if penalty.lower is not None:
            bound_blocks["lower"] = _bound_block(penalty, penalty.lower, LOWER_SIGN, share, scales)
        if penalty.upper is not None:
            bound_blocks["upper"] = _bound_block(penalty, penalty.upper, UPPER_SIGN, share, scales)

        return Regulariser(
            family=family,
            penalty=penalty,
            basis=design.coordinates.basis,
            scales=scales,
            null=design.coordinates.null,
            may_drift=_may_drift(family, penalty, design.coordinates),
            l2=l2,
            l1_block=l1_block,
            bound_blocks=bound_blocks,
            fixed=_fixed_coefficients(penalty, design.curvature / scales**2) if penalty.has_bounds else None,
        )

    @staticmethod
    def ridge(family: Family, penalty: Penalty) -> "Regulariser":
        """Return the regulariser for an l2 alone that has been cleaned, where v is w itself and x has full rank."""
        l2 = penalty.filled().l2
        none = jnp.zeros(len(l2), bool)
        return Regulariser(
            family=family,
            penalty=penalty,
            basis=Basis(mixing=jnp.eye(len(l2), dtype=l2.dtype)),
            scales=jnp.ones(len(l2), l2.dtype),
            null=none,
            may_drift=none,
            l2=l2,
            l1_block=None,
            bound_blocks={},
            fixed=None,
        )

    @property
    def is_wide(self) -> bool:
        """Whether most columns are left unmixed, so that any of them may be part of a null direction."""
        return self.basis.others is not None

    @property
    def blocks(self) -> dict[str, AnyBlock]:
        """All of the regulariser's blocks, by name. A ridge penalty alone has none."""
        if self.l1_block is None:
            return {**self.bound_blocks}
        return {"l1": self.l1_block, **self.bound_blocks}

    def c(self, v: Array) -> Array:
        """Return the coefficients on which the penalty acts."""
        return self.penalty.coefficients(self.basis.apply(v))

    def pull_back(self, gradient: Array) -> Array:
        """Return a gradient in c as one in v."""
        return self.basis.transpose_apply(self.penalty.pull_back(gradient))

    def start(self, v: Array, scale: Array, eta_size: Array) -> ByBlock:
        """Return the blocks' first unknowns at v, for a duality gap of the size of `scale`."""
        blocks = self.blocks
        for name, block in self.bound_blocks.items():
            blocks[name] = block._replace(least_start=block.least_start * eta_size)
        c = self.c(v)
        scales = dict.fromkeys(blocks, scale)
        if self.l1_block is not None:
            # A subgradient that started next to l1 sign(c) could not move, and would block the steps that take c to 0.
            scales["l1"] = jnp.maximum(scale, self.l1_block.h * jnp.abs(c) / 2 / self.l1_block.share)
        return {name: block.start(c, scales[name]) for name, block in blocks.items()}

    def lagrangian(self, y: ByBlock, v: Array, dv: Array | None = None) -> Array:
        """Return the penalty's Lagrangian at v, or at v + dv.

        It is a quadratic in v. For any valid multipliers y, it is nowhere above the penalty within the bounds.
        """
        c = self._c_less(None, v, dv)
        terms = self.l2 * c**2
        if self.fixed is not None:
            terms += self.fixed.stiffness * self._c_less(self.fixed.fixed_at, v, dv) ** 2
        if self.l1_block is not None:
            terms += self.l1_block.maximiser(y["l1"]) * c
        for name, block in self.bound_blocks.items():
            terms += block.maximiser(y[name]) * (c - block.bound)
        return jnp.sum(terms)

    def gradient(self, y: ByBlock, v: Array, dv: Array | None = None) -> Array:
        """Return the gradient of `lagrangian` in v."""
        of_squares = 2 * self.l2 * self._c_less(None, v, dv)
        if self.fixed is not None:
            of_squares += 2 * self.fixed.stiffness * self._c_less(self.fixed.fixed_at, v, dv)
        of_blocks = sum(block.maximiser(y[name]) for name, block in self.blocks.items())
        return self.pull_back(of_squares + of_blocks)

    def curvature(self, y: ByBlock) -> PenaltyHessian:
        """Return the penalty's part of the Newton matrix: the Hessian of the squares, and the blocks' W."""
        return self.basis.hessian(self.penalty.pull_back_diagonal(self.family, self._curvature_in_c(y)))

    def curvature_times(self, y: ByBlock, dv: Array) -> Array:
        """Return `curvature` times dv, without the rounding by which a stiff coefficient hides those mixed with it."""
        return self.pull_back(self._curvature_in_c(y) * self.c(dv))

    def hessian(self, y: ByBlock) -> Array:
        """Return `curvature` written out, shape (d K, d K), for a method that cannot use its structure."""
        return self.curvature(y).as_array()

    def damping(self, gap: Array, eta_size: Array) -> Array:
        """Return a stiffness (d,) that holds the coordinates which a one-sided bound would push away.

        The other coordinates of a wide x are held too, more loosely. A barrier could otherwise take them so far along a
        null direction that the predictor would lose its digits.
        """
        loosely = gap / (_MOST_WIDE_DRIFT * eta_size) ** 2 if self.is_wide else 0
        return jnp.where(self.may_drift, gap / (_MOST_DRIFT * eta_size) ** 2, loosely)

    def multipliers_after(self, y: ByBlock, dv: Array) -> ByBlock:
        """Return the blocks' unknowns after their linear response to dv, clipped so that the multipliers are valid."""
        dc = self.c(dv)
        moved: ByBlock = {}
        for name, block in self.blocks.items():
            no_pair_residuals = tuple(0 for _ in block.pairs(y[name]))
            step = block.linearise(y[name]).solve(0, no_pair_residuals, dc)
            moved[name] = step_along(y[name], step.dy, jnp.ones((), dv.dtype))
        if self.l1_block is not None:
            moved["l1"] = moved["l1"]._replace(pi_hi=jnp.clip(moved["l1"].pi_hi, 0, 1))
        for name in self.bound_blocks:
            moved[name] = moved[name]._replace(nu=jnp.maximum(moved[name].nu, 0))
        return moved

    def distance_to_optimum(self, v: Array, eta_size: Array, lack_of_fit: Array) -> Array:
        """Return about how far each entry of v may be from its optimal value.

        Along a null coordinate only the penalty limits that, through the coefficient on which it is weakest. Any
        column of a wide x that is not mixed may be part of such a direction, or of one that is nearly null.
        `lack_of_fit` is about the most that the risk could fall.
        """
        c = self.c(v)
        l1, l2, lower, upper = self.penalty.filled()

        def farthest_c(budget: Array) -> Array:
            """Return where each coefficient alone costs this much."""
            return self.family.total(divide_or_zero(budget, l1 + jnp.sqrt(l2 * budget)), jnp.max)

        # A move that changes no predictor will not make the penalty much greater.
        budget = 2 * jnp.sum(l1 * jnp.abs(c) + l2 * c**2)
        mixing = jnp.abs(self.basis.mixing)
        parts = mixing / self.basis.of_leading(self.scales)[:, None]
        is_part = parts > jnp.max(parts, axis=0, keepdims=True) / _NEGLIGIBLE_PART
        is_null_part = is_part & self.null[None, : mixing.shape[1]]
        limits = jnp.where(is_null_part, self.basis.of_leading(farthest_c(budget))[:, None] / mixing, 0)
        farthest_v = jnp.max(limits, axis=0)

        if self.basis.others is not None:
            is_free = self.family.total((l1 == 0) & (l2 == 0), jnp.any)
            by_penalty = jnp.where(is_free, jnp.inf, farthest_c(budget + lack_of_fit))
            farthest = self.basis.of_others(jnp.minimum(by_penalty, self.family.total(upper - lower, jnp.max)))
            # The tolerance is about the root of eps. So at this distance, any gradient above rounding exceeds it.
            far = eta_size * machine_eps(v) ** -0.5
            farthest_v = jnp.concatenate([farthest_v, jnp.minimum(farthest / self.basis.others.scales, far)])
        return jnp.maximum(jnp.abs(v), expand(jnp.maximum(farthest_v, eta_size), v))

    def with_signs_at_zero_l1(self, y: ByBlock, v: Array) -> ByBlock:
        """Return y, with m = l1 sign(c) wherever l1 is 0, as it would be for a small positive l1.

        The iteration leaves those unknowns where they started, but the derivative in l1 depends on them.
        """
        if self.l1_block is None:
            return y
        pi_hi = jnp.where(self.l1_block.h > 0, y["l1"].pi_hi, (1 + jnp.sign(self.c(v))) / 2)
        return y | {"l1": y["l1"]._replace(pi_hi=pi_hi)}

    def snap(self, y: ByBlock, w: Array, eta_size: Array, tol: Array, unit: Array) -> Array:
        """Return w, with the coefficients that the iteration was driving to 0 or to a bound put exactly there."""
        c = self.penalty.coefficients(w)
        size = expand(self.scales * eta_size, c)
        # An error in c shows as its square in the value, so the tolerance resolves c to about its root.
        near = size * jnp.sqrt(tol) / _SNAP_MARGIN
        if self.l1_block is not None:
            # Either c, or the subgradient's distance from the ends of (-l1, l1), is heading for 0. It is the smaller.
            is_inside = jnp.minimum(y["l1"].pi_lo, y["l1"].pi_hi) > jnp.abs(c) / size
            is_zero = (self.l1_block.h > 0) & is_inside & (jnp.abs(c) < near)
            w = self.penalty.with_coefficients(w, is_zero, jnp.zeros_like(c))
        for name, block in self.bound_blocks.items():
            slack, multiplier = y[name]
            is_active = (block.weight > 0) & (slack < near) & (multiplier * near > tol * unit / _SNAP_MARGIN)
            w = self.penalty.with_coefficients(w, is_active, block.bound)
        return w

    def _curvature_in_c(self, y: ByBlock) -> Array:
        diagonal = 2 * self.l2
        if self.fixed is not None:
            diagonal += 2 * self.fixed.stiffness
        return diagonal + sum(block.linearise(y[name]).W for name, block in self.blocks.items())

    def _c_less(self, origin: Array | None, v: Array, dv: Array | None) -> Array:
        """Return c - origin at v + dv. The step is added last, as a stiff term feels one that c would round off."""
        c = self.c(v)
        if origin is not None:
            c -= origin
        if dv is not None:
            c += self.c(dv)
        return c


def _may_drift(family: Family, penalty: Penalty, coordinates: Coordinates) -> Array:
    """Return the unpenalised null coordinates; and the other columns of a wide x that have a bound."""
    if coordinates.basis.others is None:
        return coordinates.unpenalised_null
    _, _, lower, upper = penalty.filled()
    has_bound = jnp.isfinite(lower) | jnp.isfinite(upper)
    others = coordinates.basis.of_others(family.total(has_bound, jnp.any))
    return jnp.concatenate([coordinates.unpenalised_null, others])


def _bound_block(penalty: Penalty, bound: Array, sign: int, share: float, scales: Array) -> BoundBlock:
    """Return the block for one side's bounds, less those that are infinite or that meet the other side."""
    is_used = jnp.isfinite(bound) & ~penalty.is_fixed()
    return BoundBlock(
        sign=jnp.asarray(sign, bound.dtype),
        bound=jnp.where(is_used, bound, 0),
        weight=share * is_used.astype(bound.dtype),
        least_start=expand(scales / _ETA_PER_LEAST_SLACK, bound),
    )


def _fixed_coefficients(penalty: Penalty, curvature: Array) -> FixedCoefficients:
    """Return a term beside which the loss's `curvature` in each row of w, shape (d,), is only rounding."""
    _, _, lower, upper = penalty.filled()
    is_fixed = penalty.is_fixed()
    stiffness = jnp.minimum(curvature / machine_eps(lower), jnp.finfo(lower.dtype).max / _OVERFLOW_MARGIN)
    return FixedCoefficients(
        stiffness=jnp.where(is_fixed, expand(stiffness, is_fixed), 0),
        fixed_at=jnp.where(lower == upper, lower, 0),
    )
