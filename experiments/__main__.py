"""Run studies: `python -m experiments [--full] [--data FOLDER] [STUDY ...]`."""

import argparse
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from experiments.labelled_data import UnusableData, read_folder
from experiments.report import write_report
from experiments.runner import run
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

    args.results.mkdir(parents=True, exist_ok=True)
    # Much of a study is compiling, which uses one core, so two run at once. Each has a new process, which
    # returns its memory, and takes only what it needs of a GPU's.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jobs = [(name, Study(args.results, args.full, args.data)) for name in args.studies or STUDIES]
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        try:
            for finished in as_completed([pool.submit(run, *job) for job in jobs]):
                finished.result()
                write_report(args.results, STUDIES)
        finally:
            pool.shutdown(cancel_futures=True)
    for name in args.studies or STUDIES:
        shutil.rmtree(args.results / "unfinished" / f"experiments.{name}", ignore_errors=True)
    print(f"\nThe report is {args.results / 'report.html'}")


if __name__ == "__main__":
    main()
