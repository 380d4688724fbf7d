"""Spells 1 - softmax as the other classes' sum for classes that lead, where a slope divides by it.

Their gradient would otherwise be a difference of two huge and nearly equal numbers. So it is with 1 less
a pool of sigmoids.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lossc.ir.build import all_of, apply, const, identity, in_range, mask, select, unmask
from lossc.ir.indexing import load, rebuild, reduce, scan, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    Table,
    in_order,
    postorder,
)
from lossc.ir.program import Program
from lossc.passes.bounds import clipped, one_less
from lossc.passes.cells import is_one_cell_a_row
from lossc.passes.logarithms import LARGEST_GUARD, NOTHING, table_like
from lossc.passes.pools import (
    LEADS,
    as_written,
    beside_the_peak,
    factor_pairs,
    mirrored,
    rest_of_a_pool,
    sigmoid_factors,
    softmax_parts,
)
from lossc.passes.scans import up_to_a_label
from lossc.passes.stabilise import Rewrite

COMPLEMENT = "1 less a chance above a half is what the other outcomes have"
_ZERO = const(0.0)
_DEEPEST_SURPRISE = 10


def with_exact_complements(
    program: Program, note: Callable[[Rewrite], None], has_hessian: bool
) -> Program:
    exact: dict[Node, Node] = {}  # the other spelling of each node that has one
    spared: set[Node] = set()  # a second running extreme would make their Hessian quadratic

    def visit(node: Node) -> Node:
        if has_hessian and (_is_a_running_extreme(node) or not spared.isdisjoint(node.children)):
            spared.add(node)
        if not isinstance(node, Apply) or node.kind != "float" or node in spared:
            return node
        if found := _from_the_others(node):
            exact[node] = found
        elif found := _log_of_the_rest(node):
            note(Rewrite(COMPLEMENT, node, found))
            return found
        elif (steep := _steep_argument(node)) and (own := exact.get(steep) or _resloped(steep)):
            found = apply(node.op, *(own if arg is steep else arg for arg in node.args))
            note(Rewrite(COMPLEMENT, node, found))
            return found
        elif not exact.keys().isdisjoint(node.args):
            exact[node] = apply(node.op, *(exact.get(arg, arg) for arg in node.args))
        return node

    return program.rewrite(visit)


def _is_a_running_extreme(node: Node) -> bool:
    return (
        isinstance(node, Scan)
        and node.op in ("max", "min")
        and bool(mirrored(unmask(node.args[0], identity(node.op, node.kind))[1]))
    )


def _steep_argument(node: Apply) -> Node | None:
    """The one near whose zero the slope has no bound."""
    match node.op, node.args:
        case ("log" | "sqrt" | "rsqrt", (x,)) | ("div", (_, x)):
            return x
        case "pow", (x, Const(value=power)) if power < 1:
            return x
        # An option may be below 1 too, but a softmax would pay for that in every focal loss.
        case "pow", (Apply(op="sub", args=(_, Apply(op="div"))) as x, Symbol() | Apply()):
            return x
    return None


def _from_the_others(node: Node) -> Node | None:
    match node:
        case Apply(
            op="expm1",
            args=(Apply(op="sub", args=(own, Reduce(op="logsumexp") as whole)) as log_chance,),
        ):
            conditions, term = unmask(whole.body, NOTHING)
            if place := place_of_term(whole.over, term, unmask(own, NOTHING)[1]):
                is_term = [substitute(condition, place) for condition in conditions]
                is_term += [in_range(at, index.size) for index, at in place.items()]
                leads = all_of([*is_term, apply("lt", LEADS, log_chance)])
                return select(leads, apply("neg", beside_the_peak(whole)), node)
            if rest := _outside(own, whole):
                return select(apply("lt", LEADS, log_chance), apply("neg", rest), node)
        case Apply(op="sub", args=(Const(value=1), part)) if rest := _rest(part):
            return select(apply("lt", 0.5, part), rest, node)
    return None


def _resloped(node: Node) -> Node | None:
    """Its value has its digits as it is, and the right sign at 0."""
    return (found := _surprise(node)) and apply("sloped", node, found, 1.0)


def _surprise(node: Node, depth: int = _DEEPEST_SURPRISE) -> Node | None:
    """A multiple of a log-softmax, or a sum of some. It vanishes with the other classes."""
    match node:
        case Apply(op="sub", args=(Reduce(op="logsumexp") as whole, own)):
            return (log := _sure_log(apply("sub", own, whole))) and apply("neg", log)
        case Apply(op="sub", args=(_, Reduce(op="logsumexp"))):
            return _sure_log(node)
    operands = _vanishing_operands(node) if depth else ()
    found = {x: new for x in operands if (new := _surprise(x, depth - 1))}
    return rebuild(node, [found.get(x, x) for x in node.children]) if found else None


def _vanishing_operands(node: Node) -> Sequence[Node]:
    """Those whose zero is the node's, or nearly so."""
    match node:
        case Reduce(op="sum"):  # over all of one softmax's classes, unweighted, it is never small
            wholes = (n for n in postorder([node]) if getattr(n, "op", "") == "logsumexp")
            may_pick = getattr(node.body, "op", "") in ("mul", "select")
            return [node.body] if may_pick or any(n.free & {*node.over} for n in wholes) else []
        case Apply(op="neg" | "mul" | "expm1"):
            return node.children
        case Apply(op="div" | "per", args=(x, _)):
            return [x]
        case Apply(op="select"):
            return node.args[1:]
        case Apply(op="add" | "sub" | "gap", args=(Const() as guard, x) | (x, Const() as guard)):
            return [x] if abs(guard.value) <= LARGEST_GUARD else []
    return []


def _sure_log(log_chance: Node) -> Node | None:
    match _from_the_others(apply("expm1", log_chance)):
        case Apply(op="select", args=(leads, less_the_rest, _)):
            return select(leads, apply("log1p", less_the_rest), log_chance)
    return None


def _outside(part: Node, whole: Reduce) -> Node | None:
    """The share of the terms that a narrower logsumexp, or one of smaller terms, leaves out."""
    if not (isinstance(part, Reduce) and part.op == "logsumexp"):
        return None
    conditions, term = unmask(part.body, NOTHING)
    for own, weight in [(term, const(1.0)), *sigmoid_factors(term)]:
        chance = apply("mul", apply("exp", apply("sub", own, whole)), weight)
        if rest := _rest(reduce("sum", part.over, mask(all_of(conditions), chance))):
            return rest
    return None


def _log_of_the_rest(node: Apply) -> Node | None:
    match node:
        case Apply(op="log1p", args=(less,)) if rest := _rest(part := apply("neg", less)):
            return select(apply("lt", 0.5, part), apply("log", rest), node)
    return None


def _rest(part: Node) -> Node | None:
    """What a pool, or a softmax's maximum or partial sum, lacks of 1, wherever it is not 0."""
    if rest := rest_of_a_pool(part):
        return rest
    if clip := clipped(part):
        inner, bounds = clip
        plain = apply("sub", 1.0, inner)
        rest = _from_the_others(plain) or _one_less(inner)
        return None if rest is plain else bounds.of_the_rest().around(rest)
    match part:
        case Reduce(op="max"):
            conditions, chance = unmask(part.body, NOTHING)
            shown, chance = unmask(chance, _ZERO)
            if _support(chance, part.over, conditions + shown) and (
                softmax := softmax_parts(chance)
            ):
                return beside_the_peak(softmax[1])
        case Reduce(op="sum"):
            conditions, term = unmask(_with_a_plain_square(part.body), _ZERO)
            for chance, weight in factor_pairs(term):
                if kept := _support(chance, part.over, conditions):
                    others = select(all_of(conditions), _one_less(weight), const(1.0))
                    return reduce("sum", part.over, mask(kept, apply("mul", others, chance)))
            if merged := _as_one_sum(part):
                return _rest(merged)
        case Load(tensor=Table(op="sum")) if is_one_cell_a_row(part):
            return _rest(as_written(part))
        case Scan(op="sum", args=(body,)):
            conditions, term = unmask(body, _ZERO)
            if _support(term, (part.index,), conditions) is all_of(conditions):
                way = {"reverse": not part.reverse, "exclusive": not part.exclusive}
                return scan("sum", part.index, body, **way)
        case Load(tensor=Table(op="set") as stored) if rest := _rest(stored.body):
            read = load(table_like(stored, "set", rest), part.subscripts)
            return up_to_a_label(read) or read
        case Apply(op="select", args=(_, Apply(op="exp", args=(power,)), Const(value=0))):
            found = _from_the_others(apply("expm1", power))  # a one-hot sum has become this
            return found and apply("neg", found)
        case Apply(op="select", args=(_, taken, Const(value=0))):
            return _rest(taken)
        case Apply(op="select", args=(kept, taken, Const() as other)) if rest := _rest(taken):
            return select(kept, rest, apply("sub", 1.0, other))
    return None


def _as_one_sum(outer: Reduce) -> Reduce | None:
    """A sum of sums, or of running sums that are read at a label."""
    conditions, term = unmask(outer.body, _ZERO)
    more, inner = unmask(up_to_a_label(term) or term, _ZERO)
    if not (isinstance(inner, Reduce) and inner.op == "sum"):
        return None
    own, chance = unmask(inner.body, _ZERO)
    body, over = mask(all_of(conditions + more + own), chance), in_order(outer.over + inner.over)
    return Reduce("float", "sum", over, body) if outer.body.free.isdisjoint(inner.over) else None


def _with_a_plain_square(body: Node) -> Node:
    conditions, term = unmask(body, _ZERO)
    match term:
        case Apply(op="pow", args=(base, Const(value=2))):
            return mask(all_of(conditions), apply("mul", base, base))
    return body


def _one_less(weight: Node) -> Node:
    if softmax_parts(weight) and (found := _from_the_others(apply("expm1", *weight.children))):
        return apply("neg", found)
    return mirrored(weight) or one_less(weight)


def _support(chance: Node, over: tuple[Index, ...], conditions: list[Node]) -> Node | None:
    """The filter of a softmax along these indices, if the conditions keep within it."""
    if not (softmax := softmax_parts(chance)):
        return None
    own, whole = softmax
    if [i.size for i in whole.over] != [i.size for i in over] or whole.free.intersection(over):
        return None
    body = substitute(whole.body, dict(zip(whole.over, over, strict=True)))
    needed, term = unmask(body, NOTHING)
    built_in, own = unmask(own, NOTHING)  # where a branch hides a class, its chance is 0
    is_within = term is own and {*built_in} <= {*needed} <= {*built_in, *conditions}
    return all_of(c for c in needed if c not in built_in) if is_within else None
