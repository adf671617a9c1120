"""Files as people save them give the result of a clean one, or a message with the way out."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_shuffle as ps
from pyro_shuffle.cli import arguments
from pyro_shuffle.data.records import input_view
from pyro_shuffle.tables import limits

pytestmark = pytest.mark.filterwarnings("error::pyro_shuffle.DataWarning")

CLEAN = "site,age,2000\nZürich,31.5,1200.25\nGenève,-4,\nZürich,0.125,7\nGenève,54,8.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame({"site": ["Zürich", "Genève"] * 2, "age": [31.5, -4, 0.125, 54], 2000: [1200.25, None, 7, 8.5]})


def lines(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


def written(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def build(path, **options):
    return ps.Data.from_tables(path, by="site", target="2000", **options)


def check(data):
    assert list(data.rows.names.x.columns) == ["age"] and data.x[:, 0].tolist() == FRAME["age"].tolist()
    np.testing.assert_array_equal(data.y, FRAME[2000])
    assert data.rows.names.groups[data.groups.numpy()].tolist() == FRAME["site"].tolist()


SAME = {
    "clean": CLEAN,
    "German": GERMAN,
    "German thousands": GERMAN.replace("1200", "1.200"),
    "French thousands": GERMAN.replace("1200", "1\u202f200"),
    "English thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "BOM": "\ufeff" + CLEAN,
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "title": "Survey of 2000\n\n" + CLEAN,
    "title as a spreadsheet saves it": "Survey,,\n,,\n" + CLEAN,
    "empty rows": ",,\n" + CLEAN.replace("7\n", "7\n,,\n\n  \n") + ",,\n",
    "empty columns": lines(lambda _, line: f",{line},"),
    "NA": CLEAN.replace(",\n", ",NA\n"),
    "?": CLEAN.replace(",\n", ",?\n"),
    "a spreadsheet's error": CLEAN.replace(",\n", ",#DIV/0!\n"),
    "title with a number": "Year,2021,\nWave,3,\n" + CLEAN,
    "the header again": CLEAN.replace("7\n", "7\n\ufeffsite,age,2000\n"),
    "spaces": CLEAN.replace(",", " , "),
    "minus sign": CLEAN.replace("-", "−"),
    "capitals": CLEAN.replace("site", "Site"),
    "row names": lines(lambda number, line: f'"{number or ""}",{line}'),
}


@pytest.mark.parametrize("case", SAME)
def test_the_same_as_a_clean_file(case, tmp_path):
    check(build(written(tmp_path, SAME[case])))


MENDED = {
    "write.table": (lines(lambda n, line: f"r{n},{line}" if n else line), "row_names=True", {"row_names": True}),
    "a word for missing": (CLEAN.replace(",\n", ",refused\n"), "'refused'.*row 2.*'2000'", {"na_values": "refused"}),
    "a footnote": (CLEAN + "\nSource: a survey\n", "Line 7 .*skip_footer=1", {"skip_footer": 1}),
    "single spaces": (CLEAN.replace(",\n", ",NA\n").replace(",", " "), "sep=' '", {"sep": " "}),
    "unknown encoding": (CLEAN.encode("utf-32-be"), "encoding=", {"encoding": "utf-32-be"}),
}


@pytest.mark.parametrize("case", MENDED)
def test_the_message_names_the_option_that_mends_it(case, tmp_path):
    content, message, options = MENDED[case]
    path = written(tmp_path, content)
    with pytest.raises(ps.DataError, match=message):
        build(path)
    check(build(path, **options))


@pytest.mark.parametrize(
    "text", ["a;b\n1.100;1\n1,5;2\n", "a;b\n1.100;1,5\n950;2\n", "a;b\n1.100;1\n950;2\n", 'a,b\n"1,100",1.5\n950,2\n']
)
def test_an_ambiguous_mark_is_never_guessed(text, tmp_path):
    path, mark = written(tmp_path, text), "," if ";" in text else "."
    with pytest.raises(ps.DataError, match=r"'1.100'.*row 1.*decimal=','"):
        ps.Data.from_tables(path, target="b", paired=True)
    assert ps.read_table(path, decimal=mark)["a"][0] == 1100


@pytest.mark.parametrize("text", ["a,b\n1.100,1\n950,2\n", "a;b\n1,100;1,5\n950;2\n", "a;b\n1,100;1\n0,950;2\n"])
def test_three_decimals_are_read_where_the_file_leaves_no_doubt(text, tmp_path):
    assert ps.read_table(written(tmp_path, text))["a"][0] == 1.1


def test_a_windows_encoding_is_read_and_said_to_be(tmp_path):
    with pytest.warns(ps.DataWarning, match=r"cp1252, which gives 'Zürich'.*encoding="):
        check(build(written(tmp_path, GERMAN.encode("cp1252"))))
    check(build(written(tmp_path, CLEAN.encode("mac_roman")), encoding="mac_roman"))


@pytest.mark.parametrize("word", ["°C", "€", "Ü", "ÄÖÜ", "L’Haÿ"])
def test_short_cells_do_not_mislead_the_decoder(word, tmp_path):
    text = "site;y\n" + f"{word};0.512\n" * 30
    assert set(ps.read_table(written(tmp_path, text))["site"]) == {word}
    with pytest.warns(ps.DataWarning, match="cp1252"):
        assert set(ps.read_table(written(tmp_path, text.encode("cp1252")))["site"]) == {word}


def test_workbooks(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.XLSX", engine="openpyxl") as book:
        FRAME.to_excel(book, sheet_name="all", index=False, startrow=2, startcol=1)
        FRAME[["site", 2000]].to_excel(book, sheet_name="answers", index=False)
        pd.DataFrame({"zip": ["02020", "12345"]}).to_excel(book, sheet_name="codes", index=False)
    with pytest.warns(ps.DataWarning, match="The first was read"):
        check(build(path))
    check(build(path, outputs=path, features="age", sheet=("all", "answers")))
    assert ps.read_table(path, sheet=2)["zip"].tolist() == ["02020", "12345"]
    with pytest.raises(ps.DataError, match=r"no sheet 'other'.*'answers'"):
        build(path, sheet="other")


def test_the_named_columns_choose_among_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"About": ["A survey"]}).to_excel(book, sheet_name="notes", index=False)
        FRAME[["site", "age"]].to_excel(book, sheet_name="people", index=False)
        FRAME[["site", 2000]].to_excel(book, sheet_name="answers", index=False)
    check(build(path, outputs=path, features="age"))
    check(build(path, outputs=path, sheet=("1", None)))


def test_an_option_meant_for_one_file_takes_nothing_from_the_other(tmp_path):
    people = written(tmp_path, CLEAN + "Source: a survey\n", "people.csv")
    answers = written(tmp_path, CLEAN, "answers.csv")
    with pytest.raises(ps.DataError, match=r"skip_footer=\(1, 0\)") as stop:
        build(people, outputs=answers, features="age")
    assert "--skip-footer 1 --skip-footer 0" in arguments.in_flags(str(stop.value))
    with pytest.raises(ps.DataError, match="for each table"):
        build(people, outputs=answers, features="age", skip_footer=1)
    check(build(people, outputs=answers, features="age", skip_footer=(1, 0)))
    written(tmp_path, MENDED["write.table"][0], "people.csv")
    check(build(people, outputs=answers, features="age", row_names=True))
    written(tmp_path, CLEAN.encode("mac_roman"), "people.csv")
    answers = written(tmp_path, CLEAN + "Bath,1,1\n", "answers.csv")
    people.write_bytes(people.read_bytes() + b"Bath,1,1\n")
    with pytest.raises(ps.DataError, match=r"answers\.csv may have been read in the wrong encoding"):
        build(people, outputs=answers, features="age", encoding="mac_roman")


def test_every_option_that_a_message_names_is_a_flag(capsys):
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(limits.__file__).parent.glob("*.py"))
    options = set(re.findall(r"(?:[Pp]ass|with|out of|for|and) (\w+)=", sources))
    with pytest.raises(SystemExit):
        arguments.parse(["fit", "--help"])
    flags = re.findall(r"--[\w-]+", capsys.readouterr().out)
    assert len(options) > 15
    assert [name for name in options if arguments.in_flags(f"{name}=True").split()[0] not in flags] == []


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:cpu,memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_memory_of_a_container_is_the_limit(group, file, tmp_path):
    for name, text in {"proc/self/cgroup": group, f"sys/fs/cgroup/{file}": "5000000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert limits.memory(tmp_path) == 5_000_000
    (tmp_path / f"sys/fs/cgroup/{file}").write_text("max\n")
    assert limits.memory(tmp_path) > 5_000_000


def test_parquet_keeps_its_index(tmp_path):
    FRAME.rename(columns=str).set_axis(list("wxyz")).to_parquet(tmp_path / "table.parquet")
    check(data := build(str(tmp_path / "table.parquet")))
    assert list(data.rows.names.x.rows) == list("wxyz")


def test_rows_of_a_file_go_by_their_names_or_by_position(tmp_path):
    assert list(build(written(tmp_path, SAME["row names"])).rows.names.y.rows) == [1, 2, 3, 4]
    assert list(build(written(tmp_path, SAME["empty rows"])).rows.names.y.rows) == [0, 1, 2, 3]


def test_numbers_keep_every_digit(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)) * [1, 1e-9], columns=["25400", "29600"])
    frame["long"] = [str(2**60 + row) for row in range(50)]
    frame.to_csv(tmp_path / "table.csv", index=False)
    assert ps.read_table(tmp_path / "table.csv").to_dict("list") == frame.to_dict("list")


def test_new_rows_take_the_codes_for_missing_but_no_other_option(tmp_path):
    data = build(written(tmp_path, "Survey;;\n" + GERMAN), skip_rows=1, decimal=",", na_values=-200)
    assert input_view(data.rows, written(tmp_path, CLEAN), None).x.tolist() == data.x.tolist()
    with pytest.raises(ps.DataError, match=r"missing value \('-200.0'\) at row 2"):
        input_view(data.rows, written(tmp_path, CLEAN.replace("-4", "-200.0")), None)
    from_arrays = ps.Data.paired(np.eye(2), np.ones(2))
    assert input_view(from_arrays.rows, written(tmp_path, "a,b\n1,2\n"), None).x.tolist() == [[1, 2]]


REFUSED = {
    "empty.csv": ("", "is empty"),
    "blank.csv": ("\n \n", "is empty"),
    "header.csv": ("site,age,2000\n", "only the line 'site'"),
    "ragged.csv": (CLEAN + "Source: a survey\n", "Line 6 has 1 cell, but the names on line 1 have 3"),
    "joined.csv": ("site,2000,sex\na,1,f\nsite,2000,sex\nb,2,m\n", "repeats its header on line 3"),
    "twice.csv": (lines(lambda n, line: f"{line},{n or 'age'}"), "2 columns named 'age'"),
    "slump.arff": ("@relation slump\n", "cannot be read as ARFF"),
    "bytes.csv": (bytes(range(256)) * 8, "not text"),
    "text.xlsx": (CLEAN, "cannot be read as a workbook"),
    "text.parquet": (CLEAN, "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_named(name, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(ps.DataError, match=f"{name}.*{message}"):
        build(written(tmp_path, content, name))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with pytest.raises(ps.DataError, match=r"limit of 500 MB.*Parquet"):
        build(tmp_path / "large.csv")


def test_a_nul_character_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "people.csv").write_bytes(b"site,age\nBath,31\nBa\0th,42\n")
    with pytest.raises(ps.DataError, match="NUL character in line 3"):
        ps.read_table(path)


def test_decimal_commas_in_one_file_put_the_points_of_a_related_one_in_doubt(tmp_path):
    def file(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    answers = file("answers.csv", "site;y\n" + "".join(f"{i};{i},{i * i % 7}\n" for i in range(12)))
    rents = "site\trent\n" + "".join(f"{i}\t1.{i + 10}0\n" for i in range(12))
    with pytest.raises(ps.DataError, match="decimals or thousands"):
        ps.Data.from_tables(file("rents.tsv", rents), answers, "site", "y")
    data = ps.Data.from_tables(tmp_path / "rents.tsv", answers, "site", "y", ["rent"], decimal=",")
    result = ps.load(ps.fit(ps.ShuffledRegression(), data, ps.EM(), 0, progress=False).save(tmp_path / "fit.nc"))
    with pytest.raises(ps.DataError, match="decimals or thousands"):
        result.predict(file("new.csv", "rent\n950\n1.200\n"))
    assert result.predict(file("new.csv", "site;rent\n1;1,832\n")) == result.predict(np.array([[1.832]]))


def test_one_column_of_decimal_commas_asks_for_its_separator(tmp_path):
    (path := tmp_path / "rents.csv").write_text("rent\n950,5\n1200,25\n")
    with pytest.raises(ps.DataError, match="pass sep=';'"):
        ps.read_table(path)
    assert ps.read_table(path, sep=";")["rent"].tolist() == [950.5, 1200.25]
