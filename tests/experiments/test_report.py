from drmle_jax import Status
from experiments.common.study import Finding, Study, panels
from experiments.report import write_report
from experiments.runner import record


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    study, name = Study(tmp_path), "<script>é.csv"
    assert study.count([0, Status.NO_MINIMISER, Status.NO_MINIMISER], [Status.STALLED]) == {
        "no minimiser": 2,
        "failed": 1,
    }
    study.findings.append(
        Finding("A title", "A claim", f"It loses on {name}", [{"data": name}], study.save(panels()[0], "a"))
    )
    record("first", study, 1.0)
    page = write_report(tmp_path, ["first", "second"]).read_text(encoding="utf-8")
    assert "<script" not in page and page.count("&lt;script&gt;é.csv") == 2
    assert 'src="data:image/png' in page and "http" not in page
    assert "Not run yet: second" in page
