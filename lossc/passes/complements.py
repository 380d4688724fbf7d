"""Spells 1 - softmax as the other classes' sum for a class that leads, where a slope divides by it.

That class's gradient would otherwise be a difference of two huge and nearly equal numbers.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, const, in_range, select, unmask
from lossc.ir.indexing import reduce, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Const, Node, Reduce
from lossc.ir.program import Program
from lossc.passes.logarithms import NOTHING
from lossc.passes.stabilise import Rewrite

_LEADS = -0.5  # a log-probability above it is its row's only peak


def with_exact_complements(program: Program, note: Callable[[Rewrite], None]) -> Program:
    exact: dict[Node, Node] = {}  # the other spelling of each node that has one

    def visit(node: Node) -> Node:
        if not isinstance(node, Apply) or node.kind != "float":
            return node
        if found := _from_the_others(node):
            exact[node] = found
        elif (steep := _steep_argument(node)) in exact:
            found = apply(node.op, *(exact[arg] if arg is steep else arg for arg in node.args))
            note(Rewrite("1 - softmax is the others' sum where a class leads", node, found))
            return found
        elif not exact.keys().isdisjoint(node.args):
            exact[node] = apply(node.op, *(exact.get(arg, arg) for arg in node.args))
        return node

    return program.rewrite(visit)


def _steep_argument(node: Apply) -> Node | None:
    """The one near whose zero the slope has no bound."""
    match node.op, node.args:
        case ("log" | "sqrt" | "rsqrt", (x,)) | ("div", (_, x)):
            return x
        case "pow", (x, Const(value=power)) if power < 1:
            return x
    return None


def _from_the_others(node: Apply) -> Node | None:
    match node:
        case Apply(
            op="expm1",
            args=(Apply(op="sub", args=(own, Reduce(op="logsumexp") as whole)) as log_chance,),
        ):
            conditions, term = unmask(whole.body, NOTHING)
            if place := place_of_term(whole.over, term, own):
                is_term = [substitute(condition, place) for condition in conditions]
                is_term += [in_range(at, index.size) for index, at in place.items()]
                leads = all_of([*is_term, apply("lt", _LEADS, log_chance)])
                is_peak = apply("eq", whole.body, reduce("peak", whole.over, whole.body))
                other = select(is_peak, const(0.0), apply("exp", apply("sub", whole.body, whole)))
                return select(leads, apply("neg", reduce("sum", whole.over, other)), node)
    return None
