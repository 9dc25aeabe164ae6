"""The stored results of a study, and the report that is made from them."""

import json
import re
import shutil
from html import unescape
from pathlib import Path

import pytest

from drmle_jax import Status
from experiments.common.figures import panels
from experiments.common.study import Finding, Study
from experiments.common.verdicts import Paper, Source, Verdict, marked
from experiments.report import verdicts_as_text, write_report
from experiments.runner import record
from experiments.stored import findings_of

# Release 0.2.0 wrote version_1.json, 0.3.0 wrote version_2.json, and 0.4.0 wrote version_3.json.
STORED = Path(__file__).parent / "stored"


def table_rows(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    cells = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in rows]
    return [[unescape(re.sub("<.*?>", "|", entry)).strip("|") for entry in row] for row in cells if row]


def finding_of(paper, statement, passes=(True,), **fields):
    verdict = Verdict.of(passes, summary="It is 0.5 ± 0.1.", rule="it is below 1")
    defaults = {"title": "a title", "claim": "A claim.", "measured": "A method.", "verdict": verdict, "table": []}
    return Finding(source=Source(paper, statement), **defaults | fields)


def test_fits_with_no_minimiser_are_counted_apart_from_failures(tmp_path):
    study = Study("new", tmp_path)
    counts = study.count([Status.CONVERGED, Status.NO_MINIMISER, Status.NO_MINIMISER], [Status.STALLED])
    assert counts == {"no minimiser": 2, "failed": 1}
    study.count_flags([True, True, False])
    assert (study.fits, study.no_minimiser, study.failed) == (7, 2, 2)


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    study = Study("first", tmp_path)
    name = "<script>é.csv"
    figure, _ = panels()
    finding = finding_of(
        Paper.OURS,
        "Files",
        measured=f"It loses on {name}",
        verdict=Verdict.of([False], summary=name, rule=name),
        table=[{name: marked(name, False)}],
        figure=study.save(figure, "a"),
    )
    study.findings.append(finding)
    record(study, seconds=1.0)
    page = write_report(tmp_path, ["first", "second"]).read_text(encoding="utf-8")
    assert "<script" not in page and page.count("&lt;script&gt;é.csv") == 7
    assert 'src="data:image/png' in page and "http" not in page
    assert "Not run yet: second" in page


@pytest.mark.parametrize(
    "summary",
    [
        ["version_1", "full", "1,200", "counted as failed", "57", "3.5"],
        ["version_2", "default", "5,600", "3,400", "57", "3.5"],
        ["version_3", "default", "5,600", "3,400", "57", "3.5"],
    ],
    ids=["version 1", "version 2", "version 3"],
)
def test_the_stored_results_of_earlier_releases_open_whole(summary, tmp_path):
    name, *_ = summary
    stored = Path(shutil.copy(STORED / f"{name}.json", tmp_path))
    (tmp_path / "errors.png").write_bytes(b"png")
    page = write_report(tmp_path, [name]).read_text(encoding="utf-8")

    assert table_rows(page)[2:] == [
        ["50", "0.31 ± 0.02", "57"],
        ["500", "0.097 ± 0.004", ""],
        ["five sites", "0.125"],
        summary,
    ]
    for finding in json.loads(stored.read_text())["findings"]:
        assert f"{finding['title']}</h3>" in page
        assert f"<b>Claim.</b> {finding['claim']}" in page
        assert f"<b>Measured.</b> {finding['measured']}" in page
    assert re.findall(r'base64,(.*?)"', page) == ["cG5n"]


def test_a_study_is_stored_in_the_format_of_version_3(tmp_path):
    expected = (STORED / "version_3.json").read_text()
    findings = findings_of(json.loads(expected))
    record(Study("new", tmp_path, findings=findings, fits=5600, failed=57, no_minimiser=3400), seconds=3.54)
    assert (tmp_path / "new.json").read_text() == expected


def test_the_report_opens_with_the_verdicts_by_paper_and_statement(tmp_path):
    findings = [
        finding_of(Paper.OURS, "Estimators"),
        finding_of(Paper.KL_TV, "Example 3.10", [False, False]),
        finding_of(Paper.ROBUST_MLE, "Poisson experiment"),
        finding_of(Paper.ROBUST_MLE, "Lemma C.2"),
        finding_of(Paper.KL_TV, "Example 3.9", [True, False, True]),
        finding_of(Paper.ROBUST_MLE, "Theorem 4.3"),
    ]
    record(Study("new", tmp_path, findings=findings), seconds=1.0)
    shutil.copy(STORED / "version_2.json", tmp_path / "old.json")
    page = write_report(tmp_path, ["old", "new"]).read_text(encoding="utf-8")

    order = ["Theorem 4.3", "Lemma C.2", "Poisson experiment", "Example 3.9", "Example 3.10", "Estimators"]
    titles = [f"{statement}: a title" for statement in order] + ["Errors by N", "Median shift"]
    rows = table_rows(page)[: len(titles)]
    assert [row[0].split("|")[0] for row in rows] == titles
    assert re.findall(r"<h3.*?>(.*?)</h3>", page) == titles
    assert re.findall('href="#(.*?)"', page) == re.findall('<h3 id="(.*?)"', page)
    assert rows[3][1:] == ["It is 0.5 ± 0.1.", "holds in part||2 of 3", "it is below 1"]
    assert [row[2] for row in (rows[0], rows[4])] == ["holds||1 of 1", "fails||0 of 2"]
    assert "make experiments STUDY=old" in rows[-1][1]
    assert re.search(r"holds in part +2 of 3 +Example 3.9", verdicts_as_text(tmp_path, ["new"]))
