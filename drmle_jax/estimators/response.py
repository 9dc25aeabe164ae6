"""A response distribution as statisticians state it: a name, a link and a dispersion."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import optimize, special

from drmle_jax import families
from drmle_jax.families import Family

LINKS = {
    "gaussian": ("identity",),
    "poisson": ("log",),
    "bernoulli": ("logit", "probit"),
    "binomial": ("logit", "probit"),
    "exponential": ("log", "inverse"),
    "gamma": ("log", "inverse"),
    "negative_binomial": ("log",),
    "tweedie": ("log",),
    "inverse_gaussian": ("inverse_squared",),
}
"""Each family's links, with the default first."""

DISPERSED = ("gaussian", "gamma", "negative_binomial", "tweedie", "inverse_gaussian")

_MEANS = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "inverse": lambda eta: 1 / np.maximum(eta, 0),
    "inverse_squared": lambda eta: np.maximum(eta, 0) ** -0.5,
}


@dataclasses.dataclass(frozen=True)
class Response:
    """Var(y) is dispersion mu^power; for the negative binomial, mu + dispersion mu^2.

    `name` is a key of LINKS, "categorical" with `size` classes, or a user's own family. `size` is also a
    binomial's number of trials.
    """

    name: Any
    link: str
    dispersion: float = 1.0
    power: float = 1.5
    size: int = 1

    @property
    def family(self) -> Family:
        link, scale = self.link if self.link in ("log", "probit") else "canonical", self.dispersion
        builders = {
            "gaussian": lambda: families.gaussian(scale),
            "poisson": families.poisson,
            "bernoulli": lambda: families.bernoulli(link),
            "binomial": lambda: families.binomial(self.size, link),
            "exponential": lambda: families.exponential(link),
            "gamma": lambda: families.gamma(1 / scale, link),
            "negative_binomial": lambda: families.negative_binomial(1 / scale, link),
            "tweedie": lambda: families.tweedie(self.power, scale, link),
            "inverse_gaussian": lambda: families.inverse_gaussian(1 / scale),
            "categorical": lambda: families.categorical(self.size),
        }
        return self.name if isinstance(self.name, Family) else builders[self.name]()

    @property
    def factor(self) -> float:
        """The family's own predictor over the user's. A canonical theta carries the dispersion, and a sign."""
        signs = {"identity": 1, "inverse": -1, "inverse_squared": -0.5}
        return signs[self.link] / self.dispersion if self.link in signs else 1.0

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """E[T] at the user's predictor. Past the end of an inverse link's range it is infinite."""
        if self.name == "categorical":
            return special.softmax(np.concatenate([eta, np.zeros_like(eta[..., :1])], axis=-1), axis=-1)[..., :-1]
        if isinstance(self.name, Family):
            with jax.enable_x64(True):
                return np.asarray(self.name.mean(self.name.natural_at(eta)))
        with np.errstate(over="ignore", divide="ignore"):
            return self.size * _MEANS[self.link](eta)

    def check(self, y: np.ndarray) -> None:
        """Raise a ValueError unless the family can produce every y."""
        if isinstance(self.name, Family):
            with jax.enable_x64(True):
                bad, rule = ~np.asarray(self.name.contains(self.name.statistic(y))), "within the family's range"
        elif self.name in ("bernoulli", "binomial"):
            bad, rule = (y < 0) | (y > self.size), f"between 0 and {self.size}"
        elif self.name in ("exponential", "gamma", "inverse_gaussian"):
            bad, rule = y <= 0, 'positive; family="tweedie" allows zeros'
        else:
            bad, rule = (y < 0) & (self.name != "gaussian"), "non-negative"
        if bad.any():
            raise ValueError(f"y holds {y[bad][0]:g}, but for the family {self.name} it must be {rule}.")

    def with_estimate(self, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, parameters: float) -> "Response":
        """With Pearson's estimate of the dispersion or, for the negative binomial, that of greatest likelihood.

        A model that leaves no residuals says nothing of it, and the dispersion then stays near this one.
        """
        if self.name == "negative_binomial":

            def misfit(log_r: float) -> float:
                r = np.exp(log_r)
                choose = np.where(y > 0, -special.betaln(r, y + (y == 0)), 0)
                return -weights @ (choose - r * np.log1p(mean / r) + special.xlogy(y, mean / (mean + r)))

            return dataclasses.replace(
                self, dispersion=float(np.exp(-np.asarray(optimize.fminbound(misfit, -9, 14, xtol=1e-9))))
            )
        power = {"gaussian": 0, "gamma": 2, "tweedie": self.power, "inverse_gaussian": 3}[self.name]
        spare = weights.sum() - parameters
        found = weights @ ((y - mean) ** 2 / np.abs(mean) ** power) / max(spare, 0.5)
        return dataclasses.replace(self, dispersion=float(found)) if spare >= 0.5 and 0 < found < np.inf else self
