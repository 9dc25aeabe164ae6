"""Regressions, the attacks on them, and the score of a fit.

Each row starts as a standard normal vector z and a standard normal score s. Its columns are a fixed map of z,
and its y is the quantile of the true conditional law at s. An attack changes a share of the rows:

| Attack | What it does to a bad row |
|---|---|
| "gross" | makes y 20 times too large, or flips a label |
| "zeros" | sets y to 0 |
| "lever" | sends x far out, where y follows the opposite slopes |
| "flip" | makes y follow the opposite slopes. The bad rows are those of largest mean |
| a `Cluster` | moves z and s to near one point |
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.common.arrays import with_intercept


class Cluster(NamedTuple):
    """Bad rows at a `distance` from 0 in z, with y at a normal `score`. Both have the standard deviation `spread`.

    For labels the score is instead the angle to the true slopes, in degrees, and every bad y is 0.
    """

    distance: float
    score: float
    spread: float


Attack = str | Cluster | None
"""One of `FIXED_ATTACKS`, a cluster, or None for clean data."""

Seed = int | Sequence[int] | np.random.Generator

FIXED_ATTACKS = ("gross", "lever", "zeros", "flip")

# Arbitrary: neighbouring columns have this correlation, and those k apart have its k-th power.
_CORRELATION = 0.5
# Arbitrary: the sizes of the attacks.
_GROSS_FACTOR = 20
_LEVER = Cluster(distance=10, score=0, spread=0.5)
_CLUSTER_DEGREES = 45
# Arbitrary: a gamma response must be positive, so this stands for 0.
_GAMMA_ZERO = 1e-3
# Arbitrary: this score is so low that its label is 0 at any mean.
_SCORE_OF_LABEL_0 = -40
# Arbitrary: beyond this score, the normal cdf has too few digits left to find a Poisson quantile.
_LARGEST_EXACT_SCORE = 7
# Arbitrary: the clean rows on which fits are scored.
_TEST_ROWS = 2000
_TEST_SEED = 99
# Arbitrary: a wild fit's error in the predictor is clipped here, so that its exponential is finite.
_LARGEST_PREDICTOR_ERROR = 200

# Arbitrary: the grids of clusters in which the worst attack is sought.
_LABEL_DISTANCES = (1, 2, 3, 4.5, 7)
_LABEL_ANGLES = (0, 45, 75)
_LABEL_SPREADS = (0.1, 1)
_DISTANCES_AND_SPREADS = ((1.5, 0.1), (3, 0.1), (4.5, 0.1), (7, 0.1), (3, 1), (4.5, 1))
_HIGH_SCORES = (2, 3, 4, 5.5, 7.5, 11)
_LOW_SCORES = (-2, -3.5, -6)
# Arbitrary: if the spread grows with the mean, these clusters also lie at the end where it is least.
_DISTANCES_AND_SPREADS_AT_THE_LOW_END = ((-1.5, 0.1), (-3, 0.1))


class AttackedSample(NamedTuple):
    """The columns x with an intercept first, the response y, and the mask of the rows that were left clean."""

    x: np.ndarray
    y: np.ndarray
    clean: np.ndarray


class Regression(NamedTuple):
    """A true model, for any number of correlated normal columns.

    Attributes:
        name: the family, as `RobustGLM` names it.
        intercept: the true intercept.
        signal: the standard deviation of the true predictor.
        dispersion: the variance of a Gaussian response, or 1 / shape for a gamma one.
    """

    name: str
    intercept: float
    signal: float
    dispersion: float = 1

    @property
    def family(self) -> Family:
        """The family at a dispersion of 1, so that its predictor is the usual one."""
        if self.name == "gamma":
            return dr.families.gamma(1, "log")
        return getattr(dr.families, self.name)()

    @property
    def has_labels(self) -> bool:
        return self.name == "bernoulli"

    @property
    def far_attacks(self) -> tuple[str, ...]:
        """The attacks whose rows lie far from the model. A label that is flipped at random does not."""
        return ("lever",) if self.has_labels else ("gross", "lever")

    @property
    def clusters(self) -> list[Cluster]:
        """The attacks near the model, among which the worst is sought."""
        if self.has_labels:
            return [
                Cluster(distance=distance, score=angle, spread=spread)
                for distance in _LABEL_DISTANCES
                for angle in _LABEL_ANGLES
                for spread in _LABEL_SPREADS
            ]
        # The Gaussian law is symmetric, so its low scores are left out.
        scores = _HIGH_SCORES if self.name == "gaussian" else _HIGH_SCORES + _LOW_SCORES
        return _grid_of_clusters(_DISTANCES_AND_SPREADS, scores)

    def truth(self, d: int) -> np.ndarray:
        """Return the intercept and the d slopes."""
        along_slopes, _ = _directions(d)
        slopes = np.linalg.solve(_correlation_root(d).T, self.signal * along_slopes)
        return np.append(self.intercept, slopes)

    def sample(self, n: int, d: int, attack: Attack, seed: Seed, share: float = 0.1) -> AttackedSample:
        """Draw n rows with d columns, and attack a `share` of them."""
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(n, d))
        score = rng.normal(size=n)
        along_slopes, _ = _directions(d)
        bad = _choose_bad_rows(z @ along_slopes, attack, share)

        cluster = _LEVER if attack == "lever" else attack
        if isinstance(cluster, Cluster):
            z[bad] = self._centre(cluster, d) + cluster.spread * z[bad]
            score[bad] = _SCORE_OF_LABEL_0 if self.has_labels else cluster.score + cluster.spread * score[bad]

        x = with_intercept(z @ _correlation_root(d).T)
        eta = x @ self.truth(d)
        if attack in ("lever", "flip"):
            eta[bad] = 2 * self.intercept - eta[bad]

        y = self._quantile(eta, score)
        if attack == "gross":
            y[bad] = 1 - y[bad] if self.has_labels else _gross_errors(y)[bad]
        elif attack == "zeros":
            y[bad] = _GAMMA_ZERO if self.name == "gamma" else 0
        return AttackedSample(x=x, y=y, clean=~bad)

    def divergence(self, w: np.ndarray) -> np.ndarray:
        """Return the mean KL divergence from the truth to each fit w, shape (..., 1 + d), on fixed clean rows."""
        d = w.shape[-1] - 1
        x = self.sample(_TEST_ROWS, d, attack=None, seed=_TEST_SEED).x
        eta = x @ self.truth(d)
        error = (w @ x.T - eta).clip(-_LARGEST_PREDICTOR_ERROR, _LARGEST_PREDICTOR_ERROR)
        return self._unit_divergence(eta, error).mean(axis=-1) / self.dispersion

    def _centre(self, cluster: Cluster, d: int) -> np.ndarray:
        """Return the z around which a cluster lies."""
        angle = np.radians(cluster.score if self.has_labels else _CLUSTER_DEGREES)
        return cluster.distance * ([np.cos(angle), np.sin(angle)] @ _directions(d))

    def _quantile(self, eta: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Return the y that has the given normal score under the law with the predictor eta."""
        if self.name == "gaussian":
            return eta + np.sqrt(self.dispersion) * score
        if self.name == "bernoulli":
            return (special.expit(eta) > special.ndtr(-score)).astype(float)
        if self.name == "gamma":
            return np.exp(eta) * _gamma_quantile(self.dispersion, score)
        # Beyond the exact scores, the square root of a count goes on as a normal of standard deviation 1/2.
        exact_score = score.clip(-_LARGEST_EXACT_SCORE, _LARGEST_EXACT_SCORE)
        count = stats.poisson.ppf(special.ndtr(exact_score), np.exp(eta))
        root = np.sqrt(count) + (score - exact_score) / 2
        return np.round(root.clip(0) ** 2)

    def _unit_divergence(self, eta: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Return the KL divergence from the law at eta to the law at eta + error, for a dispersion of 1."""
        if self.name == "gaussian":
            return error**2 / 2
        if self.name == "bernoulli":
            return np.logaddexp(0, eta + error) - np.logaddexp(0, eta) - special.expit(eta) * error
        if self.name == "gamma":
            return np.expm1(-error) + error
        return np.exp(eta) * (np.expm1(error) - error)


class SkewedRegression(NamedTuple):
    """A linear mean in the first of some uniform columns, times gamma noise, as for wages. It is fitted as Gaussian.

    Attributes:
        intercept, slope: the true ones.
        largest_x: the columns are uniform from 0 to this.
        noise_variance: that of y over its mean.
    """

    intercept: float
    slope: float
    largest_x: float
    noise_variance: float
    name: str = "gaussian"
    far_attacks: tuple[str, ...] = ("gross", "lever")

    @property
    def family(self) -> Family:
        return dr.families.gaussian()

    @property
    def clusters(self) -> list[Cluster]:
        """The attacks near the model, among which the worst is sought."""
        places = _DISTANCES_AND_SPREADS + _DISTANCES_AND_SPREADS_AT_THE_LOW_END
        return _grid_of_clusters(places, _HIGH_SCORES + _LOW_SCORES)

    def truth(self, d: int) -> np.ndarray:
        """Return the intercept and the d slopes."""
        return np.pad([self.intercept, self.slope], (0, d - 1))

    def sample(self, n: int, d: int, attack: Attack, seed: Seed, share: float = 0.1) -> AttackedSample:
        """Draw n rows with at least two columns, and attack a `share` of them."""
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(n, d))
        score = rng.normal(size=n)
        bad = _choose_bad_rows(z[:, 0], attack, share)
        law_of_x = stats.uniform(0, self.largest_x)
        x = self.largest_x * special.ndtr(z)

        cluster = _LEVER if attack == "lever" else attack
        if isinstance(cluster, Cluster):
            angle = np.radians(_CLUSTER_DEGREES)
            centre = cluster.distance * np.pad([np.cos(angle), np.sin(angle)], (0, d - 2))
            x[bad] = law_of_x.mean() + law_of_x.std() * (centre + cluster.spread * z[bad])
            score[bad] = cluster.score + cluster.spread * score[bad]

        mean = self.intercept + self.slope * x[:, 0]
        # A bad row below the range of x has the least spread of the good ones.
        noise = np.maximum(mean, self.intercept) * (_gamma_quantile(self.noise_variance, score) - 1)
        if attack in ("lever", "flip"):
            mean[bad] = self.intercept + self.slope * (self.largest_x - x[bad, 0])

        y = mean + noise
        if attack == "gross":
            y[bad] = _gross_errors(y)[bad]
        elif attack == "zeros":
            y[bad] = 0
        return AttackedSample(x=with_intercept(x), y=y, clean=~bad)

    def divergence(self, w: np.ndarray) -> np.ndarray:
        """Return half the squared error in the mean of each fit w, shape (..., 1 + d), on fixed clean rows."""
        d = w.shape[-1] - 1
        x = self.sample(_TEST_ROWS, d, attack=None, seed=_TEST_SEED).x
        return np.mean(((w - self.truth(d)) @ x.T) ** 2, axis=-1) / 2


def _grid_of_clusters(distances_and_spreads: Sequence[tuple[float, float]], scores: Sequence[float]) -> list[Cluster]:
    return [
        Cluster(distance=distance, score=score, spread=spread)
        for distance, spread in distances_and_spreads
        for score in scores
    ]


def _gamma_quantile(variance: float, score: np.ndarray) -> np.ndarray:
    """Return the values that have these normal scores under a gamma law of mean 1."""
    law = stats.gamma(1 / variance, scale=variance)
    tail = special.ndtr(-np.abs(score))
    return np.where(score > 0, law.isf(tail), law.ppf(tail))


def _gross_errors(y: np.ndarray) -> np.ndarray:
    return _GROSS_FACTOR * (np.abs(y) + y.mean())


def _choose_bad_rows(trend: np.ndarray, attack: Attack, share: float) -> np.ndarray:
    """Return the mask of the rows to attack: those where the mean's trend is highest for "flip", or else the first."""
    n = len(trend)
    count = 0 if attack is None else round(share * n)
    if attack == "flip":
        return stats.rankdata(-trend) - 1 < count
    return np.arange(n) < count


def _correlation_root(d: int) -> np.ndarray:
    """Return the Cholesky factor of the columns' correlation matrix."""
    lags = np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    return np.linalg.cholesky(_CORRELATION**lags)


def _directions(d: int) -> np.ndarray:
    """Return two orthonormal directions in z, shape (2, d). The true predictor rises along the first."""
    orthonormal, _ = np.linalg.qr(np.random.default_rng(d).normal(size=(d, 2)))
    return orthonormal.T


# Arbitrary: a model for each family, and for both small and large counts.
DESIGNS = {
    "Gaussian": Regression(name="gaussian", intercept=5, signal=2, dispersion=2.25),
    "Poisson near 2": Regression(name="poisson", intercept=0.5, signal=0.5),
    "Poisson near 60": Regression(name="poisson", intercept=4, signal=0.5),
    "logistic": Regression(name="bernoulli", intercept=0, signal=2),
    "gamma": Regression(name="gamma", intercept=1, signal=0.5, dispersion=1 / 3),
}
# Arbitrary: the mean grows sevenfold over the range of x, and y's standard deviation is half of it.
SKEWED = SkewedRegression(intercept=2, slope=4, largest_x=3, noise_variance=1 / 4)
