"""The nominal whose conditional laws are those of the MLE."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, model_natural, padded_family
from drmle_jax.nominal.empirical import empirical_nominal
from drmle_jax.numerics.linalg import apply
from drmle_jax.numerics.slopes import nan_with_slopes_unless
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit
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
    groups: ArrayLike | None = None,
    cells: int | None = None,
) -> Nominal:
    """Return the MLE nominal of Example 2.3: p_c = N_c / N and mu_c = grad Psi(lambda_c(w_MLE)).

    The arguments and cells are those of `empirical_nominal`. There is no `deviance`, since under this nominal the
    MLE fits every cell exactly.

    Raises:
        ValueError: for bad data, or if there is no MLE. Under a trace the means are NaN instead, and a fit
            reports `Status.NOT_FINITE`.
    """
    nominal = empirical_nominal(
        family, x, y, weights=weights, offset=offset, baseline=baseline, groups=groups, deviance=False, cells=cells
    )
    # At zero radii the groups change nothing.
    fit = solve(family, nominal._replace(group=None), eps=0.0, rho=0.0)
    if not is_traced(fit) and not fit.converged:
        raise ValueError(f"x and y have no MLE to use as the nominal. {_cause(family, Status(int(fit.status)))}")

    padding = Padding.of(len(nominal.p), (family, nominal))
    family = padded_family(family.astype(fit.w.dtype), padding)
    # The fields with an entry for each cell are not needed, and their true length would call for a new program.
    fit = fit._replace(gamma=None, q=None, mean=None)
    means = fitted_means(family, padding.pad(nominal), fit)
    return nominal._replace(mean=padding.cut(means))


def _cause(family: Family, status: Status) -> str:
    """Return why the MLE was not found. For some families, rounding can spoil the steps before they show separation."""
    if family.knows_faces or status not in (Status.MAX_STEPS, Status.STALLED, Status.UNSTABLE_PSI):
        return status.message
    return f"{status.message} Or else: {Status.NO_MINIMISER.message}"


@program(work=lambda nominal, **_: nominal.mean.size)
def fitted_means(family: Family, nominal: Nominal, fit: Fit) -> Array:
    """Return each cell's mean under a fit, shape (C, K). All are NaN unless the fit converged.

    They are the means before w was rounded to its dtype: what rounding took from it enters as an offset.
    """
    offset = apply(nominal.x, fit.remainder)
    if nominal.offset is not None:
        offset += nominal.offset
    finite_rows = jnp.isfinite(nominal.x).all(axis=1)
    natural = model_natural(family, nominal.x, fit.w, offset, finite_rows)
    return nan_with_slopes_unless(fit.converged, family.mean(natural), inputs=fit.w)
