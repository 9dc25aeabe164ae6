"""Many samples from one population, each fitted robustly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.batching.chunks import default_chunk_size
from drmle_jax.batching.sweep import sweep
from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.families import Family
from drmle_jax.fitting.mle import fitted_means
from drmle_jax.nominal.cells import Nominal, clean
from drmle_jax.numerics.arrays import expand
from drmle_jax.runtime.compiling import little_work, much_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.devices import LANES, Devices, mesh_of, replicate
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault
from drmle_jax.theory.limits import check_nominal_kind, population

Schedule = Callable[..., Numbers] | Numbers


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

    Only each cell's count and average of T are drawn, so the cost does not grow with n. Repeat i depends on
    `key` and i alone, not on `repeats`, the radii or `chunk_size`.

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
        chunk_size, progress, devices: as in `sweep`.
    """
    check_nominal_kind(nominal)
    if eps is not None and shift is not None:
        raise ValueError("Pass eps or shift, not both.")
    family, truth, natural = population(family, x, p, w0, offset, baseline)
    _check(family, truth, n, repeats)
    n = as_float(n, natural.dtype, "n")
    need = repeats * (truth.x.shape[1] * natural[0].size + 2 * len(natural)) * natural.dtype.itemsize
    require_memory(2 * need, f"{repeats:,} repeats", "Run fewer at a time, with different keys.")
    name, outer = ("eps", eps) if eps is not None else ("shift", 0.0 if shift is None else shift)
    lanes, mesh = chunk_size or default_chunk_size(family, *truth.x.shape), mesh_of(devices, LANES)

    def radii(weights: Array, counts: Array | None) -> tuple[Array, Array]:
        inner = jnp.where(weights > 0, _value(rho, counts), 0).astype(n.dtype)
        return inner, _value(outer, weights, inner).astype(n.dtype)

    def repeat(inputs: Any, indices: Array, _: Array) -> Simulation:
        key, family, truth, natural, n = inputs
        sample = _draw(key, family, truth, natural, n, indices)

        def fit(rho: Array, radius: Array) -> Any:
            radius_by_name: dict[str, Any] = {name: radius}
            return sweep(family, sample, rho=rho, **radius_by_name, chunk_size=lanes, progress=False)

        inner, radius = jax.vmap(radii)(sample.p, sample.count)
        status = jnp.zeros_like(indices)
        if nominal == "mle":
            mle = fit(jnp.zeros_like(inner), jnp.zeros_like(radius))
            sample, status = _fitted(family, sample, mle), mle.status
        found = fit(inner, radius)
        return _summarise(family, sample, natural, found.w, first_fault(status, found.status))

    def run(*inputs: Any) -> Simulation:
        tile, label = tile_shape((repeats, 1), lanes, mesh), "repeats" if progress else None
        table = fill(repeat, inputs, shape=(repeats, 1), tile=tile, label=label, mesh=mesh)
        return replicate(jax.tree.map(lambda leaf: leaf[:, 0], table), mesh)

    return (run if mesh is None else jax.jit(run))(key, family, truth, natural, n)


def _value(schedule: Schedule, *args: Any) -> Array:
    return as_float(schedule(*args) if callable(schedule) else schedule)


def _check(family: Family, truth: Nominal, n: Numbers, repeats: int) -> None:
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, but is {repeats}.")
    if not is_traced(n):
        size, largest = float(np.asarray(n)), 2.0 ** (jnp.finfo(truth.p.dtype).nmant + 1)
        if not (size >= 1 and size.is_integer()):
            raise ValueError(f"n must be a whole number, at least 1, but is {n}.")
        if size > largest:
            raise ValueError(
                f"{truth.p.dtype} cannot count to n = {size:g}. Pass x as float64, with jax_enable_x64 on."
            )
    status = _clean(family, truth).status
    if not is_traced(status) and status != Status.VALID:
        cause = "p must be at least 0, and not all 0" if status == Status.INVALID_WEIGHTS else _OUTSIDE
        raise ValueError(f"x, p and w0 do not describe a population: {cause}.")


_clean = program(work=little_work)(clean)
_OUTSIDE = "all must be finite, and offset + x w0 must be inside the family's domain"


@program(work=much_work)
def _draw(key: Array, family: Family, truth: Nominal, natural: Array, n: Array, indices: Array) -> Nominal:
    def one(index: Array) -> tuple[Array, Array]:
        count_key, mean_key = jax.random.split(jax.random.fold_in(key, index))
        count = jax.random.multinomial(count_key, n, truth.p / jnp.sum(truth.p), dtype=n.dtype)
        return count, family.sample_mean(mean_key, natural, jnp.maximum(count, 1))

    count, mean = jax.vmap(one)(indices)
    return truth._replace(p=count / n, mean=mean, count=count)


@program(work=much_work)
def _fitted(family: Family, sample: Nominal, fits: Fit) -> Nominal:
    return sample._replace(mean=jax.vmap(fitted_means, (None, None, 0))(family, sample, fits))


@program(work=much_work)
def _summarise(family: Family, sample: Nominal, natural: Array, w: Array, status: Array) -> Simulation:
    centre, interior = family.natural_inside(sample.mean)
    kl = jnp.where(interior, family.kl(natural[None], centre), jnp.inf)
    kl = jnp.where((sample.p > 0) & family.contains(sample.mean), kl, jnp.nan)
    converged = status == Status.CONVERGED
    result = Simulation(jnp.where(expand(converged, w), w, jnp.nan), kl, jnp.asarray(sample.count), converged, status)
    return jax.tree.map(lambda leaf: leaf[:, None], result)
