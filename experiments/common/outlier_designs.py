"""Regressions with correlated normal columns, the attacks on them, and the score of a fit."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

import drmle_jax as dr

FAR, FIXED = ("gross", "lever"), ("gross", "lever", "zeros", "flip")


class Cluster(NamedTuple):
    """Bad rows at a `distance` in whitened x, with y at a normal `score`, both give or take `spread`.

    For labels the score is the angle to the true slopes, in degrees, and every bad y is 0.
    """

    distance: float
    score: float
    spread: float


class Design(NamedTuple):
    """A family by its estimator's name, the true intercept, the deviation of the predictor, and the dispersion."""

    name: str
    intercept: float
    signal: float
    dispersion: float = 1

    @property
    def family(self) -> Any:
        """Its predictor is the usual one, whatever the dispersion."""
        return dr.families.gamma(1, "log") if self.name == "gamma" else getattr(dr.families, self.name)()

    @property
    def clusters(self) -> list[Cluster]:
        """The near attacks among which the worst is sought."""
        if self.name == "bernoulli":
            return [Cluster(k, angle, s) for k in (1, 2, 3, 4.5, 7) for angle in (0, 45, 75) for s in (0.1, 1)]
        scores = (2, 3, 4, 5.5, 7.5, 11) + (-2, -3.5, -6) * (self.name != "gaussian")
        places = [(k, 0.1) for k in (1.5, 3, 4.5, 7)] + [(3, 1), (4.5, 1)]
        return [Cluster(k, score, s) for k, s in places for score in scores]

    def truth(self, d: int) -> np.ndarray:
        """The intercept and slopes."""
        root, directions = _geometry(d)
        return np.append(self.intercept, np.linalg.solve(root.T, self.signal * directions[0]))

    def sample(self, n: int, d: int, attack: Any, seed: Any, share: float = 0.1) -> tuple[np.ndarray, ...]:
        """x with an intercept column, y, and which rows are clean.

        "gross" makes y 20 times too large, or flips a label. "zeros" sets it to 0. "lever" sends x far out and "flip"
        takes the rows of largest mean, and in both y then follows the opposite slopes.
        """
        rng, (root, directions), labels = np.random.default_rng(seed), _geometry(d), self.name == "bernoulli"
        white, score = rng.normal(size=(n, d)), rng.normal(size=n)
        place = stats.rankdata(-white @ directions[0]) - 1 if attack == "flip" else np.arange(n)
        bad = place < (round(share * n) if attack else 0)
        if isinstance(cluster := Cluster(10, 0, 0.5) if attack == "lever" else attack, Cluster):
            angle = np.radians(cluster.score if labels else 45)
            white[bad] = cluster.distance * ([np.cos(angle), np.sin(angle)] @ directions) + cluster.spread * white[bad]
            score[bad] = -40 if labels else cluster.score + cluster.spread * score[bad]
        x = np.column_stack([np.ones(n), white @ root.T])
        eta = x @ self.truth(d)
        y = self._quantile(np.where(bad & (attack in ("lever", "flip")), 2 * self.intercept - eta, eta), score)
        if attack == "gross":
            y[bad] = 1 - y[bad] if labels else 20 * (np.abs(y[bad]) + y.mean())
        if attack == "zeros":
            y[bad] = 1e-3 * (self.name == "gamma")
        return x, y, ~bad

    def _quantile(self, eta: np.ndarray, score: np.ndarray) -> np.ndarray:
        if self.name == "gaussian":
            return eta + np.sqrt(self.dispersion) * score
        if self.name == "bernoulli":
            return 1.0 * (special.expit(eta) > special.ndtr(-score))
        if self.name == "gamma":
            law, tail = stats.gamma(1 / self.dispersion, scale=self.dispersion), special.ndtr(-np.abs(score))
            return np.exp(eta) * np.where(score > 0, law.isf(tail), law.ppf(tail))
        # Far out, where the quantile has no digits left, the root of a count goes on as a normal of deviation 1/2.
        near = score.clip(-7, 7)
        root = np.sqrt(stats.poisson.ppf(special.ndtr(near), np.exp(eta))) + (score - near) / 2
        return np.round(root.clip(0) ** 2)

    def divergence(self, w: np.ndarray) -> np.ndarray:
        """The mean KL from the truth to each fit (..., 1 + d), on 2,000 clean rows."""
        d = w.shape[-1] - 1
        x = self.sample(2000, d, None, 99)[0]
        eta = x @ self.truth(d)
        miss = (w @ x.T - eta).clip(-200, 200)
        each = {
            "gaussian": lambda: miss**2 / 2,
            "poisson": lambda: np.exp(eta) * (np.expm1(miss) - miss),
            "gamma": lambda: np.expm1(-miss) + miss,
            "bernoulli": lambda: np.logaddexp(0, eta + miss) - np.logaddexp(0, eta) - special.expit(eta) * miss,
        }
        return each[self.name]().mean(axis=-1) / self.dispersion


def _geometry(d: int) -> tuple[np.ndarray, np.ndarray]:
    """The root of the columns' correlations, 0.5^|i - j|; and two orthogonal directions, the slopes' first."""
    root = np.linalg.cholesky(0.5 ** np.abs(np.subtract.outer(np.arange(d), np.arange(d))))
    return root, np.linalg.qr(np.random.default_rng(d).normal(size=(d, 2)))[0].T


DESIGNS = {
    "Gaussian": Design("gaussian", 5, 2, 2.25),
    "Poisson near 2": Design("poisson", 0.5, 0.5),
    "Poisson near 60": Design("poisson", 4, 0.5),
    "logistic": Design("bernoulli", 0, 2),
    "gamma": Design("gamma", 1, 0.5, 1 / 3),
}
