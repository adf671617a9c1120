"""Labels, indexes and frames as JSON and arrays."""

from __future__ import annotations

import datetime
import decimal
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_Kind = tuple[type, Callable[[Any], Any], Callable[[Any], Any]]
_KINDS: dict[str, _Kind] = {  # a subclass stands before its base
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "tuple": (tuple, lambda v: [label_entry(item) for item in v], lambda v: tuple(map(label_from, v))),
    "timestamp": (pd.Timestamp, lambda v: v.isoformat(), pd.Timestamp),
    "datetime": (datetime.datetime, lambda v: v.isoformat(), datetime.datetime.fromisoformat),
    "date": (datetime.date, lambda v: v.isoformat(), datetime.date.fromisoformat),
    "time": (datetime.time, lambda v: v.isoformat(), datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda v: pd.Timedelta(v).value, pd.Timedelta),
    "period": (pd.Period, lambda v: [v.ordinal, v.freqstr], lambda v: pd.Period(ordinal=v[0], freq=v[1])),
    "interval": (
        pd.Interval,
        lambda v: label_entry((v.left, v.right, v.closed)),
        lambda v: pd.Interval(*label_from(v)),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def label_entry(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        label = pd.Index([label])[0]
    elif isinstance(label, np.generic):
        label = label.item()
    if label is None or isinstance(label, str | int | float):
        return label
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(label, kind):
            return {name: write(label)}
    warnings.warn(f"Labels of type {type(label).__name__} are saved as their text.", stacklevel=1)
    return str(label)


def label_from(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((name, value),) = entry.items()
    return _KINDS[name][2](value)


def index_entry(index: pd.Index | None) -> dict[str, Any] | None:
    if index is None:
        return None
    if isinstance(index, pd.MultiIndex):
        return {"levels": [index_entry(level) for level in index.levels], "codes": list(map(np.asarray, index.codes))}
    entry, dtype = {"name": label_entry(index.name)}, index.dtype
    if isinstance(index, pd.RangeIndex):
        return entry | {"range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.CategoricalIndex):
        return entry | {"categories": index_entry(index.categories), "codes": index.codes, "ordered": index.ordered}
    if isinstance(index, pd.DatetimeIndex):
        zone = getattr(index.tz, "key", None) or getattr(index.tz, "zone", None)
        if index.tz is not None and zone is None:  # a fixed offset, in seconds
            zone = (index.tz.utcoffset(None) or datetime.timedelta()).total_seconds()
        return entry | {"ticks": index.asi8, "unit": index.unit, "zone": zone}
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return entry | {"numbers": index.to_numpy()}
    return entry | {"labels": [label_entry(label) for label in index.tolist()], "dtype": str(dtype)}


def index_from(entry: dict[str, Any] | None) -> Any:
    if entry is None:
        return None
    if "levels" in entry:
        levels = [index_from(level) for level in entry["levels"]]
        return pd.MultiIndex(levels, entry["codes"], names=[level.name for level in levels])
    if "range" in entry:
        index = pd.RangeIndex(*entry["range"])
    elif "categories" in entry:
        index = pd.Index(pd.Categorical.from_codes(entry["codes"], index_from(entry["categories"]), entry["ordered"]))
    elif "ticks" in entry:
        index, zone = pd.Index(entry["ticks"].view(f"datetime64[{entry['unit']}]")), entry["zone"]
        if zone is not None:
            zone = zone if isinstance(zone, str) else datetime.timezone(datetime.timedelta(seconds=zone))
            index = index.tz_localize("UTC").tz_convert(zone)
    elif "numbers" in entry:
        index = pd.Index(entry["numbers"])
    else:
        index = pd.Index([label_from(label) for label in entry["labels"]], dtype=object, tupleize_cols=False)
        # Without Arrow, which the saving machine had, the labels stay as they are.
        index = index if "pyarrow" in entry["dtype"] else index.astype(entry["dtype"])
    index.name = label_from(entry["name"])
    return index


def frame_entry(frame: pd.DataFrame | None) -> dict[str, Any] | None:
    if frame is None:
        return None
    columns = [index_entry(pd.Index(column, tupleize_cols=False)) for _, column in frame.items()]
    return {"index": index_entry(frame.index), "columns": columns}


def frame_from(entry: dict[str, Any] | None) -> Any:
    if entry is None:
        return None
    columns = [index_from(column) for column in entry["columns"]]
    return pd.DataFrame({column.name: column.array for column in columns}, index=index_from(entry["index"]))
