"""Compiled programs on disk, so that a second run starts sooner. Any process may read or write at any moment."""

import contextlib
import os
import tempfile
import zlib
from pathlib import Path

MAX_BYTES = 256 * 2**20


class ProgramCache:
    """JAX's own cache never replaces a truncated entry. Here an entry ends in a checksum, or counts as absent.

    A disk that is full or read-only only costs compilation time.
    """

    def __init__(self, folder: Path, limit: int = MAX_BYTES) -> None:
        self.folder, self.limit = folder, limit
        self._room = 0  # Bytes that may be added before the folder is measured again.

    def get(self, key: str) -> bytes | None:
        path = self.folder / f"{key}-cache"
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return entry[:-4] if entry[:-4] and entry[-4:] == _checksum(entry[:-4]) else None

    def put(self, key: str, program: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(dir=self.folder)
            try:
                with open(handle, "wb") as file:
                    file.write(program + _checksum(program))
                os.replace(draft, self.folder / f"{key}-cache")
            finally:
                Path(draft).unlink(missing_ok=True)
            self._room -= len(program)
            if self._room < 0:
                self._prune()

    def _prune(self) -> None:
        """Keep the most recently used entries that fit, with a tenth of the limit to spare."""
        self._room = self.limit // 10
        free = self.limit - self._room
        for entry in sorted(os.scandir(self.folder), key=lambda entry: -entry.stat().st_mtime_ns):
            free -= entry.stat().st_size
            if free < 0:
                os.unlink(entry)


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(4)
