"""Run studies: `python -m experiments [--full] [--data FOLDER] [STUDY ...]`."""

import argparse
import multiprocessing
import os
import shutil
from multiprocessing.connection import wait
from pathlib import Path

import jax

from experiments.common.labelled_data import exit_unless_usable
from experiments.common.study import Study
from experiments.report import write_report
from experiments.runner import run

STUDIES = (
    "poisson",
    "doctor_visits",
    "poisson_cv",
    "logistic",
    "consistency",
    "limit_law",
    "large_population",
    "bounds",
    "confidence_sets",
    "coverage_rate",
    "corruption",
    "outliers",
    "new_sites",
)
ON_REQUEST = ("defaults", "intervals")
KNOWN = STUDIES + ON_REQUEST
_LONGEST = ("poisson_cv", "logistic", "outliers", "corruption", "consistency")
"""These start first, so that no core waits at the end."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument(
        "studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(KNOWN)}; by default all but the last two"
    )
    parser.add_argument("--full", action="store_true", help="many more repeats")
    parser.add_argument("--data", type=Path, help="a folder of CSV files for the logistic and defaults studies")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where to write")
    args = parser.parse_args()
    if unknown := set(args.studies) - set(KNOWN):
        parser.error(f"no study is called {', '.join(sorted(unknown))}. Choose from {', '.join(KNOWN)}.")
    exit_unless_usable(args.data)

    args.results.mkdir(parents=True, exist_ok=True)
    # Much of a study is compiling, which uses one core, so two run at once. Each has a new process, which
    # returns its memory, and takes only what it needs of a GPU's.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Our own calls of jit compile as the package's programs do, in a third of the time.
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    context = multiprocessing.get_context("spawn")
    waiting, running, failed = sorted(args.studies or STUDIES, key=lambda name: name not in _LONGEST), {}, []
    while waiting or running:
        while waiting and len(running) < 2:
            name, study = waiting.pop(0), Study(args.results, args.full, args.data)
            process = context.Process(target=run, args=(name, study), name=name, daemon=True)
            process.start()
            running[process.sentinel] = process
        for process in map(running.pop, wait(list(running))):
            process.join()
            failed += [process.name] if process.exitcode else []
            write_report(args.results, KNOWN)
    if failed:
        parser.exit(1, f"These studies did not finish: {', '.join(failed)}.\n")
    for name in args.studies or STUDIES:
        shutil.rmtree(args.results / "unfinished" / f"experiments.studies.{name}", ignore_errors=True)
    print(f"\nThe report is {args.results / 'report.html'}")


if __name__ == "__main__":
    main()
