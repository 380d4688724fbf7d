"""Reads a circular shift along the lanes as two plain shifts, where it would be a gather."""

from __future__ import annotations

from lossc.ir.build import apply, select
from lossc.ir.indexing import load
from lossc.ir.linear import circular_shifts
from lossc.ir.nodes import Load, Node, is_group, postorder
from lossc.ir.program import Program
from lossc.schedule.compared import exact_tests
from lossc.schedule.memory import Memory


def without_circles(program: Program, memory: Memory) -> Program:
    compared = set(postorder(exact_tests(program)))  # their spellings must still be recognised
    return program.rewrite(
        lambda node: (
            _in_two(node, memory) if isinstance(node, Load) and node not in compared else node
        )
    )


def _in_two(read: Load, memory: Memory) -> Node:
    for dim, place in enumerate(read.subscripts):
        for index, shift in circular_shifts(place).items():
            is_steady = not any(memory.is_lanes(other.size) for other in shift.free)
            if memory.is_lanes(index.size) and is_steady and not is_group(index.size):
                seam = apply("mod", shift, index.size)
                after = apply("sub", index, seam)
                early, late = (
                    load(read.tensor, (*read.subscripts[:dim], own, *read.subscripts[dim + 1 :]))
                    for own in (apply("add", after, index.size), after)
                )
                return select(apply("lt", index, seam), early, late)
    return read
