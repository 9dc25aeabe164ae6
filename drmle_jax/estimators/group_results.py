"""The table `group_results_`: each group's share, its share under the worst law, and how well the model fits it."""

import numpy as np
import pandas as pd

from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.model.scoring import deviance_scale, group_deviances
from drmle_jax.estimators.tuning.final_fit import FinalFit
from drmle_jax.estimators.tuning.tune import Tuning


def tabulate_groups(rows: InputRows, tuning: Tuning, fit: FinalFit) -> pd.DataFrame | None:
    """Return a row for each group that has any weight, or None unless the shift is among groups."""
    glm = tuning.step.solver.glm
    sample = glm.sample
    if sample.cell_group is None:
        return None
    assert rows.groups is not None
    unshifted_w = fit.w if tuning.unshifted_w is None else tuning.unshifted_w
    deviances = group_deviances(glm, np.array([[fit.w, unshifted_w]]), glm.whole_sample)
    (weight,) = deviances.weight
    present = np.flatnonzero(weight)
    shifted, unshifted = deviance_scale(glm) * deviances.total[0][:, present] / weight[present]
    columns = {
        "rows": np.bincount(sample.rows.group)[present],
        "share": weight[present] / weight.sum(),
        "worst_case_share": np.bincount(sample.cell_group, fit.worst_weight)[present],
        "deviance": shifted,
        "unshifted_deviance": unshifted,
    }
    return pd.DataFrame(columns, index=rows.groups.labels[present])
