"""The manual's examples print what it says, and what it names exists."""

import inspect
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import drmle_jax as dr
from drmle_jax import estimators, plots

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT)) for page in PAGES]
)
def test_examples(page, tmp_path):
    script = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    env = os.environ | ({"XLA_FLAGS": ""} if page.name == "README.md" else {})
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    outputs = re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL) if page.name == "examples.md" else []
    for promised in re.findall(r"# prints: (.*)", script) + outputs:
        assert promised in done.stdout


def test_the_reference_lists_every_public_name():
    modules = [dr, estimators, plots, *(each for name in dr.__all__ if inspect.ismodule(each := getattr(dr, name)))]
    public = {f"{each.__name__}.{name}" for each in modules for name in each.__all__}
    listed = re.findall(r"auto(?:class|function):: (\S+)", (ROOT / "docs/reference.md").read_text())
    assert set(listed) == public - {each.__name__ for each in modules}


def test_the_table_of_statements_names_real_functions_tests_and_studies():
    rows = [
        line.split("|")[2:5] for line in (ROOT / "docs/papers.md").read_text().splitlines() if line.startswith("| **")
    ]
    assert len(rows) > 30
    for functions, test, studies in ([re.findall("`(.*?)`", cell) for cell in row] for row in rows):
        assert operator.attrgetter(*functions)(dr)
        assert not test or re.search(rf"def test_\w*{test[1]}", (ROOT / "tests" / test[0]).read_text())
        assert all((ROOT / "experiments/studies" / f"{name}.py").exists() for name in studies)
