"""The disk cache. Entries appear whole or not at all, and a damaged one counts as missing."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lossc.errors import BuildError
from lossc.runtime.signature import resource_directory


def directory() -> Path:
    """A folder of this user's own, even where `LOSSC_CACHE_DIR` is shared."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.path.expanduser(os.environ.get("LOSSC_CACHE_DIR", ""))
    return Path(chosen or Path(base, "lossc"), f"user-{os.getuid()}")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _compiler_fingerprint() -> str:
    """Changes with any file of lossc itself, so that an upgrade meets no stale entry."""
    package = Path(__file__).parents[1]
    files = [
        *package.rglob("*.py"),
        *package.rglob("*.lark"),
        *resource_directory("templates").rglob("*.j2"),
    ]
    return digest(
        repr(sorted((f.name, (s := f.stat()).st_size, s.st_mtime_ns) for f in files)).encode()
    )


def key(*parts: object) -> str:
    return digest(ascii((_compiler_fingerprint(), parts)).encode())


def _is_private(folder: Path) -> bool:
    status = folder.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def read(name: str) -> Any:
    """The record under a key, or None."""
    try:
        if not _is_private(directory()):
            return None
        checksum, _, text = (directory() / f"{name}.json").read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(text) if checksum == digest(text).encode() else None


def _write_file(name: str, content: bytes) -> Path | None:
    folder = directory()
    try:
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError("other users can write to it")
        with tempfile.TemporaryDirectory(dir=folder, prefix="partial-") as staging:
            Path(staging, name).write_bytes(content)
            Path(staging, name).chmod(0o600)
            return Path(staging, name).replace(folder / name)
    except OSError as error:
        cause = error.strerror or error
        warnings.warn(
            f"lossc cannot use the cache {folder} ({cause}), "
            "and will compile again in every process; set LOSSC_CACHE_DIR",
            stacklevel=1,
        )
        return None


def write(name: str, record: Any) -> None:
    text = json.dumps(record).encode()
    _write_file(f"{name}.json", digest(text).encode() + b"\n" + text)


def is_intact(binary: Path) -> bool:
    """A binary is named after its content. Loading a truncated one would crash the process."""
    try:
        return digest(binary.read_bytes()) == binary.stem
    except OSError:
        return False


@contextlib.contextmanager
def built(
    name: str, build: Callable[[], tuple[list[bytes], Any]]
) -> Iterator[tuple[list[Path], Any]]:
    """Some binaries' files and the record that goes with them, built now unless they are cached."""
    if entry := read(name):
        paths = [directory() / file for file in entry["binaries"]]
        if all(map(is_intact, paths)):
            yield paths, entry["record"]
            return
    contents, record = build()
    files = [f"{digest(content)}.bin" for content in contents]
    if all(map(_write_file, files, contents)):
        write(name, {"binaries": files, "record": record})
        yield [directory() / file for file in files], record
        return
    try:
        with tempfile.TemporaryDirectory(prefix="lossc-") as folder:
            for file, content in zip(files, contents, strict=True):
                Path(folder, file).write_bytes(content)
            yield [Path(folder, file) for file in files], record
    except OSError as error:
        raise BuildError(f"there is nowhere to put a built kernel: {error}") from None
