"""Cuts a program into jobs: tensors that go to memory, each with the rows that it is computed by.

A job's *rows* are the free indices of the innermost folds in it. Those folds run inside the job,
a row at a time, and never reach memory. Every other fold is a job of its own.

Where lanes run across the rows, a row may also *enclose* a fold's short free indices. That fold is
then *nested*: it runs within the row's loops over them, and the folds around it run in the row too.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from lossc.ir.conditions import is_stored
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Kth,
    Load,
    Node,
    Reduce,
    Scan,
    Table,
    Tensor,
    postorder,
    reads_data,
)
from lossc.schedule.cost import COSTLY, SLOW
from lossc.schedule.memory import Memory, Rows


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
    own_cells: Rows = frozenset()  # tasks should share these out, rather than each have a copy
    host: Job | None = None  # another of its kernel's, to whose cells it adds

    @property
    def domain(self) -> Rows:
        return frozenset(self.table.over)

    def copied_along(self, rows: Rows) -> Rows:
        """Those of a kernel's rows along which each task would need a copy of a large table."""
        return rows - _cells(self.table) if self.own_cells - rows else Rows()


def _cells(table: Table) -> Rows:
    return Rows(key for key in table.keys if isinstance(key, Index))


def with_summed_rows_inside(outer: tuple[Index, ...], jobs: list[Job]) -> tuple[Index, ...]:
    """Over pairs, a GPU's thread then keeps a cell's sum in a register, and finds its span once."""
    cells = {_cells(job.table) for job in jobs}
    is_plain = all(job.rows is None and job.domain == {*outer} and not job.chain for job in jobs)
    if len(outer) < 3 or len(cells) > 1 or not is_plain or outer[-1] not in (kept := cells.pop()):
        return outer
    tables = [job.table for job in jobs]
    if any(len(t.keys) > len(kept) or _is_within_a_read(Rows(outer), t.body) for t in tables):
        return outer
    return *sorted(outer[:-1], key=lambda index: index not in kept), outer[-1]


def rows_of(fold: Reduce | Scan) -> Rows:
    return fold.free - {fold.index} if isinstance(fold, Scan) else fold.free


def surface(*roots: Node, stops: Container[Node] = ()) -> Iterator[Node]:
    """The nodes of an expression, down to and including its folds, tensors and `stops`."""
    return postorder(roots, lambda n: not isinstance(n, Reduce | Scan | Tensor) and n not in stops)


def _is_within_a_read(indices: Rows, term: Node) -> bool:
    reads = (n for n in surface(term) if isinstance(n, Load) and isinstance(n.tensor, Input))
    return any(indices <= read.free for read in reads)


def _is_worth_a_table(node: Node, rows: Rows | None, is_gpu: bool) -> bool:
    """True for a slow function of a fold across the rows, which each row would compute again.

    Beside a GPU's quick products, a column's fold from an earlier stage counts too.
    """
    if not (rows and isinstance(node, Apply) and rows - node.free and node.free - rows):
        return False
    parts = list(surface(node))
    folds: list[Node] = [n for n in parts if isinstance(n, Reduce)]
    is_slow = any(isinstance(n, Apply) and n.op in SLOW and n.free == node.free for n in parts)
    if is_gpu and len(node.free) == 1:
        folds += [n for n in parts if isinstance(n, Load) and is_stored(n.tensor)]
    return is_slow and any(fold.free == node.free for fold in folds)


def following(ops: Container[str], nodes: Iterable[Node]) -> set[Node]:
    """The floats that these primitives lead to at the same indices. Operands must come first."""
    found: set[Node] = set()
    for node in nodes:
        if isinstance(node, Apply) and node.kind == "float":
            follows = any(arg in found and arg.free == node.free for arg in node.args)
            found.update([node] if follows or node.op in ops else [])
    return found


def _is_a_coordinate(node: Node) -> bool:
    """True for a divided index, as a pixel's row is, and for a column of a list of points."""
    if isinstance(node, Load) and isinstance(node.tensor, Input):
        return node.kind == "float" and isinstance(node.subscripts[-1], Const)
    return getattr(node, "op", "") in ("floordiv", "mod") and not reads_data(node)


def _coordinates(nodes: list[Node]) -> set[Node]:
    """Those of one index with what follows from them, but for a wider read's subscripts."""
    reads = (node for node in nodes if isinstance(node, Load) and len(node.free) > 1)
    found: set[Node] = set()
    for node in nodes:
        if isinstance(node, Apply | Load) and len(node.free) == 1 and node.kind != "bool":
            is_one = _is_a_coordinate(node) or not found.isdisjoint(node.children)
            found.update([node] if is_one else [])
    return found.difference(surface(*reads))


def _repeated(
    roots: Iterable[Node], rows: Rows, loops: Rows, innermost: Rows, memory: Memory
) -> set[Node]:
    """Costly functions of the innermost index that an outer loop repeats, as a class's weight is.

    Their tables are no larger than one dimension, or than an input.
    """
    nodes = list(surface(*roots))
    folded: set[Node] = set()
    reads: dict[Node, set[Rows]] = {}
    for node in nodes:
        args = node.args if isinstance(node, Apply) else ()
        reads[node] = set[Rows]().union(*(reads[arg] for arg in args))
        match node:
            case Load(tensor=tensor) if not getattr(tensor, "name", "").startswith("$"):
                reads[node].add(Rows(i for i in node.subscripts if isinstance(i, Index)))
            case _ if isinstance(node, Reduce | Scan) or not folded.isdisjoint(args):
                folded.add(node)

    def is_repeated(node: Node) -> bool:
        # Within a row, the CPU has a buffer for one index, and a table would take the folds twice.
        stays = node in folded or (memory.can_nest and len(node.free - rows) == 1)
        around = rows if stays else loops
        return not all(memory.is_short(i.size) or i.size in memory.thin for i in around - node.free)

    return {
        node
        for node in following(COSTLY, nodes) | _coordinates(nodes)
        if node.free and memory.nest(innermost)[-1] in node.free and is_repeated(node)
        if len(node.free) == 1 or node.free in reads[node]
    }


def _nestable(folds: Iterable[Node], bound: Rows) -> set[Node]:
    """Those folds for which one order of loops, within those over `bound`, binds just their indices."""
    chosen: set[Node] = set()
    for fold in sorted(folds, key=lambda fold: (-len(fold.free), fold.digest)):
        if bound <= fold.free and all(fold.free <= other.free for other in chosen):
            chosen.add(fold)
    return chosen


class Cutter:
    def __init__(
        self, roots: list[Node], memory: Memory, wishes: Mapping[Table, Iterable[Table]]
    ) -> None:
        """`wishes` has further tables for some jobs, which their loops' spans read."""
        self.memory, self.wishes = memory, wishes
        self.rows: dict[Node, Rows] = {}  # of each fold that can run in a row
        reached: dict[Node, set[Node]] = {}  # such folds at each node's surface
        for node in postorder(itertools.chain(roots, *wishes.values())):
            below = set[Node]().union(*(reached[child] for child in node.children))
            if isinstance(node, Reduce):
                below = {fold for fold in below if not self.memory.is_foreign(fold, node.free)}
                below -= self._crossed(below, node.free, node.body)
            if isinstance(node, Reduce | Scan) and self._runs_in_a_row(node, below):
                rows_below = Rows().union(*(self.rows[fold] for fold in below))
                self.rows[node] = rows_of(node) - (memory.enclosed(node) - rows_below)
                below = {node}
            elif isinstance(node, Reduce | Scan | Tensor):
                below = set()
            reached[node] = below

    def _own_cells(self, cells: Rows, term: Node) -> Rows:
        """Of a sum over pairs, the indices along which tasks should share out its cells.

        Where one input has all the term's indices, a single pass over that counts for more.
        """
        long = Rows(index for index in term.free if not self.memory.is_short(index.size))
        is_owned = self.memory.has_many_tasks and not _is_within_a_read(long, term)
        return long & cells if is_owned and long - cells else Rows()

    def _crossed(self, folds: Iterable[Node], cells: Rows, term: Node) -> set[Node]:
        """Those that are cheap to store, and in whose rows each task would add to all the cells."""
        own = self._own_cells(cells, term)
        return {
            fold
            for fold in folds
            if own - (rows := self.rows[fold]) and rows - cells and _is_within_a_read(rows, term)
        }

    def _runs_in_a_row(self, fold: Reduce | Scan, below: set[Node]) -> bool:
        if isinstance(fold, Scan):
            is_across = self.memory.has_lanes(rows_of(fold))
            return is_across or not self.memory.is_split(fold.index)
        if not fold.free or any(map(self.memory.is_split, fold.over)):
            return False
        nested = {n for n in below if isinstance(n, Reduce) and not n.free.isdisjoint(fold.over)}
        has_own_rows = any(not self.rows[other].isdisjoint(fold.over) for other in below)
        return not has_own_rows and nested == _nestable(nested, fold.free)

    def cut(self, table: Table) -> Job:
        domain, body = frozenset(table.over), table.body
        is_whole_scan = isinstance(body, Scan) and table.op == "set" and body.free == domain
        chain = body if isinstance(body, Scan) and is_whole_scan and body not in self.rows else None
        rows = domain if chain else self._choose_rows(table)
        job = Job(table, rows, {}, [], set(), chain, own_cells=self._own_cells(_cells(table), body))
        outer = domain if rows is None else rows
        # Expressions, with the indices that are bound around their loops, and those of the loops.
        pending = [(chain.args if chain else table.children, outer, domain - outer)]
        seen = set(pending)
        while pending:
            roots, bound, nest = pending.pop()
            tabled = {node for node in surface(*roots) if self._is_tabled(node, rows, domain)}
            tabled |= _repeated(roots, outer, bound | nest, nest or bound, self.memory)
            nodes = list(surface(*roots, stops=tabled))
            job.nodes.update(nodes)
            inline = self._inline(nodes, rows, bound, nest)
            for node in nodes:
                if isinstance(node, Table):
                    job.needs.append(node)
                elif isinstance(node, Reduce | Scan) and node in inline:
                    along = frozenset(node.over) if isinstance(node, Reduce) else nest
                    if (inside := (node.children, rows_of(node), along)) not in seen:
                        seen.add(inside)
                        pending.append(inside)
                elif isinstance(node, Reduce | Scan) or node in tabled:
                    job.stored[node] = self._store(node)
                    job.needs.append(job.stored[node])
        job.needs += self.wishes.get(table, ())
        return job

    def _is_tabled(self, node: Node, rows: Rows | None, domain: Rows) -> bool:
        is_in_lanes = self.memory.has_lanes(node.free)
        if rows is None and self.memory.can_nest and is_in_lanes and node.free < domain:
            return isinstance(node, Apply) and any(isinstance(n, Reduce) for n in surface(node))
        return _is_worth_a_table(node, rows, self.memory.has_many_tasks)

    def _inline(self, nodes: list[Node], rows: Rows | None, bound: Rows, nest: Rows) -> set[Node]:
        """The folds among these that need no table."""
        if rows is None:
            return set()
        own = [n for n in nodes if n in self.rows and self.rows[n] <= rows]
        folds = [n for n in own if isinstance(n, Reduce)]
        scans = [n for n in own if isinstance(n, Scan) and rows_of(n) == bound == rows]
        scans = [scan for scan in scans if nest == {scan.index}]
        return {*scans, *(n for n in folds if n.free == rows), *_nestable(folds, bound)}

    def _choose_rows(self, table: Table) -> Rows | None:
        domain = frozenset(table.over)
        if isinstance(table.body, Scan) and table.op == "set" and table.body.free == domain:
            return rows_of(table.body)
        folds = [
            node
            for node in surface(*table.children)
            if isinstance(node, Reduce | Scan) and node in self.rows
            if isinstance(node, Reduce) or node.free == domain
        ]
        candidates = [fold for fold in folds if not self.memory.is_foreign(fold, domain)]
        crossed = self._crossed(candidates, _cells(table), table.body)
        candidates = [fold for fold in candidates if fold not in crossed]

        def merit(fold: Reduce | Scan) -> tuple[int, bool]:
            rows = rows_of(fold)
            return len(rows), not self.memory.has_lanes(rows)

        if candidates:
            return self.rows[max(candidates, key=merit)]
        # A few coordinates share most of their work, and their memory.
        few = {i for i in domain if self.memory.is_short(i.size)}
        # The layout has taken the dimension of a stored fold for a row.
        folded = {i.size for fold in folds if isinstance(fold, Reduce) for i in fold.over}
        within = {i for i in domain if self.memory.could_be_a_row(i)}
        few |= within if any(i.size in folded for i in within) else set()
        return domain - few if few and self.memory.has_lanes(domain) else None

    def _store(self, fold: Node) -> Table:
        keys = self.memory.nest(fold.free)
        dims = tuple(index.size for index in keys)
        if isinstance(fold, Kth) or not isinstance(fold, Reduce):
            return Table(fold.kind, dims, "set", keys, keys, fold)
        return Table(fold.kind, dims, fold.op, keys + fold.over, keys, fold.body)
