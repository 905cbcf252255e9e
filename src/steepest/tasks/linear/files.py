"""The variables in a .toml, .npz or .mat file."""

import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from steepest.core.errors import SteepestError
from steepest.tasks.linear.matrices import MAX_DIMENSION

MAX_FILE_BYTES = 256 * 2**20

Wanted: TypeAlias = Callable[[str], bool]

_MAX_ARRAY_BYTES = 16 * MAX_DIMENSION**2 + 1024
_TOO_LARGE = f"an array beyond the limit of {MAX_DIMENSION:,} states and inputs"
_HOW_TO_SAVE = "MATLAB's v7.3 format and Octave's text format are not supported: use save('-v7', 'system.mat')."


def read(path: Path, wanted: Wanted) -> dict[str, Any]:
    """Every variable by its name. A workspace holds many, and those that are not wanted may be left unread.

    A variable that was not read has words in place of its value, for the message if it is needed after all.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise SteepestError("There is no such file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SteepestError(f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        return READERS[suffix](path, wanted)
    except Exception as error:  # The parsers answer a damaged file with a dozen kinds of error.
        advice = f". {_HOW_TO_SAVE}" if suffix == ".mat" else ""
        raise SteepestError(f"Cannot read it as a {suffix} file: {str(error).rstrip('.')}{advice}") from error


def _read_toml(path: Path, wanted: Wanted) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def _read_npz(path: Path, wanted: Wanted) -> dict[str, Any]:
    content: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            content[name] = _TOO_LARGE
            if wanted(name) and member.file_size <= _MAX_ARRAY_BYTES:
                try:
                    content[name] = _plain(np.lib.format.read_array(archive.open(member), allow_pickle=False))
                except ValueError:
                    content[name] = "a pickled or damaged array"
    return content


def _read_mat(path: Path, wanted: Wanted) -> dict[str, Any]:
    """Variables are read one by one, because SciPy can neither list MATLAB's objects nor tell two apart."""
    from scipy.io import matlab

    content: dict[str, Any] = {}
    with path.open("rb") as file:
        is_v5 = matlab.matfile_version(file)[0] == 1
        for name, part in matlab.varmats_from_mat(file) if is_v5 else [(v[0], file) for v in matlab.whosmat(file)]:
            if name == "None":
                content[matlab.loadmat(part)[name][0][0].decode()] = "a MATLAB object"
            elif name and wanted(name) and max(_shape(matlab.whosmat(part), name)) <= MAX_DIMENSION:
                content[name] = _plain(matlab.loadmat(part, variable_names=[name], squeeze_me=True)[name])
            elif name:
                content[name] = _TOO_LARGE
    return content


def _shape(listing: list[tuple[str, tuple[int, ...], str]], name: str) -> tuple[int, ...]:
    return next(shape for found, shape, _ in listing if found == name) or (1,)


def _plain(value: Any) -> Any:
    """These formats wrap single numbers in arrays, and MATLAB pads strings to one length."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "U":
        return np.char.rstrip(value).ravel().tolist()
    return value.item() if value.size == 1 else value


READERS = {".toml": _read_toml, ".npz": _read_npz, ".mat": _read_mat}
