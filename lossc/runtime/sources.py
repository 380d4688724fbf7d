"""Reads spec files, from the library or from a path."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from lossc.errors import Diagnostic, SpecError
from lossc.runtime.signature import resource_directory

LIBRARY = "library:"


@functools.cache
def library_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in resource_directory("specs").glob("*.loss")))


def library_path(name: str) -> Path:
    return resource_directory("specs") / f"{name}.loss"


def locate(spec: str | os.PathLike[str]) -> Path:
    """The file that a path or a library name stands for."""
    is_library = isinstance(spec, str) and spec in library_names() and not os.path.isfile(spec)
    return library_path(str(spec)) if is_library else Path(spec)


def read_spec(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = f"the file is not UTF-8 text (byte 0x{error.object[error.start]:02x})"
        raise SpecError(Diagnostic(str(path), line, 1, "", message, "save it as UTF-8")) from None


def read_import(file: str, key: str) -> str:
    """The text for a key of `Spec.imports`, as it now is on disk."""
    if key.startswith(LIBRARY):
        return read_spec(library_path(key.removeprefix(LIBRARY)))
    return read_spec(Path(file).parent / key)
