"""The pyro-shuffle command."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_shuffle as ps
from pyro_shuffle.cli import arguments, main, output
from pyro_shuffle.models.likelihoods import BUILT_IN
from pyro_shuffle.presentation import report
from pyro_shuffle.tables import limits

pytestmark = pytest.mark.filterwarnings("default::pyro_shuffle.FitWarning")

FIT = "fit people.csv answers.csv --by site --target income --out out --seed 0"
SHORT = "--draws 40 --warmup 40 --chains 2"
FILES = ["fit.nc", "matches.csv", "report.html", "summary.csv"]


def tables(rows=90):
    rng = np.random.default_rng(0)
    sites = np.repeat([f"{('Zürich', 'Genève', '=Cœur')[site % 3]} {site}" for site in range(rows // 3)], 3)
    people = pd.DataFrame(
        {"site": sites, "âge": rng.normal(40, 10, rows).round(3), "région": rng.choice(["Est", "Süd"], rows)}
    )
    income = 5 - 0.5 * people["âge"] + 4 * (people["région"] == "Süd") + rng.normal(0, 0.3, rows)
    return people, pd.DataFrame({"site": sites, "income": income.round(2)}).sample(frac=1, random_state=0)


def save(**style):
    for name, frame in zip(("people.csv", "answers.csv"), tables(), strict=True):
        frame.to_csv(name, index=False, **style)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save()


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the pictures takes longer than these fits."""
    monkeypatch.setattr(report, "write", lambda _, path, *options: path.touch())


def run(line):
    try:
        return main(line.split())
    except SystemExit as stop:
        return stop.code


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_two_files_go_through_fit_and_predict(capsys, device):
    assert run(f"{FIT} {SHORT} --device {device}") == 0
    printed = capsys.readouterr()
    assert sorted(contents()) == FILES and "coef[région=Süd]" in Path("out/report.html").read_text("utf-8")
    assert "the data: fit.nc, matches.csv. These hold none: summary.csv, report.html." in printed.out
    assert "Cœur" not in Path("out/report.html").read_text("utf-8")
    assert printed.err == "" and "Full overlap is assumed" in printed.out
    assert printed.out.splitlines()[-1].startswith("[ess]") and "--draws" in printed.out.splitlines()[-1]
    assert "Raise --draws" in Path("out/report.html").read_text("utf-8")
    summary = pd.read_csv("out/summary.csv", index_col=0)
    for name, truth in {"coef[âge]": -0.5, "coef[région=Süd]": 4}.items():
        assert abs(summary.loc[name, "mean"] - truth) < 4 * summary.loc[name, "sd"] < 0.2 * abs(truth)
    best = pd.read_csv("out/matches.csv").drop_duplicates("output")
    assert (best["input"].to_numpy() == tables()[1].index[best["output"]]).mean() > 0.85
    assert best["group"].str.startswith("'=Cœur").sum() == 30

    assert run("predict out/fit.nc people.csv --out new/p.csv --keep région") == 0
    found = pd.read_csv("new/p.csv")
    assert list(found) == ["région", "income", "income_lower", "income_upper"]
    np.testing.assert_allclose(found["income"], ps.load("out/fit.nc").predict("people.csv"))
    truth = tables()[1]["income"].sort_index()
    assert 0.75 < truth.between(found["income_lower"], found["income_upper"]).mean() < 1


def test_a_report_with_rows_is_named_among_the_files_to_guard(monkeypatch, capsys):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)
    assert run(f"{FIT} {SHORT} --report-rows") == 0
    assert "the data: fit.nc, matches.csv, report.html. These hold none: summary.csv." in capsys.readouterr().out
    assert "ps.plots.matches" in Path("out/report.html").read_text("utf-8")


def test_german_and_french_spreadsheets_give_the_same_results(no_report, capsys):
    found = []
    european = {"sep": ";", "decimal": ",", "lineterminator": "\r\n"}
    for style in ({}, european | {"encoding": "cp1252"}, european | {"encoding": "utf-8-sig"}):
        save(**style)
        assert run(f"{FIT} --method em") == 0
        assert ("--encoding" in capsys.readouterr().err) == (style.get("encoding") == "cp1252")
        assert run("predict out people.csv") == 0
        found.append((contents()["summary.csv"], contents()["matches.csv"], capsys.readouterr().out))
    assert found[0] == found[1] == found[2] and found[0][2].startswith("income,income_lower,income_upper\n-")


def test_a_linked_file_with_an_offset_and_a_known_rate(no_report, capsys):
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=200), rng.normal(2, 0.5, 200)
    table = pd.DataFrame({"who": [f"p{row}" for row in range(200)], "x": x, "t": years, "sure": x > 1})
    table.assign(n=rng.poisson(np.exp(0.5 * x + years))).to_excel("links.xlsx", index=False)
    flags = "--certain sure --mismatch-rate 0.02 --offset t --likelihood poisson --row-labels who --method em"
    assert run(f"fit links.xlsx --linked --target n --out out {flags}") == 0
    summary = pd.read_csv("out/summary.csv", index_col=0)["mean"]
    assert summary["coef[x]"] == pytest.approx(0.5, abs=0.1) and summary["intercept"] == pytest.approx(0, abs=0.1)
    assert pd.read_csv("out/matches.csv")["output"][0] == "p0"
    assert run("predict out links.xlsx --out p.csv") == 0
    np.testing.assert_allclose(pd.read_csv("p.csv")["n"], np.exp(summary["intercept"] + summary["coef[x]"] * x + years))
    assert "uncertain links are wrong" in capsys.readouterr().out


def test_a_second_run_resumes_from_the_checkpoint(no_report, capsys):
    line = f"{FIT.removesuffix('--seed 0')} {SHORT} --checkpoint out/run.checkpoint"
    assert run(line) == 0
    before = contents()["summary.csv"]
    assert run(line) == 0 and contents()["summary.csv"] == before
    assert run(f"{line} --features âge") == 2 and "Repeat that command" in capsys.readouterr().err


def test_ncfr_takes_one_target(no_report):
    flags = "--model ncfr --factors 1 --draws 5 --warmup 5 --chains 1"
    assert run(f"fit people.csv answers.csv --paired --features âge --target income --out out {flags}") == 0
    assert ps.load("out/fit.nc").posterior["coef"].shape == (1, 5, 1, 1)


def test_two_files_give_a_table_and_a_figure(no_report, capsys):
    people, answers = tables(240)
    people = people.assign(w=1 + np.arange(240) % 3, note="=1+1", zip="007")
    people.to_csv("people.csv", index=False)
    answers = answers.assign(owns=np.where(answers["income"] + 5 * np.sin(np.arange(240)) > -13, "yes", "no"))
    answers.rename(columns={"site": "place"}).to_csv("answers.csv", index=False)
    data = "people.csv answers.csv --by site=place --formula owns~log(âge)+région --reference région=Süd"
    wanted = "--prior coef[région=Est]=Normal(-1,0.01) --exponentiate --effects --prob 0.8 --linked-tables 2"
    assert run(f"fit {data} {wanted} --all-columns --linking joint {SHORT} --seed 0 --out out") == 0
    assert "The likelihood is bernoulli" in capsys.readouterr().out
    result = ps.load("out/fit.nc")
    ends = ["mean", "sd", "lower", "upper"]
    ratios = pd.read_csv("out/ratios.csv", index_col=0)
    pd.testing.assert_frame_equal(ratios[ends], result.summary(0.8, exponentiate=True)[ends])
    assert ratios["median"]["coef[région=Est]"] == pytest.approx(np.exp(-1), rel=0.03)
    effects = pd.read_csv("out/effects.csv", index_col=0)
    pd.testing.assert_frame_equal(effects[ends], result.effects(0.8))
    assert list(effects["contrast"]) == ["slope", "Est against Süd"]
    assert contents()["effects.png"].startswith(b"\x89PNG") and contents()["effects.pdf"].startswith(b"%PDF")
    linked = pd.read_csv("out/linked_tables.csv", dtype=str)
    assert list(linked["linked_table"]) == ["1"] * 240 + ["2"] * 240
    assert list(linked["owns"][240:]) == list(result.linked_tables(2)[1]["owns"])
    assert set(result.linked_tables(1)[0]["note"]) == {"=1+1"}
    assert set(linked["note"]) == {"'=1+1"} and set(linked["zip"]) == {"007"}

    people[["région", "âge"]][:3].to_csv("new.csv", index=False)
    assert run("predict out new.csv --draws 7 --mean --out draws.csv") == 0
    np.testing.assert_allclose(
        pd.read_csv("draws.csv")["owns"], result.predict_draws(people[:3], 7, noise=False).ravel()
    )


FAMILIES = {
    "--target sick --features x --weights w": ("bernoulli", ["sick"]),
    "--formula grade~x --levels low mid high": ("ordinal", ["grade=low", "grade=mid", "grade=high"]),
    "--formula grade~x --likelihood categorical --reference grade=mid": (
        "categorical",
        ["grade=mid", "grade=high", "grade=low"],
    ),
    "--formula hits~x --trials tries": ("binomial", ["hits"]),
    "--target hits tries --features x --likelihood binomial": ("binomial", ["hits"]),
    "--formula Surv(time,sick)~x --likelihood cox": ("cox", ["time", "sick"]),
    "--target sick --features x --likelihood normal": ("normal", ["sick"]),
}


@pytest.mark.parametrize("flags", FAMILIES)
def test_each_kind_of_target_is_fitted_and_predicted(no_report, flags):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=80), "tries": rng.integers(2, 9, 80), "w": rng.uniform(1, 2, 80)})
    table["sick"] = 1 * (table["x"] + rng.logistic(size=80) > 0)
    table["grade"] = np.array(["low", "mid", "high"])[np.digitize(table["x"] + rng.logistic(size=80), [-1, 1])]
    table.assign(hits=rng.binomial(table["tries"], 0.4), time=rng.exponential(size=80)).to_csv("all.csv", index=False)
    assert run(f"fit all.csv --paired {flags} --draws 20 --warmup 20 --chains 1 --out out") == 0
    likelihood, names = FAMILIES[flags]
    result = ps.load("out/fit.nc")
    assert result.fit.target.program.likelihood.name == likelihood
    assert run("predict out all.csv --mean --out p.csv") == 0
    found = pd.read_csv("p.csv")
    assert list(found) == [f"{name}{end}" for name in names for end in ("", "_lower", "_upper")]
    expected = result.predict_categories("all.csv") if "grade" in flags else result.predict("all.csv")
    np.testing.assert_allclose(found[names], np.reshape(expected, (80, -1))[:, : len(names)])
    assert run("predict out all.csv --draws 2 --out p.csv") == 0
    assert "grade" not in flags or set(pd.read_csv("p.csv")["grade"]) == {"low", "mid", "high"}


def test_ncfr_takes_a_likelihood_for_each_target(no_report, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=40), "kg": rng.normal(size=40), "visits": rng.poisson(3, 40)})
    table.assign(old=rng.choice(["no", "yes"], 40)).to_csv("all.csv", index=False)
    command = "fit all.csv --paired --target kg visits old --model ncfr --draws 5 --warmup 5 --chains 1 --out out"
    assert run(f"{command} --column-likelihood visit=poisson") == 2
    assert "--column-likelihood names 'visit'" in capsys.readouterr().err
    assert run(f"{command} --likelihood gamma") == 2
    assert "NCFR does not take" in capsys.readouterr().err
    assert run(f"{command} --column-likelihood Visits=poisson --loadings sparse") == 0
    assert "The likelihood of 'old' is bernoulli" in capsys.readouterr().out
    model = ps.load("out/fit.nc").fit.target.program
    assert model.likelihood == {"kg": "normal", "visits": "poisson", "old": "bernoulli"} and model.loadings == "sparse"
    assert run("predict out all.csv --out p.csv") == 0
    assert pd.read_csv("p.csv")["old"].between(0, 1).all()
    assert run("predict out all.csv --draws 3 --out p.csv") == 0
    assert set(pd.read_csv("p.csv")["old"]) == {"no", "yes"}


def test_ncfr_takes_ratings_in_words_beside_other_targets(no_report, capsys):
    table = pd.DataFrame({"x": np.cos(np.arange(12)), "kg": np.sin(np.arange(12)), "old": ["no", "yes"] * 6})
    table = table.assign(pain=["mild", "none", "severe", "bad"] * 3, sleep=["severe", "none", "mild"] * 4)
    table.to_csv("all.csv", index=False)
    command = "fit all.csv --paired --target kg pain old sleep --model ncfr --draws 5 --warmup 5 --chains 1 --out out"
    assert run(f"{command} --levels none mild bad severe wrose") == 2
    assert "names 'wrose', but none of the targets" in capsys.readouterr().err
    assert run(f"{command} --levels none mild severe") == 2
    assert "each category of 'pain' once" in capsys.readouterr().err
    assert run(f"{command} --levels none mild bad severe") == 0
    fit = ps.load("out/fit.nc").fit
    assert fit.target.program.likelihood == {"kg": "normal", "pain": "ordinal", "old": "bernoulli", "sleep": "ordinal"}
    assert fit.rows.y[:3, [1, 3]].T.tolist() == [[1, 0, 3], [2, 0, 1]]


def test_a_table_that_fails_costs_the_status_and_not_the_fit(no_report, monkeypatch, capsys):
    monkeypatch.setattr(ps.Result, "linked_tables", lambda *_: 1 / 0)
    assert run(f"{FIT} --method em --linked-tables 2") == 1
    assert "linked_tables.csv could not be made" in capsys.readouterr().err and sorted(contents()) == FILES


BAD = {
    "empty file": (FIT.replace("people", "empty"), "empty.csv is empty"),
    "missing file": (FIT.replace("people", "absent"), "absent.csv cannot be read"),
    "no key in common": (FIT.replace("answers", "other"), "no key in common"),
    "text target": ("fit people.csv --by site --target région --likelihood normal --out out", "--likelihood bernoulli"),
    "no target": ("fit people.csv answers.csv --out out", "Say what to explain"),
    "target and formula": (f"{FIT} --formula income~âge", "--target applies only without --formula"),
    "0/1 beside a number": ("fit people.csv --paired --target âge région --features site --out out", "is 0 or 1"),
    "no ratios": (f"{FIT} --exponentiate", "pass --effects"),
    "unknown effect": (f"{FIT} --effects height", "'height' has no effect"),
    "level": (f"{FIT} --prob 95", "between 0 and 1"),
    "baseline": (f"{FIT} --reference région=Nord", "Nord"),
    "code as a prior": (f"{FIT} --prior coef=__import__('os').mkdir('out')", "give a number, or one of Normal("),
    "impossible prior": (f"{FIT} --prior coef=Normal(0,-1)", "not possible for Normal(loc, scale)"),
    "unknown site": (f"{FIT} --prior sigam=1", "--prior names 'sigam'"),
    "mistyped": (FIT.replace("income", "incone"), "Did you mean 'income'?"),
    "footnote": (FIT.replace("answers", "noted"), "pass --skip-footer 0 --skip-footer 1."),
    "support": (f"{FIT} --likelihood poisson", "impossible value"),
    "device": (f"{FIT} --device cuda:99", "--device cuda:99 is not available"),
    "unknown choice": (f"{FIT} --model forest", "invalid choice"),
    "idle flag": (f"{FIT} --method em --draws 9", "--draws applies to other methods than em"),
    "two linked files": (f"{FIT} --linked", "takes one file"),
    "rate": (f"{FIT} --mismatch-rate 5", "between 0 and 1"),
    "chains": (f"{FIT} --chains 0", "chains"),
    "out is a file": (f"{FIT} --out people.csv/out", "is a file"),
    "no fit": ("predict absent.nc people.csv", "absent.nc"),
    "not a fit": ("predict people.csv people.csv", "people.csv"),
    "overwriting": ("predict fit.nc people.csv --out people.csv", "being read"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_status_2_and_one_message(case, capsys):
    Path("empty.csv").touch()
    Path("other.csv").write_text("site,income\nOslo,1\n")
    Path("noted.csv").write_text("site,income\nOslo,1\nOslo,2\nSource: a survey\n")
    line, message = BAD[case]
    assert run(line) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("pyro-shuffle: error: ") and message in error
    assert not Path("out").exists()


def test_an_input_past_the_limit_gets_status_2(monkeypatch, capsys):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 100)
    assert run(FIT) == 2 and "above the limit" in capsys.readouterr().err


def test_a_failed_run_leaves_the_earlier_folder_whole(no_report, monkeypatch):
    assert run(f"{FIT} --method em") == 0
    before = contents()

    def full(*_):
        raise OSError(28, "No space left on device")

    replace = Path.replace
    for owner, name, failure in (
        (Path, "replace", lambda old, new: full() if old.name == "matches.csv" else replace(old, new)),
        (report, "write", full),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failure)
            assert run(f"{FIT} --method em --features âge") == 2
        assert contents() == before


def test_text_cannot_run_as_a_formula_and_numbers_stay_numbers():
    text = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", "a;=A1", "-7", "a-b", None, ("=a", 1)]
    output.write_csv(pd.DataFrame({"=name": text, "value": -1e-9}), file := io.BytesIO())
    header, *rows = csv.reader(io.StringIO(file.getvalue().decode()))
    assert header == ["'=name", "value"] and {row[1] for row in rows} == {"-1e-09"}
    expected = ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' =A1", "a;'=A1", "-7", "a-b", "", "'=a / 1"]
    assert [row[0] for row in rows] == expected


@pytest.mark.parametrize("flags", ["--version", "fit --help"])
def test_help_imports_nothing_heavy(flags):
    command = [sys.executable, "-X", "importtime", "-m", "pyro_shuffle", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(ps.__file__).parent.parent)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "pyro-shuffle" in done.stdout and "argparse" in imported and not imported & {"torch", "pandas", "numpy"}


def test_the_process_exits_with_the_status_after_every_handler_and_all_its_output():
    code = """
import atexit, pyro_shuffle.__main__ as process
def command(load):
    atexit.register(print, "handled", end="")
    print("written", end=" ")
    return 2
process.cli.main = command
process.run()
"""
    command = [sys.executable, "-E", "-c", code]  # with buffered output, whatever the environment asks for
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(ps.__file__).parent.parent)
    assert (done.returncode, done.stdout, done.stderr) == (2, "written handled", "")


def test_the_flags_know_every_likelihood():
    assert list(arguments.LIKELIHOODS) == list(BUILT_IN)
