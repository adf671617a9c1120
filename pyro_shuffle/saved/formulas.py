"""A formula's design, as JSON. Its expressions are text, which is checked again whenever it is used."""

from __future__ import annotations

from typing import Any

from pyro_shuffle.tables.formulas.design import Block, Design, GroupEffect, Matrix


def design_entry(design: Design) -> dict[str, Any]:
    groups = [group._asdict() | {"matrix": _matrix_entry(group.matrix)} for group in design.groups]
    states = [{"call": call, "state": state} for call, state in design.states.items()]
    return design._asdict() | {"matrix": _matrix_entry(design.matrix), "groups": groups, "states": states}


def _matrix_entry(matrix: Matrix) -> dict[str, Any]:
    return matrix._asdict() | {"blocks": [block._asdict() for block in matrix.blocks]}


def design_from(entry: dict[str, Any]) -> Design:
    groups = [GroupEffect(**group)._replace(matrix=_matrix_from(group["matrix"])) for group in entry["groups"]]
    states = {one["call"]: one["state"] for one in entry["states"]}
    return Design(**entry)._replace(matrix=_matrix_from(entry["matrix"]), groups=groups, states=states)


def _matrix_from(entry: dict[str, Any]) -> Matrix:
    return Matrix(**entry)._replace(blocks=[Block(**block) for block in entry["blocks"]])
