"""Arrays that travel together, and that a numba loop takes as one pointer.

numba passes a named tuple as all the fields of all its arrays, and counts references to each at every call. With fifty
arrays that is most of a loop's code, and so most of the time that it takes to compile and to call.
"""

from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Annotated, Any, Self, get_args

import numpy as np

# The arrays that a bundle may hold, by their dtype and their number of dimensions.
Vector = Annotated[np.ndarray, np.float64, 1]
Matrix = Annotated[np.ndarray, np.float64, 2]
Indices = Annotated[np.ndarray, np.int64, 1]
IndexMatrix = Annotated[np.ndarray, np.int64, 2]
Flags = Annotated[np.ndarray, np.bool_, 1]


@dataclass(frozen=True, eq=False)
class Bundle:
    """The base of frozen dataclasses whose fields are integers, bundles, or contiguous arrays of the types above.

    A loop borrows the arrays. It may change their entries, but must not hand one back to Python.
    """

    @classmethod
    def converted(cls, *parts: Any, **named: Any) -> Self:
        """With a copy of each array that has another dtype or layout than its field's."""
        given = cls(*parts, **named)
        arrays = {
            name: np.ascontiguousarray(getattr(given, name), kind) for name, kind, axes in cls._declared() if axes
        }
        return replace(given, **arrays)

    @cached_property
    def _numba_type_(self) -> Any:
        return self._type()

    @cached_property
    def address(self) -> int:
        """Of the table in which a loop finds the fields, with three integers for each."""
        return self._table.ctypes.data

    @cached_property
    def _table(self) -> np.ndarray:
        slots: list[int] = []
        for name, kind, dimensions in self._declared():
            value = getattr(self, name)
            if not dimensions:
                slots += (value if kind is int else value.address, 0, 0)
            elif value.dtype == kind and value.ndim == dimensions and value.flags.c_contiguous:
                slots += (value.ctypes.data, value.shape[0], value.shape[-1])
            else:
                raise TypeError(f"{name} must be a contiguous array of {kind.__name__} with {dimensions} dimensions.")
        return np.array(slots, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        """Without the addresses, which a copy does not share."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    @cache
    def _declared(cls) -> list[tuple[str, Any, int]]:
        """Each field's name, its type or dtype, and its number of dimensions, which is 0 if it is no array."""
        found = []
        for field in fields(cls):
            kind, dimensions = get_args(field.type)[1:] or (field.type, 0)
            found.append((field.name, kind, dimensions))
        return found

    @classmethod
    @cache
    def _type(cls) -> Any:
        import numba  # slow to import

        from pyro_shuffle.ops._bundles_numba import BundleType

        members = {}
        for name, kind, dimensions in cls._declared():
            if dimensions:
                members[name] = numba.types.Array(numba.from_dtype(np.dtype(kind)), dimensions, "C")
            else:
                members[name] = numba.int64 if kind is int else kind._type()  # noqa: SLF001 - another bundle's
        return BundleType(f"{cls.__module__}.{cls.__qualname__}", members)
