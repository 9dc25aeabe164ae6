"""Run studies: `python -m experiments [--full] [--data FOLDER] [STUDY ...]`."""

import argparse
import shutil
from pathlib import Path

from experiments.common.labelled_data import exit_unless_usable
from experiments.common.study import Study
from experiments.report import verdicts_as_text, write_report
from experiments.schedule import announcement, run_in_batches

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


def main() -> None:
    """Run the studies that the command line names, and rewrite the report as they end."""
    parser = _parser()
    args = parser.parse_args()
    unknown = set(args.studies) - set(KNOWN)
    if unknown:
        parser.error(f"no study is called {', '.join(sorted(unknown))}. Choose from {', '.join(KNOWN)}.")
    exit_unless_usable(args.data)

    names = args.studies or STUDIES
    args.results.mkdir(parents=True, exist_ok=True)
    studies = [Study(name=name, folder=args.results, full=args.full, data=args.data) for name in names]
    print(announcement(studies), flush=True)
    failed = []
    for process in run_in_batches(studies):
        if process.exitcode != 0:
            failed.append(process.name)
        write_report(args.results, KNOWN)
    if failed:
        parser.exit(1, f"An error, shown above, stopped one of these studies: {', '.join(failed)}.\n")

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


if __name__ == "__main__":
    main()
