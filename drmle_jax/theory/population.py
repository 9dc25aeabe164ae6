"""The true model from which samples are drawn, and its Fisher information.

A population has cells x_c of probability p_c, in which T has the natural parameter lambda_c = link(offset_c + x_c w0).
With V_c = Hess Psi(lambda_c), the information in one observation is H = sum_c p_c V_c x_c x_c'.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single_nominal, clean, model_natural
from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import Factor, factorise
from drmle_jax.numerics.precise import precise_product
from drmle_jax.numerics.whitening import Whitening, whiten
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_input, with_shape
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault


class TrueModel(NamedTuple):
    """A family, the population written as a nominal, and the natural parameters (C, K) of its cells."""

    family: Family
    nominal: Nominal
    natural: Array


class WhitenedModel(NamedTuple):
    """A true model in the well-scaled coordinates v, with w = `whitening.basis` v.

    `cells.x` is the derivative of lambda in v, so formulas for a canonical link hold for any link.
    """

    family: Family
    cells: Cells
    natural: Array
    whitening: Whitening

    def information(self) -> tuple[Array, Factor]:
        """Return the covariance V_c of T in each cell, and the factor of the information H in v."""
        covariance = self.family.covariance(self.natural)
        return covariance, factorise(gram(self.cells.x, weigh(self.cells.p, covariance)))


def check_nominal_kind(nominal: str) -> None:
    """Raise a ValueError unless this names one of the two ways to make a nominal from a sample."""
    if nominal not in ("empirical", "mle"):
        raise ValueError(f'nominal must be "empirical" or "mle", but is {nominal!r}.')


@numpy_promotion()
def as_true_model(
    family: Family, x: Numbers, p: Numbers, w0: Numbers, offset: Numbers | None, baseline: Numbers | None
) -> TrueModel:
    """Convert a user's description of a population to arrays, or raise a ValueError if their shapes do not fit."""
    x = as_input(x, "x")
    # The means are not known until w0 has been checked. Integer zeros stand in, because they never widen the dtype.
    zero_means = np.zeros((*np.shape(x)[:1], *family.shape_of_statistic), int)
    fields = {"x": x, "p": p, "mean": zero_means, "offset": offset, "baseline": baseline}
    family, nominal = as_single_nominal(family, Nominal(**fields))
    w0 = with_shape("w0", w0, (nominal.x.shape[1], *family.shape_of_statistic), nominal.p.dtype)
    finite_rows = jnp.isfinite(nominal.x).all(axis=1)
    natural = model_natural(family, nominal.x, w0, nominal.offset, finite_rows)
    return TrueModel(family=family, nominal=nominal._replace(mean=family.mean(natural)), natural=natural)


@program(work=much_work)
def whiten_model(model: TrueModel) -> WhitenedModel:
    """Return the model in well-scaled coordinates. Its status is a fault if the dtype cannot resolve the columns."""
    family = model.family
    cells = clean(family, model.nominal)
    natural = cells.fill_unused(family, model.natural)
    whitening = whiten(jax.lax.stop_gradient(cells.x), cells.p > 0)
    x = precise_product(cells.x, whitening.basis, whitening.peaks)
    if not family.is_canonical:
        # To first order a link only rescales each cell's covariate.
        x = weigh(family.link_slope_at_natural(natural), x)
    status = first_fault(cells.status, (~whitening.resolved, Status.STALLED))
    return WhitenedModel(family=family, cells=cells._replace(x=x, status=status), natural=natural, whitening=whitening)
