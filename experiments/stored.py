"""The format of `results/<study>.json`. Every release must open the files of earlier ones.

- Version 1, from release 0.2.0, has no `no_minimiser`, and counts such fits as failed.
- Version 2, from 0.3.0, adds it.
- Version 3, from 0.4.0, gives each finding its `source` and its `verdict`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NotRequired, TypedDict

from experiments.common.study import Finding, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict


class StoredSource(TypedDict):
    """The stored form of a `Source`."""

    paper: str
    statement: str


class StoredVerdict(TypedDict):
    """The stored form of a `Verdict`."""

    summary: str
    rule: str
    passed: int
    cases: int


class StoredFinding(TypedDict):
    """The stored form of a `Finding`."""

    title: str
    claim: str
    measured: str
    table: Table
    figure: str | None
    source: NotRequired[StoredSource]
    verdict: NotRequired[StoredVerdict]


class StoredStudy(TypedDict):
    """The contents of one file."""

    full: bool
    fits: int
    failed: int
    seconds: float
    no_minimiser: NotRequired[int]
    findings: list[StoredFinding]


def save(study: Study, seconds: float) -> None:
    """Store a finished study in its folder."""
    stored = StoredStudy(
        full=study.full,
        fits=study.fits,
        failed=study.failed,
        seconds=round(seconds, 1),
        no_minimiser=study.no_minimiser,
        findings=[_stored_finding(finding) for finding in study.findings],
    )
    # The file is replaced in one step, so that a killed run never leaves half of it.
    path = _path(study.folder, study.name)
    draft = path.with_suffix(".json.part")
    draft.write_text(json.dumps(stored, indent=1))
    draft.replace(path)


def load(folder: Path, names: Iterable[str]) -> dict[str, StoredStudy]:
    """Return those of the named studies that the folder holds."""
    paths = {name: _path(folder, name) for name in names}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def findings_of(study: StoredStudy) -> list[Finding]:
    """Return a stored study's findings, whatever its version."""
    return [_finding(stored) for stored in study["findings"]]


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.json"


def _stored_finding(finding: Finding) -> StoredFinding:
    stored = StoredFinding(
        title=finding.title, claim=finding.claim, measured=finding.measured, table=finding.table, figure=finding.figure
    )
    if finding.source is not None:
        stored["source"] = StoredSource(**finding.source._asdict())
    if finding.verdict is not None:
        stored["verdict"] = StoredVerdict(**finding.verdict._asdict())
    return stored


def _finding(stored: StoredFinding) -> Finding:
    source = stored.get("source")
    verdict = stored.get("verdict")
    return Finding(
        source=Source(paper=Paper(source["paper"]), statement=source["statement"]) if source else None,
        title=stored["title"],
        claim=stored["claim"],
        measured=stored["measured"],
        verdict=Verdict(**verdict) if verdict else None,
        table=stored["table"],
        figure=stored["figure"],
    )
