"""Takes a sum of `(a[i] - b[j]) ** 2` as moments, and a long one of `abs(x[i] - x[j])` in order.

Both are measured from a centre, so that a common offset costs no digits. Any centre gives the same
sum, and so it needs no gradient. The pass follows `stabilise`, which must see the weights whole.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from lossc.ir.build import all_of, apply, const, convert, equals, mask, product, select, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import rebuild, reduce, substitute, tabulate
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce, in_order, postorder
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.ir.terms import Term
from lossc.passes.logarithms import NOTHING
from lossc.passes.orders import by_sorting
from lossc.passes.scans import factors_of

_ZERO = const(0.0)


def distant_dims(nodes: Iterable[Node]) -> Iterator[Node]:
    """The sizes along which sorting may help."""
    return (each.own.size for node in nodes for each in _spreads(node) if not each.is_squared)


def with_linear_spreads(program: Program, sorted_dims: Container[str]) -> Program:
    def visit(fold: Node) -> Node:
        taken = (s for s in _spreads(fold) if s.is_squared or show(s.own.size) in sorted_dims)
        return next((spread.summed() for spread in taken), fold)

    return program.rewrite(visit, compared_sums(program))


@dataclass(frozen=True)
class _Spread:
    """A fold's terms: a function of the `gap`, times factors that lack `own` or the `reader`."""

    over: frozenset[Index]
    own: Index
    reader: Index
    gap: Node
    is_squared: bool
    conditions: list[Node]
    factors: list[Node]
    pairing: Node | None  # a test of the two indices, such as `i < j`

    def summed(self) -> Node:
        if self.is_squared:
            lines = [(self, self._squares())]
        elif self.reader in self.over:  # both halves then need only one order
            mirror = replace(self, own=self.reader, reader=self.own)
            lines = [(side, side._distances(side._to_one_side(True))) for side in (self, mirror)]
        else:
            both = self._distances(self._to_one_side(True) - self._to_one_side(False))
            lines = [(self, Term(tabulate(both.node)))]  # or a loop over pairs would gather it
        first, *second = (side._outer_sum(line) for side, line in lines)
        whole = apply("add", first, *second) if second else first
        return apply("mul", 0.5 if getattr(self.pairing, "op", "") in ("lt", "le") else 1, whole)

    def _is_mixed(self, node: Node) -> bool:
        return {self.own, self.reader} <= node.free

    def _inner(self, parts: list[Node]) -> list[Node]:
        return [part for part in parts if self.own in part.free]

    @property
    def _kept(self) -> Node:
        return all_of(self._inner(self.conditions))

    @property
    def _weight(self) -> Node:
        return convert(product(self._inner(self.factors)), "float")

    def _terms(self, x: Term | float) -> Node:
        return mask(self._kept, (Term(self._weight) * x).node)

    def _sum(self, x: Term | float) -> Term:
        return Term(reduce("sum", [self.own], self._terms(x)))

    def _sum_in_order(self, x: Term | float, test: Node) -> Term:
        terms = mask(test, self._terms(x))
        found = by_sorting(Reduce("float", "sum", (self.own,), terms), self.own)
        return Term(found or reduce("sum", [self.own], terms))

    def _outer_sum(self, line: Term) -> Node:
        outer = [test for test in self.conditions if self.own not in test.free]
        if getattr(self.pairing, "op", "") in ("ne", "lt"):  # a lone NaN is in no pair
            counted = reduce("sum", [self.own], convert(self._kept, "float"))
            outer.append(apply("lt", substitute(self._kept, {self.own: self.reader}), counted))
        scales = [factor for factor in self.factors if self.own not in factor.free]
        term = mask(all_of(outer), product([line.node, *scales]))
        return reduce("sum", self.over - {self.own}, term)

    def _centre(self, x: Node) -> Node:
        """A weighted mean must round to an element that outweighs all others, or they would drown."""
        rough = self._mean(x)
        is_weighted = not isinstance(self._weight, Const)
        return apply("add", rough, self._mean(apply("sub", x, rough))) if is_weighted else rough

    def _mean(self, x: Node) -> Node:
        """Exactly the value if there is only one."""
        size = apply("abs", self._weight)
        counts = apply("and", self._kept, apply("ne", size, 0))
        sums = (reduce("sum", [self.own], mask(counts, y)) for y in (apply("mul", size, x), size))
        fall, high = (
            reduce("peak", [self.own], select(counts, y, NOTHING)) for y in (apply("neg", x), x)
        )
        mean = apply("clamp", apply("per", *sums), apply("neg", fall), high)
        return apply("stop_gradient", mask(_is_finite(mean), mean))

    def _parts(self) -> tuple[Term, Term]:
        """The gap as the reader's part plus its own, whose mean is near 0."""
        outer: dict[Node, Node] = {}
        inner: dict[Node, Node] = {}
        for node in postorder([self.gap], self._is_mixed):
            if self._is_mixed(node):
                is_scaled = getattr(node, "op", "") in ("mul", "div")
                args = [
                    x if is_scaled and not self._is_mixed(x) else inner[x] for x in node.children
                ]
                inner[node] = rebuild(node, args)
                outer[node] = rebuild(node, [outer[x] for x in node.children])
            elif self.own in node.free:
                outer[node] = self._centre(node)
                inner[node] = apply("sub", node, outer[node])
            else:
                outer[node], inner[node] = node, _ZERO
        u, v = Term(outer[self.gap]), Term(inner[self.gap])
        # Several addends may cancel down to what their centres were rounded by.
        has_several = len([x for x in self._inner([*inner]) if not self._is_mixed(x)]) > 1
        rest = Term(self._mean(v.node) if has_several else _ZERO)
        return u + rest, v - rest

    def _squares(self) -> Term:
        u, v = self._parts()
        count, first, second = self._sum(1), self._sum(v), self._sum(v * v)
        usual, signed = u * (count * u + 2 * first) + second, (count * u + first).node
        # Beside an infinite element, the middle term would only make NaN of the value.
        endless = apply("sloped", (count * u * u + second).node, signed, signed)
        return Term(select(_is_finite(first.node), usual.node, endless))

    def _keys(self) -> tuple[Node, Node, Term, Term]:
        """Its own and the reader's, and both again from their centre."""
        (key,) = self._inner([*self.gap.children])
        v = apply("sub", key, self._centre(key))
        there, u = (substitute(x, {self.own: self.reader}) for x in (key, v))
        return key, there, Term(v), Term(u)

    def _to_one_side(self, is_lower: bool) -> Term:
        """The gaps to the keys on that side of the reader's."""
        key, there, v, u = self._keys()
        test = apply("lt", key, there) if is_lower else apply("lt", there, key)
        return u * self._sum_in_order(1, test) - self._sum_in_order(v, test)

    def _distances(self, ordered: Term) -> Term:
        """An order leaves NaN out, so a sum of the signed gaps stands in where that is not finite."""
        *_, v, u = self._keys()
        signed = (u * self._sum(1) - self._sum(v)).node
        return Term(select(_is_finite(signed), ordered.node, apply("abs", signed)))


def _is_finite(x: Node) -> Node:
    return apply("lt", apply("abs", x), math.inf)


def _spreads(fold: Node) -> Iterator[_Spread]:
    if not (isinstance(fold, Reduce) and (fold.op, fold.kind) == ("sum", "float")):
        return
    for own, reader in itertools.product(fold.over, in_order(fold.body.free)):
        if own is not reader and (spread := _as_spread(fold, own, reader)):
            yield spread


def _as_spread(fold: Reduce, own: Index, reader: Index) -> _Spread | None:
    pair = {own, reader}
    tests, term = unmask(fold.body, _ZERO)
    factors = _factors(term, pair)
    match [factor for factor in factors if pair <= factor.free]:
        case [Apply(op="pow", args=(gap, power))] if equals(power, 2):
            is_squared = True
        case [gap, again] if gap is again:
            is_squared = True
        case [Apply(op="abs", args=(gap,))] if _compares_keys(gap, own, reader):
            is_squared = False
        case _:
            return None
    gap = gap.children[0] if getattr(gap, "op", "") == "abs" else gap
    if not _is_linear(gap, pair):
        return None
    plain_tests, weights = ([x for x in xs if not pair <= x.free] for xs in (tests, factors))
    # With a further index of that dimension, the fold may be a scan or one over the others.
    beside = {i for part in plain_tests + weights if own in part.free for i in part.free - gap.free}
    if any(index.size is own.size for index in beside):
        return None
    pairing = next((test for test in tests if pair <= test.free), None)
    if len(tests) > len(plain_tests) + 1:
        return None
    if pairing and not _is_harmless(pairing, fold, gap, [*plain_tests, *weights]):
        return None
    return _Spread(
        frozenset(fold.over), own, reader, gap, is_squared, plain_tests, weights, pairing
    )


def _factors(term: Node, pair: set[Index]) -> list[Node]:
    match term:
        case Apply(op="div", args=(above, below)) if pair.isdisjoint(below.free):
            return [*_factors(above, pair), apply("div", 1, below)]
    return factors_of(term, pair)


def _is_linear(gap: Node, pair: set[Index]) -> bool:
    """True for a sum of parts that have one index each, under scales that have neither."""

    def is_step(node: Node) -> bool:
        match node:
            case Apply(op="mul", args=args):
                return any(pair.isdisjoint(arg.free) for arg in args)
            case Apply(op="div", args=(_, divisor)):
                return pair.isdisjoint(divisor.free)
        return getattr(node, "op", "") in ("add", "sub", "neg") and node.kind == "float"

    nodes = postorder([gap], lambda node: pair <= node.free)
    return all(is_step(node) for node in nodes if pair <= node.free)


def _compares_keys(gap: Node, i: Index, j: Index) -> bool:
    """True for `x[i] - x[j]`, in either order."""
    if not (isinstance(gap, Apply) and gap.op == "sub" and i.size is j.size):
        return False
    return any(
        j not in a.free and substitute(a, {i: j}) is b for a, b in (gap.args, gap.args[::-1])
    )


def _is_harmless(test: Node, fold: Reduce, gap: Node, others: list[Node]) -> bool:
    """True if it leaves out only gaps of 0, or else one of each two terms that are equal."""
    match test:
        case Apply(op="ne" | "lt" | "le", args=(Index() as i, Index() as j)):
            mirrored = Counter(substitute(part, {i: j, j: i}) for part in others)
            are_twins = {i, j} <= set(fold.over) and mirrored == Counter(others)
            return _changes_sign(gap, i, j) and (test.op == "ne" or are_twins)
    return False


def _changes_sign(gap: Node, i: Index, j: Index) -> bool:
    """True if this linear gap does so when its indices change places."""

    def is_open(node: Node) -> bool:
        return {i, j} <= node.free and not _compares_keys(node, i, j)

    sums = (
        n
        for n in postorder([gap], is_open)
        if is_open(n) and getattr(n, "op", "") in ("add", "sub")
    )
    return all({i, j} <= addend.free for node in sums for addend in node.children)
