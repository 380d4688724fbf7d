"""Finds the conditions on a row without which a term adds nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable

from lossc.ir.build import FALSE, TRUE, all_of, any_of, apply, conjuncts, const, convert, equals
from lossc.ir.indexing import load, reduce, substitute
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.program import rewrite

_CONDITIONS_TRIED = 8
_WEIGHTS_TRIED = 4


def _conditions(body: Node) -> Iterable[Node]:
    nodes = postorder([body], lambda node: not isinstance(node, Tensor))
    masks = [n.args[0] for n in nodes if isinstance(n, Apply) and n.op == "select"]
    return dict.fromkeys(c for mask in reversed(masks) for c in conjuncts(mask))


def row_conditions(body: Node, indices: Iterable[Index], are_early: bool = True) -> list[Node]:
    """Conditions on these indices: those that depend on the call's inputs alone, or else the others."""
    rows = set(indices)
    own = (c for c in _conditions(body) if c.free and c.free <= rows)
    return [c for c in own if _is_early(c) == are_early][:_CONDITIONS_TRIED]


def weight_tests(
    roots: Iterable[Node], indices: Iterable[Index], is_vital: Callable[[Node], bool]
) -> list[Node]:
    """Zero wins, so a row's weight of 0 leaves it out as a mask does. It may take several at once."""
    rows, nodes = set(indices), list(postorder(roots, lambda node: not isinstance(node, Tensor)))
    factors = [x for node in nodes if getattr(node, "op", "") == "mul" for x in node.children]
    factors += filter(_is_a_cotangent, nodes)  # one may be added to another before it multiplies
    weights = dict.fromkeys(x for x in factors if x.free and x.free <= rows and _is_given(x))
    tests = [apply("ne", weight, 0) for weight in weights][-_WEIGHTS_TRIED:]
    if not (tests and is_vital(any_of(tests))):
        return []
    if alone := list(filter(is_vital, tests)):
        return alone
    for spare in tests.copy():
        if is_vital(any_of(others := [test for test in tests if test is not spare])):
            tests = others
    return [any_of(tests)]


def masks_and_weights(
    body: Node, indices: Collection[Index], is_vital: Callable[[Node], bool]
) -> list[Node]:
    masks = filter(is_vital, row_conditions(body, indices))
    return [*masks, *weight_tests([body], indices, is_vital)]


def _is_a_cotangent(node: Node) -> bool:
    return isinstance(node, Load) and getattr(node.tensor, "name", "").startswith("$seed")


def _is_given(factor: Node) -> bool:
    """True for an input, its complement or its share of a total. Other factors are seldom 0."""
    match factor:
        case Apply(op="float" | "neg", args=(x,)) | Apply(op="div", args=(x, _)):
            return _is_given(x) and _is_early(factor)
        case Apply(op="add" | "sub", args=(Const(), x) | (x, Const())):
            return _is_given(x)
    return isinstance(factor, Load) and isinstance(factor.tensor, Input) and _is_early(factor)


def if_false(condition: Node) -> dict[Node, Node]:
    """The nodes whose values are then known."""
    match condition:
        case Apply(op="or", args=(a, b)):
            return if_false(a) | if_false(b)
        case Apply(op="ne", args=(x, Const(value=0))):
            return {condition: FALSE, x: const(0, x.kind)}
    return {condition: FALSE}


def has_any_term(body: Node, indices: Iterable[Index]) -> Node | None:
    """False for a row that a wider input leaves out everywhere, as the labels of several heads may."""
    rows = set(indices)
    wider = [
        c
        for c in _conditions(body)
        if rows < c.free <= body.free and _is_early(c)
        if not any(isinstance(part, Reduce | Scan | Table) for part in postorder([c]))
        if any(isinstance(read, Load) and read.free == c.free for read in postorder([c]))
    ]
    vital = all_of(c for c in wider[:_CONDITIONS_TRIED] if vanishes(body, const(0.0), c))
    terms = reduce("sum", vital.free - rows, convert(vital, "int"))
    return None if vital is TRUE else apply("lt", 0, terms)


def _is_early(condition: Node) -> bool:
    return not any(isinstance(n, Product | Merged) or is_stored(n) for n in postorder([condition]))


def is_stored(node: Node) -> bool:
    """True for an array that a stage takes from an earlier one."""
    return isinstance(node, Input) and node.name.startswith("$t")


def needed_if(fold: Node, roots: list[Node]) -> list[Node]:
    """Conditions on its indices and the call's inputs, without which nothing reads this fold."""

    def shares_its_indices(node: Node) -> bool:
        return fold.free <= node.free and not isinstance(node, Scan)

    closing = [node for node in postorder(roots) if not shares_its_indices(node)]
    holders = [n for n in closing if isinstance(n, Table) and n.op == "set" and n.body is fold]
    others = (node for node in closing if node not in holders)
    tops = dict.fromkeys([*roots, *(child for node in others for child in node.children)])
    readers = [
        top
        for top in tops
        if shares_its_indices(top)
        if fold in postorder([top], shares_its_indices)
    ]
    if holders:
        return [c for c in read_if(holders, roots) if c.free <= fold.free and not readers]
    cell = in_order(fold.free)
    mark = Input(fold.kind, tuple(index.size for index in cell), "$mark")  # no fold respells it
    return [
        condition
        for top in readers[:1]
        for condition in row_conditions(top, cell)
        if condition.free == fold.free
        if mark not in postorder(_unless(x, condition, {fold: load(mark, cell)}) for x in readers)
    ]


def read_if(tables: list[Table], roots: list[Node]) -> list[Node]:
    """Conditions on their keys, without which nothing reads that cell of any."""
    found: list[set[Node]] = []
    for reader in postorder(roots):
        for table in (each for each in tables if each in reader.children):
            if not isinstance(reader, Load):
                return []
            pairs = zip(reader.subscripts, table.keys, strict=True)
            keys = {place: key for place, key in pairs if isinstance(place, Index)}
            own = (c for c in needed_if(reader, roots) if c.free <= keys.keys())
            found.append({substitute(condition, keys) for condition in own})
    return sorted(set.intersection(*found) if found else (), key=lambda condition: condition.digest)


def vanishes(term: Node, nothing: Node, condition: Node) -> bool:
    return _unless(term, condition, {}) is nothing


def _unless(term: Node, condition: Node, known: dict[Node, Node]) -> Node:
    """Within a fold along the condition's indices, it speaks of other rows than this one."""
    elsewhere: dict[Node, Node] = {
        node: node
        for node in postorder([term])
        if not condition.free <= node.free
        or (isinstance(node, Scan) and node.index in condition.free)
    }

    def given_that_it_fails(node: Node) -> Node:
        if node.kind == "bool" and _implies_on_a_diagonal(conjuncts(node), condition):
            return FALSE
        return const(0, node.kind) if equals(node, 0) else node  # -0 is nothing too

    return rewrite([term], given_that_it_fails, elsewhere | known | if_false(condition))[term]


def _implies_on_a_diagonal(tests: list[Node], condition: Node) -> bool:
    """As `i == j and kept[i]` implies `kept[j]`."""
    return any(
        isinstance(own, Index) and substitute(condition, {own: other}) in tests
        for test in tests
        if isinstance(test, Apply) and test.op == "eq"
        for own, other in itertools.permutations(test.args)
        if own in condition.free
    )
