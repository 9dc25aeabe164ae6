"""One chart of every stored race against a peer."""

import json
from pathlib import Path

from experiments.common.study import COLOURS, panels

RACES = ("grid", "logistic", "large", "policies", "outliers")


def draw_chart(folder: Path) -> None:
    """Write `speed.png` from the races that have been run."""
    files = [path for name in RACES if (path := folder / f"bench_{name}.json").exists()]
    rows = [row for path in files for row in json.loads(path.read_text())["table"] if "peer / ours" in row]
    if not rows:
        return
    figure, (ax,) = panels(height=0.9 + 0.27 * len(rows))
    figure.set_figwidth(8)
    ratios = [row["peer / ours"] for row in rows]
    bars = ax.barh(range(len(rows)), [r - 1 for r in ratios], left=1, color=[COLOURS[r < 1] for r in ratios])
    ax.bar_label(bars, [f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}" for ratio in ratios], padding=3)
    ax.set_yticks(range(len(rows)), [f"{row['work']}: {row['peer']}" for row in rows], parse_math=False)
    ax.set(xscale="log", xlim=(min(1, *ratios) / 3, max(1, *ratios) * 3), xlabel="the peer's time over drmle_jax's")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.axvline(1, color="black", linewidth=1)
    ax.invert_yaxis()
    figure.savefig(folder / "speed.png", dpi=110)
