"""Tables written by pandas in any ordinary dialect, and by the libraries for other formats, read back equal."""

import csv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyreadstat
import pytest
import rdata
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_shuffle as ps

AWKWARD = ["'s-Hertogenbosch", "Cirie'", 'a 5" disk', '"quoted"', "Doe, Jo", "a;b", "a|b", "a\tb", "#1 fan", "Zürich"]
AWKWARD += ["two\nlines", "back\\slash", "a  b", "=A1"]
CELLS = {
    "whole": st.integers(-(10**9), 10**9),
    "real": st.floats(-1e6, 1e6, allow_subnormal=False) | st.just(np.nan),
    "text": st.sampled_from(AWKWARD) | st.text("bcxyzé ,;'\"", max_size=8).map(lambda text: f"q{text}q"),
}


@st.composite
def frames(draw):
    """A column of numbers that fixes the decimal mark and is never missing, then columns of any kind."""
    rows = draw(st.integers(2, 12))
    columns = {"first": np.arange(rows) + 0.5}
    for place, kind in enumerate(draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=4))):
        name = draw(st.sampled_from(["x", "weight (kg)", "a, b", "größe", "it's"]))
        columns[f"{name} {place}"] = draw(st.lists(CELLS[kind], min_size=rows, max_size=rows))
    return pd.DataFrame(columns)


DIALECTS = st.fixed_dictionaries(
    {
        "sep": st.sampled_from(",;\t|"),
        "decimal": st.sampled_from(".,"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "na_rep": st.sampled_from(["", "NA", "NaN"]),
        "index": st.booleans(),
    }
)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")  # of cp1252, and of numbers that look like codes
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(frames(), DIALECTS)
def test_what_pandas_writes_reads_back_equal(tmp_path_factory, frame, dialect):
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    frame.to_csv(path, **dialect)
    pd.testing.assert_frame_equal(ps.read_table(path), frame, check_dtype=False, check_exact=True)


FRAME = pd.DataFrame({"site": pd.Series(["Bath", "York", "Bath"], dtype=object), "kg": [70.5, np.nan, 81.25]})


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("table.csv", FRAME.to_csv(index=False))
        archive.writestr("__MACOSX/._table.csv", "")


WRITERS = {
    **dict.fromkeys(["csv.gz", "csv.bz2", "csv.xz"], lambda path: FRAME.to_csv(path, index=False)),
    "zip": zipped,
    "feather": FRAME.to_feather,
    "dta": lambda path: FRAME.to_stata(path, write_index=False),
    "sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "zsav": lambda path: pyreadstat.write_sav(FRAME, path, compress=True),
    "csv.zst": lambda path: Path(path).write_bytes(pyarrow.compress(FRAME.to_csv(index=False).encode(), "zstd", True)),
    "xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "rds": lambda path: rdata.write_rds(path, FRAME),
    "RData": lambda path: rdata.write_rda(path, {"people": FRAME}),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_other_formats_read_back_equal_and_a_damaged_file_is_named(ending, tmp_path):
    path = tmp_path / f"table.{ending}"
    WRITERS[ending](str(path))
    found = ps.read_table(path)
    assert list(found) == ["site", "kg"] and found["site"].tolist() == FRAME["site"].tolist()
    np.testing.assert_array_equal(found["kg"], FRAME["kg"])
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ps.DataError, match=f"table.{ending} cannot be read"):
        ps.read_table(path)


def test_value_labels_are_categories_and_declared_codes_are_missing(tmp_path):
    path = tmp_path / "survey.sav"
    frame = pd.DataFrame({"sex": [2, 1, 1, 2], "age": [31, 99, 82, 45], "y": [1.5, -1, 2.5, 0.5]})
    labels = {"sex": {1: "male", 2: "female"}, "age": {99: "refused"}}
    pyreadstat.write_sav(frame, str(path), variable_value_labels=labels, missing_ranges={"y": [-1]})
    with pytest.raises(ps.DataError, match="na_values='age=99'"):
        ps.Data.from_tables(path, target="y", paired=True)
    data = ps.Data.from_tables(path, target="y", features="sex", paired=True)
    assert data.categories == {"sex": ["male", "female"]} and data.x[:, 0].tolist() == [1, 0, 0, 1]
    np.testing.assert_array_equal(data.y, [1.5, np.nan, 2.5, 0.5])


def test_a_labelled_key_matches_plain_numbers_as_written(tmp_path):
    path = tmp_path / "people.dta"
    people = pd.DataFrame({"site": [1, 2], "kg": [70.5, 81.25]})
    pyreadstat.write_dta(people, str(path), variable_value_labels={"site": {1: "Bath", 2: "York"}})
    answers = pd.DataFrame({"site": [2, 1], "y": [0.5, 1.5]})
    with pytest.raises(ps.DataError, match="as_written='site'"):
        ps.Data.from_tables(path, answers, "site", "y")
    assert ps.Data.from_tables(path, answers, "site", "y", as_written="site").num_groups == 2
