"""Top-k without ranks: fewer than k elements precede one exactly if the k-th does not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lossc.ir.build import (
    TRUE,
    all_of,
    apply,
    const,
    convert,
    equals,
    extent,
    product,
    select,
    unmask,
    unravel,
)
from lossc.ir.indexing import fresh_indices, load, reduce, table, tabulate
from lossc.ir.linear import difference, isolate
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import (
    Apply,
    Const,
    Cut,
    Index,
    Load,
    Node,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.printer import show
from lossc.ir.program import Program, rewrite
from lossc.passes.orders import beside, stable_order
from lossc.passes.signs import is_never_negative
from lossc.runtime.stages import CHUNK

_NAN = const(math.nan)
_FEW_TERMS = 16
_DEEPEST = 5  # steps from a count to its test


def with_cuts(
    program: Program, counted: Container[str], too_large: Collection[Sequence[Node]] = ()
) -> Program:
    """Counts stay along the `counted` dimensions, and where their keys have those of `too_large`."""

    def by_cut(test: Node) -> Node | None:
        for count, ranking in _cuts_for(test):
            is_short = len(ranking.over) == 1 and show(ranking.over[0].size) in counted
            sizes = Counter(index.size for index in (*ranking.rows, *ranking.over))
            if not (is_short or any(Counter(dims) <= sizes for dims in too_large)):
                return count.without_counting(ranking)
        return None

    def visit(node: Node) -> Node:
        parts = [*filter(None, map(by_cut, tests := _inequalities(node)))]
        if not parts or len(parts) < len(tests):
            return node
        return apply("not", all_of(parts)) if getattr(node, "op", "") == "ne" else all_of(parts)

    return program.rewrite(visit)


def ranked_dims(nodes: Iterable[Node]) -> Iterator[Node]:
    """The sizes of the single indices along which a top k is taken."""
    for test in (test for node in nodes for test in _inequalities(node)):
        yield from (each.over[0].size for _, each in _cuts_for(test) if len(each.over) == 1)


def _inequalities(node: Node) -> list[Node]:
    match node:
        case Apply(op="lt" | "le"):
            return [node]
        case Apply(op="eq" | "ne", args=(a, b)):
            return [apply("le", a, b), apply("le", b, a)]
    return []


def _cuts_for(test: Node) -> Iterator[tuple[_Count, _Ranking]]:
    for count in _counts(test):
        bound = count.is_low(const(0))
        yield from ((count, each) for each in _rankings(count.fold) if bound.free <= each.rows)


@dataclass(frozen=True)
class _Count:
    """A count within a node that follows it one way. `given` is that node at any count."""

    fold: Reduce
    rises: bool
    given: Callable[[Node], Node]

    def within(self, node: Apply, place: int, is_alike: bool) -> _Count:
        def given(number: Node) -> Node:
            return apply(node.op, *node.args[:place], self.given(number), *node.args[place + 1 :])

        return _Count(self.fold, self.rises == is_alike, given)

    def is_low(self, number: Node) -> Node:
        return apply("not", self.given(number)) if self.rises else self.given(number)

    def without_counting(self, ranking: _Ranking) -> Node:
        most = product(extent(index.size) for index in self.fold.over)
        (number,) = fresh_indices([apply("add", most, 1)], ranking.rows)
        k = _first_to_fail(self.is_low(number), number)
        low = apply("and", self.is_low(const(0)), apply("not", ranking.is_preceded_by(k)))
        return apply("not", low) if self.rises else low


def _counts(node: Node, depth: int = _DEEPEST) -> Iterator[_Count]:
    if isinstance(node, Reduce):
        if node.op == "sum" and equals(unmask(node.body, const(0, node.kind))[1], 1):
            yield _Count(node, True, lambda number: convert(number, node.kind))
    elif isinstance(node, Apply) and depth:
        for place, is_alike in _directions(node).items():
            for count in _counts(node.args[place], depth - 1):
                yield count.within(node, place, is_alike)


def _directions(node: Apply) -> dict[int, bool]:
    """Whether it rises or falls with each operand of which that is known. True exceeds false."""
    match node.op, node.args:
        case "mul", (Const(value=factor), _) if math.isfinite(factor):
            return {1: factor > 0}
        case "div", (_, Const(value=divisor)) if 0 < divisor < math.inf:
            return {0: True}
        case ("div", (_, Apply(op="float") as size)) | ("per", (_, size)) if is_never_negative(
            size
        ):
            return {0: True}
        case "lt" | "le", _:
            return {0: False, 1: True}
    known = {"float": [True], "neg": [False], "add": [True, True], "sub": [True, False]}
    return dict(enumerate(known.get(node.op, [])))


def _first_to_fail(test: Node, number: Index) -> Node:
    """With floats, each number is tried, so that the bound rounds as it is written."""
    match test:
        case Apply(op="lt" | "le", args=(a, b)) if a.kind == "int":
            if solved := isolate(difference(b, a, int(test.op == "le")), number):
                return solved[1]
    return reduce("sum", [number], convert(test, "int"))


@dataclass(frozen=True)
class _Ranking:
    """Among the elements that are `kept`, `test` says whether one's `key` precedes the `reader`.

    That is the same key at the indices in `place`.
    """

    over: tuple[Index, ...]
    kept: Node
    test: Node
    key: Node
    reader: Node
    place: dict[Index, Node]
    is_descending: bool

    @property
    def rows(self) -> frozenset[Index]:
        return (self.key.free | self.kept.free).difference(self.over)

    def is_preceded_by(self, k: Node) -> Node:
        """True if there is a k-th element, and it passes the test."""
        row, along = _as_read(self.rows, self.key), _as_read(self.over, self.key)
        keys, reader = self._stored((*row, *along))
        ks = _table("cut", row, k)
        position = load(Cut("int", ks.dims, ks.op, ks.over, ks.keys, ks.body, keys), row)
        at = unravel(position, [index.size for index in along])
        last = select(apply("le", 0, position), self._signed(load(keys, (*row, *at))), _NAN)
        new = {self.key: tabulate(last), self.reader: reader}
        new.update(zip(along, at, strict=True))
        return rewrite([self.test], lambda node: node, new)[self.test]

    def _stored(self, cell: tuple[Index, ...]) -> tuple[Table, Node]:
        """The keys that count, with the first as the largest, and the reader's own key."""
        key = self._signed(self.key)
        if not _is_worth_keeping(self.key):
            return _table("keys", cell, select(self.kept, key, _NAN)), self.reader
        own = [index for index in cell if index in key.free]
        every = _table("keys", own, key)
        reader = self._signed(load(every, [self.place.get(index, index) for index in own]))
        if self.kept is TRUE:
            return every, reader
        return _table("keys", cell, select(self.kept, load(every, own), _NAN)), reader

    def _signed(self, key: Node) -> Node:
        return key if self.is_descending else apply("neg", key)


def _rankings(count: Reduce) -> Iterator[_Ranking]:
    """Only where every element, or a whole chunk, asks for its rank. A few are quicker to count for."""
    conditions = unmask(count.body, const(0, count.kind))[0]
    for test in conditions:
        kept = beside(test, conditions)
        match (len(count.over) == 1 and stable_order(test, count.over[0])) or test:
            case Apply(op="lt" | "le", args=(a, b)) if a.kind == "float":
                for key, reader in ((a, b), (b, a)):
                    is_key = key.free >= {*count.over} and reader.free.isdisjoint(count.over)
                    place = place_of_term(count.over, key, reader) if is_key else None
                    readers = reader.free - key.free - kept.free
                    is_a_chunk = any(show(index.size) == CHUNK for index in readers)
                    if place and (is_a_chunk or Counter(place.values()) == Counter(readers)):
                        yield _Ranking(count.over, kept, test, key, reader, place, key is b)


def _is_worth_keeping(key: Node) -> bool:
    """Plain arithmetic is quicker to repeat than to read, and is sure to tie with itself."""
    for node in postorder([key], lambda node: not isinstance(node, Tensor)):
        match node:
            case Reduce(op="sum", over=(Index(size=Const(value=terms)),)) if terms <= _FEW_TERMS:
                continue
            case Reduce() | Scan():
                return True
            case Apply() if PRIMITIVES[node.op].is_costly:
                return True
    return False


def _as_read(indices: Collection[Index], key: Node) -> tuple[Index, ...]:
    """In the order of the key's widest read, which is likely that of memory."""
    reads = (node.subscripts for node in postorder([key]) if isinstance(node, Load))
    widest = [index for place in max(reads, key=len, default=()) for index in in_order(place.free)]
    return tuple(i for i in dict.fromkeys([*widest, *in_order(indices)]) if i in indices)


def _table(op: str, cell: Collection[Index], body: Node) -> Table:
    return table(op, [index.size for index in cell], cell, [*cell], body)
