"""`python -m experiments`, which is what `make experiments` runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.__main__ import KNOWN, main
from experiments.common.study import Study
from experiments.schedule import announcement

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.mark.slow
def test_one_study_joins_the_stored_results_of_an_earlier_release_in_the_report(tmp_path):
    shutil.copy(HERE / "stored" / "version_1.json", tmp_path / "poisson.json")
    command = [sys.executable, "-m", "experiments", "--results", tmp_path, "doctor_visits"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    assert done.stdout.startswith("This takes about 1 min")
    assert "of 2   Real counts: doctor visits" in done.stdout
    summary = json.loads((tmp_path / "doctor_visits.json").read_text())
    assert (summary["fits"], summary["failed"], summary["no_minimiser"]) == (200, 0, 0)
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in ("doctor visits", "Errors by N", "1,200", "counted as failed", "data:image/png"):
        assert text in page


def test_every_study_has_a_place_in_the_schedule(tmp_path):
    for name in KNOWN:
        assert announcement([Study(name=name, folder=tmp_path)]).startswith("This takes about")


def test_an_unknown_study_is_refused_by_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["experiments", "poison"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 2
    assert "no study is called poison" in capsys.readouterr().err


def test_unusable_data_are_refused_before_any_study_starts(tmp_path, monkeypatch):
    results = tmp_path / "results"
    monkeypatch.setattr(sys, "argv", ["experiments", "--data", str(tmp_path), "--results", str(results), "logistic"])
    with pytest.raises(SystemExit, match=r"holds no \.csv file"):
        main()
    assert not results.exists()
