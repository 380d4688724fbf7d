"""What the names of a block stand for while it is being checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from lossc.ir.build import TRUE
from lossc.ir.indexing import substitute
from lossc.ir.nodes import Index, Node
from lossc.passes.witnesses import Faults

# One declared dimension. It is several sizes, or none, when a called block's group stands for them.
Axis = tuple[Node, ...]


@dataclass(frozen=True)
class Value:
    """An expression, and the faults that evaluating it can meet.

    They travel apart from the node, since simplifying `0 * x[i]` must not excuse the read.
    """

    node: Node
    faults: Faults = field(default_factory=dict)

    def at(self, places: Mapping[Index, Node]) -> Value:
        faults = {fault: substitute(witness, places) for fault, witness in self.faults.items()}
        return Value(substitute(self.node, places), faults)


@dataclass(frozen=True)
class Definition:
    """A parameter or a named formula. It has one index for each size of each axis."""

    value: Value
    axes: tuple[Axis, ...] = ()
    indices: tuple[Index, ...] = ()


@dataclass(frozen=True)
class Size:
    axis: Axis


@dataclass(frozen=True)
class BoundIndex:
    indices: tuple[Index, ...]
    has_stated_range: bool

    @property
    def axis(self) -> Axis:
        return tuple(index.size for index in self.indices)


@dataclass(frozen=True)
class Instance:
    """A block applied to tensors. Its elements and weights are 0 wherever `where` is false."""

    is_loss: bool
    elements: Definition
    weight: Value
    outputs: dict[str, Definition]
    where: Node = TRUE


class Broken:
    """A name whose definition had an error."""


class AlreadyReportedError(Exception):
    """A statement uses a `Broken` name, and is skipped without a message of its own."""


Meaning = Definition | Size | BoundIndex | Instance | Broken
