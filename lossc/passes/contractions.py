"""The ways to see one sum as a matrix product or a pairing, or a batch of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lossc.ir.build import all_of, apply, const, convert, mask, product, total, unmask
from lossc.ir.indexing import fresh_indices, has_product, load, reduce, table
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Table, postorder
from lossc.passes.pairings import has_exponential, operands_of, paired

_MOST_FACTORS = 16
Factor = tuple[str, Node]  # "mul" or "div", and by what
Indices = frozenset[Index]


@dataclass(frozen=True)
class Contraction:
    read: Node  # the sum, as a read of a product
    is_plain: bool  # one unmasked product over one index, which is always left to the library
    is_optional: bool  # its operands may be worth storing, and none divides by an exponential
    sizes: tuple[Node, ...]  # of one product's rows, columns and terms, and of the batch
    is_pairing: bool
    copies: Node
    stored: Node  # the elements of those operands that may outgrow the inputs, as gathered rows may
    trailing: Node | None = None
    masks_by_zeros: bool = False
    has_exponentials: bool = False
    follows_a_product: bool = False
    is_stacked: bool = False
    is_guarded: bool = False  # a filtered sum of quotients, which is 0 over nothing
    stores_differences: bool = False  # an operand has one for each two points, as `x[n] - mean[k]`


def contractions(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> list[Contraction]:
    """The side with the first of `outer` is the product's rows. Any of three sides may join those."""
    conditions, term = unmask(body, const(0.0))
    factors = _factors(term, frozenset(over))
    scalings = {op for op, factor in factors if factor.free.isdisjoint(over)}
    if body.kind != "float" or len(factors) > _MOST_FACTORS:
        return []
    if not (ways := _of_factors(factors, conditions, over, outer)) and conditions:
        weights = [("mul", convert(condition, "float")) for condition in conditions]
        ways = _of_factors(weights + factors, [], over, outer)
        ways = [replace(way, is_plain=False, masks_by_zeros=True) for way in ways]
    if ways and conditions and "div" in scalings:  # an empty sum must not become 0 / 0
        has_terms = apply("lt", 0, reduce("sum", over, convert(all_of(conditions), "int")))
        return [replace(way, read=mask(has_terms, way.read), is_guarded=True) for way in ways]
    return ways


def _of_factors(
    factors: list[Factor], conditions: list[Node], over: Sequence[Index], outer: Sequence[Index]
) -> list[Contraction]:
    inner = frozenset(over)
    inside = [factor for factor in factors if factor[1].free & inner]
    scales = [factor for factor in factors if factor not in inside]
    shared, sides = _sides([factor.free - inner for _, factor in inside])
    in_order = [[index for index in outer if index in side] for side in (shared, *sides)]
    batch, groups = in_order[0], sorted(in_order[1:], key=lambda side: outer.index(side[0]))
    cases = [index for index in outer if index in all_of(conditions).free - shared]
    has_exponentials = any(has_exponential(x) for _, x in inside)
    is_divided = any(op == "div" and has_exponential(x) for op, x in factors)

    def between(rows: list[Index], columns: list[Index], copies: list[Index]) -> Contraction:
        right = [factor for factor in inside if not factor[1].free.isdisjoint(columns)]
        left = [factor for factor in inside if factor not in right]
        first = mask(all_of(conditions), multiply(left))
        second = mask(all_of(c for c in conditions if c.free.isdisjoint(copies)), multiply(right))
        found = _between(
            [first], [second], None, scales, ([*copies, *rows], columns, over, batch), copies
        )
        return replace(
            found,
            is_plain=found.is_plain and not (conditions or copies),
            is_optional=found.is_optional and not (has_exponentials and is_divided),
            has_exponentials=has_exponentials,
            follows_a_product=any(has_product(x) for _, x in inside),
        )

    if len(groups) == 2 and all(side.isdisjoint(cases) for side in sides):
        rows, (*others, last) = groups
        ways = [between(rows, [*others, last], cases)]
        if others:
            moved = between(rows, [last, *others], cases)
            ways.append(replace(moved, trailing=last.size, stores_differences=False))
        return ways
    if len(groups) == 3 and not cases:
        rest = [[other for other in groups if other is not third] for third in groups]
        return [between(a, b, third) for (a, b), third in zip(rest, groups, strict=True)]
    return []


def pairings(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> list[Contraction]:
    if not (found := paired(over, body, outer)):
        return []
    left, right = (Indices().union(*(x.free for x in side)) for side in (found.left, found.right))
    rows, columns, batch = (
        [index for index in outer if (index in left, index in right) == has]
        for has in ((True, False), (False, True), (True, True))
    )
    way = _between(found.left, found.right, found.term, found.scales, (rows, columns, over, batch))
    has_exponentials = any(map(has_exponential, found.left + found.right))
    if has_exponentials and any(op == "div" and has_exponential(x) for op, x in found.scales):
        return []
    return [replace(way, has_exponentials=has_exponentials)]


def may_contract_exponentials(body: Node, over: Sequence[Index]) -> bool:
    """True for each sum that has such a contraction, over any of its indices, and for a few more."""
    term = unmask(body, const(0.0))[1]
    return any(
        any(map(has_exponential, parts)) and all(x.free < body.free for x in parts)
        for parts in ([x for _, x in _factors(term, frozenset(over))], operands_of(body))
    )


def _between(
    left: list[Node],
    right: list[Node],
    term: Node | None,
    scales: list[Factor],
    indices: tuple[Sequence[Index], ...],
    copies: Sequence[Index] = (),
) -> Contraction:
    """Each side has one slot, unless it is a pairing's."""
    rows, columns, over, batch = indices
    is_stacked = len(left) + len(right) > 2
    first = _operand(left, [*batch, *rows], over, is_stacked)
    second = _operand(right, [*batch, *columns], over, is_stacked)
    cell = [*batch, *rows, *columns]
    dims, inner = tuple(index.size for index in cell), len(over) + is_stacked
    whole = Product("float", dims, "outer", first, second, len(batch), inner, term, None)
    sizes = tuple(product(index.size for index in some) for some in indices)
    sides = (first, left, {*batch, *rows, *over}), (second, right, {*batch, *columns, *over})
    grown = [side for side in sides if not _is_within_a_read(side[2].difference(copies), side[1])]
    stored = total(product(operand.dims) for operand, _, _ in grown)
    computed = [(keys, slots) for _, slots, keys in grown if not _is_gathered(keys, slots)]
    is_optional = not (computed and term) and all(_holds_differences(*each) for each in computed)
    read = multiply(scales, load(whole, cell))
    is_plain = len(over) == 1 and not (batch or term)
    times = product(index.size for index in copies)
    found = Contraction(read, is_plain, is_optional, sizes, bool(term), times, stored)
    return replace(found, is_stacked=is_stacked, stores_differences=bool(computed) and is_optional)


def _operand(
    slots: list[Node], rows: list[Index], over: Sequence[Index], is_stacked: bool
) -> Table:
    place = fresh_indices([const(len(slots))] * is_stacked, {*rows, *over})
    body = total(
        mask(all_of(apply("eq", index, slot) for index in place), convert(node, "float"))
        for slot, node in enumerate(slots)
    )
    keys = [*rows, *place, *over]
    return table("set", [index.size for index in keys], keys, keys, body)


def _sides(owns: list[Indices]) -> tuple[Indices, list[Indices]]:
    """The indices that the largest factors all have, and the groups that the others form."""
    largest = {own for own in owns if not any(own < other for other in owns)}
    shared = frozenset.intersection(*largest) if largest else Indices()
    sides: list[Indices] = []
    for own in filter(None, (own - shared for own in owns)):
        joined = own.union(*(side for side in sides if side & own))
        sides = [*(side for side in sides if not side & own), joined]
    return shared, sides


def _is_within_a_read(keys: set[Index], slots: list[Node]) -> bool:
    return any(keys <= {*read.subscripts} for read in _reads(slots))


def _is_gathered(keys: set[Index], slots: list[Node]) -> bool:
    """True for picked rows, slices and patches. False for the mask of a scan or a histogram."""
    return any(keys <= read.free for read in _reads(slots))


def _holds_differences(keys: set[Index], slots: list[Node]) -> bool:
    """Not under a test of each two: that may be a scan, a sort or a histogram, which costs less."""
    nodes = [n for n in postorder(slots) if isinstance(n, Apply)]
    pairs = [n for n in nodes if len(n.free) > 1 and not _is_gathered(set(n.free), [n])]
    is_tested = any(node.kind != "float" for node in pairs)
    return not is_tested and any(
        n.op in ("add", "sub") and n.free == keys and _reads([n]) for n in pairs
    )


def _reads(slots: list[Node]) -> list[Load]:
    return [node for node in postorder(slots) if isinstance(node, Load)]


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
                not b.free <= a.free or (len(a.free) > 2 and not _needs_its_divisor(a, inner))
            ):
                found.append(("div", b))
                pending.append(a)
            case _:
                found.append(("mul", node))
    return found + [("mul", node) for node in pending]


def _needs_its_divisor(term: Node, inner: Indices) -> bool:
    """An exponential does, unless it is a factor with a divisor of its own."""
    factors = (x for _, x in _factors(term, inner) if has_exponential(x))
    return any(getattr(x, "op", "") != "div" or x is term for x in factors)


def with_a_lone_index_summed(over: Sequence[Index], body: Node) -> tuple[list[Index], Node] | None:
    """One factor's own index needs no product, as in `sum(s[i, k] * a[i, j] for i, j)`."""
    conditions, term = unmask(body, const(0.0))
    factors = _factors(term, frozenset(over))
    for index in over if len(over) > 1 and all_of(conditions).free.isdisjoint(over) else ():
        match [factor for factor in factors if index in factor[1].free]:
            case [("mul", x) as own] if x.free < term.free and not has_exponential(x):
                rest = multiply([f for f in factors if f is not own], reduce("sum", [index], x))
                others = [other for other in over if other is not index]
                return others, mask(all_of(conditions), rest)
    return None


def multiply(factors: list[Factor], start: Node | None = None) -> Node:
    node = start or const(1.0)
    for op, factor in sorted(factors, key=lambda factor: factor[0] == "div"):
        node = apply(op, node, factor)
    return node
