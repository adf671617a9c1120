import contextlib
import io

import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import RepeatedKFold, cross_val_score

from pyro_shuffle import demo


@pytest.fixture(scope="module")
def run(tmp_path_factory, device):
    """The folder in which the demo ran with its default figure path, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        demo.main(["--device", str(device)])
    return folder, printed.getvalue()


def printed_error(text, name):
    (line,) = (line for line in text.splitlines() if line.startswith(name))
    return float(line.removeprefix(name).split()[0])


def test_the_shuffled_fit_recovers_most_of_what_shuffling_costs(run):
    ignored, shuffled, paired = (printed_error(run[1], n) for n in (demo.IGNORED, demo.SHUFFLED, demo.PAIRED))
    assert ignored > 1.2 * paired
    assert abs(shuffled - paired) < (ignored - paired) / 4


def test_the_paired_error_is_that_of_ordinary_cross_validation(run):
    folds = RepeatedKFold(n_splits=demo.FOLDS, n_repeats=20, random_state=0)
    scores = cross_val_score(
        LinearRegression(), *load_diabetes(return_X_y=True), cv=folds, scoring="neg_root_mean_squared_error"
    )
    repeats = -scores.reshape(20, -1).mean(1)
    assert printed_error(run[1], demo.PAIRED) == pytest.approx(repeats.mean(), abs=4 * repeats.std())


def test_the_figure_is_saved_in_the_current_folder(run):
    folder, text = run
    assert [path.name for path in folder.iterdir()] == ["demo.png"]
    assert imread(folder / "demo.png")[..., :3].std() > 0
    assert "demo.png" in text


def test_out_makes_its_folder(tmp_path, monkeypatch):
    y = np.arange(10.0)
    comparison = demo.Comparison(y, y.astype(int) % 2, dict.fromkeys(demo._COLOURS, y))
    monkeypatch.setattr(demo, "compare", lambda *arguments: comparison)
    demo.main(["--out", str(tmp_path / "new" / "folder")])
    assert (tmp_path / "new" / "folder" / "demo.png").is_file()


def test_an_unknown_device_is_a_usage_error(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--out", str(tmp_path), "--device", "abacus"])
    assert "abacus" in capsys.readouterr().err


def test_a_file_in_place_of_the_folder_is_a_usage_error(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--out", str(tmp_path / "taken")])
    assert "taken" in capsys.readouterr().err
