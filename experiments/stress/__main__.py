"""Hard problems for every family, in both dtypes: `python -m experiments.stress [--count 1200] [--seed 0] [FAMILY]`."""

import argparse
import sys

import jax
import joblib
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from experiments.stress.hard_problems import FAMILIES, LAYOUTS, MANY_CELLS, draw
from experiments.stress.judge import TOLERANCES, check

# Arbitrary: problems with many cells are slow, so there are this many times fewer of them.
_FEWER_WITH_MANY_CELLS = 6
# Arbitrary: the test fails if this share of the float64 problems that have a minimiser is unfinished.
_UNFINISHED_LIMIT = 0.01
# Arbitrary.
_FAMILIES_AT_ONCE = 2

_TOTALS = {"problems": "sum", "with a minimiser": "sum", "unfinished": "sum", "wrong": "sum", "steps": "median"}


def main() -> None:
    """Judge the families that the command line names, print the totals, and exit with an error if the test fails."""
    args = _parser().parse_args()
    names = args.families or list(FAMILIES)
    jobs = (joblib.delayed(_check_family)(name, args.layouts, args.count, args.seed) for name in names)
    finished = joblib.Parallel(_FAMILIES_AT_ONCE, return_as="generator_unordered")(jobs)
    tables = [pd.DataFrame(table) for table in tqdm(finished, total=len(names), leave=False)]
    fits = pd.concat(tables).assign(problems=1)

    few_cells = fits.loc[fits["layout"] != MANY_CELLS]
    many_cells = fits.loc[fits["layout"] == MANY_CELLS]
    _print_totals(few_cells, many_cells)

    solvable_in_float64 = few_cells.loc[(few_cells["dtype"] == "float64") & few_cells["with a minimiser"]]
    if np.any(fits["wrong"]) or solvable_in_float64["unfinished"].mean() >= _UNFINISHED_LIMIT:
        sys.exit("Some converged fit was wrong, or 1% of those in float64 that have a minimiser were unfinished.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.stress", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {list(FAMILIES)}")
    parser.add_argument("--count", type=int, default=1200, help="problems for each family, layout and dtype")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def _check_family(name: str, layouts: list[str], count: int, seed: int) -> pd.DataFrame:
    """Return the judge's row for each problem of one family. Any wrong fits are printed at once."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(seed)
    has_vector_statistic = FAMILIES[name].shape_of_statistic != ()
    tables = []
    for layout in layouts:
        spread = layout == MANY_CELLS
        if spread and has_vector_statistic:
            continue
        batch_size = count // _FEWER_WITH_MANY_CELLS if spread else count
        for dtype in TOLERANCES:
            problems = draw(name, layout, dtype, batch_size, seed)
            tables.append(check(name, dtype, problems, rng, spread=spread).assign(layout=layout))
    if not tables:
        return pd.DataFrame()

    jax.clear_caches()
    fits = pd.concat(tables)
    wrong = fits.loc[fits["wrong"]]
    if not wrong.empty:
        print(wrong.to_string(), flush=True)
    return fits


def _print_totals(few_cells: pd.DataFrame, many_cells: pd.DataFrame) -> None:
    for keys in (["family", "dtype"], ["columns", "dtype"], ["layout", "dtype"], ["dtype"]):
        print(few_cells.groupby(keys).agg(_TOTALS).to_string(), end="\n\n")
    # In a real solve, the interior-point loop would finish the fits that the quasi-Newton route leaves unfinished.
    totals = pd.DataFrame(many_cells.groupby(["layout", "dtype"]).agg(_TOTALS))
    print(totals.rename(columns={"unfinished": "left to the loop"}).to_string())


if __name__ == "__main__":
    main()
