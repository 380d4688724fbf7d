"""The diagonal of a Hessian: differentiate one element of the gradient, and read that element."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from lossc.ir.build import all_of, apply, const, mask, select, total, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, reader_of, reduce, substitute
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    postorder,
    reads_data,
)
from lossc.ir.program import Program, Result, rewrite
from lossc.passes.differentiate import Backward
from lossc.passes.scans import is_quadratic, with_outer_scans

_MAX_TERMS, _MAX_DEPTH = 24, 12
_DEEPEST_SEPARATED = 100  # it visits each node once, so only Python's stack limits it
_ONE = const(1.0)
# Stands for 1. It marks the sums that this differentiation makes, which alone may be multiplied out:
# a spec's own differences, such as those of large times, would lose their digits.
_SEED = Symbol("float", "$element", "option")
Terms = list[tuple[Node, Node]]  # (factor outside the sum, factor inside it)


def hessian_diagonal(gradient: Result, wrt: Input) -> Result:
    element = tuple(Index("int", index.size, -1 - index.number) for index in gradient.indices)
    one = substitute(gradient.node, dict(zip(gradient.indices, element, strict=True)))
    backward = _OneElement(frozenset(element))
    (row,) = backward.run([(Result(element, one), _SEED)], [wrt])
    diagonal = substitute(row.node, dict(zip(element, row.indices, strict=True)))
    compared = compared_sums(Program({wrt.name: Result(row.indices, diagonal)}, {}))
    diagonal = rewrite([diagonal], _as_scans, {node: node for node in compared})[diagonal]
    return Result(row.indices, rewrite([diagonal], lambda node: node, {_SEED: _ONE})[diagonal])


def with_still_diagonals(program: Program) -> Program:
    """`x[i] - x[j]` is constant where i is j. Its curvatures would cancel there, however steep."""

    def visit(node: Node) -> Node:
        if isinstance(node, Apply) and (node.op, node.kind) == ("sub", "float"):
            for index in node.args[0].free - node.args[1].free:
                if other := reader_of(node.args[0], node.args[1], index):
                    return select(apply("eq", index, other), apply("stop_gradient", node), node)
        return node

    return program.rewrite(visit, compared_sums(program))


def _is_open_sum(node: Apply) -> bool:
    return node.op == "neg" or (node.op in ("add", "sub") and _SEED in postorder([node]))


def _as_scans(node: Node) -> Node:
    """A sum across a scan is linear if each of its terms is."""
    if not (isinstance(node, Reduce) and node.op == "sum" and is_quadratic(node)):
        return node
    split = total(reduce("sum", node.over, term) for term in _terms(node.body, node, depth=0))
    found = with_outer_scans(split)
    parts = postorder([found], lambda part: isinstance(part, Apply))
    return node if any(map(is_quadratic, parts)) else found


def _terms(node: Node, fold: Reduce, depth: int) -> list[Node]:
    """Multiplies out what depends both on the fold's own indices and on the element."""
    is_mixed = not node.free.isdisjoint(fold.over) and node.free >= fold.free
    if not (isinstance(node, Apply) and is_mixed and depth < _MAX_DEPTH):
        return [node]

    def parts(arg: Node) -> list[Node]:
        return _terms(arg, fold, depth + 1)

    terms: list[Node] = [node]
    conditions, value = unmask(node, const(0.0))
    if conditions:
        terms = [mask(all_of(conditions), term) for term in parts(value)]
    elif _is_open_sum(node):
        terms = parts(node.args[0]) if node.op != "neg" else []
        terms += [apply("mul", 1 if node.op == "add" else -1, t) for t in parts(node.args[-1])]
    elif node.op == "mul":
        terms = [apply("mul", a, b) for a, b in itertools.product(*map(parts, node.args))]
    return terms if len(terms) <= _MAX_TERMS else [node]


class _OneElement(Backward):
    """Keeps the element's indices out of the sums, so that the diagonal costs what a row does."""

    def __init__(self, kept: frozenset[Index]) -> None:
        self.kept = kept
        self._separated: dict[tuple[Node, frozenset[Index], frozenset[Index]], Terms] = {}

    def sum(self, over: Iterable[Index], term: Node) -> Node:
        indices = frozenset(over)
        terms = self._separate(term, indices, term.free & self.kept, depth=0) if indices else []
        sums = [(outer, reduce("sum", indices, inner)) for outer, inner in terms]
        if terms and all(inner.free & self.kept < term.free & self.kept for _, inner in sums):
            return total(apply("mul", outer, inner) for outer, inner in sums)
        return reduce("sum", indices, term)

    def sum_at(self, places: list[tuple[Node, Index]], over: Iterable[Index], term: Node) -> Node:
        """What depends on the element and a computed place alone is the same for all of a cell."""
        indices = frozenset(over)
        known: dict[Node, Node] = {place: i for place, i in places if place.free & indices}
        if term.free & self.kept and reads_data(*known):
            parts = postorder([term], lambda node: isinstance(node, Apply | Load))
            closed = {node: node for node in parts if not isinstance(node, Apply | Load)}
            at_cell = rewrite([term], lambda node: node, closed | known)[term]
            terms = self._separate(at_cell, indices, term.free & self.kept, depth=0)
            if all(inner.free & self.kept < term.free & self.kept for _, inner in terms):
                sum_at = super().sum_at
                return total(apply("mul", a, sum_at(places, indices, b)) for a, b in terms)
        return super().sum_at(places, indices, term)

    def transposed_scan(self, node: Scan, op: str, *args: Node) -> Node:
        """As a filtered sum: a scan would be computed whole for every element."""
        here = node.index
        (there,) = fresh_indices([here.size], node.free | self.kept)
        term, *levels = (substitute(arg, {here: there}) for arg in args)
        first, last = (there, here) if node.reverse else (here, there)
        if op == "decay":
            term = apply("mul", term, apply("fade", levels[0], args[1]))
        elif op == "discount":
            term = apply("mul", term, apply("pow", args[1], apply("sub", last, first)))
        elif op == "segment":
            term = mask(apply("eq", levels[0], args[1]), term)
        reached = apply("lt" if node.exclusive else "le", first, last)
        return reduce("sum", [there], mask(reached, term))

    def _separate(
        self, node: Node, over: frozenset[Index], element: frozenset[Index], depth: int
    ) -> Terms:
        """The node as a sum of products, each with one factor that is free of `over`."""
        if node.free.isdisjoint(over):
            return [(node, _ONE)]
        if not (isinstance(node, Apply) and element <= node.free and depth < _DEEPEST_SEPARATED):
            return [(_ONE, node)]

        def parts(arg: Node) -> Terms:
            if (key := (arg, over, element)) not in self._separated:
                self._separated[key] = self._separate(*key, depth + 1)
            return list(self._separated[key])

        terms: Terms = [(_ONE, node)]
        conditions, value = unmask(node, const(0.0))
        if conditions:
            outside = all_of(c for c in conditions if c.free.isdisjoint(over))
            inside = all_of(c for c in conditions if not c.free.isdisjoint(over))
            terms = [(mask(outside, a), mask(inside, b)) for a, b in parts(value)]
        elif _is_open_sum(node):
            sign = 1.0 if node.op == "add" else -1.0
            terms = parts(node.args[0]) if node.op != "neg" else []
            terms += [(apply("mul", sign, a), b) for a, b in parts(node.args[-1])]
        elif node.op == "mul":
            pairs = itertools.product(parts(node.args[0]), parts(node.args[1]))
            terms = [(apply("mul", a, c), apply("mul", b, d)) for (a, b), (c, d) in pairs]
        elif node.op == "ratio" and not element <= node.args[1].free:
            terms = [(a, apply("ratio", b, node.args[1])) for a, b in parts(node.args[0])]
        return terms if len(terms) <= _MAX_TERMS else [(_ONE, node)]
