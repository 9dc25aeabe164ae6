"""Promises about the package as a whole."""

import ast
import collections
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "drmle_jax"
SOURCES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    "runtime",
    "numerics",
    "status",
    "families",
    "nominal",
    "ambiguity",
    "solver",
    "fitting",
    "batching",
    "theory",
    "consistency",
    "kltv",
    "outliers",
    "estimators",
    "plots",
]
KLTV_LAYERS = ["runtime", "numerics", "families", "kltv"]
IMPORTERS = {
    "formulaic": ["estimators"],
    "jaxopt": ["solver"],
    "matplotlib": ["plots"],
    "pandas": ["estimators", "plots"],
    "sklearn": ["estimators", "plots"],
}


def test_import_is_quiet_and_light():
    script = """
import sys, jax
before = dict(jax.config.values)
import drmle_jax
assert {name: jax.config.values[name] for name in before} == before
assert not {"sklearn", "pandas", "matplotlib"} & set(sys.modules)
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def imported_names(source, package):
    """The dotted name of everything that a module of `package` imports, in any form of the statement."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden_imports(source, layer):
    """What a module in `layer` imports although the design does not allow it."""
    allowed = KLTV_LAYERS if layer == "kltv" else LAYERS[: LAYERS.index(layer) + 1]
    forbidden = []
    for name in imported_names(source, f"drmle_jax.{layer}"):
        library, _, rest = name.partition(".")
        if library == "drmle_jax":
            is_allowed = rest.partition(".")[0] in allowed
        else:
            is_allowed = layer in IMPORTERS.get(library, LAYERS)
        if not is_allowed:
            forbidden.append(name)
    return forbidden


def test_each_layer_imports_only_from_those_above_it():
    for path in SOURCES:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer != "__init__":
            assert forbidden_imports(path.read_text(), layer) == [], path


@pytest.mark.parametrize(
    "statement",
    [
        "from drmle_jax import estimators",
        "from drmle_jax import solve",
        "from drmle_jax.estimators import RobustGLM",
        "from .. import estimators",
        "from ..solver.solve import solve",
        "import drmle_jax.estimators",
        "import drmle_jax as dr",
        "import jaxopt",
        "def draw():\n    from matplotlib import pyplot",
    ],
)
def test_the_check_of_the_layers_sees_every_form_of_import(statement):
    assert forbidden_imports(statement, "numerics")


def test_no_two_classes_have_one_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    uses = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in uses.items() if count > 1] == []


def test_only_public_interfaces_of_jax_are_used():
    for path in SOURCES:
        assert not re.search(r"\bjax(lib|opt)?\.(_(?!_)|extend|interpreters|experimental)", path.read_text()), path
