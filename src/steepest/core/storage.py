"""Files that are either whole or absent, and arrays stored with a version and a checksum."""

import contextlib
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array

VERSIONS = {"policy": 2, "checkpoint": 3, "run": 3, "comparison": 3, "study": 1, "model": 1}
MAX_FILE_BYTES = 8 * 2**30
MAX_JSON_BYTES = 2**28


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise SteepestError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then replaces `path` in one step: a crash or a full disk leaves the old file intact.

    It lies in a folder of its own, so that all that a killed writer left there goes with the next attempt.
    """
    drafts = path.parent / f".{path.name}.partial"
    draft = drafts / path.name
    with writing(path):
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.unlink(missing_ok=True)  # In someone else's folder it could be a link to any file.
        drafts.mkdir()
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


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
        if array.dtype.char not in "?bhilqBHILQefdF":
            raise SteepestError(f"Cannot write {path}: {name} has the type {array.dtype}, which it cannot hold.")
    stamped = json.loads(json.dumps(stamp(kind) | dict(header)))  # As it will be when read.
    stamped["checksum"] = _checksum(stamped, tensors)
    with replacing(path) as draft:
        draft.touch()
        usual = draft.stat().st_mode  # The library makes a file that only its owner can read.
        safetensors.numpy.save_file(tensors, draft, {"steepest": json.dumps(stamped)})
        draft.chmod(usual)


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


def _checksum(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()
