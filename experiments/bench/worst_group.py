"""The `worst_group` study on its own six tables and seven from R: held-out deviance over that with no shift."""

from pathlib import Path

from experiments.common import grouped_data
from experiments.common.group_trials import on_new_groups, on_seen_groups
from experiments.common.study import Table
from experiments.studies.worst_group import FULL_SPLITS, new_table, seen_table, with_enough_groups


def run(_: Path | None) -> Table:
    tables = grouped_data.installed() | grouped_data.from_r()
    seen = seen_table({name: on_seen_groups(table, FULL_SPLITS) for name, table in tables.items()})
    new = new_table({name: on_new_groups(table) for name, table in with_enough_groups(tables).items()})
    new_by_name = {row["data"]: row for row in new}
    return [row | new_by_name.get(row["data"], {}) for row in seen]
