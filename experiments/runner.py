"""Run one study, and store what it found as `results/<study>.json`."""

import importlib
import json
import time
from pathlib import Path
from typing import NotRequired, TypedDict

import jax
import pandas as pd

from experiments.common.study import Finding, Study, Table

_COMPILATION_CACHE = Path(__file__).parent.parent / ".jax_cache"


class StoredFinding(TypedDict):
    """The stored form of a `Finding`."""

    title: str
    claim: str
    measured: str
    table: Table
    figure: str | None


class StoredStudy(TypedDict):
    """The contents of `results/<study>.json`. Every release must open the files of earlier ones.

    Files of version 1, which release 0.2.0 wrote, have no `no_minimiser`, and count such fits as failed.
    """

    full: bool
    fits: int
    failed: int
    seconds: float
    no_minimiser: NotRequired[int]
    findings: list[StoredFinding]


def module_of(name: str) -> str:
    """Return the full name of the module that holds a study."""
    return f"experiments.studies.{name}"


def stored_path(folder: Path, name: str) -> Path:
    """Return the path of a study's stored results."""
    return folder / f"{name}.json"


def run(name: str, study: Study) -> None:
    """Run the named study in float64, and record it. This changes JAX's settings for the whole process."""
    cache = jax.config.values["jax_compilation_cache_dir"] or str(_COMPILATION_CACHE)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    start = time.perf_counter()
    importlib.import_module(module_of(name)).run(study)
    record(name, study, time.perf_counter() - start)


def record(name: str, study: Study, seconds: float) -> None:
    """Print a finished study, and store it."""
    for finding in study.findings:
        table = pd.DataFrame(finding.table, dtype=object).fillna("")
        print(f"\n{finding.title}\n{table.to_string(index=False)}")
    counts = f"{study.fits:,} fits, {study.no_minimiser:,} no minimiser, {study.failed:,} failed"
    print(f"{name}: {counts}, {seconds:.0f} s", flush=True)

    stored = StoredStudy(
        full=study.full,
        fits=study.fits,
        failed=study.failed,
        seconds=round(seconds, 1),
        no_minimiser=study.no_minimiser,
        findings=[_stored_finding(finding) for finding in study.findings],
    )
    # The file is replaced in one step, so that a killed run never leaves half of it.
    path = stored_path(study.folder, name)
    draft = path.with_suffix(".json.part")
    draft.write_text(json.dumps(stored, indent=1))
    draft.replace(path)


def _stored_finding(finding: Finding) -> StoredFinding:
    return StoredFinding(
        title=finding.title, claim=finding.claim, measured=finding.measured, table=finding.table, figure=finding.figure
    )
