"""The estimates that the same model gives with no screening, which show what `corruption` has changed."""

import numpy as np

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.estimates import Estimates, Inference, infer
from drmle_jax.estimators.inputs.sample import centre_y


def plain_estimates(model: FittedModel, screened: Inference) -> Estimates:
    """Return the unshrunken estimates from all rows, measured from the references of the screened ones.

    Those references can differ from the plain fit's own, if every row of a dummy's base level was left out. An
    estimate that even all rows do not identify is NaN.

    Raises:
        ValueError: if the rows give no unshrunken fit.
    """
    assert model.screening is not None
    from_references = screened.design.from_references(np.eye(len(model.labels)))
    # These rows include the bad ones, whose squares may overflow.
    with np.errstate(all="ignore"):
        sample = centre_y(model.screening.undo(model.sample), model.response, model.settings)
        return infer(model, sample).combine(from_references)
