"""Write one page, with its figures inside it, from the studies that have finished. It opens with their verdicts."""

import base64
import itertools
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import NamedTuple

from experiments.common.study import Finding, Row, Table
from experiments.common.verdicts import FAILED_MARK, Paper, Verdict
from experiments.stored import StoredStudy, findings_of, load

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-bottom: 2px solid #444 }
h3 { margin-top: 2.5rem }
img { max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.85rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
.claims { min-width: 44rem; table-layout: fixed; width: 100% }
.claims th, .claims td { padding: 0.5rem 0.7rem; text-align: left; vertical-align: top; white-space: normal }
.claims thead th:nth-child(3) { width: 6.5rem }
.claims tbody th { padding-top: 1.2rem; font-size: 1rem; border-bottom: 2px solid #444 }
.rule { color: #555 }
.holds { background: #dcf0e4 }
.holds-in-part { background: #fdf0cd }
.fails { background: #f9ddd3 }
"""
_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f"<title>drmle_jax: claims and measurements</title><style>{_STYLE}</style>"
)
_INTRODUCTION = (
    "<h1>Claims and measurements</h1><p>Each claim is split into cases, and its rule is applied to the numbers of "
    "each. It <b>holds</b> if all cases pass, <b>fails</b> if none does, and otherwise <b>holds in part</b>. In the "
    f"tables further down,{FAILED_MARK} marks a case that did not pass. Unless it says otherwise, ± is one standard "
    "error. The first paper's experiments follow its authors' protocol; we have not compared with its printed "
    "tables.</p>"
)
_NOTE_ON_FAILURES = (
    "<p>Many small samples have no finite MLE, and the solver says so: those are under “no minimiser”. A fit "
    "has failed if it stopped short for any other reason. Each section says what became of its own.</p>"
)
# The parts of the report, in order. The findings of releases before 0.4.0 name no paper.
_HEADINGS: dict[Paper | None, str] = {
    Paper.ROBUST_MLE: "Distributionally Robust Parametric MLE (Nguyen, Zhang, Blanchet and Georghiou)",
    Paper.KL_TV: "From Distributional Robustness to Robust Statistics (Chan, Van Parys and Bennouna)",
    Paper.OURS: "Our own additions",
    None: "Stored by an earlier release",
}


class _Section(NamedTuple):
    """A finding, the study that made it, and the name by which a link reaches it."""

    finding: Finding
    study: str
    anchor: str


def write_report(folder: Path, names: Iterable[str]) -> Path:
    """Write report.html from the named studies' JSON files, and return its path. Studies not yet run are listed."""
    names = list(names)
    studies = load(folder, names)
    missing = [name for name in names if name not in studies]
    sections = _in_order(studies)
    parts = [
        _HEAD,
        _INTRODUCTION,
        _claims(sections),
        f"<p>Not run yet: {escape(', '.join(missing))}.</p>" if missing else "",
    ]
    for heading, group in itertools.groupby(sections, _heading):
        parts.append(f"<h2>{heading}</h2>")
        parts += [_section(folder, section) for section in group]
    parts += [
        "<h2>The runs</h2>",
        _NOTE_ON_FAILURES,
        _table([_run_row(name, study) for name, study in studies.items()]),
        "</html>",
    ]
    report = folder / "report.html"
    report.write_text("\n".join(parts), encoding="utf-8")
    return report


def verdicts_as_text(folder: Path, names: Iterable[str]) -> str:
    """Return a line for each of the named studies' verdicts, in the order of the report."""
    lines = []
    for heading, group in itertools.groupby(_in_order(load(folder, names)), _heading):
        lines.append(f"\n{heading}")
        for finding, _, _ in group:
            if finding.verdict is not None:
                count = f"{finding.verdict.passed} of {finding.verdict.cases}"
                lines.append(f"  {finding.verdict.outcome:<14}{count:>10}   {_title(finding)}")
    return "\n".join(lines)


def _in_order(studies: dict[str, StoredStudy]) -> list[_Section]:
    """Return the findings by paper and then by statement. Those with no number come last, in the studies' order."""
    sections = [
        _Section(finding=finding, study=name, anchor=f"{name}-{index + 1}")
        for name, study in studies.items()
        for index, finding in enumerate(findings_of(study))
    ]

    def place(section: _Section) -> tuple[int, bool, str, int]:
        part = list(_HEADINGS.values()).index(_heading(section))
        source = section.finding.source
        number = re.search(r"(\w)\.(\d+)", source.statement) if source else None
        if number is None:
            return part, True, "", 0
        # A digit sorts before a letter, and so a chapter before an appendix.
        return part, False, number[1], int(number[2])

    return sorted(sections, key=place)


def _heading(section: _Section) -> str:
    source = section.finding.source
    return _HEADINGS[source.paper if source else None]


def _title(finding: Finding) -> str:
    return f"{finding.source.statement}: {finding.title}" if finding.source else finding.title


def _claims(sections: list[_Section]) -> str:
    """Return the table that has a row for each claim."""
    lines = ["<thead><tr><th>Claim</th><th>Measured</th><th>Verdict</th><th>A case passes if</th></tr></thead>"]
    for heading, group in itertools.groupby(sections, _heading):
        lines.append(f'<tr><th colspan="4">{heading}</th></tr>')
        for finding, study, anchor in group:
            link = f'<a href="#{anchor}">{escape(_title(finding))}</a>'
            lines.append(f"<tr><td>{link}<br>{escape(finding.claim)}</td>{_verdict_cells(finding.verdict, study)}</tr>")
    rows = "\n".join(lines)
    return f'<div class="table"><table class="claims">{rows}</table></div>'


def _verdict_cells(verdict: Verdict | None, study: str) -> str:
    if verdict is None:
        return f'<td colspan="3">For a verdict, run <code>make experiments STUDY={escape(study)}</code>.</td>'
    return (
        f"<td>{escape(verdict.summary)}</td>"
        f'<td class="{verdict.outcome.replace(" ", "-")}"><b>{verdict.outcome}</b><br>'
        f"{verdict.passed} of {verdict.cases}</td>"
        f'<td class="rule">{escape(verdict.rule)}</td>'
    )


def _section(folder: Path, section: _Section) -> str:
    finding = section.finding
    parts = [
        f'<h3 id="{section.anchor}">{escape(_title(finding))}</h3>',
        f"<p><b>Claim.</b> {escape(finding.claim)}</p>",
        f"<p><b>Measured.</b> {escape(finding.measured)}</p>",
    ]
    if verdict := finding.verdict:
        parts.append(
            f"<p><b>The claim {verdict.outcome}</b>: {verdict.passed} of {verdict.cases} cases pass. A case passes if "
            f"{escape(verdict.rule)}. {escape(verdict.summary)}</p>"
        )
    return "".join([*parts, _picture(folder, finding), _table(finding.table)])


def _picture(folder: Path, finding: Finding) -> str:
    """Return an image tag that holds the finding's figure, or nothing if there is no such file."""
    if not finding.figure or not (folder / finding.figure).exists():
        return ""
    encoded = base64.b64encode((folder / finding.figure).read_bytes()).decode()
    return f'<img alt="{escape(finding.title)}" src="data:image/png;base64,{encoded}">'


def _run_row(name: str, study: StoredStudy) -> Row:
    no_minimiser = f"{study['no_minimiser']:,}" if "no_minimiser" in study else "counted as failed"
    return {
        "study": name,
        "size": "full" if study["full"] else "default",
        "fits": f"{study['fits']:,}",
        "no minimiser": no_minimiser,
        "failed": f"{study['failed']:,}",
        "seconds": study["seconds"],
    }


def _table(rows: Table) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    header = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = ["".join(_cell(row.get(column, "")) for column in columns) for row in rows]
    lines = "\n".join(f"<tr>{line}</tr>" for line in (header, *body))
    return f'<div class="table"><table>{lines}</table></div>'


def _cell(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    opening = '<td class="fails">' if text.endswith(FAILED_MARK) else "<td>"
    return f"{opening}{escape(text)}</td>"
