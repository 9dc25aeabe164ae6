"""An initial fit that no minority of the rows can move far: the best of some trimmed fits, by tests between pairs.

1. Take a systematic sample of the rows, in an order that depends on their values alone.
2. Start each candidate from a least-squares fit of z, the link of y, to rank + 1 random rows.
3. Improve it by concentration steps, as in fast least trimmed squares. Each is a scoring step on the rows of least
   deviance. The candidates keep different shares of the rows, which do not fall further once the stated corruption is
   beyond the usual, so that overstating it does not bring worse candidates.
4. Test each candidate a against each b. A row votes for the one whose mean is nearer to its y:

       T_ab = sum_i v_i sign(mu_ai - mu_bi) psi(y_i - (mu_ai + mu_bi) / 2)

   v is the row's frequency times its leverage weight. psi is the sign, or for a count the identity clipped at one
   event, since a count's median is not its mean. This is the hardest-clipped form of Huber's test between two TV balls.
5. Keep the candidate with the greatest min_b T_ab, less a handicap for those that keep fewer rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, sum_last_axis
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.standardised import StandardisedRows, weigh_rows
from drmle_jax.outliers.working_law import WorkingLaw, unit_deviance
from drmle_jax.runtime.loops import fori_loop

# Arbitrary: a larger stated share than this changes only the handicaps, and for a binary y the trimming.
USUAL_CORRUPTION = 0.1
# Arbitrary: the tests cost the square of this number of candidates.
_CANDIDATES = 32
# Arbitrary: a candidate need only come near the clean fit, since the calibration refines the winner.
_CONCENTRATION_STEPS = 4
# Arbitrary: a candidate trims at least this share of the rows beyond the stated corruption, or the usual.
_EXTRA_TRIMMING = 0.05
# Arbitrary: how far the candidates go, in turn, from that trimming towards keeping only half of the rows.
_TRIMMING_DEPTHS = (1, 1, 0.5, 0.5, 0, 0, 0, 0)
# Arbitrary: the tournament sees at most this many rows, which bounds its cost.
_MOST_ROWS = 1024
# Arbitrary: with more columns the candidates are fitted one by one, since each has several matrices of that order.
_MOST_COLUMNS_TO_FIT_TOGETHER = 64
# Arbitrary: the systematic sample has an irrational phase, so that no whole number of rows falls on one of its points.
_SAMPLING_PHASE = 0.2**0.5
# Arbitrary: similarity changes the order only of rows whose squared norms are within a few per cent of each other.
_SIMILARITY_WEIGHT = 1e-2
# Arbitrary: the last tie-break has the weight of machine epsilon to this power, which is just beyond rounding.
_TIE_BREAK_EXPONENT = 0.6
# Arbitrary: this keeps the tie-break's coefficient from being 0 in a column whose index has a whole square root.
_LEAST_TIE_BREAK_COEFFICIENT = 0.1
# Arbitrary: two means count as equal if their relative difference is below machine epsilon to this power.
_EQUAL_MEANS_EXPONENT = 0.7
# Arbitrary: candidates within this many votes are tied, and the first wins, so that rounding does not choose.
_TIED_VOTES = 1e-4


class _Candidate(NamedTuple):
    """The plan of one trimmed fit, or with a leading axis those of all.

    Attributes:
        start_rows: the indices of 2 + d random rows, of which the start uses the first rank + 1.
        kept_share: the share of the observations that the fit keeps.
        handicap: the share of all votes that is taken from its score.
    """

    start_rows: Array
    kept_share: Array
    handicap: Array


def initial_fit(law: WorkingLaw, rows: StandardisedRows, corruption: Array, rank: Array) -> Array:
    """Return the coefficients (1 + d,) of the tournament's winner."""
    sampled, frequency = _systematic_sample(rows)
    rows = rows.take(sampled)._replace(frequency=frequency)
    law = law.take(sampled)

    candidates = _plan_candidates(law, rows, corruption, rank)
    median_z = median(rows.z, rows.frequency)

    def fit(candidate: _Candidate) -> Array:
        return _trimmed_fit(law, rows, candidate, median_z, rank)

    is_narrow = rows.x.shape[1] <= _MOST_COLUMNS_TO_FIT_TOGETHER
    fits = jax.vmap(fit)(candidates) if is_narrow else jax.lax.map(fit, candidates)
    return fits[_winner(law, rows, fits, candidates.handicap)]


def _systematic_sample(rows: StandardisedRows) -> tuple[Array, Array]:
    """Return the indices of at most `_MOST_ROWS` rows, innermost first, and frequencies with which they stand for all.

    More observations than that are sampled at even steps. Places that are left over get frequency 0.
    """
    order = _canonical_order(rows)
    frequency = rows.frequency[order]
    observations = sum_last_axis(frequency)
    points_passed = jnp.floor(jnp.cumsum(frequency) * (_MOST_ROWS / observations) + _SAMPLING_PHASE)
    frequency = jnp.where(observations > _MOST_ROWS, jnp.diff(points_passed, prepend=0), frequency)

    length = len(frequency)
    (places,) = jnp.nonzero(frequency > 0, size=min(_MOST_ROWS, length), fill_value=length)
    return order[jnp.minimum(places, length - 1)], frequency.at[places].get(mode="fill", fill_value=0)


def _canonical_order(rows: StandardisedRows) -> Array:
    """Return the indices that sort the rows by their norms, with the padding last.

    Rows of one norm are told apart by their inner products with the rest, which the order, signs and units of the
    columns do not change. Only rows that are still tied are told apart by a fixed combination of their columns.
    """
    log_squared_norm = jnp.log(rows.squared_norm)
    norm = jnp.sqrt(rows.squared_norm)

    def along_directions(vector: Array) -> Array:
        """Return the inner products of a vector (2 + d,) with each row's x and z, scaled to length 1."""
        return (rows.apply(vector[:-1]) + rows.standardised_z * vector[-1]) / norm

    # The cosine is only an irregular function of the norm, under which the directions are unlikely to cancel.
    weight = rows.frequency * jnp.cos(log_squared_norm) / norm
    reference = jnp.append(rows.transpose_apply(weight), sum_last_axis(weight * rows.standardised_z))
    similarity = along_directions(reference) / sum_last_axis(rows.frequency)

    coefficients = np.sqrt(2 + np.arange(len(reference))) % 1 + _LEAST_TIE_BREAK_COEFFICIENT
    tie_break = along_directions(jnp.asarray(coefficients, norm.dtype))
    tie_break_weight = machine_eps(norm) ** _TIE_BREAK_EXPONENT
    key = log_squared_norm + _SIMILARITY_WEIGHT * similarity + tie_break_weight * tie_break
    return jnp.argsort(jnp.where(rows.frequency > 0, key, jnp.inf))


def _plan_candidates(law: WorkingLaw, rows: StandardisedRows, corruption: Array, rank: Array) -> _Candidate:
    """Return the plans of all candidates, for rows that are sorted innermost first."""
    index = np.arange(_CANDIDATES)
    observations = sum_last_axis(rows.frequency)
    usual_corruption = jnp.minimum(corruption, USUAL_CORRUPTION)
    usual_share = 1 - usual_corruption - _EXTRA_TRIMMING
    half_share = jnp.minimum(usual_share, 0.5 + rank / (2 * observations))
    depth = np.resize(_TRIMMING_DEPTHS, _CANDIDATES)
    kept_share = usual_share + jnp.asarray(depth, usual_share.dtype) * (half_share - usual_share)
    # The more a fit to labels trims, the more overconfident it is, so none trims beyond what was stated.
    is_binary = jnp.all(law.family.is_binary)
    kept_share = jnp.where(is_binary, jnp.maximum(kept_share, 1 - corruption - _EXTRA_TRIMMING), kept_share)

    # Deeper candidates find corruption beyond the usual share. They also follow a cluster more easily, so they must win
    # by more than that share could explain. If more is stated, their handicap falls to one standard error of the vote.
    unusual_corruption = corruption - usual_corruption
    chance = jnp.minimum(usual_corruption, observations**-0.5)
    handicap = jnp.maximum(usual_corruption - unusual_corruption, chance)

    # Every other candidate draws its start from the inner rows alone.
    eligible_share = jnp.where(index % 2 == 1, kept_share, 1)
    uniform = np.random.default_rng(0).random((rows.x.shape[1] + 1, _CANDIDATES)).T
    positions = jnp.asarray(uniform, kept_share.dtype) * eligible_share[:, None] * observations
    return _Candidate(
        start_rows=jnp.searchsorted(jnp.cumsum(rows.frequency), positions, method="compare_all"),
        kept_share=kept_share,
        handicap=jnp.where((depth > 0) & ~is_binary, handicap, 0),
    )


def _trimmed_fit(law: WorkingLaw, rows: StandardisedRows, candidate: _Candidate, median_z: Array, rank: Array) -> Array:
    """Return one candidate's coefficients (1 + d,).

    The rows that are left out keep a slight and bounded influence. That settles what the others leave open, such as
    the coefficient of a rare level of a category.
    """
    slight_weight = rows.frequency / (sum_last_axis(rows.frequency) * rows.squared_norm)
    is_needed = jnp.arange(len(candidate.start_rows)) <= rank
    start_weight = slight_weight.at[candidate.start_rows].add(jnp.where(is_needed, 1.0, 0.0))
    centred_start = rows.solve_normal_equations(start_weight, start_weight * (rows.z - median_z))
    start = centred_start.at[0].add(median_z[0])

    def concentrate(_: Array, w: Array) -> Array:
        mean, slope = law.mean_and_slope(rows.predictor(w))
        deviance = unit_deviance(law.family, rows.y, mean)
        # The margin keeps rounding from parting rows of equal deviance.
        threshold = quantile(deviance, rows.frequency, candidate.kept_share) * (1 + machine_eps(w) ** 0.5)
        weight = jnp.where(deviance <= threshold, rows.frequency, slight_weight * threshold / deviance)
        score_per_residual = slope / law.family.variance_function(mean)
        step = rows.solve_normal_equations(
            curvature=weigh_rows(weight, score_per_residual, slope),
            score=weigh_rows(weight, score_per_residual, rows.y - mean),
        )
        return w + rows.damp(law, step)

    return fori_loop(0, _CONCENTRATION_STEPS, concentrate, start)


def _winner(law: WorkingLaw, rows: StandardisedRows, fits: Array, handicap: Array) -> Array:
    """Return the index of the fit whose least test statistic, less its handicap, is greatest."""
    means, _ = jax.vmap(lambda w: law.mean_and_slope(rows.predictor(w)))(fits)
    # Halving comes first, so that the sum or the difference of two means cannot overflow.
    half_means = jnp.nan_to_num(means) / 2
    magnitude = jnp.abs(rows.y) + jnp.min(jnp.abs(half_means), axis=0)
    # Within this width a sign is replaced by a ramp, so that rounding casts no vote.
    rounding = machine_eps(means) ** _EQUAL_MEANS_EXPONENT * magnitude + jnp.finfo(means.dtype).tiny
    psi_width = 1 if law.family.is_count else rounding

    def least_statistic(own_half_mean: Array) -> Array:
        sign = jnp.clip((own_half_mean - half_means) / rounding, -1, 1)
        psi = jnp.clip((rows.y - own_half_mean - half_means) / psi_width, -1, 1)
        return jnp.min(jnp.sum(sign * psi * rows.frequency * rows.leverage_weight, axis=1))

    all_votes = sum_last_axis(rows.frequency * rows.leverage_weight)
    scores = jax.lax.map(least_statistic, half_means) - handicap * all_votes
    return jnp.argmax(scores >= jnp.max(scores) - _TIED_VOTES)
