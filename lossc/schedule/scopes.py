"""What lowering keeps track of: the work of a pass, and the values that each loop has at hand."""

from __future__ import annotations

from dataclasses import dataclass, field

from lossc.ir.build import identity
from lossc.ir.nodes import Index, Node, Reduce, Scan
from lossc.schedule import loops as ir

Nest = tuple[Index, ...]
Cell = tuple[ir.Buffer, tuple[Node, ...]]


@dataclass(frozen=True, eq=False)
class Sink:
    """What a job adds to memory at each point of a row's `nest`."""

    buffer: ir.Buffer
    keys: tuple[Node, ...]
    value: Node
    nest: Nest

    @property
    def cell(self) -> Cell:
        return self.buffer, self.keys

    @property
    def is_idle(self) -> bool:
        """True for a pass that would change no cell."""
        is_a_pass = bool(self.nest) and self.buffer.is_folded
        return is_a_pass and self.value is identity(self.buffer.op, self.value.kind)


Work = Reduce | Scan | Sink


def with_identity(item: Work) -> tuple[Node, Node]:
    op = item.buffer.op if isinstance(item, Sink) else item.op
    return term_of(item), identity(op, term_of(item).kind)


def is_plain_fold(item: Work) -> bool:
    return item.buffer.is_folded if isinstance(item, Sink) else type(item) is Reduce


def term_of(item: Work) -> Node:
    return item.body if isinstance(item, Reduce) else item.value if isinstance(item, Sink) else item


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    counters: dict[Index, ir.Counter]
    body: list[ir.Statement] = field(default_factory=list)
    values: dict[Node, ir.Var] = field(default_factory=dict)
    loop: ir.Loop | None = None

    def chain(self) -> list[Scope]:
        return [*(self.parent.chain() if self.parent else []), self]

    def find(self, node: Node) -> ir.Var | None:
        return self.values.get(node) or (self.parent.find(node) if self.parent else None)

    def covers(self, other: Scope) -> bool:
        """True if its loop takes every step that the other's does."""
        span = self.loop and self.loop.span
        return not span or bool(other.loop and other.loop.span == span)

    def home(self, node: Node) -> Scope:
        """The outermost scope that binds the node's indices."""
        return next(scope for scope in self.chain() if node.free <= scope.counters.keys())
