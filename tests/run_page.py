"""Run the Python examples of a page of the manual, and write what each line printed as JSON: `run_page.py PAGE OUT`."""

import collections
import inspect
import json
import sys
from pathlib import Path


def python_of(page):
    """The page with all but its Python made blank, so that each line keeps its number."""
    inside = False
    for line in page.splitlines():
        if line.startswith("```"):
            inside = line == "```python"
            yield ""
        else:
            yield line if inside else ""


if __name__ == "__main__":
    page, out = map(Path, sys.argv[1:])
    printed = collections.defaultdict(list)

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno].append(" ".join(map(str, values)))

    source = "\n".join(python_of(page.read_text()))
    exec(compile(source, page, "exec"), {"__name__": "__main__", "print": record})
    out.write_text(json.dumps(printed))
