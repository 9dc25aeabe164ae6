"""Run studies: `python -m experiments [--full] [--data FOLDER] [STUDY ...]`."""

import argparse
import dataclasses
import importlib
import json
import shutil
import time
from pathlib import Path

import jax
import pandas as pd

from experiments.labelled_data import UnusableData, read_folder
from experiments.report import write_report
from experiments.study import Study

STUDIES = (
    "poisson",
    "doctor_visits",
    "poisson_cv",
    "logistic",
    "consistency",
    "limit_law",
    "bounds",
    "confidence_sets",
    "corruption",
    "defaults",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--full", action="store_true", help="up to ten times the repeats")
    parser.add_argument("--data", type=Path, help="a folder of CSV files for the logistic study")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where to write")
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"no study is called {', '.join(sorted(unknown))}. Choose from {', '.join(STUDIES)}.")
    if args.data:
        try:
            read_folder(args.data)
        except UnusableData as error:
            parser.exit(1, f"{error}\n")

    jax.config.update("jax_enable_x64", True)
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.studies or STUDIES:
        study, start = Study(args.results, args.full, args.data), time.perf_counter()
        importlib.import_module(f"experiments.{name}").run(study)
        record(name, study, time.perf_counter() - start)
        write_report(args.results, STUDIES)
    for name in args.studies or STUDIES:
        shutil.rmtree(args.results / "unfinished" / f"experiments.{name}", ignore_errors=True)
    print(f"\nThe report is {args.results / 'report.html'}")


def record(name: str, study: Study, seconds: float) -> None:
    """Print a finished study, and store it in one step, so that a kill never leaves half a file."""
    for finding in study.findings:
        print(f"\n{finding.title}\n{pd.DataFrame(finding.table).to_string(index=False)}")
    print(f"{name}: {study.fits:,} fits, {study.failed:,} failed, {seconds:.0f} s", flush=True)
    summary = {"full": study.full, "fits": study.fits, "failed": study.failed, "seconds": round(seconds, 1)}
    draft = study.folder / f"{name}.json.part"
    draft.write_text(json.dumps(summary | {"findings": [dataclasses.asdict(f) for f in study.findings]}, indent=1))
    draft.replace(study.folder / f"{name}.json")


if __name__ == "__main__":
    main()
