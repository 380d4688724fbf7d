"""What a layout means for a program's indices: which are lanes, which are short, how loops nest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from lossc.ir.linear import linear
from lossc.ir.nodes import (
    Apply,
    Bins,
    Const,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.ir.windows import growing_with
from lossc.runtime.variant import subject
from lossc.schedule.chunk import ROW

Rows = frozenset[Index]
_FAR_STEP = 16


@dataclass(frozen=True)
class Memory:
    """The runtime's `Layout`, in the program's own dimensions."""

    order: tuple[Node, ...] = ()  # the largest input's dimensions
    lanes: Node | None = None
    split: tuple[Node, ...] = ()
    inner: tuple[Node, ...] = ()
    can_nest: bool = False
    thin: tuple[Node, ...] = ()
    others: tuple[tuple[Node, ...], ...] = ()  # the other inputs' dimensions
    has_many_tasks: bool = False  # too many for each to have a copy of a large table
    picking: tuple[str, ...] = ()  # the names of further dimensions that get lanes
    stand_ins: tuple[tuple[Node, Node], ...] = ()  # (another size, the dimension that it walks)

    def _is_along(self, size: Node, dim: Node) -> bool:
        # A frame's length over its hop counts only the few frames that hold an element.
        is_a_count = isinstance(size, Apply) and size.op == "floordiv"
        others = (other for other, walked in self.stand_ins if walked is dim and not is_a_count)
        return any(_is_narrowed(size, each) for each in (dim, *others))

    def is_lanes(self, size: Node) -> bool:
        is_picking = isinstance(size, Symbol) and size.name in self.picking
        return is_picking or (self.lanes is not None and self._is_along(size, self.lanes))

    def has_lanes(self, indices: Iterable[Index]) -> bool:
        return any(self.is_lanes(index.size) for index in indices)

    def is_read_across(self, row: Index, inner: Rows, nodes: Iterable[Node]) -> bool:
        """A tile's columns are its operand's rows, and a sum over that runs along them."""
        if not self.is_lanes(row.size):
            return False
        if ROW.size not in self.order:
            return True
        reads = (node for node in nodes if isinstance(node, Load) and row in node.free)
        contiguous = {index for read in reads for index in read.subscripts[-1].free}
        return row in contiguous or inner.isdisjoint(contiguous)

    def is_split(self, index: Index) -> bool:
        return any(self._is_along(index.size, dim) for dim in self.split)

    def is_short(self, size: Node) -> bool:
        is_inner = any(self._is_along(size, dim) for dim in self.inner)
        return (is_inner or is_few(size)) and not self.is_lanes(size)

    def is_within_the_lanes(self, index: Index) -> bool:
        """True for a dimension that follows theirs, and that a loop outside would walk in columns."""
        lanes = self.order.index(self.lanes) if self.lanes else len(self.order)
        return self._place(index) > lanes or self.is_short(index.size)

    def could_be_a_row(self, index: Index) -> bool:
        return self.is_within_the_lanes(index) and not self.is_split(index)

    def _place(self, index: Index) -> int:
        return max(
            (i for i, dim in enumerate(self.order) if self._is_along(index.size, dim)), default=-1
        )

    def _nearness(self, index: Index) -> float:
        """A dimension of another input lies within those that it follows there.

        If it follows none, it lies just outside those that it precedes, as centres lie within the
        points: the smaller input is then the one that is read again.
        """
        if (place := self._place(index)) >= 0:
            return place
        own = [dims for dims in self.others if index.size in dims]
        before = (dim for dims in own for dim in dims[: dims.index(index.size)])
        if places := [self.order.index(dim) for dim in before if dim in self.order]:
            return max(places) + 0.5
        if after := [self.order.index(dim) for dims in own for dim in dims if dim in self.order]:
            return min(after) - 0.5
        beside = {dim for dims in self.others if {*dims} & {*self.order} for dim in dims}
        outer = (dim for dims in own for dim in dims[: dims.index(index.size)] if dim in beside)
        return max((self._nearness(Index("int", dim, 0)) + 0.25 for dim in outer), default=-1.5)

    def sliding(self, nodes: Iterable[Node]) -> Rows:
        """The indices that shift a read along the lanes' dimension, as a window's do."""
        return Rows(
            atom
            for read in nodes
            if isinstance(read, Load)
            for place, dim in zip(read.subscripts, read.tensor.dims, strict=True)
            if self.is_lanes(dim)
            for atom in linear(place)
            if isinstance(atom, Index)
        )

    def nest(
        self, indices: Rows, nested: Collection[Node] = (), sliding: Collection[Index] = ()
    ) -> tuple[Index, ...]:
        """The loop order, outermost first, in which no `nested` fold is computed twice."""

        def depth(index: Index) -> tuple[int, bool, bool, float]:
            lacking = sum(index not in fold.free for fold in nested)
            return lacking, self.is_lanes(index.size), index in sliding, self._nearness(index)

        return tuple(sorted(in_order(indices), key=depth))

    def enclosed(self, fold: Reduce | Scan) -> Rows:
        """The free indices for each of which the fold would otherwise gather the same lanes again."""
        if not (self.can_nest and isinstance(fold, Reduce)):
            return frozenset()
        if not self.has_lanes(fold.free) or self.has_lanes(fold.over):
            return frozenset()
        is_gathered = self.lanes is not self.order[-1]
        folded = {index.size for index in fold.over}
        return frozenset(
            i
            for i in fold.free
            if not (self.is_lanes(i.size) or self.is_split(i))
            if self.is_short(i.size) or (is_gathered and (self._place(i) < 0 or i.size in folded))
        )

    def is_foreign(self, fold: Node, indices: Rows) -> bool:
        """True for a fold that never meets one of these dimensions, but through a table.

        A class's norm within each sample's softmax is one, and so is a sample's weight for all its
        pixels. It shares no data and is best stored: its few rows would be the only tasks.
        """
        if isinstance(fold, Bins):
            return False
        parts = postorder([fold], lambda node: not isinstance(node, Tensor))
        within = (node for node in parts if isinstance(node, Index))
        met = {index.size for index in within if index in fold.free or not self.is_split(index)}
        # Stored for another input's dimension, a row's softmax would cost a second pass.
        if not self.has_lanes(fold.free):
            indices = Rows(index for index in indices if self._place(index) >= 0)
        return any(
            not any(
                self._is_along(index.size, size) or self._is_along(size, index.size) for size in met
            )
            for index in indices
            if not self.is_short(index.size)
        )


def array_dims(program: Program) -> dict[str, tuple[Node, ...]]:
    """By the names that a layout gives them."""
    inputs = {node.name: node.dims for node in postorder(program.roots) if isinstance(node, Input)}
    return {subject(name): result.dims for name, result in program.results.items()} | inputs


def is_few(size: Node) -> bool:
    return isinstance(size, Const) and 0 < size.value <= 16


def find_stand_ins(
    program: Program, dims: tuple[Node, ...], windows: Container[str]
) -> tuple[tuple[Node, Node], ...]:
    """The sizes that walk these dimensions without being made of them, as a smaller image's do."""
    found: dict[Node, set[Node]] = defaultdict(set)
    for read in (node for node in postorder(program.roots) if isinstance(node, Load)):
        for place, dim in zip(read.subscripts, read.tensor.dims, strict=True):
            is_foreign = not any(_is_narrowed(i.size, own) for i in place.free for own in dims)
            if dim in dims and is_foreign and (walker := _walker(place, dim, windows)):
                found[walker.size].add(dim)
    return tuple((size, walked.pop()) for size, walked in found.items() if len(walked) == 1)


def _walker(place: Node, dim: Node, windows: Container[str]) -> Index | None:
    """The index that moves a subscript the farthest in small steps, if that is known."""
    steps = {i: abs(n) for i, n in linear(place).items() if isinstance(i, Index)}
    if any(isinstance(atom, Apply) and atom.free for atom in linear(place)):
        steps = {i: n for i, n in steps.items() if i.size in growing_with(dim)}
    near = [i for i in steps if not is_few(i.size) and (len(steps) == 1 or steps[i] < _FAR_STEP)]
    long = [i for i in near if len(near) == 1 or show(i.size) not in windows]
    return long[0] if len(long) == 1 else None


def _is_narrowed(size: Node, dim: Node) -> bool:
    """True for the dimension itself, and for a range narrowed from it."""
    return size is dim or (isinstance(dim, Symbol) and dim in growing_with(size))
