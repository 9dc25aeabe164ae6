"""Run benchmarks: `python -m experiments.bench [--data FOLDER] [BENCHMARK ...]`."""

import argparse
import importlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from experiments.bench.chart import draw_chart
from experiments.common.labelled_data import exit_unless_usable

BENCHMARKS = (
    "first_call",
    "shapes",
    "release",
    "grid",
    "logistic",
    "large",
    "scaling",
    "policies",
    "outliers",
    "study",
    "estimator",
    "gradient",
    "kltv",
)


def _as_text(table: list[dict[str, Any]]) -> str:
    rows = [
        {key: f"{value:g}" if isinstance(value, float) else str(value) for key, value in row.items()} for row in table
    ]
    return pd.DataFrame(rows).fillna("").to_string(index=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder of CSV files for the logistic benchmark")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where to write")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHMARKS)}.")
    exit_unless_usable(args.data)

    # The benchmarks of memory start a second process, which needs its share of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    args.results.mkdir(parents=True, exist_ok=True)
    machine = (
        f"jax {jax.__version__} on {jax.device_count()} {jax.devices()[0].device_kind}, with {os.cpu_count()} CPU cores"
    )
    print(machine)
    for name in args.names or BENCHMARKS:
        module = importlib.import_module(f"experiments.bench.{name}")
        table = module.run(args.data)
        print(f"\n{module.__doc__}\n{_as_text(table)}", flush=True)
        (args.results / f"bench_{name}.json").write_text(json.dumps({"machine": machine, "table": table}, indent=1))
    draw_chart(args.results)


if __name__ == "__main__":
    main()
