"""Spells shifts so that they take few steps, and along the lanes no vector of positions."""

from __future__ import annotations

from collections.abc import Container

from lossc.ir.build import apply, select
from lossc.ir.comparisons import compared_sums, exact_tests
from lossc.ir.indexing import load, narrowed
from lossc.ir.linear import circular_shifts, difference, is_small, isolate, linear
from lossc.ir.nodes import Apply, Load, Node, Reduce, is_group, postorder
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.schedule.memory import Memory


def with_shorter_windows(program: Program, reaches: Container[tuple[str, str]]) -> Program:
    """A fold over all frames, of which few hold its element, takes just those."""

    def is_shorter(size: Node, width: Node) -> bool:
        return (show(size), show(width)) in reaches

    def visit(fold: Node) -> Node:
        for _ in fold.over if isinstance(fold, Reduce) else ():
            fold = (narrowed(fold, is_shorter) if type(fold) is Reduce else None) or fold
        return fold

    return program.rewrite(visit, compared_sums(program))


def with_bare_bounds(program: Program, memory: Memory) -> Program:
    """Writes `0 <= c - 1` as `1 <= c`, which a tile tests in lanes as narrow as its floats."""

    def visit(node: Node) -> Node:
        if not (isinstance(node, Apply) and node.kind == "bool" and node.args[0].kind == "int"):
            return node
        form = difference(node.args[1], node.args[0])
        lanes = [index for index in node.free if memory.is_lanes(index.size)]
        if len(lanes) == 1 and all(linear(side).get(lanes[0]) == 1 for side in node.args):
            return apply(node.op, *(apply("sub", side, lanes[0]) for side in node.args))
        if len(lanes) != 1 or lanes[0] in node.args or not all(map(is_small, form.items())):
            return node
        if solved := isolate(form, lanes[0]):
            sign, bound = solved
            return apply(node.op, bound, lanes[0]) if sign > 0 else apply(node.op, lanes[0], bound)
        return node

    return program.rewrite(visit, compared_sums(program))


def without_circles(program: Program, memory: Memory) -> Program:
    """Reads a circular shift as two plain shifts, where it would be a gather."""
    compared = set(postorder(exact_tests(program)))  # their spellings must still be recognised
    return program.rewrite(
        lambda node: (
            _in_two(node, memory) if isinstance(node, Load) and node not in compared else node
        )
    )


def _in_two(read: Load, memory: Memory) -> Node:
    for dim, place in enumerate(read.subscripts):
        for index, shift in circular_shifts(place).items():
            is_steady = not memory.has_lanes(shift.free)
            if memory.is_lanes(index.size) and is_steady and not is_group(index.size):
                seam = apply("mod", shift, index.size)
                after = apply("sub", index, seam)
                early, late = (
                    load(read.tensor, (*read.subscripts[:dim], own, *read.subscripts[dim + 1 :]))
                    for own in (apply("add", after, index.size), after)
                )
                return select(apply("lt", index, seam), early, late)
    return read
