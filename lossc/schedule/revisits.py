"""Stores a row's result where a maximum across the rows would have each later pass compute it again.

A logsumexp over samples of their losses is such a case, and so is a softmax of centred columns.
"""

from __future__ import annotations

from lossc.ir.build import identity, unmask
from lossc.ir.indexing import tabulate
from lossc.ir.nodes import Apply, Input, Load, Node, Reduce, postorder
from lossc.ir.program import Program
from lossc.schedule.jobs import Cutter, surface
from lossc.schedule.memory import Memory


def without_revisits(program: Program, memory: Memory) -> Program:
    in_rows = Cutter(program.roots, memory, {}).rows
    stored: dict[Node, Node] = {}
    for fold in postorder(program.roots):
        if isinstance(fold, Reduce) and fold.op != "sum" and fold.kind == "float":
            term = unmask(fold.body, identity(fold.op, "float"))[1]
            inner = [n for n in surface(term) if n in in_rows and not n.free.isdisjoint(fold.over)]
            if fold not in in_rows and (part := _row_result(term, inner, memory)):
                stored[part] = tabulate(part)
    return program.rewrite(lambda node: stored.get(node, node)) if stored else program


def _row_result(term: Node, inner: list[Node], memory: Memory) -> Node | None:
    """Never one of several, which would take a pass over memory each, nor one as large as an input."""
    if not inner or not all(isinstance(fold, Reduce) and _shrinks_an_input(fold) for fold in inner):
        return None
    if all(fold.free == term.free for fold in inner):
        return term
    is_across = memory.has_lanes(inner[0].free)
    return inner[0] if is_across and len(inner) == 1 else None


def _shrinks_an_input(fold: Node) -> bool:
    """Or else the rows that an input's labels pick."""
    nodes = postorder([fold], lambda node: isinstance(node, Apply | Reduce | Load))
    reads = [node for node in nodes if isinstance(node, Load) and isinstance(node.tensor, Input)]
    labels = {read for read in reads if read.kind == "int" and fold.free == set(read.subscripts)}
    return any(
        fold.free < set(read.subscripts) or (fold.free < read.free and labels & {*read.subscripts})
        for read in reads
    )
