"""What the pictures share: colours, axes, and users' names as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.data.rows import Rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#555555"
CHAINS = (BLUE, "#E69F00", GREEN, PINK)
SERIES = (*CHAINS, "#56B4E9", ORANGE)
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_TITLE = {"fontsize": 11, "y": 1.0, **PLAIN}  # given its height, matplotlib need not measure the axes to place it
SMALL = 8.5  # points
TOP = 15  # labelled rows that fit small axes


class NotApplicable(ValueError):
    """A picture has nothing to show for this kind of fit."""


def canvas(ax: Axes | None, title: str, rows: int = 0, legend: bool = False) -> Axes:
    """The user's axes, or new ones that are tall enough for `rows` labels. Call it once nothing can fail."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, max(4.2, 1.3 + 0.18 * rows)), layout="constrained")[1]
    ax.set_title(title, pad=22 if legend else None, **_TITLE)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, columns: int = 5) -> None:
    """Between the title and the axes, where it hides no data."""
    spacing: dict[str, Any] = {"borderaxespad": 0.1, "columnspacing": 1.0, "handlelength": 1.2, "handletextpad": 0.4}
    legend = ax.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False, fontsize=SMALL, **spacing
    )
    for text in legend.get_texts():
        text.set(**PLAIN)
    if len(legend.get_texts()) > columns:  # it has a second line
        ax.set_title(ax.get_title(), pad=35, **_TITLE)


def legend_label(name: Any, entries: int) -> str:
    """matplotlib would leave out one that starts with an underscore."""
    label = short(name, 14 if entries > 1 else 40)
    return f" {label}" if label.startswith("_") else label


def heatmap(ax: Axes, values: np.ndarray, meaning: str, low: float, high: float, **options: Any) -> None:
    """Shades of blue from 0, or blue to red through white if `low` is negative."""
    colours = "RdBu_r" if low < 0 else "Blues"
    options = {"aspect": "auto", "interpolation": "none", "origin": "upper"} | options
    image = ax.imshow(values, cmap=colours, vmin=low, vmax=high, **options)
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.08, aspect=28, pad=0.03)
    bar.set_label(meaning, fontsize=SMALL + 0.5)
    bar.ax.tick_params(labelsize=SMALL)
    ax.spines[:].set_visible(True)
    ax.grid(False)


def few_ticks(ax: Axes, integer: bool = False, most: int = 5) -> None:
    """Numbers along x can be long, so leave them room."""
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator(most, integer=integer, steps=[1, 2, 5, 10], min_n_ticks=2 - integer))
    ax.ticklabel_format(axis="x", scilimits=(-3, 5))


def short(name: Any, width: int = 22) -> str:
    """One printable line. A long name loses its middle, since names often differ only at their ends."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(name)).split())
    return text if len(text) <= width else f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"


def tick_labels(names: Iterable[Any], positions: Iterable[int], width: int = 22) -> list[str]:
    """Short names. Any that would then look alike get their positions."""
    full = list(names)
    counts = Counter(short(name, width) for name in full)
    return [
        short(name, width) if counts[short(name, width)] == 1 else f"{short(name, width - 4)} #{position}"
        for name, position in zip(full, positions, strict=True)
    ]


def row_names(rows: np.ndarray | pd.Index, labels: pd.Index | None) -> list[str]:
    """Short names for rows of the data, as in `result.matches()`."""
    return tick_labels((row if labels is None else labels[row] for row in rows), rows, 14)


def group_code(group: Any, labels: pd.Index) -> int:
    names = list(labels)
    if group not in names:
        raise ValueError(f"group is {group!r}. Give one of the groups' labels: {_some(names)}")
    return names.index(group)


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Name the rows at 0, 1, ..., from the top down."""
    ax.set_yticks(range(len(labels)), labels, fontsize=SMALL, **PLAIN)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def share(shown: int, total: int, things: str, which: str = "largest") -> str:
    """An axis label that says when some of the things are left out."""
    return things.capitalize() if shown == total else f"The {shown} {which} of {total:,} {things}"


def feature_names(rows: Rows) -> list[Any]:
    columns = rows.names.x.columns
    return [f"x[{i}]" for i in range(rows.x.shape[1])] if columns is None else list(columns)


def position(choice: Any, names: list[Any], argument: str) -> int:
    """The place of a name. An integer that is no name is a place already."""
    if choice in names:
        return names.index(choice)
    if isinstance(choice, Integral) and 0 <= int(choice) < len(names):
        return int(choice)
    raise ValueError(f"{argument} is {choice!r}. Give one of {_some(names)}, or a position from 0 to {len(names) - 1}.")


def _some(names: list[Any]) -> str:
    return ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)


def spaced(total: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced positions, with the first and the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int)


def draw_chains(ax: Axes, values: np.ndarray) -> None:
    """A line for each of (chain, draw), and a legend while each has its own colour."""
    draws = spaced(values.shape[1], 1000)
    for chain, line in enumerate(values):
        style: dict[str, Any] = {"color": CHAINS[chain % len(CHAINS)], "marker": "o" if len(draws) == 1 else None}
        ax.plot(draws, line[draws], linewidth=0.9, alpha=0.8, label=f"chain {chain}", rasterized=chain > 7, **style)
    ax.set_xlabel("Draw")
    if has_legend(values):
        add_legend(ax)


def has_legend(chains: np.ndarray) -> bool:
    return 1 < len(chains) <= len(CHAINS)
