"""Sphinx's settings for `make docs`."""

import re
from importlib import metadata
from typing import Any

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

project, release = "drmle_jax", metadata.version("drmle-jax")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme, html_title, html_show_copyright = "furo", f"{project} {release}", False
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
default_role, autodoc_typehints, autodoc_member_order = "literal", "none", "bysource"
napoleon_custom_sections, napoleon_use_param = [("Attributes", "params_style")], False
html_static_path, html_css_files, smartquotes_action = ["style.css"], ["style.css"], "D"
html_math_renderer = "mathml"


def as_restructured_text(_app: Any, _what: str, _name: str, _object: Any, _options: Any, lines: list[str]) -> None:
    """Our docstrings are plain text, in which an indented paragraph is a formula and | * _ mean only themselves."""
    paragraphs = "\n".join(lines).split("\n\n")
    for place, text in enumerate(paragraphs):
        escaped = re.sub(r"`[^`]*`|([|*]|_\b(?!.*:))", lambda found: "\\" * bool(found[1]) + found[0], text)
        paragraphs[place] = f".. code-block:: text\n\n{text}" if text.startswith("    ") else escaped
    lines[:] = "\n\n".join(paragraphs).split("\n")


def write_mathml(writer: Any, node: nodes.Element) -> None:
    """Browsers typeset MathML themselves, so the site needs no script and no network."""
    writer.body.append(tex2mathml(node.astext(), isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", as_restructured_text, priority=100)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
