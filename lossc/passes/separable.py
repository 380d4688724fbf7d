"""Takes a fold over pairs one side at a time: of `a[i] * b[j]`, or `exp(scale * (a[i] - b[j]))`.

Under `j <= i`, the inner side is a scan.
"""

from __future__ import annotations

from lossc.ir.build import all_of, apply, const, convert, identity, mask, product, select, unmask
from lossc.ir.comparisons import compared_sums, sides_with_one_source
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, in_order, postorder, reads_data
from lossc.ir.program import Program
from lossc.passes.folds import MOST_COORDINATES, literal_length
from lossc.passes.logarithms import NOTHING
from lossc.passes.scans import factors_of, with_outer_scans
from lossc.passes.weighted import finite

_DEEPEST = 6
Step = tuple[Apply, int]  # a node that is linear in its argument at this place


def with_separate_sides(program: Program) -> Program:
    def visit(fold: Node) -> Node:
        if not (isinstance(fold, Reduce) and fold.op in ("logsumexp", "sum")):
            return fold
        ways = (_by_a_scan, _by_factors, _by_exponents)
        found = next(filter(None, (way(fold, i) for way in ways for i in fold.over)), fold)
        has_more = isinstance(found, Reduce) and 1 < len(found.over) < len(fold.over)
        return visit(found) if has_more else found

    # One that meets a term of its own, in a difference or a comparison, must round as that does.
    normalisers = [
        fold
        for node in postorder(program.roots)
        if isinstance(node, Apply) and node.op in ("add", "sub")
        for fold in node.args
        if getattr(fold, "op", "") == "logsumexp" and all(map(reads_data, node.args))
    ]
    compared = compared_sums(program) + sides_with_one_source(program)
    return program.rewrite(visit, normalisers + compared)


def _by_a_scan(fold: Reduce, index: Index) -> Node | None:
    others = set(fold.over) - {index}
    tests = unmask(fold.body, identity(fold.op, fold.kind))[0]
    orders = (t for t in tests if getattr(t, "op", "") in ("lt", "le") and not reads_data(t))
    if not (readers := {i for test in orders if index in test.free for i in test.free & others}):
        return None
    old = set(postorder([fold.body]))
    line = reduce(fold.op, [index], fold.body)
    new = (node for node in postorder([with_outer_scans(line)]) if node not in old)
    has_pairs = any(isinstance(node, Reduce) and node.free & readers for node in new)
    return None if has_pairs else reduce(fold.op, others, line)


def _by_factors(fold: Reduce, index: Index) -> Node | None:
    conditions, term = unmask(fold.body, identity(fold.op, fold.kind))
    for other in in_order(fold.body.free - {index}) if fold.op == "sum" else ():
        factors = factors_of(term, {index, other})
        if not any({index, other} <= part.free for part in conditions + factors):
            (kept, rest), (own, others) = _sides(conditions, index), _sides(factors, index)
            side = mask(all_of(kept), convert(product(own), fold.kind))
            if other.size is index.size or _is_worth_a_table(fold, side, other):
                line = mask(all_of(rest), product([reduce("sum", [index], side), *others]))
                return reduce("sum", set(fold.over) - {index}, line)
    return None


def _is_worth_a_table(fold: Reduce, side: Node, other: Index) -> bool:
    """It spares more than a few coordinates, and its sums take less room than an input."""
    is_long = not 0 < literal_length(other) <= MOST_COORDINATES
    reads = (node for node in postorder([side]) if isinstance(node, Load))
    return len(fold.over) > 1 and is_long and any(side.free <= read.free for read in reads)


def _sides(parts: list[Node], index: Index) -> tuple[list[Node], list[Node]]:
    return [x for x in parts if index in x.free], [x for x in parts if index not in x.free]


def _by_exponents(fold: Reduce, index: Index) -> Node | None:
    """Both sides are measured from this one's leading term, so a common offset costs no digits."""
    nothing = identity(fold.op, fold.kind)
    conditions, term = unmask(fold.body, nothing)
    if fold.op == "sum":
        if getattr(term, "op", "") != "exp":
            return None
        (term,) = term.children
    kept, beside = map(all_of, _sides(conditions, index))
    steps, own = _linear_steps(term, index)
    scales = [node.args[1 - place] for node, place in steps if node.op in ("mul", "div")]
    others = term.free.difference(own.free, kept.free, *(scale.free for scale in scales))
    if not reads_data(own) or all(other.size is not index.size for other in others):
        return None
    sign = (-1.0) ** sum(node.op == "neg" or (node.op, at) == ("sub", 1) for node, at in steps)
    way = product(
        [const(sign), *(select(apply("lt", x, 0), const(-1.0), const(1.0)) for x in scales)]
    )
    peak = reduce("peak", [index], select(kept, apply("mul", way, own), NOTHING))
    lag = apply("mul", sign, apply("sub", own, apply("mul", way, finite(peak))))
    # An infinite term must meet the other side's in a sum, where a factor of 0 would hide it.
    leading = apply("mul", way, peak if fold.op == "sum" else finite(peak))
    for node, place in reversed(steps):
        leading = apply(node.op, *node.args[:place], leading, *node.args[place + 1 :])
        lag = apply(node.op, lag, node.args[1 - place]) if node.op in ("mul", "div") else lag
    if fold.op == "sum":
        lags = reduce("sum", [index], mask(kept, apply("exp", lag)))
        whole = apply("times", apply("exp", leading), lags)
    else:
        whole = apply("add", leading, reduce("logsumexp", [index], select(kept, lag, NOTHING)))
    has_terms = apply("lt", 0, reduce("sum", [index], select(kept, const(1.0), const(0.0))))
    rest = apply("and", has_terms, beside)
    return reduce(fold.op, set(fold.over) - {index}, select(rest, whole, nothing))


def _linear_steps(term: Node, index: Index) -> tuple[list[Step], Node]:
    """From the term down to the one part that has the index."""
    steps: list[Step] = []
    while isinstance(term, Apply) and len(steps) < _DEEPEST:
        places = [place for place, arg in enumerate(term.args) if index in arg.free]
        is_linear = term.op in ("add", "sub", "neg", "mul") or (term.op, places) == ("div", [0])
        if not is_linear or len(places) != 1:
            break
        steps.append((term, places[0]))
        term = term.args[places[0]]
    return steps, term
