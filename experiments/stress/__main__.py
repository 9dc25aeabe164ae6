"""Hard problems for every family, in both dtypes: `python -m experiments.stress [--count 1200] [--seed 0] [FAMILY]`."""

import argparse
import itertools
import sys
from typing import Any

import jax
import joblib
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from experiments.stress.hard_problems import FAMILIES, LAYOUTS, MANY_CELLS, draw
from experiments.stress.judge import TOLERANCES, check

FEWER_WITH_MANY_CELLS = 6


def _check_family(name: str, layouts: list[str], count: int, seed: int) -> pd.DataFrame:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(seed)
    parts = []
    for layout, dtype in itertools.product(layouts, TOLERANCES):
        if not (spread := layout == MANY_CELLS) or not FAMILIES[name].shape_of_statistic:
            problems = draw(name, layout, dtype, count // FEWER_WITH_MANY_CELLS if spread else count, seed)
            parts.append(check(name, dtype, problems, rng, spread).assign(layout=layout))
    if not parts:
        return pd.DataFrame()
    fits = pd.concat(parts)
    jax.clear_caches()
    if np.any(fits["wrong"]):
        print(fits[fits["wrong"]].to_string(), flush=True)
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.stress", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {list(FAMILIES)}")
    parser.add_argument("--count", type=int, default=1200, help="problems for each family, layout and dtype")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    names = args.families or list(FAMILIES)
    jobs = (joblib.delayed(_check_family)(name, args.layouts, args.count, args.seed) for name in names)
    parts: Any = joblib.Parallel(2, return_as="generator_unordered")(jobs)
    fits: Any = pd.concat(list(tqdm(parts, total=len(names), leave=False))).assign(problems=1)
    totals = dict.fromkeys(("problems", "with a minimiser", "unfinished", "wrong"), "sum") | {"steps": "median"}
    small, spread = fits[fits["layout"] != MANY_CELLS], fits[fits["layout"] == MANY_CELLS]
    for keys in (["family", "dtype"], ["columns", "dtype"], ["layout", "dtype"], ["dtype"]):
        print(small.groupby(keys).agg(totals).to_string(), end="\n\n")
    refused = spread.groupby(["layout", "dtype"]).agg(totals).rename(columns={"unfinished": "left to the loop"})
    print(refused.to_string())
    wide = small[(small["dtype"] == "float64") & small["with a minimiser"]]
    if fits["wrong"].any() or wide["unfinished"].mean() >= 0.01:
        sys.exit("Some converged fit was wrong, or 1% of those in float64 that have a minimiser were unfinished.")


if __name__ == "__main__":
    main()
