"""Data's constructors, and its refusals."""

import numpy as np
import pandas as pd
import pytest
import torch
from reference import array, placed
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.data.background import background_log_density

X, Y, GROUPS = np.arange(12.0).reshape(6, 2), np.array([3.0, 1, 4, 1, 5, 9]), list("babcab")


def changed(values, index, value):
    values = np.array(values, dtype=object if isinstance(value, str | None) else float)
    values[index] = value
    return values


def test_rows_keep_their_order_and_groups_are_coded_by_first_appearance():
    data = ps.Data(X, Y, GROUPS, extras={"years": Y + 1, "area": [0, 1, 1, 0, 2, 2]})
    assert data.x.tolist() == X.tolist() and data.y.tolist() == Y.tolist()
    assert data.groups.tolist() == [0, 1, 0, 2, 1, 0]
    assert (len(data), data.num_groups) == (6, 3)
    assert data.extras["years"].tolist() == (Y + 1).tolist()
    assert data.extras["area"].dtype == torch.long
    assert "3 groups of 1 to 3" in repr(data)


@pytest.mark.parametrize(
    "labels",
    [
        [7, -1, 7, 10**12, -1, 7],
        np.array([0.5, 1.5, 0.5, 2.5, 1.5, 0.5]),
        torch.tensor([2, 1, 2, 0, 1, 2]),
        pd.Series(GROUPS, index=range(6, 0, -1)),
        pd.Categorical(GROUPS, categories=list("zabc")),
        pd.DataFrame({"site": GROUPS}),
        pd.to_datetime([2, 1, 2, 0, 1, 2], unit="D"),
        [(label, 1) for label in GROUPS],
        pd.MultiIndex.from_arrays([GROUPS, [1] * 6]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_any_kind_of_label(labels):
    data = ps.Data(X, Y, labels)
    assert data.groups.tolist() == [0, 1, 0, 2, 1, 0] and data.num_groups == 3


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.uint64, np.float16, np.float32, ">f8", object])
def test_any_numeric_array(dtype):
    x, y = (X % 2).astype(dtype), (Y > 2).astype(dtype)
    data = ps.Data.paired(x[::-1], y)
    assert data.x.dtype == data.y.dtype == torch.get_default_dtype()
    assert data.x.tolist() == (X % 2)[::-1].tolist() and data.y.tolist() == (Y > 2).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_float_tensor_keeps_its_precision_and_device(dtype, device):
    data = ps.Data(torch.tensor(X, dtype=dtype, device=device, requires_grad=True), Y, GROUPS, {"t": Y})
    for tensor in (data.x, data.y, data.extras["t"]):
        assert (tensor.dtype, tensor.device, tensor.requires_grad) == (dtype, device, False)


def test_arrays_keep_double_precision(defaults):
    assert ps.Data.paired(1e9 + X / 8, Y).x.tolist() == (1e9 + X / 8).tolist()


def test_frames_of_mixed_and_nullable_columns():
    x = pd.DataFrame({"a": pd.array([1, 2, 3], "Int64"), "b": [True, False, True], "c": [0.5, 1.5, 2.5]})
    data = ps.Data.paired(x, pd.Series([1, None, 3], dtype="Int64"), extras=x[["c"]])
    assert data.x.tolist() == [[1, 1, 0.5], [2, 0, 1.5], [3, 1, 2.5]]
    np.testing.assert_array_equal(data.y, [1, np.nan, 3])
    assert list(data.extras) == ["c"]


def test_a_masked_output_is_missing():
    assert ps.Data.paired(X, np.ma.masked_equal(Y, 1)).y.isnan().tolist() == (Y == 1).tolist()


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_the_data_are_copied(wrap):
    x, y = wrap(X), wrap(Y)
    data = ps.Data.paired(x, y)
    x[0], y[0] = -1, -1
    assert data.x.tolist() == X.tolist() and data.y.tolist() == Y.tolist()


def test_shapes():
    assert ps.Data.paired(Y, Y).x.shape == (6, 1)
    assert ps.Data.paired(np.zeros((6, 1, 3, 3)), X).x.shape == (6, 1, 3, 3)
    assert ps.Data.paired(X, X).y.shape == (6, 2)
    assert ps.Data.paired(X, None).y is None
    assert ps.Data.paired(X[:1], Y[:1]).num_groups == 1


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, np.ndarray.tolist, list])
def test_sets_of_one_size(wrap):
    sets = wrap(Y.reshape(2, 3))
    data = ps.Data.from_sets(wrap(X.reshape(2, 3, 2)), sets, extras={"t": sets})
    assert data.x.tolist() == X.tolist() and data.y.tolist() == data.extras["t"].tolist() == Y.tolist()
    assert data.groups.tolist() == [0, 0, 0, 1, 1, 1]


def test_ragged_sets_are_squared_up_after_the_real_rows():
    data = ps.Data.from_sets([X[:3], X[3:4], [], X[4:], []], [Y[:1], Y[1:4], [], [], Y[4:]])
    assert data.num_groups == 4
    assert data.groups.tolist() == [0, 0, 0, 1, 2, 2, 1, 1, 3, 3]
    assert data.x[:6].tolist() == X.tolist() and data.x.isfinite().all()
    assert data.y[:6].tolist() == Y.tolist() and data.y[6:].isnan().all()


FRAME = pd.DataFrame(X, columns=["age", "dose"], index=list("uvwxyz"))
BAD = {
    "short y": (lambda: ps.Data(X, Y[:5], GROUPS), "y has 5 rows but x has 6"),
    "short groups": (lambda: ps.Data(X, Y, GROUPS[:4]), "groups has 4 rows but x has 6"),
    "short extra": (lambda: ps.Data.paired(X, Y, {"t": Y[:2]}), r"extras\['t'\] has 2 rows"),
    "missing input": (lambda: ps.Data.paired(changed(X, (3, 1), np.nan), Y), "x .*missing.* row 3, column 1"),
    "None input": (lambda: ps.Data.paired(changed(X, (3, 1), None), Y), "x .*missing.* row 3, column 1"),
    "infinite input": (lambda: ps.Data.paired(changed(X, (2, 0), -np.inf), Y), "x .*infinite.* row 2"),
    "labelled cell": (
        lambda: ps.Data.paired(FRAME.replace(5.0, np.nan), Y),
        r"x .*row 2 \(label 'w'\), column 'dose'",
    ),
    "text": (lambda: ps.Data.paired(changed(X, (4, 0), "n/a"), Y), "x has 'n/a' at row 4"),
    "text in a list": (lambda: ps.Data.paired(X, [1, 2, "three", 4, 5, 6]), "y has 'three' at row 2"),
    "dates": (lambda: ps.Data.paired(FRAME.assign(day=pd.Timestamp(0)), Y), "x has dates in column 'day'"),
    "complex": (lambda: ps.Data.paired(X * 1j, Y), "x holds complex"),
    "same name twice": (lambda: ps.Data.paired(FRAME[["age", "age"]], Y), "two columns named 'age'"),
    "ragged rows": (lambda: ps.Data.paired([[1, 2], [3]], [1, 2]), "x has rows of different lengths"),
    "scalar": (lambda: ps.Data.paired(1.0, 2.0), "x is a single value"),
    "no x": (lambda: ps.Data.paired(None, Y), "x must be"),
    "infinite output": (lambda: ps.Data.paired(X, changed(Y, 4, np.inf)), "y .*infinite.* row 4"),
    "no outputs": (lambda: ps.Data.paired(X, Y * np.nan), "y has no observed value"),
    "empty column": (lambda: ps.Data.paired(X, FRAME.assign(dose=np.nan)), "Column 'dose' of y"),
    "3-d y": (lambda: ps.Data.paired(X, np.zeros((6, 2, 2))), "y has shape"),
    "missing extra": (
        lambda: ps.Data.paired(X, Y, {"t": changed(Y, 5, np.nan)}),
        r"extras\['t'\] .*missing.* row 5",
    ),
    "unnamed extra": (lambda: ps.Data.paired(X, Y, Y), "extras must map names"),
    "absent extra": (lambda: ps.Data.paired(X, Y, {"t": Y}).extras["years"], r"extras\['years'\].*\['t'\]"),
    "missing label": (lambda: ps.Data(X, Y, changed(GROUPS, 2, None)), "groups .*missing.* row 2"),
    "no labels": (lambda: ps.Data(X, Y, None), "groups must hold one label"),
    "empty": (lambda: ps.Data(X[:0], Y[:0], []), "x is empty"),
    "empty lists": (lambda: ps.Data.paired([], []), "x is empty"),
    "no sets": (lambda: ps.Data.from_sets([], []), "xs is empty"),
    "set counts": (lambda: ps.Data.from_sets([X, X], [Y]), "xs has 2 sets but ys has 1"),
    "set widths": (lambda: ps.Data.from_sets([X, X[:, :1]], [Y, Y]), r"xs\[1\] has rows of shape"),
    "set columns": (
        lambda: ps.Data.from_sets([FRAME, FRAME.rename(columns={"dose": "mg"})], [Y, Y]),
        r"xs\[1\] has the columns",
    ),
    "missing in a set": (
        lambda: ps.Data.from_sets([X, changed(X, (2, 1), np.nan)], [Y, Y]),
        r"xs\[1\] .*missing.* row 2, column 1",
    ),
    "infinite in a set": (
        lambda: ps.Data.from_sets(X.reshape(2, 3, 2), changed(Y, 5, np.inf).reshape(2, 3)),
        r"ys\[1\] .*infinite.* row 2",
    ),
    "flat sets": (lambda: ps.Data.from_sets([X], Y), "ys must be"),
    "set extras": (lambda: ps.Data.from_sets([X], [Y], {"t": [Y[:2]]}), r"extras\['t'\] differ in size"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(case):
    build, message = BAD[case]
    with pytest.raises(ps.DataError, match=message):
        build()


@pytest.mark.parametrize(
    ("likelihood", "value"),
    [
        ("bernoulli", 2),
        ("bernoulli", 0.5),
        ("poisson", -1),
        ("poisson", 1.5),
        ("negative_binomial", 0.5),
        ("gamma", 0),
    ],
)
def test_an_output_outside_the_support_is_named(likelihood, value, device):
    data = ps.Data(X, [np.nan, 1, 1, 1, value, 1], GROUPS)
    with pytest.raises(ps.DataError, match=r"y has the impossible value .* at row 4\."):
        ps.fit(ps.ShuffledRegression(likelihood=likelihood), data, ps.EM(), device=device, progress=False)


@pytest.mark.parametrize(
    "truth",
    [stats.lognorm(0.8), stats.poisson(3), stats.multivariate_normal([0, 5], [[1, 1.6], [1.6, 4]])],
    ids=["skewed", "counts", "correlated"],
)
def test_the_background_density_follows_the_outputs(truth):
    y = truth.rvs(4000, random_state=0).astype(float)
    expected = truth.logpmf(y) if hasattr(truth, "logpmf") else truth.logpdf(y)
    # A window of 2 sqrt(N) values gives each margin a log error of about (2 sqrt(N)) ** -0.5 = 0.09.
    assert np.median(np.abs(background_log_density(y) - expected)) < 0.15


def test_missing_cells_never_reach_a_likelihood_as_nan():
    outputs = ps.Data.paired(X, changed(X, ([0, 1, 1], [0, 0, 1]), np.nan)).rows.outputs
    assert outputs.values.isfinite().all()
    assert np.argwhere(~array(outputs.observed)).tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_memory_mapped_x_stays_in_its_file(dtype, tmp_path):
    values = np.random.default_rng(0).normal(1e3, 2, (1500, 1000)).astype(dtype)  # more than one chunk
    np.save(tmp_path / "x.npy", values)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    data = placed(ps.Data(x, np.arange(1500.0), np.arange(1500) // 4), torch.device("cpu"))
    assert data.rows.mapped and data.x.data_ptr() == x.ctypes.data and data.y.numpy().dtype == dtype
    np.testing.assert_allclose(data.rows.scaling.x.mean, values.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(data.rows.scaling.x.sd, values.std(0, dtype=float), rtol=1e-6)
    np.testing.assert_array_equal(data.rows.take(torch.tensor([1499, 3])).x, values[[1499, 3]])

    values[1400, 7] = np.nan
    np.save(tmp_path / "bad.npy", values)
    with pytest.raises(ps.DataError, match="missing value at row 1400, column 7"):
        ps.Data.paired(np.load(tmp_path / "bad.npy", mmap_mode="r"), np.zeros(1500))


def test_a_memory_mapped_x_of_integers_is_said_to_be_copied(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.uint8))
    with pytest.warns(ps.DataWarning, match="copied into memory"):
        data = ps.Data.paired(np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    assert not data.rows.mapped and data.x.tolist() == X.tolist()
