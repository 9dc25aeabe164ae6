"""Run studies: `python -m experiments [--full] [--data FOLDER] [STUDY ...]`."""

import argparse
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import jax

from experiments.common.labelled_data import exit_unless_usable
from experiments.common.study import Study
from experiments.report import verdicts_as_text, write_report
from experiments.runner import run

# The studies that run by default, in the order of the report.
STUDIES = (
    "poisson",
    "two_solvers",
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
    "worst_group",
)
ON_REQUEST = ("defaults", "intervals")
KNOWN = STUDIES + ON_REQUEST
# These start first, so that no core waits at the end.
_LONGEST = ("poisson_cv", "logistic", "outliers", "corruption", "consistency")
# Arbitrary: much of a study is compiling, which uses one core, so more than one study runs at a time.
_STUDIES_AT_ONCE = 2


def main() -> None:
    """Run the studies that the command line names, and rewrite the report as each one ends."""
    parser = _parser()
    args = parser.parse_args()
    unknown = set(args.studies) - set(KNOWN)
    if unknown:
        parser.error(f"no study is called {', '.join(sorted(unknown))}. Choose from {', '.join(KNOWN)}.")
    exit_unless_usable(args.data)

    names = args.studies or STUDIES
    args.results.mkdir(parents=True, exist_ok=True)
    _set_environment_of_studies()
    failed = []
    studies = [Study(name=name, folder=args.results, full=args.full, data=args.data) for name in names]
    for process in _run_in_processes(studies):
        if process.exitcode != 0:
            failed.append(process.name)
        write_report(args.results, KNOWN)
    if failed:
        parser.exit(1, f"These studies did not finish: {', '.join(failed)}.\n")

    for study in studies:
        shutil.rmtree(study.checkpoint_folder, ignore_errors=True)
    print(verdicts_as_text(args.results, names))
    print(f"\nThe report is {args.results / 'report.html'}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument(
        "studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(KNOWN)}; by default all but the last two"
    )
    parser.add_argument("--full", action="store_true", help="many more repeats")
    parser.add_argument("--data", type=Path, help="a folder of CSV files for the logistic and defaults studies")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where to write")
    return parser


def _set_environment_of_studies() -> None:
    # The studies share any GPU, so each takes only the memory that it needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The studies' own calls of jit then compile as the package's programs do, in a third of the time.
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def _run_in_processes(studies: Sequence[Study]) -> Iterator[BaseProcess]:
    """Run each study, and yield its process when that has ended.

    Each study has a new process, so that its memory is returned.
    """
    context = multiprocessing.get_context("spawn")
    waiting = sorted(studies, key=lambda study: study.name not in _LONGEST)
    running: list[BaseProcess] = []
    while waiting or running:
        while waiting and len(running) < _STUDIES_AT_ONCE:
            study = waiting.pop(0)
            process = context.Process(target=run, args=(study,), name=study.name, daemon=True)
            process.start()
            running.append(process)
        ready = wait([process.sentinel for process in running])
        ended = [process for process in running if process.sentinel in ready]
        for process in ended:
            running.remove(process)
            process.join()
            yield process


if __name__ == "__main__":
    main()
