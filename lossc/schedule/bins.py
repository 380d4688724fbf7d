"""Keeps a histogram within its row's kernel, so that its cells never leave the cache.

So it does with any table in whose rows data picks the cells, and with the gradient of such a pick.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from lossc.ir.indexing import fresh_indices, rebuild, seen_from
from lossc.ir.nodes import (
    Bin,
    Bins,
    Index,
    Load,
    Node,
    Reduce,
    Table,
    is_histogram,
    postorder,
    reads_data,
)
from lossc.ir.program import Program
from lossc.schedule.fuse import Group
from lossc.schedule.memory import Memory

_OPS = "set", "sum", "max", "min", "peak"


class NotInARowError(Exception):
    """These tables have to go to memory."""

    def __init__(self, tables: set[Table]) -> None:
        self.tables = tables


def binned_axes(program: Program, memory: Memory, are_sparse: bool) -> dict[Table, int]:
    """The tables that may stay in a row, each with the axis of its cells."""
    reads: dict[Table, list[Load]] = defaultdict(list)
    for node in postorder(program.roots):
        if isinstance(node, Load) and isinstance(node.tensor, Table) and node.tensor.op in _OPS:
            reads[node.tensor].append(node)
    found = {}
    for whole, own in reads.items():
        if (axis := _axis_of_cells(whole, [read.subscripts for read in own])) is None:
            continue
        rows = [i for i in whole.over if i in (*whole.keys[:axis], *whole.keys[axis + 1 :])]
        terms = [index for index in whole.over if index not in rows]
        is_shared = any(map(memory.is_split, [*terms, *fresh_indices([whole.dims[axis]])]))
        # Each lane would have all the cells, however few rows there are.
        is_wasteful = are_sparse and memory.has_lanes(rows)
        is_wasteful |= any(map(memory.is_within_the_lanes, rows))
        if rows and terms and not (is_shared or is_wasteful):
            found[whole] = axis
    return found


def _axis_of_cells(whole: Table, reads: list[tuple[Node, ...]]) -> int | None:
    """The only one that is written or read at computed places. All others name a row."""
    uses = [whole.keys, *reads]
    match [a for a, dim in enumerate(whole.dims) if not all(_is_whole(u[a], dim) for u in uses)]:
        case [axis] if is_histogram(whole) or any(reads_data(at[axis]) for at in reads):
            are_apart = all(len({*at[:axis], *at[axis + 1 :]}) == len(at) - 1 for at in uses)
            return axis if are_apart else None
    return None


def _is_whole(place: Node, dim: Node) -> bool:
    return isinstance(place, Index) and place.size is dim


def with_bins(program: Program, axes: dict[Table, int]) -> Program:
    """Outermost first, since a table's terms take the indices of its reader."""
    new: dict[Node, Node] = {}

    def convert(root: Node) -> Node:
        for node in postorder([root], lambda node: node not in new and node not in axes):
            if node in new or node in axes:
                continue
            if isinstance(node, Load) and isinstance(whole := node.tensor, Table) and whole in axes:
                axis = axes[whole]
                over, body, key = _in_the_row(whole, axis, node.subscripts)
                bins = Bins(node.kind, "bins", over, convert(body), convert(key), whole, axis)
                new[node] = Bin(node.kind, bins, new[node.subscripts[axis]])
            elif type(node) is Reduce:  # `reduce` could find another histogram in it
                new[node] = Reduce(node.kind, node.op, node.over, new[node.body])
            else:
                new[node] = rebuild(node, [new[child] for child in node.children])
        return new[root]

    return program.replaced_outermost({root: convert(root) for root in program.roots} | new)


def _in_the_row(
    whole: Table, axis: int, subscripts: tuple[Node, ...]
) -> tuple[tuple[Index, ...], Node, Node]:
    """Its other indices, its term and its key, in the row that these subscripts name."""
    pairs = enumerate(zip(whole.keys, subscripts, strict=True))
    row = {key: at for a, (key, at) in pairs if a != axis}
    taken = frozenset[Index]().union(*(at.free for at in row.values()))
    over, body, keys = seen_from(whole, row, taken)
    return over, body, keys[axis]


def check_bins(groups: Iterable[Group]) -> None:
    """Each must be filled once, directly within the rows of one kernel."""
    uses, strays = Counter[Table](), set[Table]()
    for group in groups:
        for bins in {node for job in group.jobs for node in job.nodes if isinstance(node, Bins)}:
            uses[bins.table] += 1
            if bins.free != group.rows or any(bins in job.stored for job in group.jobs):
                strays.add(bins.table)
    if strays := strays | {whole for whole in uses if uses[whole] > 1}:
        raise NotInARowError(strays)
