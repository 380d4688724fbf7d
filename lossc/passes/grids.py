"""Finds a *grid*: dimensions that are only ever walked together, but whose indices count as well.

A heatmap's are, under a soft argmax or a label for each axis. Taken flat they make one long row,
and their indices become its coordinates.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from lossc.ir.build import (
    all_of,
    apply,
    const,
    flat_position,
    in_range,
    product,
    select,
    unravel,
)
from lossc.ir.indexing import fresh_indices, load, reduce, substitute
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Table,
    elementwise,
    is_group,
    postorder,
)
from lossc.ir.program import rewrite
from lossc.runtime.signature import find_within

Dims = tuple[Node, ...]


def find_grid(shapes: Collection[Dims], roots: Sequence[Node]) -> Dims:
    """`shapes` are those of all inputs and results. Empty if there is no grid."""
    runs = {
        dims[start:stop]: None
        for dims in shapes
        for start, stop in itertools.combinations(range(len(dims) + 1), 2)
        if 1 < stop - start < len(dims) and not any(map(is_group, dims[start:stop]))
    }
    fitting = (run for run in runs if all(_holds_it_whole(run, dims) for dims in shapes))
    suited = [each for run in fitting if (each := _Candidate(run, roots)).suits()]
    return max(suited, key=lambda x: (x.is_normalised, len(x.dims))).dims if suited else ()


def _holds_it_whole(grid: Dims, dims: Dims) -> bool:
    """Or else none of it, or is one of its *sides*, such as a vector of coordinates."""
    own = [dim for dim in dims if dim in grid]
    return bool(not own or len(dims) == 1 or (len(own) == len(grid) and find_within(grid, dims)))


def _rewritten(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    new = rewrite(roots, rule)
    return [new[root] for root in roots]


def _whole_fold(grid: Dims, node: Node) -> Node:
    """A weighted fold of a marginal, as one fold."""
    # Two maxima would share a gradient among ties in another way than one.
    if not (isinstance(node, Reduce) and node.op in ("sum", "logsumexp")):
        return node
    over, op = list(node.over), node.op

    def opened(part: Node) -> Node:
        match part:
            case Reduce() if part.op == op and _is_a_marginal(grid, part, over):
                inner = fresh_indices((i.size for i in part.over), {*node.free, *over})
                over.extend(inner)
                return substitute(part.body, dict(zip(part.over, inner, strict=True)))
            case Apply(op="mul", args=(a, b)) if op == "sum":
                return apply("mul", opened(a), opened(b))
            case Apply(op="div", args=(a, b)) if op == "sum":
                return apply("div", opened(a), b)
        return part

    body = opened(node.body)
    return node if body is node.body else reduce(op, over, body)


def _is_a_marginal(grid: Dims, fold: Reduce, around: Collection[Index]) -> bool:
    return Counter(index.size for index in (*fold.over, *around)) <= Counter(grid)


def _walker(grid: Dims, places: Dims) -> Node | None:
    """The index over the whole grid whose coordinates these are."""
    walkers = (index for index in places[0].free if index.size is product(grid))
    return next((index for index in walkers if tuple(unravel(index, grid)) == places), None)


def _is_a_normaliser(fold: Reduce) -> bool:
    """Only a flat row keeps its exponentials from one pass to the next."""
    return fold.op == "logsumexp" or getattr(fold.body, "op", "") == "exp"


class _Candidate:
    def __init__(self, dims: Dims, roots: Sequence[Node]) -> None:
        self.dims = dims
        self.nodes = list(postorder(_rewritten(roots, partial(_whole_fold, dims))))
        self.reads = [node for node in self.nodes if isinstance(node, Load)]
        folds = (node for node in self.nodes if isinstance(node, Reduce) and node.free)
        self.folds = [fold for fold in folds if self._own(fold.over)]
        self.is_normalised = any(map(_is_a_normaliser, self.folds))

    def suits(self) -> bool:
        counted = self._counted_dims()
        walks = filter(self._is_walked, self.reads)
        orders = {tuple(self._own(read.subscripts)) for read in walks}
        has_coordinates = self.dims[-1] in counted and (self.folds or self.dims[0] in counted)
        return (
            bool(has_coordinates or self.is_normalised)
            and len(orders) == 1  # a square that is also read transposed would be gathered
            and all(map(self._is_plain_read, self.reads))
            and not any(map(self._needs_the_axes, self.nodes))
        )

    def _own(self, indices: Iterable[Node]) -> list[Index]:
        return [i for i in indices if isinstance(i, Index) and i.size in self.dims]

    def _counted_dims(self) -> set[Node]:
        """Those whose index is a number, or picks from a side, and those that a label picks from."""
        steps = (node for node in self.nodes if isinstance(node, Apply))
        found = {index.size for step in steps for index in self._own(step.args)}
        for read in self.reads:
            is_a_side = not find_within(self.dims, read.tensor.dims)
            places = zip(read.subscripts, read.tensor.dims, strict=True)
            found |= {
                dim for place, dim in places if is_a_side or not isinstance(place, Index | Const)
            }
        return found

    def _is_plain_read(self, read: Load) -> bool:
        if not (span := find_within(self.dims, read.tensor.dims)):
            return not self._own(read.free) or set(read.subscripts) == read.free
        steps = (step for place in read.subscripts[span] for step in elementwise(place))
        is_picked = not (self._own(read.free) or any(isinstance(step, Index) for step in steps))
        return is_picked or self._is_walked(read)

    def _is_walked(self, read: Load) -> bool:
        if not (span := find_within(self.dims, read.tensor.dims)):
            return False
        places = read.subscripts[span]
        others = *read.subscripts[: span.start], *read.subscripts[span.stop :]
        is_whole = len(set(self._own(places))) == len(self.dims) or _walker(self.dims, places)
        return bool(is_whole) and not any(self._own(other.free) for other in others)

    def _needs_the_axes(self, node: Node) -> bool:
        own = self._own(node.free)
        match node:
            case Scan() | Table():
                return any(self._own(part.free) for part in node.children)
            case Reduce() if self._own(node.over):
                return bool(own) or len(self._own(node.over)) != len(self.dims)
            case Apply(op="lt" | "le") if own:  # a limit, which may spare whole rows
                return node.args[0].kind == "int"
        return len(own) > len(self.dims)


class Flattener:
    """It is right for any block, since a variant's constants may leave folds over part of a grid."""

    def __init__(self, dims: Dims) -> None:
        self.dims, self.whole = dims, product(dims)

    def bound(
        self, indices: tuple[Index, ...], roots: Sequence[Node]
    ) -> tuple[tuple[Index, ...], list[Node]]:
        """Formulas over these indices, with one for the whole grid in place of its own."""
        roots = _rewritten(roots, partial(_whole_fold, self.dims))
        if span := find_within(self.dims, [index.size for index in indices]):
            whole, roots = self._at_coordinates(indices[span], indices, roots)
            indices = *indices[: span.start], whole, *indices[span.stop :]
        return indices, _rewritten(_rewritten(roots, self._flat_fold), self._flat_read)

    def _at_coordinates(
        self, own: Sequence[Index], taken: Iterable[Index], roots: Sequence[Node]
    ) -> tuple[Index, list[Node]]:
        (whole,) = fresh_indices([self.whole], set(taken).union(*(root.free for root in roots)))
        places = dict(zip(own, unravel(whole, self.dims), strict=True))
        return whole, [substitute(root, places) for root in roots]

    def _flat_fold(self, node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        reads = (read for read in postorder([node.body]) if isinstance(read, Load))
        spans = ((read, find_within(self.dims, read.tensor.dims)) for read in reads)
        as_read = {read.subscripts[span] for read, span in spans if span}
        orders = [
            own
            for own in itertools.permutations(node.over, len(self.dims))
            if tuple(index.size for index in own) == self.dims
        ]
        if not orders:
            return node
        own = max(orders, key=as_read.__contains__)  # a square has two
        whole, (body,) = self._at_coordinates(own, node.over, [node.body])
        return reduce(node.op, [whole, *(i for i in node.over if i not in own)], body)

    def _flat_read(self, node: Node) -> Node:
        if not (isinstance(node, Load) and isinstance(tensor := node.tensor, Input)):
            return node
        if not (span := find_within(self.dims, tensor.dims)):
            return node
        places = node.subscripts[span]
        # One axis's overflow must not reach into the next row.
        if not (flat := _walker(self.dims, places)):
            is_inside = all_of(map(in_range, places, self.dims))
            flat = select(is_inside, flat_position(places, self.dims), const(-1))
        subscripts = *node.subscripts[: span.start], flat, *node.subscripts[span.stop :]
        dims = *tensor.dims[: span.start], self.whole, *tensor.dims[span.stop :]
        return load(Input(tensor.kind, dims, tensor.name), subscripts)
