"""The errors that lossc raises for its users."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


class LosscError(Exception):
    """Base of every error that is the user's to fix."""


class InputError(LosscError, ValueError):
    """A call's arguments do not fit the spec."""


class BuildError(LosscError, RuntimeError):
    """A kernel could not be built, stored, loaded or launched."""


@dataclass(frozen=True)
class Diagnostic:
    """One fault in a spec, and where it is."""

    file: str
    line: int
    column: int
    source_line: str
    message: str
    hint: str

    def __str__(self) -> str:
        start = max(0, self.column - 81)  # a very long line is cut around the caret
        shown = self.source_line[start : start + 160]
        indent = len(shown[: self.column - 1 - start].expandtabs(4))
        return (
            f"{self.file}:{self.line}:{self.column}: {self.message}\n"
            f"    {shown.expandtabs(4)}\n    {' ' * indent}^\nhint: {self.hint}"
        )


class SpecError(LosscError):
    """A spec is not valid. `diagnostics` holds every fault that was found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that names the closest known word, if one is close."""
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise
