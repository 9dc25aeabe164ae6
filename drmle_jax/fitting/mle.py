"""The nominal whose conditional laws are those of the MLE."""

import jax.numpy as jnp

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal
from drmle_jax.nominal.empirical import empirical_nominal
from drmle_jax.numerics.arrays import Numbers, cast, is_traced
from drmle_jax.numerics.linalg import apply
from drmle_jax.solver.solve import solve
from drmle_jax.status import Status


def mle_nominal(
    family: Family,
    x: Numbers,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    cells: int | None = None,
) -> Nominal:
    """The MLE nominal of Example 2.3: p_c = N_c / N and mu_c = grad Psi(lambda_c(w_MLE)).

    The arguments and cells are those of `empirical_nominal`.

    Raises:
        ValueError: for bad data, or if there is no MLE. Under a trace the means are NaN instead, and a fit
            reports `Status.NOT_FINITE`.
    """
    nominal = empirical_nominal(family, x, y, weights=weights, offset=offset, baseline=baseline, cells=cells)
    fit = solve(family, nominal, 0.0, 0.0)
    if not is_traced(fit) and not fit.converged:
        raise ValueError(f"x and y have no MLE to use as the nominal. {Status(int(fit.status)).message}")
    family = cast(family, fit.w.dtype)
    predictor = apply(nominal.x, fit.w) + (0 if nominal.offset is None else nominal.offset)
    return nominal._replace(mean=jnp.where(fit.converged, family.mean(family.natural_at(predictor)), jnp.nan))
