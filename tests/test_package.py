"""Promises about the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import drmle_jax as dr
from tests.cases import POISSON, random_problem

ROOT = Path(__file__).parent.parent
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


def test_each_layer_imports_only_from_those_above_it():
    for path in (ROOT / "drmle_jax").rglob("*.py"):
        layer = path.relative_to(ROOT / "drmle_jax").parts[0].removesuffix(".py")
        if layer == "__init__":
            continue
        allowed = {"runtime", "numerics", "families", "kltv"} if layer == "kltv" else LAYERS[: LAYERS.index(layer) + 1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("drmle_jax."):
                assert node.module.split(".")[1] in allowed, path
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxopt"):
                assert layer == "solver", path


def test_no_matrix_product_may_be_rounded_to_tf32():
    program = jax.jit(dr.solve).lower(POISSON, *jax.tree.map(np.float32, random_problem(POISSON, 0))).as_text()
    products = re.findall(r".*dot_general.*", program)
    assert products and all("HIGHEST" in product for product in products)


def test_only_public_interfaces_of_jax_are_used():
    for path in (ROOT / "drmle_jax").rglob("*.py"):
        assert not re.search(r"\bjax(lib|opt)?\.(_(?!_)|extend|interpreters|experimental)", path.read_text()), path
