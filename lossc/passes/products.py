"""Recognises a sum that is a matrix product or a pairing, or a batch of them."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from lossc.ir.build import all_of, apply, const, mask, product, unmask
from lossc.ir.indexing import load, reduce, table
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Table, postorder
from lossc.ir.printer import show
from lossc.passes.folds import fold
from lossc.passes.formulas import to_formula
from lossc.passes.pairings import paired
from lossc.runtime.signature import SizedProduct

_MOST_FACTORS = 16
_ONE = const(1)
Factor = tuple[str, Node]  # "mul" or "div", and by what
Indices = frozenset[Index]


@dataclass(frozen=True)
class Contraction:
    read: Node  # the sum, as a read of a product
    is_plain: bool  # one unmasked product over one index, which is always left to the library
    is_optional: bool  # its operands are worth storing, and no stable rewrite spans them
    sizes: tuple[Node, ...]  # of one product's rows, columns and terms, and of the batch
    is_pairing: bool
    copies: Node = _ONE
    trailing: Node | None = None


class ProductFinder:
    """Gives a reduction as a read of a product, if the variant leaves it to the library."""

    def __init__(self, takes_plain: bool = False, takes_sized: Container[str] = ()) -> None:
        self.takes_plain, self.takes_sized = takes_plain, takes_sized
        self.sized: dict[str, SizedProduct] = {}  # all that it met

    def find(
        self,
        function: str,
        over: Sequence[Index],
        body: Node,
        condition: Node,
        outer: Sequence[Index],
    ) -> Node | None:
        if function not in ("sum", "mean"):
            return None
        term = mask(condition, body)
        # All indices at once, or else one of them, as within a quadratic form.
        choices = dict.fromkeys([tuple(over), *((index,) for index in reversed(over))])
        for recognise, inner in itertools.product((_contractions, _pairings), choices):
            rest = [index for index in over if index not in inner]
            ways = recognise(inner, term, [*outer, *rest])
            if ways and ways[0].is_plain and function == "sum" and not rest:
                chosen = next(filter(self._takes, ways[1:]), ways[0])
                return chosen.read if self.takes_plain else None
            if ways := [way for way in ways if way.is_optional and not way.trailing]:
                if not (taken := list(filter(self._takes, ways))):
                    return None
                total = reduce("sum", rest, taken[0].read)
                count = fold("sum", over, const(1.0), condition)
                return total if function == "sum" else apply("per", total, count)
        return None

    def _takes(self, found: Contraction) -> bool:
        name = "pairs of " * found.is_pairing + " x ".join(map(show, found.sizes))
        name += f" in {show(found.copies)} copies" * (found.copies is not _ONE)
        name += f" with {show(found.trailing)} first" if found.trailing else ""
        sizes = tuple(map(to_formula, found.sizes))
        limits = to_formula(found.copies), found.trailing and to_formula(found.trailing)
        self.sized[name] = SizedProduct(name, sizes, found.is_pairing, *limits)
        return name in self.takes_sized


def _contractions(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> list[Contraction]:
    """The side with the first of `outer` is the product's rows. Any of three sides may join those."""
    inner = frozenset(over)
    conditions, term = unmask(body, const(0.0))
    factors = _factors(term, inner)
    inside = [factor for factor in factors if factor[1].free & inner]
    scales = [factor for factor in factors if factor not in inside]
    shared, sides = _sides([factor.free - inner for _, factor in inside])
    if body.kind != "float" or len(factors) > _MOST_FACTORS:
        return []
    if conditions and any(op == "div" for op, _ in scales):  # an empty sum would then be 0 / 0
        return []
    in_order = [[index for index in outer if index in side] for side in (shared, *sides)]
    batch, groups = in_order[0], sorted(in_order[1:], key=lambda side: outer.index(side[0]))
    cases = [index for index in outer if index in all_of(conditions).free - shared]

    def between(rows: list[Index], columns: list[Index], copies: list[Index]) -> Contraction:
        right = [factor for factor in inside if not factor[1].free.isdisjoint(columns)]
        left = [factor for factor in inside if factor not in right]
        first = mask(all_of(conditions), _multiply(left))
        second = mask(all_of(c for c in conditions if c.free.isdisjoint(copies)), _multiply(right))
        found = _between(
            first, second, None, scales, ([*copies, *rows], columns, over, batch), copies
        )
        return replace(
            found,
            is_plain=found.is_plain and not (conditions or copies),
            is_optional=found.is_optional and not any(_has_exponential(x) for _, x in inside),
        )

    if len(groups) == 2 and all(side.isdisjoint(cases) for side in sides):
        rows, (*others, last) = groups
        ways = [between(rows, [*others, last], cases)]
        if others:
            ways.append(replace(between(rows, [last, *others], cases), trailing=last.size))
        return ways
    if len(groups) == 3 and not cases:
        rest = [[other for other in groups if other is not third] for third in groups]
        return [between(a, b, third) for (a, b), third in zip(rest, groups, strict=True)]
    return []


def _pairings(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> list[Contraction]:
    found = paired(over, body, outer)
    if not found or _has_exponential(found.left) or _has_exponential(found.right):
        return []
    rows, columns, batch = (
        [index for index in outer if (index in found.left.free, index in found.right.free) == has]
        for has in ((True, False), (False, True), (True, True))
    )
    indices = rows, columns, over, batch
    return [_between(found.left, found.right, found.term, found.scales, indices)]


def _between(
    left: Node,
    right: Node,
    term: Node | None,
    scales: list[Factor],
    indices: tuple[Sequence[Index], ...],
    copies: Sequence[Index] = (),
) -> Contraction:
    rows, columns, over, batch = indices
    first, second = (
        table("set", [index.size for index in keys], keys, keys, body)
        for keys, body in (([*batch, *rows, *over], left), ([*batch, *columns, *over], right))
    )
    cell = [*batch, *rows, *columns]
    dims = tuple(index.size for index in cell)
    whole = Product("float", dims, "outer", first, second, len(batch), len(over), term, None)
    sizes = tuple(product(index.size for index in some) for some in indices)
    copied = first.keys[len(batch) : len(batch) + len(copies)]
    is_lean = _is_no_larger_than_a_read(first, copied) and _is_no_larger_than_a_read(second)
    read = _multiply(scales, load(whole, cell))
    is_plain = len(over) == 1 and not (batch or term)
    return Contraction(read, is_plain, is_lean, sizes, bool(term), product(i.size for i in copies))


def _sides(owns: list[Indices]) -> tuple[Indices, list[Indices]]:
    """The indices that the largest factors all have, and the groups that the others form."""
    largest = {own for own in owns if not any(own < other for other in owns)}
    shared = frozenset.intersection(*largest) if largest else Indices()
    sides: list[Indices] = []
    for own in filter(None, (own - shared for own in owns)):
        joined = own.union(*(side for side in sides if side & own))
        sides = [*(side for side in sides if not side & own), joined]
    return shared, sides


def _is_no_larger_than_a_read(operand: Table, copied: Sequence[Node] = ()) -> bool:
    """False for a convolution's patches and for gathered rows, which loops need not store."""
    reads = (node for node in postorder([operand.body]) if isinstance(node, Load))
    return any(set(operand.keys) <= {*read.subscripts, *copied} for read in reads)


def _has_exponential(factor: Node) -> bool:
    """True if a stable spelling may need the quotient or the logarithm around it."""
    parts = postorder([factor], lambda node: isinstance(node, Apply))
    return any(isinstance(part, Apply) and part.op in ("exp", "sigmoid") for part in parts)


def _factors(body: Node, inner: Indices) -> list[Factor]:
    found: list[Factor] = []
    pending = [body]
    while pending and len(found) + len(pending) <= _MOST_FACTORS:
        node = pending.pop()
        match node:
            case Apply(op="mul", args=(a, b)) if inner & node.free:
                pending += [b, a]
            case Apply(op="neg", args=(a,)) if inner & node.free:
                pending += [const(-1.0), a]
            case Apply(op="div", args=(a, b)) if inner & a.free and (
                not b.free <= a.free or (len(a.free) > 2 and not _has_exponential(a))
            ):
                found.append(("div", b))
                pending.append(a)
            case _:
                found.append(("mul", node))
    return found + [("mul", node) for node in pending]


def _multiply(factors: list[Factor], start: Node | None = None) -> Node:
    node = start or const(1.0)
    for op, factor in sorted(factors, key=lambda factor: factor[0] == "div"):
        node = apply(op, node, factor)
    return node
