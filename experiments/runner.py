"""Run studies in this process, and print and store what they found."""

import gc
import importlib
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import pandas as pd

from experiments import stored
from experiments.common.study import Study

_COMPILATION_CACHE = Path(__file__).parent.parent / ".jax_cache"
# Measured: tracing makes many small objects, and Python's default of 700 between collections slows it by a tenth.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def run_each(studies: Sequence[Study]) -> None:
    """Run the studies in turn, in a process that does nothing else."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for study in studies:
        run(study)


def run(study: Study) -> None:
    """Run a study in float64, and record it. This changes JAX's settings for the whole process."""
    cache = jax.config.values["jax_compilation_cache_dir"] or str(_COMPILATION_CACHE)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    start = time.perf_counter()
    importlib.import_module(f"experiments.studies.{study.name}").run(study)
    record(study, time.perf_counter() - start)


def record(study: Study, seconds: float) -> None:
    """Print a finished study, and store it."""
    for finding in study.findings:
        table = pd.DataFrame(finding.table, dtype=object).fillna("")
        print(f"\n{finding.title}\n{table.to_string(index=False)}")
    counts = f"{study.fits:,} fits, {study.no_minimiser:,} no minimiser, {study.failed:,} failed"
    print(f"{study.name}: {counts}, {seconds:.0f} s", flush=True)
    stored.save(study, seconds)
