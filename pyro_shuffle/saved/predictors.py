"""The features' raw columns, where some travel with the outputs or have missing values."""

from __future__ import annotations

from typing import Any

from pyro_shuffle.saved.labels import label_entry, label_from
from pyro_shuffle.tables.predictors import Predictors


def predictors_entry(predictors: Predictors | None) -> dict[str, Any] | None:
    if predictors is None:
        return None
    donors = [{"name": label_entry(name), "rows": rows} for name, rows in (predictors.donors or {}).items()]
    return {"values": predictors.values, "carried": list(map(label_entry, predictors.carried)), "donors": donors}


def predictors_from(entry: dict[str, Any] | None) -> Predictors | None:
    if entry is None:
        return None
    donors = {label_from(one["name"]): one["rows"] for one in entry["donors"]}
    return Predictors(list(entry["values"]), list(map(label_from, entry["carried"])), donors or None)
