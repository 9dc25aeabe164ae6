"""Many samples from one population, each fitted robustly.

A sample is drawn as its sufficient statistics: multinomial counts N_c, and the average of T over the N_c rows of each
cell. The repeats run in chunks. Each chunk draws its samples, evaluates their radii, and solves them in one sweep.
With the MLE nominal, a sweep at zero radii comes first, and its fitted means replace the samples' own.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from drmle_jax.batching.chunks import default_chunk_size
from drmle_jax.batching.sweep import sweep
from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.families import Family
from drmle_jax.families.sampling import multinomial
from drmle_jax.fitting.mle import fitted_means
from drmle_jax.nominal.cells import Nominal, clean
from drmle_jax.numerics.arrays import expand
from drmle_jax.runtime.compiling import little_work, much_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.devices import LANES, Devices, mesh_of, on_each_share, replicate
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.padding import round_up
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault
from drmle_jax.theory.population import TrueModel, as_true_model, check_nominal_kind

Schedule = Callable[..., Numbers] | Numbers
"""A radius, or a JAX function that computes it from a sample."""


class Simulation(NamedTuple):
    """The repeats of a simulation. None is dropped: select with `converged`.

    Attributes:
        w: the estimates, shape (repeats, d, K); NaN where the fit failed.
        kl: KL(truth_c||nominal_c), shape (repeats, C). It is NaN in an empty cell, and infinite where the
            nominal mean is on the boundary.
        counts: N_c, shape (repeats, C).
        converged, status: as in `Fit`, shape (repeats,).
    """

    w: Array
    kl: Array
    counts: Array
    converged: Array
    status: Array

    @property
    def failed(self) -> Array:
        """The number of fits that did not converge."""
        return jnp.sum(~self.converged)


def simulate(
    key: Array,
    family: Family,
    x: Numbers,
    p: Numbers,
    w0: Numbers,
    n: Numbers,
    repeats: int,
    rho: Schedule = 0.0,
    eps: Schedule | None = None,
    *,
    shift: Schedule | None = None,
    nominal: str = "empirical",
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
    devices: Devices | None = None,
) -> Simulation:
    """Fit `repeats` samples of size n from the model lambda = offset + x w0 (Theorem 4.3, Lemma 4.4).

    Only each cell's count and average of T are drawn, so the cost does not grow with n, unless the family was given
    only a sampler of single draws. Repeat i depends on `key` and i alone, not on `repeats`, the radii or `chunk_size`.

    Args:
        key: a JAX random key.
        family: any family with a sampler.
        x, p, w0: the cells (C, d), their probabilities (C,) and the true coefficients (d, K).
        n: the sample size. Above 2^24 it needs float64.
        repeats: the number of samples.
        rho: a JAX function from the counts (C,) to the radii (C,), or the radii. Empty cells get radius 0.
        eps: a JAX function of the sample's weights (C,) and those radii, or a number. By default eps_min.
        shift: eps - eps_min, in the same form, in place of eps.
        nominal: "empirical" or "mle".
        offset, baseline: as in `Nominal`.
        chunk_size, progress, devices: as in `sweep`. The devices share both the drawing and the fitting.
    """
    check_nominal_kind(nominal)
    if eps is not None and shift is not None:
        raise ValueError("Pass eps or shift, not both.")
    truth = as_true_model(family, x, p, w0, offset, baseline)
    _check_sizes(n, repeats, chunk_size, truth.nominal.p.dtype)
    _check_population(truth)
    sampling = _Sampling(key=key, truth=truth, n=as_float(n, truth.natural.dtype, "n"))
    _require_memory_for(repeats, truth)

    method = _Method(
        rho=rho,
        eps=eps,
        shift=0.0 if shift is None else shift,
        mle_nominal=nominal == "mle",
        chunk_size=chunk_size or default_chunk_size(truth.family, *truth.nominal.x.shape),
        mesh=mesh_of(devices, LANES),
    )

    def run_chunk(sampling: _Sampling, indices: Array, _columns: Array) -> Simulation:
        return _run_repeats(sampling, method, indices)

    # `fill` makes a table. This one has a row for each repeat, and a single column.
    shape = (repeats, 1)
    device_count = 1 if method.mesh is None else method.mesh.size
    table = fill(
        run_chunk,
        sampling,
        shape=shape,
        tile=tile_shape(shape, method.chunk_size * device_count),
        # All the machines of a mesh must start their programs in one order.
        in_threads=method.mesh is None,
        label="repeats" if progress else None,
    )
    return jax.tree.map(lambda leaf: leaf[:, 0], table)


class _Sampling(NamedTuple):
    """The arrays that decide every sample: the random key, the population and the sample size."""

    key: Array
    truth: TrueModel
    n: Array


@dataclasses.dataclass(frozen=True)
class _Method:
    """How each sample is fitted, in the terms of `simulate`. `shift` counts only if `eps` is None."""

    rho: Schedule
    eps: Schedule | None
    shift: Schedule
    mle_nominal: bool
    chunk_size: int
    mesh: Mesh | None

    def radii(self, p: Array, counts: Array) -> tuple[Array, Array]:
        """Return the rho (C,) of one sample, and its eps or shift."""
        rho = jnp.where(p > 0, _evaluate(self.rho, counts), 0).astype(counts.dtype)
        marginal_schedule = self.shift if self.eps is None else self.eps
        return rho, _evaluate(marginal_schedule, p, rho).astype(counts.dtype)

    def fit(self, family: Family, samples: Nominal, rho: Array, marginal_radius: Array) -> Fit:
        """Solve each sample at its own radii, which are as `radii` gives them."""
        return sweep(
            family,
            samples,
            rho=rho,
            eps=None if self.eps is None else marginal_radius,
            shift=marginal_radius if self.eps is None else None,
            chunk_size=self.chunk_size,
            progress=False,
            devices=None if self.mesh is None else self.mesh.devices,
        )


def _run_repeats(sampling: _Sampling, method: _Method, indices: Array) -> Simulation:
    """Draw and fit the repeats with these indices, and return them as the rows of a table with one column."""
    family = sampling.truth.family
    samples = _draw(sampling, indices, method.mesh)
    assert samples.count is not None
    rho, marginal_radius = jax.vmap(method.radii)(samples.p, samples.count)

    if method.mle_nominal:
        mle = method.fit(family, samples, jnp.zeros_like(rho), jnp.zeros_like(marginal_radius))
        samples = _with_fitted_means(family, samples, mle)
        nominal_status = mle.status
    else:
        nominal_status = jnp.full_like(indices, Status.VALID)
    fits = method.fit(family, samples, rho, marginal_radius)
    return _summarise(family, samples, sampling.truth.natural, fits.w, first_fault(nominal_status, fits.status))


def _evaluate(schedule: Schedule, *arguments: Array) -> Array:
    return as_float(schedule(*arguments) if callable(schedule) else schedule)


@program(static=("mesh",), work=much_work)
def _draw(sampling: _Sampling, indices: Array, mesh: Mesh | None) -> Nominal:
    """Return the empirical nominals of the repeats with these indices. They share x, the offset and the baseline."""
    draw_each = jax.vmap(_draw_one, in_axes=(0, None))
    if mesh is None:
        count, mean = draw_each(indices, sampling)
    else:
        # The first repeats are drawn again, until every device has as many.
        evenly_divided = jnp.resize(indices, (round_up(len(indices), mesh.size),))
        drawn = replicate(on_each_share(draw_each, mesh, evenly_divided, sampling), mesh)
        count, mean = (leaf[: len(indices)] for leaf in drawn)
    return sampling.truth.nominal._replace(p=count / sampling.n, mean=mean, count=count)


def _draw_one(index: Array, sampling: _Sampling) -> tuple[Array, Array]:
    """Return one repeat's count (C,) and average of T (C, K) in each cell."""
    key, truth, n = sampling
    p = truth.nominal.p
    count_key, mean_key = jax.random.split(jax.random.fold_in(key, index))
    count = multinomial(count_key, n, p / jnp.sum(p))
    # An empty cell gets the mean of one draw, which its weight of 0 then hides.
    mean = truth.family.sample_mean(mean_key, truth.natural, jnp.maximum(count, 1))
    return count, mean


@program(work=much_work)
def _with_fitted_means(family: Family, samples: Nominal, fits: Fit) -> Nominal:
    return samples._replace(mean=jax.vmap(fitted_means, in_axes=(None, None, 0))(family, samples, fits))


@program(work=much_work)
def _summarise(family: Family, samples: Nominal, true_natural: Array, w: Array, status: Array) -> Simulation:
    """Return the record of these repeats, with an axis of length 1 after the first in each field."""
    nominal_natural, interior = family.natural_inside(samples.mean)
    kl = jnp.where(interior, family.kl(true_natural[None], nominal_natural), jnp.inf)
    has_mean = (samples.p > 0) & family.contains(samples.mean)
    converged = status == Status.CONVERGED
    result = Simulation(
        w=jnp.where(expand(converged, w), w, jnp.nan),
        kl=jnp.where(has_mean, kl, jnp.nan),
        counts=jnp.asarray(samples.count),
        converged=converged,
        status=status,
    )
    return jax.tree.map(lambda leaf: leaf[:, None], result)


def _check_sizes(n: Numbers, repeats: int, chunk_size: int | None, dtype: np.dtype) -> None:
    """Raise a ValueError unless all three are positive whole numbers, and `dtype` can count up to n."""
    for name, value in {"repeats": repeats, "chunk_size": 1 if chunk_size is None else chunk_size}.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name} must be an integer, at least 1, but is {value!r}.")
    if is_traced(n):
        return
    size = float(np.asarray(n))
    if not (size >= 1 and size.is_integer()):
        raise ValueError(f"n must be a whole number, at least 1, but is {n}.")
    largest_exact_count = 2.0 ** (jnp.finfo(dtype).nmant + 1)
    if size > largest_exact_count:
        raise ValueError(f"{dtype} cannot count to n = {size:g}. Pass x as float64, with jax_enable_x64 on.")


_clean = program(work=little_work)(clean)


def _check_population(truth: TrueModel) -> None:
    """Outside a trace, raise a ValueError if the population holds a faulty value."""
    status = _clean(truth.family, truth.nominal).status
    if is_traced(status) or status == Status.VALID:
        return
    if status == Status.INVALID_WEIGHTS:
        cause = "p must be at least 0, and not all 0"
    else:
        cause = "all must be finite, and offset + x w0 must be inside the family's domain"
    raise ValueError(f"x, p and w0 do not describe a population: {cause}.")


def _require_memory_for(repeats: int, truth: TrueModel) -> None:
    """Raise a ValueError if the results, and the one copy of them that drops the table's column axis, cannot fit."""
    cells, columns = truth.nominal.x.shape
    coefficients = columns * truth.natural[0].size
    # Each repeat keeps its w, and a divergence and a count for each cell.
    result_bytes = repeats * (coefficients + 2 * cells) * truth.natural.dtype.itemsize
    require_memory(2 * result_bytes, f"{repeats:,} repeats", "Run fewer at a time, with different keys.")
