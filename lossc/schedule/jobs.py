"""Cuts a program into jobs: tensors that go to memory, each with the rows that it is computed by.

A job's *rows* are the free indices of the innermost folds in it. Those folds run inside the job,
a row at a time, and never reach memory. Every other fold is a job of its own.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Node,
    Reduce,
    Scan,
    Symbol,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES

Rows = frozenset[Index]


@dataclass(frozen=True)
class Memory:
    """The runtime's `Layout`, in the program's own dimensions."""

    order: tuple[Node, ...] = ()  # the largest input's dimensions
    lanes: Node | None = None
    split: tuple[Node, ...] = ()
    inner: tuple[Node, ...] = ()

    def is_lanes(self, size: Node) -> bool:
        return self.lanes is not None and _is_along(size, self.lanes)

    def is_split(self, index: Index) -> bool:
        return any(_is_along(index.size, dim) for dim in self.split)

    def is_short(self, size: Node) -> bool:
        is_inner = any(_is_along(size, dim) for dim in self.inner)
        return (is_inner or is_few(size)) and not self.is_lanes(size)

    def nest(self, indices: Rows) -> tuple[Index, ...]:
        """The loop order, outermost first."""

        def depth(index: Index) -> tuple[bool, int]:
            places = [i for i, dim in enumerate(self.order) if _is_along(index.size, dim)]
            return self.is_lanes(index.size), max(places, default=-1)

        return tuple(sorted(in_order(indices), key=depth))


def is_few(size: Node) -> bool:
    return isinstance(size, Const) and 0 < size.value <= 16


def _is_along(size: Node, dim: Node) -> bool:
    """True for the dimension itself, and for a range narrowed from it."""
    return size is dim or (isinstance(dim, Symbol) and dim in postorder([size]))


@dataclass(eq=False)
class Job:
    table: Table
    rows: Rows | None  # None if it has no folds inside, so that any loop order will do
    stored: dict[Node, Table]  # the folds, and functions of them, that it reads from memory
    needs: list[Table]
    nodes: set[Node]
    chain: Scan | None = None  # a long scan that tasks share, along the innermost outer loop
    result: str | None = None
    after: list[Job] = field(default_factory=list)

    @property
    def domain(self) -> Rows:
        return frozenset(self.table.over)


def rows_of(fold: Reduce | Scan) -> Rows:
    return fold.free - {fold.index} if isinstance(fold, Scan) else fold.free


def surface(*roots: Node, stops: Container[Node] = ()) -> Iterator[Node]:
    """The nodes of an expression, down to and including its folds, tensors and `stops`."""
    return postorder(roots, lambda n: not isinstance(n, Reduce | Scan | Tensor) and n not in stops)


def _is_worth_a_table(node: Node, rows: Rows | None) -> bool:
    """True for a slow function of a fold across the rows, which each row would compute again."""
    if not (rows and isinstance(node, Apply) and rows - node.free and node.free - rows):
        return False
    parts = list(surface(node))
    steps = [PRIMITIVES[n.op] for n in parts if isinstance(n, Apply) and n.free == node.free]
    is_slow = any(step.is_costly or step.name in ("div", "ratio") for step in steps)
    return is_slow and any(isinstance(n, Reduce) and n.free == node.free for n in parts)


class Cutter:
    def __init__(self, roots: list[Node], memory: Memory) -> None:
        self.memory = memory
        self.innermost: set[Node] = set()
        # The indices of the rows of the innermost folds at each node's surface.
        reached: dict[Node, Rows] = {}
        for node in postorder(roots):
            below = frozenset[Index]().union(*(reached[child] for child in node.children))
            if isinstance(node, Reduce | Scan) and self._runs_in_a_row(node, below):
                self.innermost.add(node)
                below = rows_of(node)
            elif isinstance(node, Reduce | Scan | Tensor):
                below = frozenset()
            reached[node] = below

    def _runs_in_a_row(self, fold: Reduce | Scan, rows_below: Rows) -> bool:
        if isinstance(fold, Scan):
            is_across = any(self.memory.is_lanes(index.size) for index in rows_of(fold))
            return is_across or not self.memory.is_split(fold.index)
        is_long = any(map(self.memory.is_split, fold.over))
        return bool(fold.free) and not is_long and rows_below.isdisjoint(fold.over)

    def cut(self, table: Table) -> Job:
        domain, body = frozenset(table.over), table.body
        is_whole_scan = isinstance(body, Scan) and table.op == "set" and body.free == domain
        chain = (
            body
            if isinstance(body, Scan) and is_whole_scan and body not in self.innermost
            else None
        )
        rows = domain if chain else self._choose_rows(table)
        job = Job(table, rows, {}, [], set(), chain)
        inner = domain - (domain if rows is None else rows)
        pending = [(root, inner) for root in (chain.args if chain else table.children)]
        seen = set(pending)
        while pending:
            root, nest = pending.pop()
            tabled = {node for node in surface(root) if _is_worth_a_table(node, rows)}
            for node in surface(root, stops=tabled):
                job.nodes.add(node)
                if isinstance(node, Table):
                    job.needs.append(node)
                elif isinstance(node, Reduce | Scan) and self._is_inline(node, rows, nest):
                    along = frozenset(node.over) if isinstance(node, Reduce) else nest
                    fresh = [(c, along) for c in node.children if (c, along) not in seen]
                    seen.update(fresh)
                    pending += fresh
                elif isinstance(node, Reduce | Scan) or node in tabled:
                    job.stored[node] = self._store(node)
                    job.needs.append(job.stored[node])
        return job

    def _is_inline(self, fold: Reduce | Scan, rows: Rows | None, nest: Rows) -> bool:
        is_alone = isinstance(fold, Reduce) or nest == {fold.index}
        return fold in self.innermost and rows_of(fold) == rows and is_alone

    def _choose_rows(self, table: Table) -> Rows | None:
        domain = frozenset(table.over)
        if isinstance(table.body, Scan) and table.op == "set" and table.body.free == domain:
            return rows_of(table.body)
        candidates = [
            rows_of(node)
            for node in surface(*table.children)
            if isinstance(node, Reduce | Scan) and node in self.innermost
            if isinstance(node, Reduce) or node.free == domain
        ]

        def merit(rows: Rows) -> tuple[int, bool]:
            return len(rows), not any(self.memory.is_lanes(index.size) for index in rows)

        # A few coordinates share most of their work, and their memory.
        few = {i for i in domain if self.memory.is_short(i.size)}
        has_lanes = any(self.memory.is_lanes(index.size) for index in domain)
        return max(candidates, key=merit, default=domain - few if few and has_lanes else None)

    def _store(self, fold: Node) -> Table:
        keys = self.memory.nest(fold.free)
        dims = tuple(index.size for index in keys)
        if not isinstance(fold, Reduce):
            return Table(fold.kind, dims, "set", keys, keys, fold)
        return Table(fold.kind, dims, fold.op, keys + fold.over, keys, fold.body)
