"""The fitted data, as they were given, and the summaries of them on which the model rests."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.data.layout import Storage, lay_out
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.names import Labels, Names
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.saved.formulas import design_entry, design_from
from pyro_shuffle.saved.labels import frame_entry, frame_from, index_entry, index_from, label_entry, label_from
from pyro_shuffle.saved.predictors import predictors_entry, predictors_from
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.sources import Sources

_ROLES = ("features", "targets", "extras")
_CANDIDATES = ("inputs", "outputs", "log_odds", "num_inputs", "num_outputs", "usual_shift")


def with_columns_read(rows: Rows, spare: Collection[Hashable]) -> Rows:
    """The same rows, whose tables hold only the columns that have a role, and the inputs' `spare` ones."""
    auxiliary = rows.auxiliary
    if auxiliary is not None:
        auxiliary = auxiliary[[name for name in auxiliary if name in spare or name in rows.key_columns]]
    tables = rows.names.tables and rows.names.tables.without_unused(but=spare)
    return replace(rows, auxiliary=auxiliary, names=replace(rows.names, tables=tables))


def data_entry(rows: Rows) -> dict[str, Any]:
    assert rows.y is not None and rows.outputs is not None
    inputs, outputs, links = rows.num_inputs, rows.num_outputs, rows.mismatch
    return {
        "x": _side(rows.x[:inputs], rows.groups.of_input[:inputs], rows.names.x, rows.scaling.x),
        "y": _side(rows.y[:outputs], rows.groups.of_output[:outputs], rows.names.y, rows.scaling.y),
        "groups": index_entry(rows.names.groups),
        "extras": [
            {"name": label_entry(name), "values": value[:inputs], **_moments_entry(rows.scaling.extras[name])}
            for name, value in rows.extras.items()
        ],
        "links": links
        and {
            "doubtful": links.doubtful[:inputs],
            "scores": links.scores[:inputs],
            "blocks": None if links.blocks is None else links.blocks[:inputs],
        },
        "candidates": rows.candidates and {name: getattr(rows.candidates, name) for name in _CANDIDATES},
        "background": rows.outputs.background,  # estimates that the fit took as given
        "local": rows.outputs.local,
        "score_names": [label_entry(name) for name in rows.names.scores],
        "block_names": index_entry(rows.names.blocks),
        "encoding": rows.names.encoding and _encoding_entry(rows.names.encoding),
        "weights": rows.names.weights,
        "tables": _tables_entry(rows.names.tables),
        "predictors": predictors_entry(rows.names.predictors),
        "notes": list(rows.notes),
        "auxiliary": frame_entry(rows.auxiliary),
        "key_columns": [label_entry(name) for name in rows.key_columns],
    }


def _tables_entry(tables: Sources | None) -> dict[str, Any] | None:
    if tables is None:
        return None
    are_one = tables.shared and len(tables.inputs) == len(tables.outputs)  # incomplete inputs leave their outputs
    return {
        "inputs": frame_entry(tables.inputs),
        "outputs": None if are_one else frame_entry(tables.outputs),
        "key": list(map(label_entry, tables.key)),
        "shared": tables.shared,
        "unused_inputs": list(map(label_entry, tables.unused_inputs)),
        "unused_outputs": list(map(label_entry, tables.unused_outputs)),
        "left_out": tables.left_out,
        "output_columns": list(map(label_entry, tables.output_columns)),
    }


def _encoding_entry(encoding: Encoding) -> dict[str, Any]:
    columns = {role: [_column_entry(column) for column in getattr(encoding, role)] for role in _ROLES}
    design = encoding.design and design_entry(encoding.design)
    return columns | {"na_values": encoding.na_values, "commas": encoding.commas, "design": design}


def _column_entry(column: Column) -> dict[str, Any]:
    span = column.span and list(column.span)
    return column._asdict() | {"name": label_entry(column.name), "span": span}


def _side(values: Tensor, groups: Tensor, labels: Labels, moments: Moments) -> dict[str, Any]:
    names = {"rows": index_entry(labels.rows), "columns": index_entry(labels.columns)}
    return {"values": values, "groups": groups, **names, **_moments_entry(moments)}


def _moments_entry(moments: Moments) -> dict[str, Tensor]:
    """The default priors rest on these, and another machine would round them differently."""
    return {"mean": moments.mean, "sd": moments.sd}


def data_from(entry: dict[str, Any]) -> Rows:
    """On the CPU."""
    x = entry["x"]
    y = entry["y"]
    extras = {label_from(extra["name"]): extra for extra in entry["extras"]}
    links = entry["links"]
    mismatch = links and Mismatch(*(_tensor(links[key]) for key in ("doubtful", "scores", "blocks")))
    names = Names(
        x=_labels_from(x),
        y=_labels_from(y),
        groups=index_from(entry["groups"]),
        blocks=index_from(entry["block_names"]),
        scores=[label_from(name) for name in entry["score_names"]],
        encoding=entry["encoding"] and _encoding_from(entry["encoding"]),
        weights=entry.get("weights"),
        tables=_tables_from(entry.get("tables")),
        predictors=predictors_from(entry.get("predictors")),
    )
    inputs = _tensor(x["values"])
    given = {name: _tensor(extra["values"]) for name, extra in extras.items()}
    storage = Storage(inputs.dtype)
    candidates = Candidates(**entry["candidates"]) if entry.get("candidates") else None
    outputs = _tensor(y["values"])
    rows = lay_out(
        inputs, outputs, x["groups"], y["groups"], names, storage, given, mismatch, entry["notes"], candidates
    )
    assert rows.outputs is not None
    moments = {name: _moments_from(extra) for name, extra in extras.items()}
    return replace(
        rows,
        scaling=replace(rows.scaling, x=_moments_from(x), y=_moments_from(y), extras=moments),
        auxiliary=frame_from(entry.get("auxiliary")),  # version 1 has none
        key_columns=tuple(label_from(name) for name in entry.get("key_columns", ())),
        outputs=rows.outputs._replace(background=_tensor(entry["background"]), local=_tensor(entry["local"])),
    )


def _tables_from(entry: dict[str, Any] | None) -> Sources | None:
    if entry is None:
        return None
    inputs = frame_from(entry["inputs"])
    return Sources(
        inputs=inputs,
        outputs=inputs if entry["outputs"] is None else frame_from(entry["outputs"]),
        key=list(map(label_from, entry["key"])),
        shared=entry["shared"],
        unused_inputs=list(map(label_from, entry["unused_inputs"])),
        unused_outputs=list(map(label_from, entry["unused_outputs"])),
        left_out=entry["left_out"],
        output_columns=list(map(label_from, entry.get("output_columns", ()))),
    )


def _encoding_from(entry: dict[str, Any]) -> Encoding:
    features, targets, extras = ([_column_from(column) for column in entry[role]] for role in _ROLES)
    design = design_from(entry["design"]) if entry.get("design") else None
    return Encoding(features, targets, extras, entry["na_values"], entry["commas"], design)


def _column_from(entry: dict[str, Any]) -> Column:
    span = entry.get("span")  # version 1 has only a name and levels
    return Column(**entry)._replace(name=label_from(entry["name"]), span=span and (span[0], span[1]))


def _labels_from(entry: dict[str, Any]) -> Labels:
    return Labels(index_from(entry["rows"]), index_from(entry["columns"]))


def _moments_from(entry: dict[str, Any]) -> Moments:
    return Moments(_tensor(entry["mean"]), _tensor(entry["sd"]))


def _tensor(array: Any) -> Any:
    return None if array is None else torch.from_numpy(array)
