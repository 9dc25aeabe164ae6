"""Warm calls beside those of version 0.2.0, in processes that take turns."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.timing import figures

RELEASE, TURNS = "bf2311a", 2
ROOT = Path(__file__).parents[2]

_WARM_CALLS = """
import json, jax, numpy as np
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_compilation_cache_dir", {cache!r})
import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from experiments.bench import large
from experiments.bench.timing import timed
from experiments.studies.logistic import RADII
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid
rng = np.random.default_rng(0)
truth, calls = draw_truth(rng), {{}}
for n in (500, 50):
    x, y = truth.sample(rng, n)
    small = dr.mle_nominal(FAMILY, x, y)
    grid = small, *jax.device_put(paper_grid(small))
    calls[f"Poisson grid, N = {{n}}"] = lambda grid=grid: dr.sweep(FAMILY, *grid, progress=False)
calls["one fit, N = 50"] = lambda: dr.solve(FAMILY, small, 0.05, 0.01)
calls["RobustGLM, 50 by 10"] = lambda: RobustGLM().fit(x[:, 1:], y).coef_
z, labels = large.sample(700, 15)
means = large.on_device(z, 1 / (1 + np.exp(-z[:, 0] - labels + 0.5)))
calls["logistic, ten radii, 700 by 15"] = lambda: dr.sweep(large.FAMILY, means, 2 * RADII, RADII[:, None])
for rows in (2000, 20_000):
    data = large.on_device(*large.sample(rows, 20))
    calls[f"one fit, {{rows:,}} by 20"] = lambda data=data: dr.solve(large.FAMILY, data, large.EPS, large.RHO)
print(json.dumps({{work: timed(call, 21).seconds for work, call in calls.items()}}))
"""


@contextlib.contextmanager
def released_tree() -> Iterator[str]:
    """A folder that holds the release's files."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def printed_by(script: str, folder: Path | str) -> bytes:
    """What a script prints in a new process that imports the package from `folder`."""
    environment = os.environ | {"TQDM_DISABLE": "1"}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout


def run(_: Path | None) -> list[dict[str, Any]]:
    with released_tree() as release:
        script = _WARM_CALLS.format(cache=str(Path(release) / "cache"))
        turns = [[json.loads(printed_by(script, folder)) for folder in (ROOT, release)] for _ in range(TURNS)]
    table = []
    for work in turns[0][0]:
        ours, old = np.median([[each[work] for each in turn] for turn in turns], axis=0)
        table.append({"work": work, "ms": figures(1e3 * ours), "ours / 0.2.0": figures(ours / old)})
    return table
