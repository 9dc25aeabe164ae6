"""The first call in a new process, with no cache on disk: beside the last release, and beside CVXPY or scikit-learn."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import drmle_jax as dr
from experiments.bench.release import RELEASE, ROOT, job_timer, released_package
from experiments.bench.timing import significant

# Arbitrary: the fewest turns whose median ignores one slow spell of the machine.
_TURNS = 3
_JOBS_AND_RIVALS = {
    "mle_nominal and solve, 50 by 4": "CVXPY",
    "a sweep of 400 radii, 50 by 4": "CVXPY on the grid",
    "RobustGLM().fit, 50 by 3": "a scikit-learn ridge search",
    "a custom family with a logsumexp": None,
}


def run(_: Path | None) -> list[dict[str, str | float]]:
    """Return each job's median time, its ratio to the release's, and its rival's time."""
    table: list[dict[str, str | float]] = []
    with released_package() as folder:
        for job, rival in _JOBS_AND_RIVALS.items():
            turns = [(_first_call(job, ROOT), _first_call(job, folder)) for _ in range(_TURNS)]
            ours, release = np.median(turns, axis=0)
            row = {"work": job, "seconds": significant(ours), f"ours / {RELEASE}": significant(ours / release)}
            if rival is not None:
                row |= {"rival": rival, "rival's seconds": significant(_first_call(rival, ROOT))}
            table.append(row)
    return [*table, {"work": "a Poisson fit under jit", "fusions": _fusions()}]


def _first_call(job: str, folder: Path) -> float:
    with job_timer(folder) as seconds:
        return seconds(job)


def _fusions() -> int:
    """Count the kernels in one program that holds all four stages, under the compiler's default settings."""
    nominal = dr.Nominal(x=jnp.ones((50, 4)), p=jnp.ones(50), mean=jnp.ones(50))
    compiled = jax.jit(dr.solve).lower(dr.families.poisson(), nominal, 0.05, 0.01).compile()
    return str(compiled.as_text()).count(" fusion(")
