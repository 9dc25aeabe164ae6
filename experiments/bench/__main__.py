"""Run benchmarks: `python -m experiments.bench [--data FOLDER] [BENCHMARK ...]`."""

import argparse
import importlib
import json
import os
from pathlib import Path

import jax
import pandas as pd

from experiments.bench.chart import draw_chart, stored_path
from experiments.common.labelled_data import exit_unless_usable
from experiments.common.study import Table

BENCHMARKS = (
    "first_call",
    "shapes",
    "release",
    "grid",
    "logistic",
    "conic_shapes",
    "wide",
    "ridge",
    "custom_scalar",
    "custom_vector",
    "large",
    "scaling",
    "policies",
    "outliers",
    "real_outliers",
    "study",
    "estimator",
    "tuning",
    "worst_group",
    "memory",
    "gradient",
    "kltv",
    "kltv_speed",
)


def main() -> None:
    """Run the benchmarks that the command line names, print and store their tables, and redraw the chart."""
    parser = _parser()
    args = parser.parse_args()
    unknown = set(args.names) - set(BENCHMARKS)
    if unknown:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHMARKS)}.")
    exit_unless_usable(args.data)

    # The benchmarks of memory start a second process, which needs its share of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    args.results.mkdir(parents=True, exist_ok=True)
    machine = _describe_machine()
    print(machine)
    for name in args.names or BENCHMARKS:
        module = importlib.import_module(f"experiments.bench.{name}")
        table = module.run(args.data)
        caption, *_ = str(module.__doc__).splitlines()
        print(f"\n{caption}\n{_as_text(table)}", flush=True)
        stored_path(args.results, name).write_text(json.dumps({"machine": machine, "table": table}, indent=1))
    draw_chart(args.results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder of CSV files for the logistic benchmark")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where to write")
    return parser


def _describe_machine() -> str:
    devices = f"{jax.device_count()} {jax.devices()[0].device_kind}"
    return f"jax {jax.__version__} on {devices}, with {os.cpu_count()} CPU cores"


def _as_text(table: Table) -> str:
    def as_entry(value: object) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value)

    rows = [{column: as_entry(value) for column, value in row.items()} for row in table]
    return pd.DataFrame(rows).fillna("").to_string(index=False)


if __name__ == "__main__":
    main()
