"""Linear systems by name: the built-in ones, and .toml, .npz and .mat files."""

import inspect
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError, unknown
from steepest.tasks.linear.matrices import MAX_DIMENSION
from steepest.tasks.linear.system import LinearSystem

MAX_FILE_BYTES = 256 * 2**20

_BUILT_IN: dict[str, dict[str, Any]] = {
    # Both are the test problems of Recht (2018); the Laplacian is due to Dean et al.
    "lqr/double-integrator": {
        "A": [[1, 1], [0, 1]],
        "B": [0, 1],
        "Q": [1, 0],
        "R": 1,
        "x0": [-1, 0],
        "noise_std": 0.01,
        "horizon": 10,
        "state_names": ["position", "velocity"],
        "input_names": ["force"],
    },
    "lqr/laplacian": {
        "A": [[1.01, 0.01, 0], [0.01, 1.01, 0.01], [0, 0.01, 1.01]],
        "B": np.eye(3),
        "Q": 1,
        "R": 1000,
        "noise_std": 1,
        "horizon": 100,
    },
}
_KEYS = {name.lower(): name for name in inspect.signature(LinearSystem).parameters}
_ALIASES = {"ts": "dt", "max_episode_steps": "horizon"}
_OUTPUT_MATRICES = ("c", "d")  # Saved with most models, and of no use to state feedback.


def from_name(name: str, args: Mapping[str, Any]) -> LinearSystem:
    """`args` replace what the built-in system or the file says."""
    changes = _arguments(args, "task argument")
    if name in _BUILT_IN:
        return LinearSystem(**_BUILT_IN[name] | changes)
    path = Path(name)
    if path.suffix.lower() not in _READERS:
        raise unknown("task", name, _BUILT_IN)
    try:
        return LinearSystem(**{"A": None} | _arguments(_read(path), "key") | changes)
    except SteepestError as error:
        raise SteepestError(f"{path}: {error}") from error


def _key(name: str) -> str | None:
    return _KEYS.get(_ALIASES.get(name.lower(), name.lower()))


def _arguments(given: Mapping[str, Any], kind: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for name, value in given.items():
        key = _key(name)
        if key is None:
            raise unknown(kind, name, _KEYS.values())
        if key in arguments:
            raise SteepestError(f"{key} is given twice, as {spelling[key]} and as {name}.")
        arguments[key], spelling[key] = value, name
    return arguments


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SteepestError("There is no such file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SteepestError(f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        return _READERS[path.suffix.lower()](path)
    except SteepestError:
        raise
    except Exception as error:  # The parsers answer a damaged file with a dozen kinds of error.
        raise SteepestError(f"Cannot read it as a {path.suffix.lower()} file: {error}") from error


def _read_toml(path: Path) -> dict[str, Any]:
    content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {name: value for name, value in content.items() if name.lower() not in _OUTPUT_MATRICES}


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}
    wanted = _wanted(sizes, limit=16 * MAX_DIMENSION**2 + 1024)
    with np.load(path, allow_pickle=False) as arrays:
        return {name: _plain(arrays[name]) for name in wanted}


def _read_mat(path: Path) -> dict[str, Any]:
    import scipy.io

    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:
            raise SteepestError("MATLAB's v7.3 format is not supported. Save it with: save(file, '-v7')")
        shapes = {name: max(shape, default=0) for name, shape, _ in scipy.io.whosmat(file)}
        wanted = _wanted(shapes, limit=MAX_DIMENSION)
        content = scipy.io.loadmat(file, variable_names=wanted, squeeze_me=True)
    return {name: _plain(content[name]) for name in wanted}


def _wanted(sizes: Mapping[str, int], limit: int) -> list[str]:
    """The system's variables. A saved workspace holds many others, which are left unread."""
    # Where both are there, B is the matrix and b is something else, such as a damping coefficient.
    wanted = [name for name in sizes if _key(name) == name or (_key(name) and _key(name) not in sizes)]
    for name in wanted:
        if sizes[name] > limit:
            raise SteepestError(f"{name} is too large: the limit is {MAX_DIMENSION:,} states and inputs.")
    if not any(_key(name) == "A" for name in wanted):
        raise SteepestError(
            f"A is missing; the file holds {', '.join(list(sizes)[:12]) or 'nothing'}. "
            "Save plain matrices under the names A, B, Q and R."
        )
    return wanted


def _plain(value: Any) -> Any:
    """These formats wrap single numbers in arrays, and MATLAB pads strings to one length."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "U":
        return np.char.rstrip(value).ravel().tolist()
    return value.item() if value.size == 1 else value


_READERS = {".toml": _read_toml, ".npz": _read_npz, ".mat": _read_mat}
