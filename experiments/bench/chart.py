"""Draw one chart of every stored race against a peer."""

import json
from pathlib import Path
from typing import NamedTuple

from experiments.common.figures import BLUE, VERMILION, panels

# The benchmarks whose tables may have the columns "peer" and "peer / ours".
RACES = ("grid", "logistic", "conic_shapes", "wide", "large", "policies", "tuning", "outliers")


class _Race(NamedTuple):
    """The work and the peer as a label, and the peer's time over ours."""

    label: str
    ratio: float


def stored_path(folder: Path, name: str) -> Path:
    """Return the path of a benchmark's stored table."""
    return folder / f"bench_{name}.json"


def draw_chart(folder: Path) -> None:
    """Write `speed.png` from the races that have been run, if there are any."""
    races = _stored_races(folder)
    if not races:
        return
    ratios = [race.ratio for race in races]
    positions = range(len(races))

    figure, (ax,) = panels(height=0.9 + 0.27 * len(races))
    figure.set_figwidth(8)
    colours = [VERMILION if ratio < 1 else BLUE for ratio in ratios]
    bars = ax.barh(positions, [ratio - 1 for ratio in ratios], left=1, color=colours)
    ax.bar_label(bars, [f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}" for ratio in ratios], padding=3)
    ax.set_yticks(positions, [race.label for race in races], parse_math=False)
    ax.set(xscale="log", xlim=(min(1, *ratios) / 3, max(1, *ratios) * 3), xlabel="the peer's time over drmle_jax's")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.axvline(1, color="black", linewidth=1)
    ax.invert_yaxis()
    figure.savefig(folder / "speed.png", dpi=110)


def _stored_races(folder: Path) -> list[_Race]:
    races = []
    for name in RACES:
        path = stored_path(folder, name)
        if not path.exists():
            continue
        for row in json.loads(path.read_text())["table"]:
            if "peer / ours" in row:
                races.append(_Race(label=f"{row['work']}: {row['peer']}", ratio=row["peer / ours"]))
    return races
