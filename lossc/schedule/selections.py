"""Selects a top k within its row's kernel, so that its keys never leave the cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from lossc.ir.indexing import rebuild, substitute, tabulate
from lossc.ir.nodes import Cut, Index, Kth, Load, Node, Reduce, Scan, Table, postorder
from lossc.ir.program import Program
from lossc.schedule.jobs import surface
from lossc.schedule.memory import Memory


def with_cuts_in_rows(program: Program, memory: Memory) -> Program:
    """Not where the lanes run across the rows, tasks share a row, or each key is a fold."""
    nodes = list(postorder(program.roots))
    cuts = {node for node in nodes if isinstance(node, Cut)}
    stored = {keys for cut in cuts if not _fits_a_row(cut, memory) for keys in _keys_of(cut)}
    cuts = {cut for cut in cuts if stored.isdisjoint(_keys_of(cut))}
    spared = {keys for cut in cuts for keys in _keys_of(cut)}
    new: dict[Node, Node] = {}
    for node in nodes if cuts else ():
        new[node] = read = rebuild(node, [new[child] for child in node.children])
        if not (isinstance(read, Load) and isinstance(whole := read.tensor, Table)):
            continue
        if isinstance(whole, Cut) and node.children[0] in cuts:
            new[node] = _at(_as_fold(whole), whole.over, read.subscripts)
        elif node.children[0] in spared and isinstance(kth := read.subscripts[-1], Kth):
            new[node] = kth.twins[0]
        elif node.children[0] in spared:
            new[node] = substitute(whole.body, dict(zip(whole.over, read.subscripts, strict=True)))
        elif whole.op == "set" and _is_a_kth_key(whole.body):
            new[node] = _at(whole.body, whole.over, read.subscripts)
    return program.replaced_outermost(new)


def repeated_selections(kernels: Iterable[Iterable[Node]]) -> dict[Node, Load]:
    """Of each kernel's folds, the selections that another makes too. One is quicker to store."""
    reads = [{f: tabulate(f) for f in folds if isinstance(f, Kth)} for folds in kernels]
    uses = Counter(whole for own in reads for whole in {read.children[0] for read in own.values()})
    return {
        fold: read
        for own in reads
        for fold, read in own.items()
        if isinstance(read, Load) and uses[read.tensor] > 1
    }


def _keys_of(cut: Cut) -> list[Table]:
    """Its keys, and any table that holds them before they are filtered."""
    inner = (node for node in surface(cut.among.body) if isinstance(node, Table))
    return [cut.among, *(whole for whole in inner if whole.op == "keys")]


def _fits_a_row(cut: Cut, memory: Memory) -> bool:
    along, *others = cut.among.over[len(cut.dims) :]
    is_across = not memory.is_lanes(along.size) and any(map(memory.is_lanes, cut.dims))
    has_rows = bool(cut.among.body.free - {along})
    if others or not has_rows or is_across or memory.is_split(along):
        return False
    return not any(
        isinstance(node, Reduce | Scan) and keys.over[-1] in node.free
        for keys in _keys_of(cut)
        for node in surface(keys.body)
    )


def _as_fold(cut: Cut) -> Kth:
    *row, along = cut.among.over
    k = substitute(cut.body, dict(zip(cut.over, row, strict=True)))
    return Kth("int", "kth", (along,), cut.among.body, k)


def _is_a_kth_key(node: Node) -> bool:
    """As `passes/cuts.py` spells it: negated or not, and NaN if there is none."""
    parts = [part for part in surface(node) if part.free]
    return {part.kind for part in parts if isinstance(part, Kth)} == {"int", "float"} and all(
        part.free == node.free for part in parts
    )


def _at(value: Node, row: Sequence[Index], subscripts: Sequence[Node]) -> Node:
    """At computed subscripts there is no row to run in, so it is read from a table."""
    place = dict(zip(row, subscripts, strict=True))
    is_plain = all(isinstance(at, Index) and at.size is own.size for own, at in place.items())
    return substitute(
        value if is_plain and len({*subscripts}) == len(row) else tabulate(value), place
    )
