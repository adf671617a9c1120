"""Arrays and JSON to and from netCDF.

A file holds one tree of dictionaries, lists, JSON values and numeric arrays. Its group `pyro_shuffle` has the tree as
UTF-8 JSON in the variable `json`, where `{"$array": path, "dtype": ..., "shape": ...}` stands for an array.
"""

from __future__ import annotations

import errno
import io
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pyro_shuffle.errors import DataError

FilePath = str | os.PathLike[str]

_GROUP = "pyro_shuffle"
# An array of up to this many numbers is written in the JSON as a list, unless a dataset has it. That is quicker than
# having h5netcdf make a variable.
_INLINE = 1000


def check_writable(path: FilePath) -> Path:
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Name a file, such as {str(path / 'fit.nc')!r}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} for {path.name!r}. Make it first.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"The folder {str(path.parent)!r} cannot be written to. Put {path.name!r} in another.")
    return path


def replace_file(path: FilePath, content: bytes | memoryview) -> None:
    """Replace `path` in one step, or leave it as it was."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device, which must stay one
            Path(path).write_bytes(content)
        else:
            _replace(Path(path).resolve(), content)
    except OSError as error:
        raise write_failure(path, error) from None


def _replace(path: Path, content: bytes | memoryview) -> None:
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_failure(path: FilePath, error: OSError) -> OSError:
    """An error with the same number, whose message names the user's file and not a draft of it."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    advice = "Raise the limit on a file's size" if error.errno == errno.EFBIG else "Free some space"
    if error.errno not in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
        advice = "Check the folder"
    message = f"{os.fspath(path)!r} could not be written ({cause}). Any earlier file is unchanged."
    return OSError(error.errno, f"{message} {advice}, or write elsewhere.")


def write(path: FilePath, kind: str, version: int, tree: Any, datasets: Mapping[str, Any] | None = None) -> None:
    """Replace `path` in one step, or leave it as it was.

    Each of `datasets` (xarray's) becomes a group. An array that they share with `tree` is written once.
    """
    check_writable(path)
    # The file is built in memory, because HDF5 crashes the process after a write to the disk fails.
    image = io.BytesIO()
    _build(image, kind, version, tree, datasets or {})
    replace_file(path, image.getbuffer())


def _build(image: io.BytesIO, kind: str, version: int, tree: Any, datasets: Mapping[str, Any]) -> None:
    import h5netcdf

    places: dict[Any, str] = {}
    written: list[np.ndarray] = []  # kept alive, so that their addresses stay their own
    with h5netcdf.File(image, "w") as file:
        file.attrs["format"] = f"pyro-shuffle {kind}"
        file.attrs["format_version"] = version
        for name, dataset in datasets.items():
            places |= _add_dataset(file, name, dataset)
        group = file.create_group(_GROUP)

        def add(name: str, array: np.ndarray, **options: Any) -> None:
            group.dimensions[f"{name}_size"] = array.size
            flat = array.reshape(-1)
            if flat.dtype.kind != "f" and flat.min() >= 0:  # such as row numbers, which seldom need 64 bits
                flat = flat.astype(np.min_scalar_type(int(flat.max())), copy=False)
            group.create_variable(name, (f"{name}_size",), data=flat, fletcher32=True, **options)

        def reference(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            array = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise TypeError(f"{value!r} is neither a numeric array nor a JSON value.")
            if array.size > _INLINE and _address(array) not in places:
                add(name := f"array_{len(written)}", array)
                places[_address(array)] = f"{_GROUP}/{name}"
                written.append(array)
            place = places.get(_address(array)) or array.reshape(-1).tolist()
            return {"$array": place, "dtype": array.dtype.name, "shape": array.shape}

        add("json", np.frombuffer(json.dumps(tree, default=reference).encode(), np.uint8), compression="gzip")


def _add_dataset(file: Any, name: str, dataset: Any) -> dict[Any, str]:
    """Write a group, and give the path of each of its numeric arrays by that array's address."""
    from xarray.backends import H5NetCDFStore

    arrays = {key: value.values for key, value in dataset.items() if value.dtype.kind in "biuf" and value.size}
    encoding = {key: {"fletcher32": True, "_FillValue": None} for key in arrays}
    dataset.dump_to_store(H5NetCDFStore(file, group=name, mode="a"), encoding=encoding)
    return {_address(array): f"{name}/{key}" for key, array in arrays.items()}


def _address(array: np.ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.dtype, array.shape, array.strides


def read(path: FilePath, kind: str, newest: int) -> Any:
    """The tree of a file of this `kind`, whose format's version is at most `newest`. Its arrays are NumPy's."""
    import h5py

    name = repr(os.fspath(path))
    if not Path(path).is_file():
        what = f"{name} is a folder" if Path(path).is_dir() else f"There is no file {name}"
        raise DataError(f"{what}. Give the path of a saved {kind}.")

    def array(entry: dict[str, Any]) -> Any:
        if not isinstance(place := entry.get("$array"), str | list):
            return entry
        if (dtype := np.dtype(entry["dtype"])).kind not in "biuf":
            raise ValueError(f"an array of {dtype}")
        return np.asarray(file[place][...] if isinstance(place, str) else place, dtype).reshape(entry["shape"])

    try:
        with open(path, "rb") as stream, h5py.File(stream, "r") as file:  # whoever else has it open, as ArviZ may
            found = file.attrs.get("format", "")
            found = found.decode() if isinstance(found, bytes) else str(found)
            if found != f"pyro-shuffle {kind}":
                what = f"a {found}" if found.startswith("pyro-shuffle") else "some other netCDF file"
                raise DataError(f"{name} is not a {kind} of pyro-shuffle, but {what}. Give another path.")
            if (version := int(np.ravel(file.attrs["format_version"])[0])) > newest:
                raise DataError(
                    f"{name} comes from a newer pyro-shuffle: its format is version {version}, and this release reads "
                    f"up to version {newest}. Upgrade pyro-shuffle."
                )
            return json.loads(file[f"{_GROUP}/json"][...].tobytes(), object_hook=array)
    except DataError:
        raise
    except PermissionError as error:
        raise DataError(f"{name} may not be read by this user. Change its permissions.") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{name} is truncated or damaged, or is not a saved {kind} ({error}). Copy it again from its source."
        ) from error
