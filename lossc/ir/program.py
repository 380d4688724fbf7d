"""A whole computation: named results, and the checks on the data that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lossc.ir.indexing import rebuild
from lossc.ir.nodes import Index, Node, postorder


@dataclass(frozen=True)
class Result:
    indices: tuple[Index, ...]
    node: Node

    @property
    def dims(self) -> tuple[Node, ...]:
        return tuple(index.size for index in self.indices)


@dataclass(frozen=True)
class Fault:
    """A way in which data can be bad.

    Its witness is an integer node: INT_MAX where all is well, else the position of the bad element
    in the input `culprit`, or with no culprit the bad subscript itself.
    """

    message: str
    culprit: str | None = None
    size: Node | None = None  # of the dimension, for a subscript out of range


@dataclass(frozen=True)
class Program:
    results: dict[str, Result]
    checks: dict[Fault, Result]
    names: dict[Node, str] = field(default_factory=dict)  # the spec's names, for display
    # A result that is to be multiplied by this scalar at the end, unless it is 1.
    corrections: dict[str, Node] = field(default_factory=dict)
    # Tables that set some cells of a result again, before that.
    patches: dict[str, tuple[Node, ...]] = field(default_factory=dict)

    @property
    def roots(self) -> list[Node]:
        results = [*self.results.values(), *self.checks.values()]
        patches = (patch for some in self.patches.values() for patch in some)
        return [*(result.node for result in results), *self.corrections.values(), *patches]

    def replaced(self, new: Mapping[Any, Node]) -> Program:
        """A node around a replaced one is a new node, and so stays."""
        return self.rewrite(lambda node: new.get(node, node))

    def replaced_outermost(self, new: Mapping[Node, Node]) -> Program:
        return self._with(rewrite(self.roots, lambda node: node, new))

    def rewrite(self, rule: Callable[[Node], Node], frozen: Iterable[Node] = ()) -> Program:
        found = self._with(rewrite(self.roots, rule, {node: node for node in frozen}))
        return self if found.roots == self.roots else found  # freezing drops the names within

    def _with(self, new: Mapping[Node, Node]) -> Program:
        return Program(
            {name: replace(r, node=new[r.node]) for name, r in self.results.items()},
            {fault: replace(r, node=new[r.node]) for fault, r in self.checks.items()},
            {new[node]: name for node, name in self.names.items() if node in new},
            {name: new[node] for name, node in self.corrections.items()},
            {name: tuple(new[patch] for patch in some) for name, some in self.patches.items()},
        )


@dataclass(frozen=True)
class PairKernel:
    """What a pairing needs in place of one matrix product."""

    term: Node
    side: int  # of the operand across whose rows the lanes run
    is_pull: bool  # it adds to that operand's gradient; else it gives a tile
    dtypes: tuple[str, str]  # in which it reads that operand and the other


def rewrite(
    roots: Iterable[Node], rule: Callable[[Node], Node], finished: Mapping[Node, Node] | None = None
) -> dict[Node, Node]:
    """What each node becomes when `rule` is applied from the leaves, or from `finished`, up."""
    new = dict(finished or {})
    for node in postorder(roots, lambda node: node not in new):
        if node not in new:
            new[node] = rule(rebuild(node, [new[child] for child in node.children]))
    return new
