"""Replace a file whole or not at all."""

import hashlib
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from qpcells.core.errors import QpcellsError

_PARTIAL = ".qpcells-partial"
_LARGEST_WRITE_BYTES = 256 << 10


class _Piecewise(io.FileIO):
    def write(self, data: Any, /) -> int:
        return super().write(data[:_LARGEST_WRITE_BYTES])


def open_large(path: Path) -> BinaryIO:
    """Open a file for writing much, which reaches the system in small pieces.

    Linux caches a large write in huge pages. A virtual machine hands those back to its host when
    they are free, and getting one again takes ten times as long as filling it.
    """
    return io.BufferedWriter(_Piecewise(path, "w"))


@contextmanager
def explained_write(path: Path) -> Iterator[None]:
    """Turn a failure to write at or near `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise QpcellsError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check that the folder is writable and that its disk has room."
        ) from error


def exists(path: Path) -> bool:
    """`Path.exists` says no when a disk fails to answer, and a user's file would be replaced."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, last_check: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield a new path beside `path`, which takes its place if the block ends without error.

    `last_check` runs at the last moment before that, and may raise to call it off.
    """
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{_PARTIAL}")
    with explained_write(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            flush(partial)
            with suppress(OSError):  # a new file, or a share that has no permissions
                shutil.copymode(path, partial)
            if last_check:
                last_check()
            os.replace(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_whole(path: Path, content: bytes) -> None:
    """Write a small file through `replacing`."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed `replacing` left. Only call this while holding the folder's lock."""
    for path in folder.glob(f".*{_PARTIAL}"):
        path.unlink()


def scratch_file(folder: Path) -> BinaryIO:
    """Open a nameless file that vanishes with the process, even a killed one.

    It goes in the project's folder: the system's temporary folder is often held in memory.
    """
    with explained_write(folder):
        return tempfile.TemporaryFile(dir=folder)


def digest(path: Path | None) -> str | None:
    """Return a file's SHA-256, or None if there is no file."""
    if path is None or not exists(path):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_within(path: Path, limit_bytes: int) -> None:
    if path.stat().st_size > limit_bytes:
        raise QpcellsError(f"{path} is over the limit of {limit_bytes // 10**6} MB. Split it up.")


@contextmanager
def explained_read(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QpcellsError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_limited(path: Path, limit_bytes: int) -> bytes:
    """Read a file that the user named, unless it is larger than any real one."""
    with explained_read(path):
        require_within(path, limit_bytes)
        return path.read_bytes()
