"""KL-TV confidence sets: inference when a fraction eps of the data is corrupted.

The statements cited are those of Chan, Van Parys and Bennouna, "From Distributional Robustness to Robust
Statistics". Their corruption level alpha is `eps` here, and TV(p, q) = sum |p - q| / 2.

The modules of this folder compute the paper's quantities. Those of `intervals` build on them to give sets from raw
data, with a coverage that holds at every sample size.
"""

from drmle_jax.kltv.almost_sure import AlmostSure, almost_sure_radius, almost_sure_rate
from drmle_jax.kltv.equality import equality_rate
from drmle_jax.kltv.expected_loss import worst_case_distribution, worst_case_loss
from drmle_jax.kltv.huber import critical_rates, huber_threshold, least_favourable, worst_case_radius, worst_case_rate
from drmle_jax.kltv.intervals.calibration import huber_radius, sign_rank
from drmle_jax.kltv.intervals.location import location_interval
from drmle_jax.kltv.intervals.location_scale import location_scale_set, vector_location_set
from drmle_jax.kltv.intervals.mean_set import mean_set
from drmle_jax.kltv.intervals.partition import partition_rate
from drmle_jax.kltv.intervals.result import Interval
from drmle_jax.kltv.m_estimation import huber_estimate, m_estimate
from drmle_jax.kltv.regions import Region, confidence_region
from drmle_jax.kltv.resolution import resolution, resolution_minimisers
from drmle_jax.kltv.sets import ConfidenceSet, confidence_set, parametric_worst_case_loss
from drmle_jax.kltv.smoothed import smoothed_resolution, smoothed_set

__all__ = [
    "AlmostSure",
    "ConfidenceSet",
    "Interval",
    "Region",
    "almost_sure_radius",
    "almost_sure_rate",
    "confidence_region",
    "confidence_set",
    "critical_rates",
    "equality_rate",
    "huber_estimate",
    "huber_radius",
    "huber_threshold",
    "least_favourable",
    "location_interval",
    "location_scale_set",
    "m_estimate",
    "mean_set",
    "parametric_worst_case_loss",
    "partition_rate",
    "resolution",
    "resolution_minimisers",
    "sign_rank",
    "smoothed_resolution",
    "smoothed_set",
    "vector_location_set",
    "worst_case_distribution",
    "worst_case_loss",
    "worst_case_radius",
    "worst_case_rate",
]
