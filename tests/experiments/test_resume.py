import pytest

from experiments.common.study import Study
from experiments.studies import corruption


def run_in(folder):
    folder.mkdir(exist_ok=True)
    study = Study("corruption", folder)
    corruption.run(study)
    return study.findings[0].table


def test_an_interrupted_study_resumes_with_the_results_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(corruption, "RUNS", 20)
    monkeypatch.setattr(corruption, "SETTINGS", ((1000, 0.2),))
    unbroken = run_in(tmp_path / "unbroken")

    attacks_started = []
    corrupt = corruption.corrupt

    def interrupt_third_call(attack, *args):
        attacks_started.append(attack)
        if len(attacks_started) == 3:
            raise KeyboardInterrupt
        return corrupt(attack, *args)

    monkeypatch.setattr(corruption, "corrupt", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        run_in(tmp_path / "broken")
    assert run_in(tmp_path / "broken") == unbroken
    # Only the attack that was interrupted starts twice.
    assert attacks_started == ["clean", "far", "tail", "tail", "replace", "inlier"]
