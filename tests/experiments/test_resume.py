import numpy as np
import pytest

from experiments.common.study import Study
from experiments.studies import corruption


def test_an_interrupted_study_resumes_with_the_results_of_an_unbroken_one(tmp_path, monkeypatch):
    calls, corrupt = [], corruption.corrupt

    def counted(*args):
        calls.append(args[0])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return corrupt(*args)

    def table(folder):
        folder.mkdir(exist_ok=True)
        corruption.run(study := Study(folder))
        return study.findings[0].table

    monkeypatch.setattr(corruption, "RUNS", 20)
    monkeypatch.setattr(corruption, "SETTINGS", ((1000, 0.2),))
    unbroken = table(tmp_path / "unbroken")
    monkeypatch.setattr(corruption, "corrupt", counted)
    with pytest.raises(KeyboardInterrupt):
        table(tmp_path / "broken")
    assert table(tmp_path / "broken") == unbroken
    assert list(np.delete(calls, 2)) == list(corruption.ATTACKS)
