"""The manual's examples print what it says, and what it names exists."""

import collections
import doctest
import inspect
import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import drmle_jax as dr
from drmle_jax import estimators, plots
from tests.cases import slow

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


def promises(page):
    """The lines of output that a page promises, by the line numbers of the `print` calls that must give them.

    A comment `# prints: ...` belongs to the last `print` at or before it, and gives one line of its output. In the
    README and the worked examples, a block of text belongs to all the `print` calls in the code before it.
    """
    promised = collections.defaultdict(list)
    prints = ()
    in_output = False
    for number, line in enumerate(page.read_text().splitlines(), start=1):
        if line == "```python":
            prints = ()
        elif line.startswith("```"):
            in_output = line == "```text" and page.name in ("README.md", "examples.md")
        elif in_output:
            promised[prints].append(line)
        else:
            if line.lstrip().startswith("print("):
                prints += (number,)
            promised[prints[-1:]] += re.findall(r"# prints: (.*)", line)
    return {numbers: lines for numbers, lines in promised.items() if lines}


def keeps_promise(promised, printed):
    """Whether the whole output is as promised. Only three dots, which stand for any text, allow a difference."""
    return doctest.OutputChecker().check_output("\n".join(promised), "\n".join(printed), doctest.ELLIPSIS)


@pytest.mark.parametrize("page", [README, *map(slow, PAGES)], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    # The README runs with a user's compiler settings.
    env = os.environ | ({"XLA_FLAGS": ""} if page == README else {})
    command = [sys.executable, ROOT / "tests/run_page.py", page, "printed.json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    printed = json.loads((tmp_path / "printed.json").read_text())
    assert promises(page)
    for numbers, promised in promises(page).items():
        output = [text for number in numbers for text in printed[str(number)]]
        assert keeps_promise(promised, output), f"Lines {numbers} printed {output}."


def test_a_promise_is_not_kept_by_a_part_of_the_output():
    assert not keeps_promise(["0.0"], ["0.08"])
    assert not keeps_promise(["True"], ["False True"])
    assert keeps_promise(["True [...]"], ["True [1 2]"])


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
