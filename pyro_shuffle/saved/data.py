"""The fitted data, as they were given, and the summaries of them on which the model rests."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.convert import Labels
from pyro_shuffle.data.parts import Mismatch
from pyro_shuffle.data.statistics import Moments
from pyro_shuffle.saved.labels import index_entry, index_from, label_entry, label_from
from pyro_shuffle.tables.encoding import Column, Encoding

_ROLES = ("features", "targets", "extras")


def data_entry(data: Data) -> dict[str, Any]:
    assert data._y is not None and data._outputs is not None
    inputs, outputs, links = data._num_inputs, data._num_outputs, data._mismatch
    return {
        "x": _side(data._x[:inputs], data._groups.of_input[:inputs], data._x_labels, data._x_moments),
        "y": _side(data._y[:outputs], data._groups.of_output[:outputs], data._y_labels, data._y_moments),
        "groups": index_entry(data._group_names),
        "extras": [
            {"name": label_entry(name), "values": value[:inputs], **_moments_entry(data._extras_moments[name])}
            for name, value in data._extras.items()
        ],
        "links": links
        and {
            "doubtful": links.doubtful[:inputs],
            "scores": links.scores[:inputs],
            "blocks": None if links.blocks is None else links.blocks[:inputs],
        },
        "background": data._outputs.background,  # estimates that the fit took as given
        "local": data._outputs.local,
        "score_names": [label_entry(name) for name in data._score_names],
        "block_names": index_entry(data._block_names),
        "encoding": data._encoding and _encoding_entry(data._encoding),
        "notes": data._notes,
    }


def _encoding_entry(encoding: Encoding) -> dict[str, Any]:
    columns = {
        role: [{"name": label_entry(column.name), "levels": column.levels} for column in getattr(encoding, role)]
        for role in _ROLES
    }
    return columns | {"na_values": encoding.na_values, "commas": encoding.commas}


def _side(values: Tensor, groups: Tensor, labels: Labels, moments: Moments) -> dict[str, Any]:
    names = {"rows": index_entry(labels.rows), "columns": index_entry(labels.columns)}
    return {"values": values, "groups": groups, **names, **_moments_entry(moments)}


def _moments_entry(moments: Moments) -> dict[str, Tensor]:
    """The default priors rest on these, and another machine would round them differently."""
    return {"mean": moments.mean, "sd": moments.sd}


def data_from(entry: dict[str, Any]) -> Data:
    """On the CPU."""
    x, y, links = entry["x"], entry["y"], entry["links"]
    extras = {label_from(extra["name"]): extra for extra in entry["extras"]}
    mismatch = links and Mismatch(*(_tensor(links[key]) for key in ("doubtful", "scores", "blocks")))
    data, values = Data.__new__(Data), (_tensor(x["values"]), _tensor(y["values"]))
    given = {name: _tensor(extra["values"]) for name, extra in extras.items()}
    data._build(*values, *values, x["groups"], y["groups"], index_from(entry["groups"]), given, mismatch)
    data._x_labels, data._y_labels = (Labels(index_from(side["rows"]), index_from(side["columns"])) for side in (x, y))
    data._x_moments, data._y_moments = _moments_from(x), _moments_from(y)
    data._extras_moments = {name: _moments_from(extra) for name, extra in extras.items()}
    data._score_names, data._notes = [label_from(name) for name in entry["score_names"]], entry["notes"]
    assert data._outputs is not None
    data._outputs = data._outputs._replace(background=_tensor(entry["background"]), local=_tensor(entry["local"]))
    data._block_names = index_from(entry["block_names"])
    if (table := entry["encoding"]) is not None:
        columns = ([Column(label_from(column["name"]), column["levels"]) for column in table[role]] for role in _ROLES)
        data._encoding = Encoding(next(columns), next(columns), next(columns), table["na_values"], table["commas"])
    return data


def _moments_from(entry: dict[str, Any]) -> Moments:
    return Moments(_tensor(entry["mean"]), _tensor(entry["sd"]))


def _tensor(array: Any) -> Any:
    return None if array is None else torch.from_numpy(array)
