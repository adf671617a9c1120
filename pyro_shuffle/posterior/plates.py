"""The plates of a user's program, as names and labels for its sites' dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_shuffle.compat import is_deterministic
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.program.handlers import Start
from pyro_shuffle.program.target import Target


class Plates(NamedTuple):
    of_sites: dict[str, dict[int, str]]  # for each site, the plate that each of its dimensions runs over
    labels: dict[str, Sequence[Any]]  # of the plates that run over the data's categories or groups


def plates_of(target: Target) -> Plates:
    """A plate takes a column's labels if its size follows their number, or if it has the column's name and size."""
    rows = target.sample()[0].rows
    found = _traced(target, rows)
    labels: dict[str, Sequence[Any]] = {}
    for column, levels, grown in _candidates(rows) if found.sizes else ():
        alike = [plate for plate, size in found.sizes.items() if size == len(levels)]
        if not alike:
            continue
        try:
            sizes = _traced(target, grown).sizes
        except (RuntimeError, ValueError, IndexError):  # the model has fixed that number somewhere
            sizes = {}
        labels |= {plate: levels for plate in alike if plate in (column, f"{column}s") and plate not in labels}
        labels |= {plate: levels for plate in alike if sizes.get(plate) == len(levels) + 1}
    return Plates(found.of_sites, labels)


def _candidates(rows: Rows) -> Iterator[tuple[str, Sequence[Any], Rows]]:
    """Each set of labels, with its name, and the same rows with one label more."""
    if rows.names.blocks is None:
        yield "group", list(rows.names.groups), replace(rows, num_group_codes=rows.num_group_codes + 1)
    encoding = rows.names.encoding
    if encoding is None:
        return
    for column in (*encoding.features, *encoding.extras):
        if column.levels is not None:
            longer = column._replace(levels=[*column.levels, ""])
            features, extras = (
                [longer if other.name == column.name else other for other in columns]
                for columns in (encoding.features, encoding.extras)
            )
            names = replace(rows.names, encoding=encoding._replace(features=features, extras=extras))
            yield str(column.name), column.levels, replace(rows, names=names)


def _traced(target: Target, rows: Rows) -> _Frames:
    with _Frames() as frames:
        target.execute(Start(rows.x, 0.0), rows)
    return frames


class _Frames(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.of_sites: dict[str, dict[int, str]] = {}
        self.sizes: dict[str, int] = {}

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        frames = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
        if not frames or site_is_subsample(msg):
            return
        shape = msg["value"].shape
        events = len(msg["fn"].event_shape)
        # By default `pyro.deterministic` takes its whole value as one event, plates and all.
        for event_dim in range(events, -1, -1) if is_deterministic(msg) else [events]:
            places = {len(shape) - event_dim + frame.dim: frame for frame in frames}
            if all(place >= 0 and frame.size in (-1, shape[place]) for place, frame in places.items()):
                self.of_sites[msg["name"]] = {place: frame.name for place, frame in places.items()}
                self.sizes |= {frame.name: shape[place] for place, frame in places.items()}
                return
