"""One page, with its figures inside it, from the studies that have finished."""

import base64
import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-top: 1px solid #ccc; padding-top: 1rem }
img { max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.85rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
"""


def write_report(folder: Path, names: Iterable[str]) -> Path:
    """Write report.html from the named studies' JSON files. Those not yet run are listed as such."""
    files = {name: folder / f"{name}.json" for name in names}
    studies = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    findings = [finding for study in studies.values() for finding in study["findings"]]
    summary = [
        {
            "study": name,
            "size": "full" if s["full"] else "default",
            "fits": f"{s['fits']:,}",
            "no minimiser": f"{s['no_minimiser']:,}" if "no_minimiser" in s else "counted as failed",
            "failed": f"{s['failed']:,}",
            "seconds": s["seconds"],
        }
        for name, s in studies.items()
    ]
    missing = [name for name in files if name not in studies]
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>drmle_jax: claims and measurements</title><style>{_STYLE}</style>",
        "<h1>Claims and measurements</h1><p>The claims are those of <i>Distributionally Robust Parametric Maximum "
        "Likelihood Estimation</i> (Nguyen, Zhang, Blanchet and Georghiou) and <i>From Distributional Robustness "
        "to Robust Statistics</i> (Chan, Van Parys and Bennouna). The first paper's experiments follow its "
        "authors' protocol; we have not compared with its printed tables.</p>",
        _table(summary),
        "<p>Many small samples have no finite MLE, and the solver says so: those are under “no minimiser”. A fit "
        "has failed if it stopped short for any other reason. Each section says what became of its own.</p>",
        f"<p>Not run yet: {escape(', '.join(missing))}.</p>" if missing else "",
        "<ol>",
        *(f'<li><a href="#finding-{i}">{escape(finding["title"])}</a></li>' for i, finding in enumerate(findings)),
        "</ol>",
        *(_section(folder, i, finding) for i, finding in enumerate(findings)),
        "</html>",
    ]
    report = folder / "report.html"
    report.write_text("\n".join(parts), encoding="utf-8")
    return report


def _section(folder: Path, index: int, finding: dict[str, Any]) -> str:
    title, picture = escape(finding["title"]), ""
    if finding["figure"] and (folder / finding["figure"]).exists():
        encoded = base64.b64encode((folder / finding["figure"]).read_bytes()).decode()
        picture = f'<img alt="{title}" src="data:image/png;base64,{encoded}">'
    return (
        f'<h2 id="finding-{index}">{title}</h2><p><b>Claim.</b> {escape(finding["claim"])}</p>'
        f"<p><b>Measured.</b> {escape(finding['measured'])}</p>{picture}{_table(finding['table'])}"
    )


def _table(rows: list[dict[str, Any]]) -> str:
    return f'<div class="table">{pd.DataFrame(rows, dtype=object).fillna("").to_html(index=False, border=0)}</div>'
