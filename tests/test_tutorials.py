import itertools
import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

FOLDER = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
# A tutorial shows these as they come, after setting `warnings.formatwarning` to leave out the path.
EXPECTED_WARNINGS = re.compile(r"FitWarning|DataWarning|UserWarning: Estimated shape parameter of Pareto")
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def check_outputs(notebook):
    """Every cell ran, in order, some drew pictures, and none printed a path or an unexpected warning."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert "Warning" not in EXPECTED_WARNINGS.sub("", text), text
        assert not re.search(r"(^|\s)/\w+/\w+|%\|", text), text


@every_notebook
def test_is_committed_with_its_outputs_and_listed(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    check_outputs(notebook)
    assert f"({path.name})" in (FOLDER / "README.md").read_text(encoding="utf-8")


@every_notebook
def test_silences_no_finding(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")
    silenced = re.findall(r"""["']ignore["'](.*)""", code)
    assert all("IProgress" in what or "ArviZ is undergoing" in what for what in silenced), silenced


@pytest.mark.parametrize(("path", "following"), list(itertools.pairwise(NOTEBOOKS)), ids=lambda path: path.stem[:2])
def test_ends_by_pointing_to_the_next(path, following):
    assert f"({following.name})" in nbformat.read(path, as_version=4).cells[-1].source


@every_notebook
def test_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's own back end puts figures in the outputs
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
    check_outputs(notebook)
