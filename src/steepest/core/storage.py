"""Files that are either whole or absent, and arrays stored with a version and a checksum."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array

VERSIONS = {"policy": 2, "checkpoint": 3, "run": 3, "comparison": 3, "study": 1}
MAX_FILE_BYTES = 8 * 2**30
MAX_JSON_BYTES = 2**28

# The names that safetensors gives to dtypes, in the order in which it lays arrays out. The widest come first.
_DTYPES = {
    "uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64", "float32": "F32", "uint32": "U32",
    "int32": "I32", "float16": "F16", "uint16": "U16", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteepestError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, *parts: bytes | memoryview | str) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file intact."""
    partial = path.parent / f".{path.name}.partial"
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # In someone else's folder it could be a link to any file.
            with partial.open("xb") as file:
                file.writelines(part.encode() if isinstance(part, str) else part for part in parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def finite_or_null(tree: trees.Tree) -> trees.Tree:
    """Strict JSON has no infinity, so a number that is not finite becomes null."""
    return trees.map_leaves(lambda _, x: None if isinstance(x, float) and not math.isfinite(x) else x, tree)


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"steepest-{kind}", "version": VERSIONS[kind]}


def check_stamp(path: Path, header: Any, kind: str) -> None:
    found = header.get("format") if isinstance(header, dict) else None
    if found != f"steepest-{kind}" or not isinstance(header.get("version"), int):
        raise SteepestError(f"{path} is not a Steepest {kind} file" + (f": it is a {found}." if found else "."))
    if header["version"] > VERSIONS[kind]:
        raise SteepestError(
            f"{path} has {kind} format {header['version']}, and this Steepest reads up to "
            f"{VERSIONS[kind]}. Upgrade Steepest."
        )


def read_json(path: Path, kind: str) -> dict[str, Any]:
    with _reading(path, kind, MAX_JSON_BYTES):
        content: dict[str, Any] = json.loads(path.read_bytes())
    check_stamp(path, content, kind)
    return content


def write_arrays(path: Path, kind: str, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name, array in tensors.items():
        if array.dtype.name not in _DTYPES:
            raise SteepestError(f"Cannot write {path}: {name} has the type {array.dtype}, which it cannot hold.")
    stamped = json.loads(json.dumps(stamp(kind) | dict(header)))  # As it will be when read.
    stamped["checksum"] = _checksum(stamped, tensors)
    write_atomically(path, *_safetensors_parts(tensors, {"steepest": json.dumps(stamped)}))


def read_arrays(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Array]]:
    with _reading(path, kind, MAX_FILE_BYTES), safetensors.safe_open(path, "numpy") as file:
        header = json.loads((file.metadata() or {}).get("steepest", "null"))
        check_stamp(path, header, kind)
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    if header.pop("checksum", None) != _checksum(header, arrays):
        raise SteepestError(f"{path} is damaged: its contents do not match their checksum.")
    return header, arrays


@contextlib.contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """Around code that interprets what was read from `path`, and runs nothing of the user's."""
    try:
        yield
    except SteepestError:
        raise
    except KeyError as error:
        raise SteepestError(f"{path} is damaged: it lacks {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError, StopIteration) as error:
        raise SteepestError(f"{path} is damaged: {error}.") from error


@contextlib.contextmanager
def _reading(path: Path, kind: str, most: int) -> Iterator[None]:
    try:
        if path.stat().st_size > most:
            raise SteepestError(f"{path} is larger than the limit of {most >> 20:,} MiB.")
        if not path.is_file():
            raise SteepestError(f"{path} is not a regular file.")
        yield
    except SteepestError:
        raise
    except OSError as error:
        raise SteepestError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise SteepestError(f"{path} is damaged, or is not a Steepest {kind} file ({error}).") from error


def _safetensors_parts(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """The bytes of `safetensors.numpy.save`, as views of the arrays.

    That function copies every array twice. `save_file` does not, but it makes a private temporary file of its
    own, which a kill would leave behind.
    """
    index: dict[str, Any] = {"__metadata__": metadata}
    views, end = [], 0
    for name in sorted(arrays, key=lambda name: (list(_DTYPES).index(arrays[name].dtype.name), name)):
        array = arrays[name]
        start, end = end, end + array.nbytes
        index[name] = {"dtype": _DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
        views.append(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).data)
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little"), header, *views]


def _checksum(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()
