"""Build the manual as a site, in `build/site/`. Any warning, such as one of a broken link, fails the build.

The pages stay where a git host shows them. This script gathers them in `build/manual/`, in the same folders so that
their links hold, adds the pages that are made from code, and runs Sphinx. `contents.md` is the site's navigation.
"""

import ast
import re
import shutil
import sys
from pathlib import Path

import reference
from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
GATHERED = ROOT / "build" / "manual"
SITE = ROOT / "build" / "site"  # MyST-NB puts a folder of its own beside this one
PAGES = ("README.md", "CHANGELOG.md", "docs/**/*.md", "models/README.md", "tutorials/README.md", "tutorials/*.ipynb")
LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=(?:#[\w-]+)?\))")


def page_name(path: Path) -> str:
    """The name that a file of the repository has among the gathered pages."""
    if path.name == "README.md":
        return "index.md"
    if path.parent == ROOT / "models" and path.suffix == ".py":
        return f"{path.stem}.md"
    return path.name


def gathered_path(path: Path) -> Path:
    """Where a file of the repository goes. Its folder is made."""
    folder = GATHERED / path.parent.relative_to(ROOT)
    folder.mkdir(parents=True, exist_ok=True)
    return folder / page_name(path)


def gather(page: Path, pages: list[Path]) -> None:
    """Copy a page, with its links renamed as their targets are. Bring the pictures and other files that it links to."""

    def renamed(link: re.Match[str]) -> str:
        written = Path(link[0])
        if (page.parent / written).is_dir():
            written /= "README.md"
        target = (page.parent / written).resolve()
        if not target.is_file():
            return link[0]  # Sphinx reports it
        if target not in pages and page_name(target) == target.name:
            shutil.copyfile(target, gathered_path(target))
        return written.with_name(page_name(target)).as_posix()

    text = LINK.sub(renamed, page.read_text(encoding="utf-8"))
    gathered_path(page).write_text(text, encoding="utf-8")


def model_page(script: Path) -> str:
    """A model of the zoo as a page: its docstring as the text, and then its code."""
    source = script.read_text(encoding="utf-8")
    tree = ast.parse(source)
    code = "\n".join(source.splitlines()[tree.body[0].end_lineno :]).strip()
    return f"# {script.name}\n\n{ast.get_docstring(tree)}\n\n```python\n{code}\n```\n"


def append(page: str, text: str) -> None:
    with (GATHERED / page).open("a", encoding="utf-8") as file:
        file.write(f"\n{text}")


def toctree(*entries: str) -> str:
    """The pages that the navigation shows below a page. An entry may be a pattern."""
    return "\n".join(["```{toctree}", ":hidden:", ":glob:", *entries, "```", ""])


def main() -> int:
    for folder in (GATHERED, SITE):  # Sphinx warns of a page only when it reads it afresh
        shutil.rmtree(folder, ignore_errors=True)

    pages = [page for pattern in PAGES for page in ROOT.glob(pattern)]
    for page in pages:
        gather(page, pages)
    for script in ROOT.glob("models/*.py"):
        gathered_path(script).write_text(model_page(script), encoding="utf-8")
    names = reference.write_pages(GATHERED / "reference")

    append("index.md", (HERE / "contents.md").read_text(encoding="utf-8"))
    append("tutorials/index.md", toctree("*"))
    append("models/index.md", toctree("*"))
    append("docs/api.md", reference.table_of_names())
    append("docs/api.md", toctree(*(f"/reference/{name}" for name in names)))

    folders = ["--conf-dir", HERE, "--doctree-dir", GATHERED / ".doctrees", GATHERED, SITE]
    return build_main(["--fail-on-warning", "--quiet", *map(str, folders)])


if __name__ == "__main__":
    sys.exit(main())
