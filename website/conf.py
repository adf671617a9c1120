"""Sphinx's settings, for `build.py`. The site loads nothing from the network, and works from its files alone."""

import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

import pyro_shuffle

project = "pyro-shuffle"
release = pyro_shuffle.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 4  # the anchors that a git host gives
nb_execution_mode = "off"  # the tutorials show their stored outputs; the tests run them
nb_merge_streams = True
smartquotes_action = "D"  # dashes only: docstrings quote the strings that a user types
highlight_language = "none"

default_role = "literal"  # docstrings put code in single backticks
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_attr_annotations = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["site.css"]
html_search_scorer = str(Path(__file__).with_name("scorer.js"))
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".gp, .go"  # prompts and printed output
copybutton_selector = "div.highlight:not(.output .highlight) pre"

# What the pages call an object, and its full name.
OWNERS = {"ps": "pyro_shuffle", "Data": "pyro_shuffle.Data", "result": "pyro_shuffle.Result"}
MENTION = re.compile(rf"({'|'.join(OWNERS)})((?:\.\w+)+)(\([^()]*\))?")


def link_public_names(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Make code such as `ps.fit` or `result.summary()` a link to the reference, so that the pages stay plain."""
    objects = app.env.domains.python_domain.objects
    for code in list(doctree.findall(nodes.literal)):
        mention = MENTION.fullmatch(code.astext())
        target = mention and objects.get(OWNERS[mention[1]] + mention[2])
        if target and not isinstance(code.parent, nodes.reference | nodes.title | nodes.inline | addnodes.pending_xref):
            code.replace_self(make_refnode(app.builder, docname, target.docname, target.node_id, code.deepcopy()))


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", link_public_names)
