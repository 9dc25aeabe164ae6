"""How often the estimators' 95% intervals cover the true slopes, and how wide they are."""

from typing import Any, NamedTuple

import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from tqdm.auto import tqdm

from drmle_jax.estimators import RobustGLM
from experiments.common.study import Finding, Study, panels, with_error

KINDS = {
    "Poisson": "poisson",
    "overdispersed counts": "poisson",
    "logistic": "bernoulli",
    "gamma": "gamma",
    "rates": "poisson",
    "proportions": "bernoulli",
    "clustered counts": "poisson",
}
"""The family that is fitted to each kind of data."""
SLOPES, SIZES = 6, (50, 500)
_PEERS = {
    "poisson": sm.families.Poisson(),
    "bernoulli": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


class Data(NamedTuple):
    """The arguments of `fit`."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: None = None
    groups: np.ndarray | None = None


def draw(kind: str, n: int, slopes: np.ndarray, rng: np.random.Generator) -> Data:
    """n rows of normal columns, with an intercept of 0.3."""
    x, size = rng.normal(size=(n, SLOPES)), 5 if n < 100 else 10
    groups = np.arange(n) // size
    if kind == "clustered counts":
        x[:, : SLOPES // 2] = x[groups * size, : SLOPES // 2]
    mean, chance = np.exp(0.3 + x @ slopes), expit(0.3 + x @ slopes)
    exposure, trials = rng.uniform(50, 500, n), rng.integers(5, 40, n)
    return {
        "Poisson": lambda: Data(x, rng.poisson(mean)),
        "overdispersed counts": lambda: Data(x, rng.poisson(mean * rng.exponential(size=n))),
        "logistic": lambda: Data(x, rng.binomial(1, chance)),
        "gamma": lambda: Data(x, rng.gamma(2, mean / 2)),
        "rates": lambda: Data(x, rng.poisson(exposure * mean / 50) / exposure, exposure),
        "proportions": lambda: Data(x, rng.binomial(trials, chance) / trials, trials),
        "clustered counts": lambda: Data(x, rng.poisson(mean * rng.gamma(3, 1 / 3, n)[groups]), groups=groups),
    }[kind]()


def covered(kind: str, n: int, repeat: int, resamples: int = 400) -> list[float]:
    """The share of slopes that `conf_int`, `bootstrap` and Wald's interval cover; then their mean widths."""
    rng = np.random.default_rng([10, n, repeat])
    slopes = 0.35 * rng.normal(size=SLOPES)
    data = draw(kind, n, slopes, rng)
    # Intervals do not depend on the shrinkage, so a fixed ridge spares the tuning.
    model = RobustGLM(KINDS[kind], radius=0, l2=0.01).fit(*data)
    tables = model.conf_int(), model.bootstrap(*data, repeats=resamples)
    wald: Any = sm.GLM(data.y, sm.add_constant(data.x), _PEERS[KINDS[kind]], var_weights=data.weights).fit()
    ends = np.array([*(table[["lower", "upper"]].to_numpy() for table in tables), wald.conf_int()])[:, 1:]
    lower, upper = ends[..., 0], ends[..., 1]
    return [*np.mean((lower <= slopes[None]) & (slopes[None] <= upper), axis=1), *np.mean(upper - lower, axis=1)]


def _repeated(kind: str, n: int, repeats: int) -> np.ndarray:
    return np.array([covered(kind, n, repeat) for repeat in range(repeats)])


def run(study: Study) -> None:
    repeats, methods = 2000 if study.full else 400, ("conf_int", "bootstrap", "Wald")
    cases = [(kind, n) for kind in KINDS for n in SIZES]
    found = [study.resumable(_repeated)(kind, n, repeats) for kind, n in tqdm(cases, "intervals", leave=False)]
    study.count_flags(np.isfinite(found).all(axis=2))
    figure, (ax,) = panels(height=4.6)
    for column, (method, marker) in enumerate(zip(methods, "os^", strict=True)):
        ax.plot([rows[:, column].mean() for rows in found], range(len(cases)), marker, label=method)
    ax.axvline(0.95, color="black", linewidth=1)
    ax.set_yticks(range(len(cases)), [f"{kind}, N = {n}" for kind, n in cases])
    ax.set(xlabel="coverage of 95% intervals", ylim=(len(cases), -1))
    figure.legend(loc="outside upper center", ncols=3)
    table = [
        {"data": kind, "N": n}
        | {method: with_error(rows[:, column]) for column, method in enumerate(methods)}
        | {f"{methods[k]} width / Wald's": f"{np.mean(rows[:, 3 + k] / rows[:, 5]):.2f}" for k in (0, 1)}
        for (kind, n), rows in zip(cases, found, strict=True)
    ]
    study.findings.append(
        Finding(
            "The estimators' intervals",
            "Not in the paper: 95% intervals should cover the true slopes 95% of the time, and on clean data be "
            "about as narrow as Wald's.",
            f"Coverage of {SLOPES} normal slopes over {repeats} repeats, with one standard error. Wald's interval is "
            "that of statsmodels, which takes the family's variance and independent rows for granted.",
            table,
            study.save(figure, "intervals"),
        )
    )
