"""Readers of the named arrays in a .npy, .npz or .mat file. Pickled data is never loaded."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
lazy from scipy.io import loadmat

from samplecx.concurrency import suppress_warnings
from samplecx.errors import InputError

MAX_UNPACKED_BYTES = 8 << 30
_MIN_MAPPED_BYTES = 64 << 20

# A variable is read only when it is needed, as a dense array, a sparse array, or a list for a MATLAB cell array.
type Archive = dict[str, Callable[[], Any]]


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _read_array(file, "the file", path.stat().st_size, (path, 0))


def _read_array(file: IO[bytes], name: str, size: int, location: tuple[Path, int] | None) -> np.ndarray:
    """Read `size` bytes of .npy data from `file`. Memory-map a large array at `location` (path, offset), if set."""
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except Exception:
        raise InputError(f"{name} is not in the .npy format that np.save writes") from None
    if dtype.hasobject:
        raise InputError(f"{name} contains Python objects, and samplecx does not unpickle; save plain numeric arrays")
    if (byte_count := math.prod(shape) * dtype.itemsize) > size - file.tell():
        raise InputError(f"{name} is truncated: an array of shape {shape} requires {byte_count:,} bytes")
    location = location if byte_count >= _MIN_MAPPED_BYTES else None
    if not location and byte_count > MAX_UNPACKED_BYTES:
        limit = f"the limit of {MAX_UNPACKED_BYTES >> 30} GB"
        raise InputError(f"{name} decompresses to {byte_count:,} bytes, over {limit}; save it with np.save")
    try:
        if location:
            return np.memmap(location[0], dtype, "r", location[1] + file.tell(), shape, "F" if is_fortran else "C")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise InputError(f"{name} is corrupt ({error})") from None


def read_npz(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            return {x.filename.removesuffix(".npy"): partial(_read_member, path, x) for x in archive.infolist()}
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        raise InputError("the file is not in the .npz format that np.savez writes, or is truncated") from None


def _read_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    name = f"the array {member.filename.removesuffix('.npy')}"
    try:
        with path.open("rb") as raw_file, zipfile.ZipFile(path) as archive, archive.open(member) as file:
            raw_file.seek(member.header_offset + 26)  # a zip entry's 30-byte header ends with the lengths of two fields
            data_offset = member.header_offset + 30 + sum(struct.unpack("<HH", raw_file.read(4)))
            location = (path, data_offset) if member.compress_type == zipfile.ZIP_STORED else None
            return _read_array(file, name, member.file_size, location)
    except InputError:
        raise
    except Exception as error:  # each decompressor has its own exception types
        raise InputError(f"{name} is corrupt ({error})") from None


def read_mat(path: Path) -> Archive:
    """Return the variables in `path`, with a struct's fields as `struct.field` and a cell array as a list."""
    try:
        with path.open("rb") as file, suppress_warnings():
            variables = loadmat(file, spmatrix=False)
    except NotImplementedError:
        raise InputError("the file is in MATLAB's unsupported v7.3 format; save it with save(name, '-v7')") from None
    except Exception as error:
        raise InputError(f"the file is not in MATLAB's .mat format, or is corrupt ({error})") from None
    return dict(_flatten_structs({name: value for name, value in variables.items() if not name.startswith("__")}))


def _flatten_structs(variables: dict[str, object]) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, value in variables.items():
        if type(value) is np.ndarray and value.dtype.names and value.size == 1:
            yield from _flatten_structs({f"{name}.{field}": value[field].item() for field in value.dtype.names})
        else:
            yield name, partial(_convert_variable, name, value)


def _convert_variable(name: str, value: Any) -> object:
    if not hasattr(value, "dtype") or value.dtype.names:
        raise InputError(f"{name} is a MATLAB object, not an array; for an ss model, save [A, B] = ssdata({name})")
    return list(value.ravel()) if value.dtype == object and value.size else value
