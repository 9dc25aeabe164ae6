"""Hard problems for every family, in both dtypes. A line is printed for each batch, and the totals at the end.

The part "built-in" tries the families that we ship. The part "textbook" tries families made from naive formulas, whose
fits must be right or have a failing status. A batch has the same problems whichever others are run.
"""

import argparse
import itertools
import sys
import time
from typing import NamedTuple

import jax
import joblib
import numpy as np
import pandas as pd

from drmle_jax import Status
from experiments.stress.hard_problems import FAMILIES, MANY_CLASSES, draw
from experiments.stress.judge import TOLERANCES, check, check_textbook
from experiments.stress.layouts import LAYOUTS
from experiments.stress.textbook import TEXTBOOK

# Arbitrary: problems with many classes are slow, so there are this many times fewer of them.
_FEWER_WITH_MANY_CLASSES = 4
# Arbitrary: one family of each kind: with no boundary, one or two ends, a bound on theta, a link, and a vector T.
_ONE_OF_EACH_KIND = ("gaussian", "poisson", "bernoulli", "gamma", "gamma, log", "categorical", MANY_CLASSES)
# Arbitrary: the test fails if, in any layout, this share of the built-in float64 fits with a minimiser is unfinished.
_UNFINISHED_LIMIT = 0.01
# Arbitrary.
_FAMILIES_AT_ONCE = 2

_BUILT_IN = "built-in"
_TEXTBOOK = "textbook"
_FAMILIES_OF_PART = {_BUILT_IN: list(FAMILIES), _TEXTBOOK: list(TEXTBOOK)}
# A penalty does not depend on the family, so the textbook part saves the time of compiling it.
_LAYOUTS_OF_PART = {_BUILT_IN: tuple(LAYOUTS), _TEXTBOOK: ("plain", "baseline")}
_COUNTS_OF_PART = {
    _BUILT_IN: ["problems", "with a minimiser", "unfinished", "wrong"],
    _TEXTBOOK: ["problems", "with a minimiser", "twin unfinished", "failed honestly", "blamed the input", "wrong"],
}


class _Batch(NamedTuple):
    """The problems of one family, layout and dtype, which are solved together."""

    part: str
    family: str
    layout: str
    dtype: str

    @property
    def built_in_name(self) -> str:
        return TEXTBOOK[self.family].twin if self.part == _TEXTBOOK else self.family

    @property
    def exists(self) -> bool:
        """Whether the layout is tried for this family. With many classes, a wide problem's tall rival is too slow."""
        name = self.built_in_name
        layout = LAYOUTS[self.layout]
        if layout.is_spread and FAMILIES[name].ball not in ("interval", "simplex"):
            return False
        if layout.is_wide and name == MANY_CLASSES:
            return False
        return layout.for_all_families or name in _ONE_OF_EACH_KIND


def main() -> None:
    """Judge the batches that the command line picks, print the totals, and exit with an error if the test fails."""
    parser = _parser()
    args = parser.parse_args()
    unknown = set(args.families) - {*FAMILIES, *TEXTBOOK}
    if unknown:
        parser.error(f"no family is called {', '.join(sorted(unknown))}. See --help for their names.")
    batches = _chosen_batches(args)
    if not batches:
        parser.error("those parts have no problems for those families and layouts.")
    if args.count < 1:
        parser.error("--count must be at least 1.")

    print(f"{len(batches)} batches, from seed {args.seed}", flush=True)
    by_family = [list(group) for _, group in itertools.groupby(batches, lambda batch: (batch.part, batch.family))]
    jobs = (joblib.delayed(_check_family)(group, args.count, args.seed) for group in by_family)
    tables = [pd.DataFrame(table) for table in joblib.Parallel(min(args.jobs, len(by_family)))(jobs)]
    faults = []
    for part, report in {_BUILT_IN: _report_built_in, _TEXTBOOK: _report_textbook}.items():
        of_part = [table for table, group in zip(tables, by_family, strict=True) if group[0].part == part]
        if of_part:
            faults += report(pd.concat(of_part))
    if faults:
        sys.exit(" ".join(faults))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.stress", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {list(FAMILIES | TEXTBOOK)}")
    parser.add_argument("--part", choices=list(_FAMILIES_OF_PART), help="by default, both")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, help="by default, those of the part")
    parser.add_argument("--dtype", choices=list(TOLERANCES), help="by default, both")
    parser.add_argument("--count", type=int, default=1200, help="problems in a plain batch; some layouts have fewer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=_FAMILIES_AT_ONCE, help="how many families to judge at once")
    return parser


def _chosen_batches(args: argparse.Namespace) -> list[_Batch]:
    batches = []
    for part in [args.part] if args.part else _FAMILIES_OF_PART:
        names = [name for name in _FAMILIES_OF_PART[part] if name in args.families or not args.families]
        layouts = args.layouts or _LAYOUTS_OF_PART[part]
        dtypes = [args.dtype] if args.dtype else TOLERANCES
        for name, layout, dtype in itertools.product(names, layouts, dtypes):
            batch = _Batch(part=part, family=name, layout=layout, dtype=dtype)
            if batch.exists:
                batches.append(batch)
    return batches


def _check_family(batches: list[_Batch], count: int, seed: int) -> pd.DataFrame:
    """Return the judge's row for each problem of one family."""
    jax.config.update("jax_enable_x64", True)
    fits = pd.concat([_check_batch(batch, count, seed) for batch in batches])
    jax.clear_caches()
    return fits


def _check_batch(batch: _Batch, count: int, seed: int) -> pd.DataFrame:
    """Return the judge's row for each problem of a batch, and print their counts and any wrong fits."""
    start = time.perf_counter()
    spread = LAYOUTS[batch.layout].is_spread
    thinning = LAYOUTS[batch.layout].thinning * (_FEWER_WITH_MANY_CLASSES if batch.family == MANY_CLASSES else 1)
    size = max(count // thinning, 1)
    problems = draw(batch.built_in_name, batch.layout, batch.dtype, size, seed)
    judge = check_textbook if batch.part == _TEXTBOOK else check
    fits = judge(batch.family, batch.dtype, problems, np.random.default_rng(seed), spread)
    fits = fits.assign(layout=batch.layout, problems=1)

    counts = ", ".join(f"{fits[column].sum()} {column}" for column in _COUNTS_OF_PART[batch.part])
    print(f"{' / '.join(batch)}: {counts} ({time.perf_counter() - start:.0f} s)", flush=True)
    wrong = fits.loc[fits["wrong"]]
    if not wrong.empty:
        print(wrong.to_string(), flush=True)
    return fits


def _report_built_in(fits: pd.DataFrame) -> list[str]:
    """Print the totals of the built-in families, and return a sentence for each way in which they fail the test."""
    is_spread = fits["layout"].isin([name for name, layout in LAYOUTS.items() if layout.is_spread])
    few_cells = fits.loc[~is_spread]
    for keys in (["family", "dtype"], ["columns", "dtype"], ["layout", "dtype"], ["dtype"]):
        _print_totals(few_cells, _BUILT_IN, keys)
    # In a real solve, the interior-point loop would finish the fits that the quasi-Newton route leaves unfinished.
    many_cells = fits.loc[is_spread]
    _print_totals(many_cells, _BUILT_IN, ["layout", "dtype"], unfinished="left to the loop")

    faults = []
    if np.any(fits["wrong"]):
        faults.append("A converged fit of a built-in family was wrong.")
    solvable_in_float64 = few_cells.loc[(few_cells["dtype"] == "float64") & few_cells["with a minimiser"]]
    for layout, of_layout in solvable_in_float64.groupby("layout"):
        share = np.mean(of_layout["unfinished"])
        if share >= _UNFINISHED_LIMIT:
            faults.append(f"{share:.1%} of the {layout} float64 problems that have a minimiser were unfinished.")
    return faults


def _report_textbook(fits: pd.DataFrame) -> list[str]:
    """Do the same for the textbook families. Their failing statuses are shown, but do not fail the test."""
    for keys in (["family", "dtype"], ["dtype"]):
        _print_totals(fits, _TEXTBOOK, keys)
    failures = fits.loc[fits["failed honestly"] | fits["blamed the input"]].reset_index()
    if not failures.empty:
        statuses = failures["status"].map(lambda code: Status(code).name)
        table = pd.crosstab([failures["family"], failures["dtype"]], statuses)
        print(f"\nTheir failures, where the twin converged\n{table.to_string()}")
    return ["A fit of a textbook family was wrong."] if np.any(fits["wrong"]) else []


def _print_totals(fits: pd.DataFrame, part: str, keys: list[str], unfinished: str = "unfinished") -> None:
    if fits.empty:
        return
    totals = fits.groupby(keys).agg(dict.fromkeys(_COUNTS_OF_PART[part], "sum") | {"steps": "median"})
    table = pd.DataFrame(totals).rename(columns={"unfinished": unfinished})
    print(f"\nThe {part} families\n{table.to_string()}")


if __name__ == "__main__":
    main()
