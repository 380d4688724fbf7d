"""Finds the scans whose terms also depend on where they are read, such as discounted returns.

It runs after `stabilise`, which must see a sum's weights as they are written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from lossc.ir.build import (
    all_of,
    apply,
    const,
    convert,
    identity,
    in_range,
    mask,
    product,
    select,
    total,
    unmask,
)
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, has_product, reduce, scan, substitute
from lossc.ir.linear import difference, is_nonnegative, isolate, linear
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, Scan, Table, postorder
from lossc.ir.program import Program, rewrite
from lossc.passes.discounts import Discount, count_of_none, discounted_scan, discounts, stepwise
from lossc.passes.positions import Terms, by_position

_MOST_FACTORS = 32  # a product shares its parts, and so may be vast when it is spelt out


def find_scans(program: Program, split: Node | None, may_vary: bool) -> Program:
    """A sum along the `split` size stays one, since ranks can merge that.

    With `may_vary`, each step may have a discount of its own.
    """

    def visit(node: Node) -> Node:
        is_split = isinstance(node, Reduce) and any(index.size is split for index in node.over)
        return node if is_split and not is_quadratic(node) else as_scan(node, may_vary)

    program = program.rewrite(visit, compared_sums(program))
    nodes = list(postorder(program.roots))
    scans = [node for node in nodes if isinstance(node, Scan)]
    readers = [node for node in nodes if any(running in node.children for running in scans)]
    reads = [node for node in nodes if any(reader in node.children for reader in readers)]
    # A fold rounds differently from a scan, so nothing else may read this one or its like.
    if len(scans) == len(readers) == len(reads) == 1 and (found := up_to_a_label(reads[0])):
        return program.rewrite(lambda node: found if node is reads[0] else node)
    return program


def up_to_a_label(read: Node) -> Node | None:
    """A scan that is read once in each row is a plain fold, and needs no table."""
    match read:
        case Load(tensor=Table(op="set", body=Scan(op="sum" | "max" | "min") as running) as stored):
            places = dict(zip(stored.over, read.subscripts, strict=True))
            last, (body,) = places.pop(running.index), running.args
            is_once = all(isinstance(place, Index) for place in places.values())
            if not (is_once and last.free and last.free <= {*places.values()}):
                return None
            (index,) = fresh_indices([running.index.size], read.free)
            ends = (last, index) if running.reverse else (index, last)
            kept = apply("lt" if running.exclusive else "le", *ends)
            term = substitute(body, places | {running.index: index})
            found = reduce(running.op, [index], select(kept, term, identity(running.op, body.kind)))
            return mask(all_of(map(in_range, read.subscripts, stored.dims)), found)
    return None


def with_outer_scans(root: Node) -> Node:
    """`as_scan` for the folds that no other fold, read or comparison holds."""

    def is_open(node: Node) -> bool:
        return isinstance(node, Apply) and node.kind != "bool"

    outer = {node: as_scan(node) for node in postorder([root], is_open) if not is_open(node)}
    return rewrite([root], lambda node: node, outer)[root]


def is_quadratic(node: Node) -> bool:
    sizes = {index.size for index in node.free}
    return isinstance(node, Reduce) and any(index.size in sizes for index in node.over)


def is_discounted(node: Node, may_overflow: Callable[[Node], bool]) -> bool:
    """True for a scan whose only exponentials are its discounts."""
    if not (isinstance(node, Reduce) and node.op == "sum" and as_scan(node) is not node):
        return False
    return any(
        all(line.discount(factor) for factor in line.factors if may_overflow(factor))
        for line in _lines(node.op, node.over[0], node.body)
    )


def as_scan(node: Node, may_vary: bool = False) -> Node:
    if not (isinstance(node, Reduce) and node.kind == "float" and node.free):
        return node
    if len(node.over) > 1 or node.op == "peak":
        return node
    for line in _lines(node.op, node.over[0], node.body, may_vary):
        found = line.summed() if node.op == "sum" else line.shifted(node.op)
        if found and not has_product(node):  # a sweep cannot scan across its chunks
            return found
    return node


@dataclass(frozen=True)
class _Line:
    """The terms up to `last`, or down to it. No other condition on them depends on the `reader`."""

    index: Index
    last: Node
    reverse: bool
    reader: Index
    test: Node
    kept: Node
    value: Node
    may_vary: bool
    ends: tuple[Node, ...]  # filters that stop at an episode's end, where its discount is 0

    @property
    def factors(self) -> list[Node]:
        return [*factors_of(self.value, {self.index, self.reader}), *self.ends]

    def shifted(self, op: str) -> Node | None:
        """An offset leaves a maximum, a minimum or a logsumexp."""
        if not (isinstance(self.value, Apply) and self.value.op in ("add", "sub")):
            return None
        first, second = self.value.args
        signed = first, (apply("neg", second) if self.value.op == "sub" else second)
        for own, offset in (signed, signed[::-1]):
            if self.reader not in own.free and self.index not in offset.free:
                kept, nothing = apply("and", self.test, self.kept), identity(op, "float")
                found = reduce(op, [self.index], select(kept, own, nothing))
                return select(self._has_terms, apply("sub", found, apply("neg", offset)), nothing)
        return None

    @property
    def _has_terms(self) -> Node:
        ones = mask(apply("and", self.test, self.kept), const(1.0))
        return apply("lt", 0, reduce("sum", [self.index], ones))

    def summed(self) -> Node | None:
        match self.value:
            case Apply(op="div", args=(term, divisor)) if (
                not self.ends and self.index not in divisor.free
            ):
                found = replace(self, value=term).summed()
                return found and mask(self._has_terms, apply("div", found, divisor))
        factors = self.factors
        outside = [factor for factor in factors if self.reader in factor.free]
        weights = [factor for factor in outside if self.index in factor.free]
        inside = product(factor for factor in factors if self.reader not in factor.free)
        term = mask(self.kept, convert(inside, "float"))
        rates = [*filter(None, map(self.discount, weights))]
        levels = [*filter(None, map(self._level, weights))]
        if not weights:
            running = scan("sum", self.index, term, reverse=self.reverse)
        elif len(rates) == len(weights):
            running = discounted_scan(self.index, term, rates, self.reverse)
            nearest = {x: rate.nearest for x, rate in zip(weights, rates, strict=True)}
            outside = [nearest.get(factor) or factor for factor in outside]
        elif len(levels) == len(weights):
            running = scan("decay", self.index, term, total(levels), reverse=self.reverse)
        else:
            return None
        end = apply("sub", self.index.size, 1)
        place = apply("max", self.last, 0) if self.reverse else apply("min", self.last, end)
        found = substitute(product([running, *outside]), {self.index: place})
        return mask(in_range(place, self.index.size), found)

    def discount(self, weight: Node) -> Discount | None:
        """One whose steps grow by 1 as they go back along the line."""
        line = self.index, self.reader, self.last, self.reverse
        if self.may_vary and (own := stepwise(weight, *line)):
            return own
        for discount in discounts(weight, self.index, self.reader):
            solved = isolate(linear(discount.steps), self.index)
            if solved and (solved[0] > 0) == self.reverse:
                least = substitute(discount.steps, {self.index: self.last})
                return discount if is_nonnegative(linear(least)) else None
        return None

    def _level(self, weight: Node) -> Node | None:
        if isinstance(weight, Apply) and weight.op == "fade":
            signed = weight.args[0], apply("neg", weight.args[1])
            for own, other in (signed, signed[::-1]):
                if self.reader not in own.free and self.index not in other.free:
                    return own
        return None


def _lines(op: str, index: Index, body: Node, may_vary: bool = False) -> Iterator[_Line]:
    terms = Terms(index, *unmask(body, identity(op, "float")))
    for own, tests, term in [terms, *by_position(terms)] if terms.conditions else ():
        ends = [t for t in tests if may_vary and op == "sum" and own in t.free and count_of_none(t)]
        for test in tests:
            if not (isinstance(test, Apply) and test.op in ("lt", "le")):
                continue
            left, right = test.args
            room = difference(right, left, -(test.op == "lt")) if left.kind == "int" else {}
            if solved := isolate(room, own):
                for reader in sorted(solved[1].free, key=lambda i: i.digest):
                    cuts = tuple(end for end in ends if reader in end.free)
                    kept = all_of(other for other in tests if other not in (test, *cuts))
                    if reader not in kept.free:
                        way = own, solved[1], solved[0] > 0, reader
                        yield _Line(*way, test, kept, term, may_vary, cuts)


def factors_of(node: Node, both: set[Index]) -> list[Node]:
    """Those that lack one of the two indices stay whole."""
    factors, pending = list[Node](), [node]
    while pending:
        part = pending.pop()
        is_open = both <= part.free and len(factors) + len(pending) < _MOST_FACTORS
        if is_open and isinstance(part, Apply) and part.op in ("mul", "times", "neg"):
            pending += (*part.args, const(-1, part.kind)) if part.op == "neg" else part.args[::-1]
        else:
            factors.append(part)
    return factors
