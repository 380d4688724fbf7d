"""Takes a total less its running sum as the sum of the terms that remain.

A plain scan stays as it is, since a second one could double the time, and a head could not chunk it.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, const, mask, select, unmask
from lossc.ir.indexing import reduce, substitute
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce
from lossc.ir.program import Program
from lossc.passes.orders import orders
from lossc.passes.stabilise import Rewrite

REST = "a total less its running sum ends at 0 only as the sum of the other terms"


def with_exact_rests(program: Program, note: Callable[[Rewrite], None]) -> Program:
    def visit(node: Node) -> Node:
        if (found := _as_a_rest(node)) is not node:
            note(Rewrite(REST, node, found))
        return found

    return program.rewrite(visit)


def _as_a_rest(node: Node) -> Node:
    match node:
        case Apply(op="sub", args=(Const(value=1), Apply(op="div", args=(part, whole)))):
            rest = _rest(whole, part)
            return apply("div", rest, whole) if rest else node
        case Apply(op="sub", args=(whole, part)):
            return _rest(whole, part) or node
    return node


def _terms(whole: Reduce, index: Index) -> Node | None:
    """Those of a sum, spelled with this index if it can have that."""
    if whole.op != "sum" or [i.size for i in whole.over] != [index.size] or index in whole.free:
        return None
    return substitute(whole.body, {whole.over[0]: index})


def _rest(whole: Node, part: Node) -> Node | None:
    match whole, part:
        case Reduce(), Reduce(op="sum", kind="float", over=(index,)) if x := _terms(whole, index):
            shared, term = unmask(x, const(0.0))
            own, same = unmask(part.body, const(0.0))
            if term is not same or not {*shared} < {*own}:
                return None

            def among(test: Node) -> Node:
                return reduce("sum", [index], mask(all_of([*shared, test]), term))

            match [test for test in own if test not in shared]:
                case [Apply(op="lt" | "le", args=(Index(), Index())) as order]:
                    return among(apply("not", order))
                case [Apply(op="lt" | "le", args=(a, b)) as order] if any(orders(order, index)):
                    key, own_key = (a, b) if index in a.free else (b, a)
                    later = among(apply("lt" if order.op == "le" else "le", b, a))
                    rest = apply("add", later, among(apply("ne", key, key)))  # NaN has no place
                    return select(apply("eq", own_key, own_key), rest, whole)
    return None
