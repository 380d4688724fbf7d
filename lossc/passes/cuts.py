"""Top-k without ranks: fewer than k elements precede one exactly if the k-th does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass

from lossc.ir.build import (
    TRUE,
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

_NAN = const(math.nan)
_FEW_TERMS = 16
_DEEPEST = 5  # steps from a count to its test


def with_cuts(program: Program, counted: Container[str]) -> Program:
    """Counts along the `counted` dimensions stay as they are."""

    def by_cut(test: Node) -> Node | None:
        for count, rises, given in _counts(test):
            is_short = all(show(index.size) in counted for index in count.over)
            if not is_short and (found := _without_count(count, rises, given)):
                return found
        return None

    def visit(node: Node) -> Node:
        match node:
            case Apply(op="lt" | "le"):
                return by_cut(node) or node
            case Apply(op="eq" | "ne", args=(a, b)):
                if (below := by_cut(apply("le", a, b))) and (above := by_cut(apply("le", b, a))):
                    both = apply("and", below, above)
                    return both if node.op == "eq" else apply("not", both)
        return node

    return program.rewrite(visit)


def _counts(
    node: Node, depth: int = _DEEPEST
) -> Iterator[tuple[Reduce, bool, Callable[[Node], Node]]]:
    """Each count that the node follows one way, whether it rises with it, and the node at any count."""
    if isinstance(node, Reduce):
        if node.op == "sum" and equals(unmask(node.body, const(0, node.kind))[1], 1):
            yield node, True, lambda number: convert(number, node.kind)
    elif isinstance(node, Apply) and depth:
        for place, is_alike in _directions(node).items():
            for count, rises, given in _counts(node.args[place], depth - 1):
                yield count, rises == is_alike, _around(node, place, given)


def _directions(node: Apply) -> dict[int, bool]:
    """Whether it rises or falls with each operand of which that is known. True exceeds false."""
    match node.op, node.args:
        case "mul", (Const(value=factor), _) if math.isfinite(factor):
            return {1: factor > 0}
        case "div" | "per", (_, divisor) if is_never_negative(divisor):
            return {0: True}
        case "lt" | "le", _:
            return {0: False, 1: True}
    known = {"float": [True], "neg": [False], "add": [True, True], "sub": [True, False]}
    return dict(enumerate(known.get(node.op, [])))


def _around(node: Apply, place: int, given: Callable[[Node], Node]) -> Callable[[Node], Node]:
    before, after = node.args[:place], node.args[place + 1 :]
    return lambda number: apply(node.op, *before, given(number), *after)


def _without_count(count: Reduce, rises: bool, given: Callable[[Node], Node]) -> Node | None:
    def is_low(number: Node) -> Node:
        return apply("not", given(number)) if rises else given(number)

    has_any = is_low(const(0))
    for ranking in _rankings(count):
        if has_any.free <= ranking.rows and not ranking.reader.free <= ranking.rows:
            most = product(extent(index.size) for index in count.over)
            (number,) = fresh_indices([apply("add", most, 1)], ranking.rows)
            k = _first_to_fail(is_low(number), number)
            found = apply("and", has_any, apply("not", ranking.is_preceded_by(k)))
            return apply("not", found) if rises else found
    return None


def _first_to_fail(test: Node, number: Index) -> Node:
    """With floats, each number is tried, so that the bound rounds as it is written."""
    match test:
        case Apply(op="lt" | "le", args=(a, b)) if a.kind == "int":
            if solved := isolate(difference(b, a, int(test.op == "le")), number):
                return solved[1]
    return reduce("sum", [number], convert(test, "int"))


@dataclass(frozen=True)
class _Ranking:
    """Among the elements that are `kept`, `test` says whether one's `key` precedes the `reader`."""

    over: tuple[Index, ...]
    kept: Node
    test: Node
    key: Node
    reader: Node
    is_descending: bool

    @property
    def rows(self) -> frozenset[Index]:
        return (self.key.free | self.kept.free).difference(self.over)

    def is_preceded_by(self, k: Node) -> Node:
        """True if there is a k-th element, and it passes the test."""
        row, along = _as_read(self.rows, self.key), _as_read(self.over, self.key)
        cell = [index for index in (*row, *along) if index in self.key.free]
        key, reader = self._signed(self.key), self.reader
        keys = _table("keys", cell, key)
        if _is_worth_keeping(self.key) and (place := place_of_term(along, self.key, reader)):
            key = load(keys, cell)
            reader = self._signed(load(keys, [place.get(index, index) for index in cell]))
        if self.kept is not TRUE:
            keys = _table("keys", (*row, *along), select(self.kept, key, _NAN))
        ks = _table("cut", row, k)
        position = load(Cut("int", ks.dims, ks.op, ks.over, ks.keys, ks.body, keys), row)
        at = unravel(position, [index.size for index in along])
        last = select(apply("le", 0, position), self._signed(load(keys, (*row, *at))), _NAN)
        new = {self.key: tabulate(last), self.reader: reader}
        new.update(zip(along, at, strict=True))
        return rewrite([self.test], lambda node: node, new)[self.test]

    def _signed(self, key: Node) -> Node:
        return key if self.is_descending else apply("neg", key)


def _rankings(count: Reduce) -> Iterator[_Ranking]:
    conditions = unmask(count.body, const(0, count.kind))[0]
    for test in conditions:
        kept = beside(test, conditions)
        match (len(count.over) == 1 and stable_order(test, count.over[0])) or test:
            case Apply(op="lt" | "le", args=(a, b)) if a.kind == "float":
                for key, reader in ((a, b), (b, a)):
                    if key.free >= {*count.over} and reader.free.isdisjoint(count.over):
                        yield _Ranking(count.over, kept, test, key, reader, key is b)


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
