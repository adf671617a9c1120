"""The site's reference: a page for each name in `pyro_shuffle.__all__`, which Sphinx fills from the docstrings."""

import inspect
import re
from pathlib import Path
from typing import Any

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.cost import ShuffleCost
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.ncfr.aligned import Loadings

# A result hands these out, though they have no public name.
RETURNED_CLASSES = (Finding, Loadings, Plan, ShuffleCost)

# A user never constructs these, so the reference leaves out their arguments.
HANDED_OUT = (ps.Result, ps.kernels.Density, ps.kernels.Groups, ps.kernels.PairScores, *RETURNED_CLASSES)

# Every method and property of these classes is public, but for the exceptions.
WHOLE_CLASSES = ("Data", "Result", "Kernel")
PRIVATE_MEMBERS = ("from_rows",)

# Other classes show their arguments and only these members. The rest serve the package itself.
PUBLIC_MEMBERS = {
    "SSEM": ("paper",),
    "ShuffledRegression": ("describe",),
    "CandidateMatchings": ("probs",),
    "Matching": ("sample", "log_prob", "marginals", "mode", "log_partition_function", "is_exact"),
    "Density": ("log_prob", "gradient", "indices", "groups", "pair_scores"),
    "Groups": ("sum", "sort_inputs", "sort_outputs", "pair", "any_matching", "is_matching", "all_pairs"),
    "PairScores": ("log_likelihood", "log_prior_weight", "if_true", "background", "right"),
}

FOOTNOTE = """\
The :doc:`overview of the API </docs/api>` links each name to its page of the manual. It also defines the names that the
reference's examples use, such as `x`, `data` and `result`.
"""


def write_pages(folder: Path) -> list[str]:
    """Write the pages, and return their names in the order of the navigation."""
    pages = {name: page(name) for name in sorted(ps.__all__, key=str.lower)}
    returned = [entry(kind.__module__, kind.__name__, kind) for kind in RETURNED_CLASSES]
    pages["returned"] = heading("Objects that a result gives") + "".join(returned)
    folder.mkdir()
    for name, text in pages.items():
        (folder / f"{name}.rst").write_text(text, encoding="utf-8")
    return list(pages)


def table_of_names() -> str:
    """A section in Markdown that lists every page, with the first sentence of its docstring."""
    lines = ["## Every public name", "", "| Name | What it is |", "|---|---|"]
    for name in sorted(ps.__all__, key=str.lower):
        summary = " ".join(docstring(name, getattr(ps, name)).split("\n\n")[0].split())
        sentence = re.split(r"(?<=\.) (?=[A-Z])", summary)[0]
        lines.append(f"| `ps.{name}` | {sentence} |")
    return "\n".join(lines) + "\n"


def page(name: str) -> str:
    """The page of a class or a function, or that of a module with all of its names."""
    value = getattr(ps, name)
    title = heading(f"ps.{name}")
    if not inspect.ismodule(value):
        return title + entry("pyro_shuffle", name, value) + FOOTNOTE
    entries = [entry(value.__name__, inner, getattr(value, inner)) for inner in sorted(value.__all__, key=str.lower)]
    return f"{title}.. automodule:: {value.__name__}\n\n" + "".join(entries) + FOOTNOTE


def heading(text: str) -> str:
    return f"{text}\n{'=' * len(text)}\n\n"


def entry(module: str, name: str, value: Any) -> str:
    """The directives by which Sphinx documents one class or function."""
    docstring(name, value)
    lines = [f".. currentmodule:: {module}", ""]
    if not inspect.isclass(value):
        lines.append(f".. autofunction:: {name}")
    elif issubclass(value, Exception):
        lines += [f".. autoexception:: {name}", "   :show-inheritance:"]
    else:
        lines.append(f".. autoclass:: {name}()" if value in HANDED_OUT else f".. autoclass:: {name}")
        if members := public_members(value):
            lines.append(f"   :members: {', '.join(members)}")
    return "\n".join(lines) + "\n\n"


def public_members(kind: type) -> list[str]:
    """The methods and properties that the reference shows. Each must have a docstring."""
    names = list(PUBLIC_MEMBERS.get(kind.__name__, ()))
    if kind.__name__ in WHOLE_CLASSES:
        for name, member in vars(kind).items():
            is_public = not name.startswith("_") and name not in PRIVATE_MEMBERS
            if is_public and (inspect.isroutine(member) or isinstance(member, property)):
                names.append(name)
    if kind is ps.kernels.Kernel:
        names.append("__call__")
    for name in names:
        docstring(f"{kind.__name__}.{name}", getattr(kind, name))
    return names


def docstring(name: str, value: Any) -> str:
    """A public object's own docstring. One that is inherited, or made up for a dataclass, does not count."""
    text = value.__doc__
    if not text or text.startswith(f"{name}("):
        raise SystemExit(f"{name} is public, but has no docstring. Write one, since the reference is made from it.")
    return inspect.cleandoc(text)
