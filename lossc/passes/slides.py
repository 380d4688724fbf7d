"""Finds the subscripts that add two indices whose sizes say nothing of which is the window."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from lossc.ir.linear import linear
from lossc.ir.nodes import Index, Load, Node
from lossc.ir.windows import growing_with
from lossc.passes.formulas import to_dim
from lossc.runtime.signature import Slide


def find_slides(nodes: Iterable[Node]) -> Iterator[Slide]:
    for read in (node for node in nodes if isinstance(node, Load)):
        for place, dim in zip(read.subscripts, read.tensor.dims, strict=True):
            steps = {i.size: n for i, n in linear(place).items() if isinstance(i, Index)}
            if any(growing_with(size) & growing_with(dim) for size in steps):
                continue
            for mover, other in itertools.permutations(steps, 2):
                # In `frame[i, s - 128 * i]`, as in an overlap-add, the offset is the subscript.
                is_solved = steps[other] == 1 and steps[mover] < -1
                if abs(steps[other]) == 1:
                    offset = dim if is_solved else other
                    yield Slide(to_dim(mover), to_dim(offset), abs(steps[mover]))
