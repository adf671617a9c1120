import contextlib
import io
from unittest.mock import Mock

import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import RepeatedKFold, cross_val_score

import pyro_shuffle as ps
from pyro_shuffle import demo
from pyro_shuffle.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory, device):
    """The folder in which the demo ran with its default paths and short chains, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(demo, "METHOD", ps.MCMC(draws=30, warmup=60, chains=2, thin=1))
        assert main(["demo", "--device", str(device)]) == 0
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
    assert {path.name for path in folder.iterdir()} == {"demo.png", "demo-shuffled.html", "demo-ncfr.html"}
    assert imread(folder / "demo.png")[..., :3].std() > 0
    assert "demo.png" in text


def test_each_model_gets_a_report(run):
    folder, text = run
    shuffled, factors = ((folder / f"demo-{name}.html").read_text("utf-8") for name in ("shuffled", "ncfr"))
    assert "coef[bmi]" in shuffled and "of 442 rows can be re-identified" in shuffled
    assert "coef[input 0, output 0]" in factors and "ps.plots.factor_mask" in factors
    assert "demo-shuffled.html" in text and "demo-ncfr.html" in text


def test_ncfr_finds_the_simulated_factors(run):
    assert f"Factors found: {demo.FACTORS}." in run[1]


def test_out_makes_its_folder(tmp_path, monkeypatch):
    y = np.arange(10.0)
    comparison = demo.Comparison(y, y.astype(int) % 2, dict.fromkeys(demo._COLOURS, y))
    monkeypatch.setattr(demo, "compare", lambda *arguments: comparison)
    result = Mock(**{"loadings.return_value.usage": []})
    monkeypatch.setattr(demo, "posterior", lambda *arguments: result)
    folder = tmp_path / "new" / "folder"
    main(["demo", "--out", str(folder)])
    assert (folder / "demo.png").is_file()
    assert [call.args[0].parent for call in result.report.call_args_list] == [folder, folder]


def test_an_unknown_device_is_a_usage_error(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--device", "abacus"]) == 2
    assert "abacus" in capsys.readouterr().err


def test_a_file_in_place_of_the_folder_is_a_usage_error(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["demo", "--out", str(tmp_path / "taken")]) == 2
    assert "taken" in capsys.readouterr().err
