"""Running one study, and storing what it found."""

import dataclasses
import importlib
import json
import time
from pathlib import Path

import jax
import pandas as pd

from experiments.common.study import Study

CACHE = Path(__file__).parent.parent / ".jax_cache"


def run(name: str, study: Study) -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_compilation_cache_dir", jax.config.values["jax_compilation_cache_dir"] or str(CACHE))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    start = time.perf_counter()
    importlib.import_module(f"experiments.studies.{name}").run(study)
    record(name, study, time.perf_counter() - start)


def record(name: str, study: Study, seconds: float) -> None:
    """Print a finished study, and store it in one step, so that a kill never leaves half a file."""
    for finding in study.findings:
        print(f"\n{finding.title}\n{pd.DataFrame(finding.table, dtype=object).fillna('').to_string(index=False)}")
    print(
        f"{name}: {study.fits:,} fits, {study.no_minimiser:,} no minimiser, {study.failed:,} failed, {seconds:.0f} s",
        flush=True,
    )
    summary = {"full": study.full, "fits": study.fits, "failed": study.failed, "seconds": round(seconds, 1)}
    summary["no_minimiser"] = study.no_minimiser
    draft = study.folder / f"{name}.json.part"
    draft.write_text(json.dumps(summary | {"findings": [dataclasses.asdict(f) for f in study.findings]}, indent=1))
    draft.replace(study.folder / f"{name}.json")
