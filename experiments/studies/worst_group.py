"""Test on real tables which kind of shift helps whom. Neither paper does this.

Each table is fitted with no shift, with `shift="cv", shift_among="groups"`, and with a fixed shift among the rows. The
score is the held-out deviance of the worst group, of all rows, and of a group that the fit never saw.
"""

import numpy as np

from experiments.common import grouped_data
from experiments.common.group_trials import (
    LEAST_GROUPS_TO_HOLD_ONE_OUT,
    MOST_TRAINING_ROWS,
    SHIFT_AMONG_ROWS,
    Comparison,
    geometric_mean,
    on_new_groups,
    on_seen_groups,
)
from experiments.common.grouped_data import GroupedTable
from experiments.common.study import Finding, Row, Study, Table, is_clearly_positive, with_error
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Arbitrary: the numbers of splits.
SPLITS = 5
FULL_SPLITS = 10
# Arbitrary: each family has its own programs to compile, so a default run keeps to that which has the most tables.
_DEFAULT_FAMILY = "bernoulli"

_JUDGED_COLUMNS = ("groups: worst", "groups: new")

_Ratios = dict[str, np.ndarray]
"""For one table, the draws of each ratio to no shift, by the name of its column."""


def run(study: Study) -> None:
    tables = grouped_data.installed()
    if not study.full:
        tables = {name: table for name, table in tables.items() if table.family == _DEFAULT_FAMILY}
    splits = FULL_SPLITS if study.full else SPLITS
    seen = {name: study.resumable(on_seen_groups)(table, splits) for name, table in tables.items()}
    _count(study, seen)
    worst = [found.worst_ratio(found.among_groups) for found in seen.values()]
    finding = Finding(
        source=Source(paper=Paper.OURS, statement="Shift among groups"),
        title="protecting the worst group",
        claim="A KL ball around the shares of whole groups lowers the worst group's deviance on real tables.",
        measured=f"Held-out deviance over that with no shift, in {splits} splits within the groups. Each fit sees half "
        f"of the rows, or {MOST_TRAINING_ROWS:,} if that is fewer. The shift among groups is tuned, and that among "
        f"rows is {SHIFT_AMONG_ROWS}. Errors are one standard error over the splits.",
        verdict=_verdict(
            worst,
            summary=f"The worst group's deviance over that with no shift is {_spread(worst)}. The price in the mean "
            f"deviance is {geometric_mean([found.mean_ratio(found.among_groups) for found in seen.values()]):.3f}.",
        ),
        table=seen_table(seen),
    )
    study.findings.append(finding)
    if not study.full:
        return

    new = {name: study.resumable(on_new_groups)(table) for name, table in with_enough_groups(tables).items()}
    _count(study, new)
    on_new = [found.mean_ratio(found.among_groups) for found in new.values()]
    finding = Finding(
        source=Source(paper=Paper.OURS, statement="Shift among groups"),
        title="a group that was never seen",
        claim="The same shift prepares a fit for a new group.",
        measured="Each group is held out in turn. Entries are its deviance over that with no shift, with one standard "
        "error over the groups.",
        verdict=_verdict(on_new, summary=f"The new group's deviance over that with no shift is {_spread(on_new)}."),
        table=new_table(new),
    )
    study.findings.append(finding)


def with_enough_groups(tables: dict[str, GroupedTable]) -> dict[str, GroupedTable]:
    """Return the tables from which a group can be held out."""
    return {
        name: table for name, table in tables.items() if len(np.unique(table.group)) >= LEAST_GROUPS_TO_HOLD_ONE_OUT
    }


def seen_table(comparisons: dict[str, Comparison]) -> Table:
    """Return a row for each table's worst group and mean, and a last row of their geometric means."""
    ratios = {
        name: {
            "groups: worst": found.worst_ratio(found.among_groups),
            "groups: mean": found.mean_ratio(found.among_groups),
            "rows: worst": found.worst_ratio(found.among_rows),
            "rows: mean": found.mean_ratio(found.among_rows),
        }
        for name, found in comparisons.items()
    }
    *rows, summary = _tabulate(ratios)
    for row, found in zip(rows, comparisons.values(), strict=True):
        row["median shift among groups"] = round(float(np.median([trial.shift for trial in found.among_groups])), 3)
    return [*rows, summary]


def new_table(comparisons: dict[str, Comparison]) -> Table:
    """Return a row for each table's held-out groups, and a last row of their geometric means."""
    ratios = {
        name: {"groups: new": found.mean_ratio(found.among_groups), "rows: new": found.mean_ratio(found.among_rows)}
        for name, found in comparisons.items()
    }
    return _tabulate(ratios)


def _tabulate(ratios: dict[str, _Ratios]) -> Table:
    rows: Table = [
        {"data": name, **{column: _entry(column, draws) for column, draws in by_column.items()}}
        for name, by_column in ratios.items()
    ]
    summary: Row = {"data": "geometric mean"}
    for column in next(iter(ratios.values())):
        summary[column] = f"{geometric_mean([by_column[column] for by_column in ratios.values()]):.3f}"
    return [*rows, summary]


def _entry(column: str, ratio: np.ndarray) -> str:
    return marked(with_error(ratio), column not in _JUDGED_COLUMNS or _helps(ratio))


def _helps(ratio: np.ndarray) -> bool:
    return is_clearly_positive(1 - ratio)


def _verdict(ratios: list[np.ndarray], summary: str) -> Verdict:
    return Verdict.of(
        [_helps(ratio) for ratio in ratios],
        summary=summary,
        rule="on one table, the 95% interval of that ratio lies below 1",
    )


def _spread(ratios: list[np.ndarray]) -> str:
    least, *_, greatest = sorted(ratios, key=np.mean)
    return f"{geometric_mean(ratios):.3f} as a geometric mean, from {with_error(least)} to {with_error(greatest)}"


def _count(study: Study, comparisons: dict[str, Comparison]) -> None:
    study.count_flags([trial.converged for found in comparisons.values() for trials in found for trial in trials])
