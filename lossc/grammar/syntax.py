"""The syntax tree. Every node knows where it was written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from lossc.errors import Diagnostic, SpecError


@dataclass(frozen=True)
class Source:
    file: str
    text: str = field(repr=False)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


@dataclass(frozen=True)
class Position:
    source: Source
    line: int
    column: int

    def error(self, message: str, hint: str) -> SpecError:
        text = self.source.lines[self.line - 1]
        return SpecError(Diagnostic(self.source.file, self.line, self.column, text, message, hint))


@dataclass(frozen=True)
class Expr:
    at: Position

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    def walk(self) -> Iterator[Expr]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class Number(Expr):
    value: int | float


@dataclass(frozen=True)
class Name(Expr):
    name: str
    member: str | None = None


@dataclass(frozen=True)
class Read(Expr):
    tensor: Name
    subscripts: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.subscripts


@dataclass(frozen=True)
class Operation(Expr):
    """An operator as it is spelled. The operands of "if" are (then, condition, else)."""

    operator: str
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True)
class Call(Expr):
    function: Name
    arguments: tuple[tuple[Name | None, Expr], ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(value for _, value in self.arguments)


@dataclass(frozen=True)
class Binder:
    index: Name
    extent: Expr | None


@dataclass(frozen=True)
class Reduction(Expr):
    function: Name
    body: Expr
    binders: tuple[Binder, ...]
    condition: Expr | None

    @property
    def children(self) -> tuple[Expr, ...]:
        extents = [binder.extent for binder in self.binders]
        return tuple(part for part in (self.body, self.condition, *extents) if part)


@dataclass(frozen=True)
class Group:
    name: Name


@dataclass(frozen=True)
class Parameter:
    name: Name
    type: Name
    shape: tuple[Expr | Group, ...] | None
    default: Expr | None


@dataclass(frozen=True)
class Definition:
    name: Name
    binders: tuple[Binder, ...]
    value: Expr

    @property
    def at(self) -> Position:
        return self.name.at


@dataclass(frozen=True)
class Require:
    at: Position
    condition: Expr
    message: str | None


@dataclass(frozen=True)
class Output:
    at: Position
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Return:
    at: Position
    value: Expr
    per: Expr | None
    where: Expr | None


Statement = Definition | Require | Output | Return


@dataclass(frozen=True)
class Block:
    """A `loss` or an `op`."""

    is_loss: bool
    name: Name
    parameters: tuple[Parameter, ...]
    doc: str
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Helper:
    """A `def`."""

    name: Name
    parameters: tuple[tuple[Name, Expr | None], ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Import:
    at: Position
    origin: str
    is_path: bool
    names: tuple[tuple[Name, Name], ...]  # (name there, name here)


Datum = Expr | str | list["Datum"]


@dataclass(frozen=True)
class Expectation:
    subject: Name
    name: Name | None
    value: Datum


@dataclass(frozen=True)
class Example:
    at: Position
    title: str
    function: Name
    arguments: tuple[tuple[Name | None, Datum], ...]
    expectations: tuple[Expectation, ...]


Item = Block | Helper | Import | Example
