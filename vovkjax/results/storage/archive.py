"""The container: a netCDF file of plain arrays, and a JSON manifest that says what they are.

docs/saving.md defines the format. Every later version must read what this one writes.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray

from vovkjax.errors import DataError
from vovkjax.results.export import free_name
from vovkjax.results.storage.values import Place, pack, unpack

FORMAT = 1
_HDF5 = b"\x89HDF\r\n\x1a\n"

FilePath = str | os.PathLike[str]


def write(
    path: FilePath, kind: str, contents: Mapping[str, Any], shown: Mapping[str, Any] | None = None
) -> None:
    """Replace the file at ``path``, wholly or not at all.

    The arrays under each key of ``contents`` make the group of that name. ``shown`` are further
    groups, as Datasets. An array of ``contents`` that is one of theirs is not stored again.
    """
    shown = shown or {}
    known = {
        id(variable.data): f"{group}/{name}"
        for group, dataset in shown.items()
        for name, variable in dataset.data_vars.items()
    }
    groups: dict[str, dict[str, Any]] = {}

    def store(array: np.ndarray, place: Place) -> dict[str, Any]:
        entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
        if not array.size:  # In netCDF a dimension of length 0 means an unlimited one.
            return entry
        if id(array) in known:
            entry["variable"] = known[id(array)]
        else:
            group = groups.setdefault(place[0], {})
            dims = [f"axis{axis}_{size}" for axis, size in enumerate(array.shape)]
            name = ".".join(place[1:]) or place[0]
            name = free_name(f"_{name}" if name.startswith("axis") else name, group)
            group[name], entry["variable"] = (dims, array), f"{place[0]}/{name}"
        if not array.flags.c_contiguous and array.ndim > 1:
            entry["layout"] = np.argsort(-np.abs(array.strides), kind="stable").tolist()
        return entry | {"crc32": _checksum(array)}

    manifest = json.dumps(pack(contents, store), allow_nan=False, separators=(",", ":"))
    root = xarray.Dataset(
        attrs={
            "vovkjax_format": FORMAT,
            "vovkjax_version": _version(),
            "vovkjax_kind": kind,
            "vovkjax_manifest": manifest,
            "vovkjax_crc32": zlib.crc32(manifest.encode()),
        }
    )
    datasets = {name: _printable(dataset) for name, dataset in shown.items()}
    datasets |= {name: xarray.Dataset(variables) for name, variables in groups.items()}
    tree = xarray.DataTree.from_dict({"/": root, **datasets})
    # HDF5 can crash the process after a write to a full disk, so it writes only to memory.
    _replace(path, tree.to_netcdf(None, engine="h5netcdf"))


def read(path: FilePath) -> tuple[str, dict[str, Any]]:
    """The kind and the contents that were written. The file is closed again."""
    name = repr(os.fspath(path))
    with open(os.path.expanduser(path), "rb") as stream:
        if stream.read(len(_HDF5)) != _HDF5:
            raise DataError(f"{name} was not saved by vovkjax: it is not a netCDF-4 file.")
        stream.seek(0)
        try:
            with h5netcdf.File(stream, "r", phony_dims="access") as file:
                return _contents(file, name)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # HDF5 reports damage in many ways.
            raise DataError(
                f"{name} is truncated or damaged ({error}). Copy it again, or use a backup."
            ) from error


def _contents(file: Any, name: str) -> tuple[str, dict[str, Any]]:
    attrs = file.attrs
    if "vovkjax_format" not in attrs:
        raise DataError(
            f"{name} was not saved by vovkjax. vj.load opens what .save(path) writes; for an "
            "ArviZ file, use az.from_netcdf."
        )
    if attrs["vovkjax_format"] > FORMAT:
        raise DataError(
            f"{name} has format {attrs['vovkjax_format']}, from a newer vovkjax "
            f"({attrs.get('vovkjax_version')}). This one reads up to format {FORMAT}: upgrade it."
        )
    manifest = attrs["vovkjax_manifest"]
    if zlib.crc32(manifest.encode()) != attrs["vovkjax_crc32"]:
        raise ValueError("its manifest has changed")

    def fetch(entry: dict[str, Any]) -> np.ndarray:
        dtype = np.dtype(entry["dtype"])
        if "variable" not in entry:
            return np.empty(entry["shape"], dtype)
        variable = file[entry["variable"]]
        if list(variable.shape) == entry["shape"] and variable.dtype.kind in "biuf":
            array = np.asarray(variable[...], dtype)
            if _checksum(array) == entry["crc32"]:
                return _laid_out(array, entry["layout"]) if "layout" in entry else array
        raise ValueError(f"the array {entry['variable']!r} has changed")

    return attrs["vovkjax_kind"], unpack(json.loads(manifest), fetch)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def _laid_out(array: np.ndarray, layout: list[int]) -> np.ndarray:
    """The order of the axes in memory decides the order of sums, and so their last bits."""
    return np.ascontiguousarray(array.transpose(layout)).transpose(np.argsort(layout))


def _printable(dataset: Any) -> Any:
    """Labels that netCDF has no type for become text. The manifest has them as they were."""
    texts = {
        name: [str(v).encode(errors="replace").decode().replace("\0", " ") for v in labels.values]
        for name, labels in dataset.coords.items()
        if labels.dtype.kind not in "iuf"
    }
    return dataset.assign_coords(texts)


def _version() -> str:
    try:
        return metadata.version("vovkjax")
    except metadata.PackageNotFoundError:
        return "unknown"


def _replace(path: FilePath, content: memoryview) -> None:
    """Write a new file beside ``path``, which takes its place once it is whole and on the disk."""
    final = Path(path).expanduser().resolve()
    draft = final.with_name(f".{final.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with open(draft, "wb") as stream:
            with suppress(OSError):  # There may be no old file, or no permissions on this disk.
                shutil.copymode(final, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # Some systems cannot open or flush a folder.
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
