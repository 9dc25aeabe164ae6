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
from experiments.report import write_report
from experiments.runner import record

# Release 0.2.0 wrote version_1.json, and release 0.3.0 wrote version_2.json.
STORED = Path(__file__).parent / "stored"


def table_rows(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    return [[unescape(entry) for entry in re.findall(r"<td>(.*?)</td>", row)] for row in rows]


def test_fits_with_no_minimiser_are_counted_apart_from_failures(tmp_path):
    study = Study(tmp_path)
    counts = study.count([Status.CONVERGED, Status.NO_MINIMISER, Status.NO_MINIMISER], [Status.STALLED])
    assert counts == {"no minimiser": 2, "failed": 1}
    study.count_flags([True, True, False])
    assert (study.fits, study.no_minimiser, study.failed) == (7, 2, 2)


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    study = Study(tmp_path)
    name = "<script>é.csv"
    figure, _ = panels()
    finding = Finding(
        title="A title",
        claim="A claim",
        measured=f"It loses on {name}",
        table=[{"data": name}],
        figure=study.save(figure, "a"),
    )
    study.findings.append(finding)
    record("first", study, seconds=1.0)
    page = write_report(tmp_path, ["first", "second"]).read_text(encoding="utf-8")
    assert "<script" not in page and page.count("&lt;script&gt;é.csv") == 2
    assert 'src="data:image/png' in page and "http" not in page
    assert "Not run yet: second" in page


@pytest.mark.parametrize(
    "summary",
    [
        ["version_1", "full", "1,200", "counted as failed", "57", "3.5"],
        ["version_2", "default", "5,600", "3,400", "57", "3.5"],
    ],
    ids=["version 1", "version 2"],
)
def test_the_stored_results_of_earlier_releases_open_whole(summary, tmp_path):
    name, *_ = summary
    stored = Path(shutil.copy(STORED / f"{name}.json", tmp_path))
    (tmp_path / "errors.png").write_bytes(b"png")
    page = write_report(tmp_path, [name]).read_text(encoding="utf-8")

    assert table_rows(page) == [
        summary,
        ["50", "0.31 ± 0.02", "57"],
        ["500", "0.097 ± 0.004", ""],
        ["five sites", "0.125"],
    ]
    for finding in json.loads(stored.read_text())["findings"]:
        assert f">{finding['title']}</h2>" in page
        assert f"<b>Claim.</b> {finding['claim']}" in page
        assert f"<b>Measured.</b> {finding['measured']}" in page
    assert re.findall(r'base64,(.*?)"', page) == ["cG5n"]


def test_a_study_is_stored_in_the_format_of_version_2(tmp_path):
    expected = (STORED / "version_2.json").read_text()
    findings = [Finding(**finding) for finding in json.loads(expected)["findings"]]
    record("new", Study(tmp_path, findings=findings, fits=5600, failed=57, no_minimiser=3400), seconds=3.54)
    assert (tmp_path / "new.json").read_text() == expected
