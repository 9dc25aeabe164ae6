"""Write one page, with its figures inside it, from the studies that have finished."""

import base64
import json
from collections.abc import Iterable
from html import escape
from pathlib import Path

import pandas as pd

from experiments.common.study import Row, Table
from experiments.runner import StoredFinding, StoredStudy, stored_path

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-top: 1px solid #ccc; padding-top: 1rem }
img { max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.85rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
"""
_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f"<title>drmle_jax: claims and measurements</title><style>{_STYLE}</style>"
)
_INTRODUCTION = (
    "<h1>Claims and measurements</h1><p>The claims are those of <i>Distributionally Robust Parametric Maximum "
    "Likelihood Estimation</i> (Nguyen, Zhang, Blanchet and Georghiou) and <i>From Distributional Robustness "
    "to Robust Statistics</i> (Chan, Van Parys and Bennouna). The first paper's experiments follow its "
    "authors' protocol; we have not compared with its printed tables.</p>"
)
_NOTE_ON_FAILURES = (
    "<p>Many small samples have no finite MLE, and the solver says so: those are under “no minimiser”. A fit "
    "has failed if it stopped short for any other reason. Each section says what became of its own.</p>"
)


def write_report(folder: Path, names: Iterable[str]) -> Path:
    """Write report.html from the named studies' JSON files, and return its path. Studies not yet run are listed."""
    studies: dict[str, StoredStudy] = {}
    missing = []
    for name in names:
        path = stored_path(folder, name)
        if path.exists():
            studies[name] = json.loads(path.read_text())
        else:
            missing.append(name)
    findings = [finding for study in studies.values() for finding in study["findings"]]

    parts = [
        _HEAD,
        _INTRODUCTION,
        _table([_summary_row(name, study) for name, study in studies.items()]),
        _NOTE_ON_FAILURES,
        f"<p>Not run yet: {escape(', '.join(missing))}.</p>" if missing else "",
        _contents(findings),
        *(_section(folder, index, finding) for index, finding in enumerate(findings)),
        "</html>",
    ]
    report = folder / "report.html"
    report.write_text("\n".join(parts), encoding="utf-8")
    return report


def _summary_row(name: str, study: StoredStudy) -> Row:
    no_minimiser = f"{study['no_minimiser']:,}" if "no_minimiser" in study else "counted as failed"
    return {
        "study": name,
        "size": "full" if study["full"] else "default",
        "fits": f"{study['fits']:,}",
        "no minimiser": no_minimiser,
        "failed": f"{study['failed']:,}",
        "seconds": study["seconds"],
    }


def _contents(findings: list[StoredFinding]) -> str:
    links = [
        f'<li><a href="#finding-{index}">{escape(finding["title"])}</a></li>' for index, finding in enumerate(findings)
    ]
    return "\n".join(["<ol>", *links, "</ol>"])


def _section(folder: Path, index: int, finding: StoredFinding) -> str:
    return (
        f'<h2 id="finding-{index}">{escape(finding["title"])}</h2>'
        f"<p><b>Claim.</b> {escape(finding['claim'])}</p>"
        f"<p><b>Measured.</b> {escape(finding['measured'])}</p>"
        f"{_picture(folder, finding)}"
        f"{_table(finding['table'])}"
    )


def _picture(folder: Path, finding: StoredFinding) -> str:
    """Return an image tag that holds the finding's figure, or nothing if there is no such file."""
    name = finding["figure"]
    if not name or not (folder / name).exists():
        return ""
    encoded = base64.b64encode((folder / name).read_bytes()).decode()
    return f'<img alt="{escape(finding["title"])}" src="data:image/png;base64,{encoded}">'


def _table(rows: Table) -> str:
    frame = pd.DataFrame(rows, dtype=object).fillna("")
    return f'<div class="table">{frame.to_html(index=False, border=0)}</div>'
