"""`python -m experiments`, which is what `make experiments` runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORED_BY_0_2_0 = {
    "full": True,
    "fits": 1200,
    "failed": 57,
    "seconds": 3.5,
    "findings": [{"title": "Kept", "claim": "c", "measured": "m", "table": [{"N": 50, "failed": 57}], "figure": None}],
}


def run(*args):
    return subprocess.run(
        [sys.executable, "-m", "experiments", *map(str, args)], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_one_study_joins_the_stored_results_of_an_earlier_release_in_the_report(tmp_path):
    (tmp_path / "poisson.json").write_text(json.dumps(STORED_BY_0_2_0))
    done = run("--results", tmp_path, "doctor_visits")
    assert done.returncode == 0, done.stderr
    summary, page = (
        json.loads((tmp_path / "doctor_visits.json").read_text()),
        (tmp_path / "report.html").read_text("utf-8"),
    )
    assert (summary["fits"], summary["failed"], summary["no_minimiser"]) == (200, 0, 0)
    assert all(text in page for text in ("Doctor visits", "Kept", "1,200", "counted as failed", "data:image/png"))


def test_an_unknown_study_is_refused_by_name():
    done = run("poison")
    assert done.returncode == 2 and "no study is called poison" in done.stderr
