"""Turns a running sum within each group, `key[j] == key[i] and j <= i`, into scans in sorted order.

That follows `stabilise`, which does not see into a scan that starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

from lossc.ir.build import all_of, apply, const, convert, in_range, mask, select, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import has_product, reader_of, reduce, scan, substitute
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.ir.sorts import as_number, sort


def with_tallies(program: Program, dims: Container[str]) -> Program:
    def visit(fold: Node) -> Node:
        match fold:
            case Reduce(op="sum", over=(index,)) if show(index.size) in dims:
                return fold if has_product(fold) else next(_tallies(fold, index), fold)
        return fold

    return program.rewrite(visit, compared_sums(program))


def with_exact_rests(node: Node) -> Node:
    """A group's total less its running sum ends at 0 only as a sum of the other terms."""
    match node:
        case Apply(op="sub", args=(Const(value=1), Apply(op="div", args=(part, whole)))):
            rest = _rest(whole, part)
            return apply("div", rest, whole) if rest else node
        case Apply(op="sub", args=(whole, part)):
            return _rest(whole, part) or node
    return node


def _rest(whole: Node, part: Node) -> Node | None:
    match whole, part:
        case Reduce(op="sum", over=(index,)), Reduce(op="sum", kind="float", over=(other,)):
            shared, term = unmask(whole.body, const(0.0))
            own, same = unmask(part.body, const(0.0))
            if index is not other or term is not same or not {*shared} < {*own}:
                return None
            match [test for test in own if test not in shared]:
                case [Apply(op="lt" | "le", args=(Index(), Index())) as order]:
                    return reduce(
                        "sum", [index], mask(all_of([*shared, apply("not", order)]), term)
                    )
    return None


def _tallies(fold: Reduce, index: Index) -> Iterator[Node]:
    conditions, value = unmask(fold.body, const(0, fold.kind))
    tests = [test for test in conditions if isinstance(test, Apply)]
    for same, order in itertools.permutations(tests, 2):
        sides = (
            itertools.permutations(same.args)
            if same.op == "eq" and order.op in ("lt", "le")
            else ()
        )
        for key, other in sides:
            reader = reader_of(key, other, index)
            if reader and {*order.args} == {index, reader}:
                term = mask(all_of(c for c in conditions if c not in (same, order)), value)
                if reader not in term.free:
                    found = _running(term, key, index, order.args[0] is reader, order.op == "lt")
                    yield mask(apply("eq", other, other), substitute(found, {index: reader}))


def _running(term: Node, key: Node, index: Index, reverse: bool, exclusive: bool) -> Node:
    ordered = sort(as_number(key), index, is_stable=True)
    term, key = (substitute(x, {index: ordered.element_at(index)}) for x in (term, key))
    before = apply("add", index, 1 if reverse else -1)
    goes_on = all_of(
        [in_range(before, index.size), apply("eq", key, substitute(key, {index: before}))]
    )
    if term.kind == "float":
        found = scan("discount", index, term, convert(goes_on, "float"), reverse=reverse)
        found = mask(goes_on, substitute(found, {index: before})) if exclusive else found
    else:  # whole numbers lose nothing when the earlier groups are subtracted
        starts = select(goes_on, index.size if reverse else const(0), index)
        start = scan("min" if reverse else "max", index, starts, reverse=reverse)
        earlier = scan("sum", index, term, reverse=reverse, exclusive=True)
        found = apply("sub", earlier, substitute(earlier, {index: start}))
        found = found if exclusive else apply("add", found, term)
    return substitute(found, {index: ordered.place_of(index)})
