"""Moves the elements that a mask keeps to the front, so that a loop over pairs can stop after them.

Between a few positives and all negatives, that spares most pairs. Under `y[j] < y[i]`, they are sorted
by `y` instead. The loop's end is a table, which `spans.py` then finds.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from lossc.ir.build import (
    TRUE,
    all_of,
    apply,
    conjuncts,
    const,
    convert,
    equals,
    identity,
    mask,
    select,
)
from lossc.ir.comparisons import compared_sums, is_sum
from lossc.ir.indexing import load, reader_of, rebuild, reduce, substitute, table, tabulate
from lossc.ir.limits import limits, match_of
from lossc.ir.nodes import (
    Apply,
    Index,
    Node,
    Reduce,
    Scan,
    Tensor,
    elementwise,
    in_order,
    postorder,
)
from lossc.ir.pairs import Indices, is_a_mask, partners, with_flags_as_masks
from lossc.ir.printer import show
from lossc.ir.program import Program, rewrite
from lossc.ir.sorts import as_number, sort
from lossc.ir.special import INT_MAX
from lossc.schedule.compared import compares_unlike_sums
from lossc.schedule.memory import Memory
from lossc.schedule.spans import requirements

Conditions = frozenset[Node]


@dataclass(frozen=True)
class _Pairs:
    """A fold's innermost loop, whose terms are idle unless these conditions hold."""

    own: Index
    readers: Indices
    masks: Conditions  # at `own`
    wanted: Conditions = frozenset()  # at the readers
    order: tuple[Node, Index] | None = None  # a number that must be less than at that reader

    @property
    def moves(self) -> bool:
        return bool(self.masks or self.order)

    @property
    def may_be_few(self) -> bool:
        """By custom a label marks the rarer side, so its complement is the rest."""
        return bool(self.order) or not all(map(_is_a_complement, self.masks))


def with_compact_sides(
    program: Program, memory: Memory, long_dims: Container[str]
) -> tuple[Program, set[Node]]:
    """And the dimensions not to split: their pairs give tasks enough, and only whole rows are skipped."""
    masked = program.replaced_outermost(with_flags_as_masks(program.roots))
    needs = _needs(masked.roots)
    every = {fold: pairs for fold in needs if (pairs := _as_pairs(fold, needs[fold], memory))}
    compared = set(compared_sums(masked))
    found = {f: x for f, x in every.items() if show(x.own.size) in long_dims and f not in compared}
    partial = {fold: pairs for fold, pairs in found.items() if pairs.moves or pairs.wanted}
    square = {x.own.size for x in partial.values() if x.own.size in (i.size for i in x.readers)}
    pays = any(pairs.moves for pairs in found.values()) and _suits_nested_folds(every, found)
    if not pays or compares_unlike_sums(program):
        return program, square
    new: dict[Node, Node] = {}
    for node in postorder(masked.roots):
        if isinstance(node, Reduce) and node in partial:
            new[node] = _compacted(node, partial[node], new)
        else:
            new[node] = rebuild(node, [new[child] for child in node.children])
    return masked.replaced_outermost(new), square


def _suits_nested_folds(every: Mapping[Node, _Pairs], long: Container[Node]) -> bool:
    """A fold within another's terms would no longer share its row's costly values with it."""
    return all(
        outer in long and inner in long and every[inner].may_be_few
        for outer, pairs in every.items()
        for inner in elementwise(*outer.children)
        if inner in every and pairs.own in inner.free
    )


def _needs(roots: list[Node]) -> dict[Node, Conditions]:
    """For each node, conditions at its own indices that hold wherever its value matters."""
    needs = dict.fromkeys(roots, Conditions())
    for node in reversed(list(postorder(roots))):
        passed = [Conditions() if isinstance(node, Scan) else needs[node]] * len(node.children)
        if isinstance(node, Apply) and node.op == "select":
            passed[1] = passed[1].union(conjuncts(node.args[0]))
        for child, conditions in zip(node.children, passed, strict=True):
            own = Conditions(c for c in conditions if c.free and c.free <= child.free)
            needs[child] = needs.get(child, own) & own
    return needs


def _as_pairs(fold: Node, needed: Conditions, memory: Memory) -> _Pairs | None:
    if type(fold) is not Reduce:
        return None
    own = memory.nest(Indices(fold.over))[-1]
    steps = list(elementwise(fold.body))
    readers = partners(steps, own)
    tests = (step for step in steps if own in step.free and step.free & readers)
    has_a_span = any(match_of(test, own) or any(limits(test, own)) for test in tests)
    if has_a_span or all(memory.is_short(reader.size) for reader in readers):
        return None
    vital = requirements(
        [(fold.body, identity(fold.op, fold.kind))],
        lambda node: isinstance(node, Apply) or node.kind == "bool",
        lambda test: [test],
    )
    vital, needed = (Conditions(filter(_is_steady, some)) for some in (vital, needed))
    masks = Conditions(c for c in vital if c.free.isdisjoint(readers) and is_a_mask(c, own))
    if not memory.is_lanes(own.size) and memory.has_lanes(fold.body.free):
        # Lanes all take a step if one does, and across a batch each would be gathered alone.
        return _Pairs(own, readers, masks if memory.has_lanes(readers) else Conditions())
    wanted = Conditions(c for c in vital | needed if own not in c.free and c.free & readers)
    orders = (_as_order(test, own) for test in _sorted(vital))
    return _Pairs(own, readers, masks, wanted, next(filter(None, orders), None))


def _sorted(conditions: Conditions) -> list[Node]:
    return sorted(conditions, key=lambda condition: condition.digest)


def _as_order(test: Node, own: Index) -> tuple[Node, Index] | None:
    """For `y[own] < y[reader]`, or the reverse. A NaN fails the test, so it may go anywhere."""
    if isinstance(test, Apply) and test.op == "lt":
        for key, other in (test.args, test.args[::-1]):
            if reader := reader_of(key, other, own):
                number = as_number(key)
                return number if key is test.args[0] else apply("sub", -1, number), reader
    return None


def _is_a_complement(condition: Node) -> bool:
    match condition:
        case Apply(op="ne", args=(flag, _)):
            return any(getattr(step, "op", "") in ("sub", "neg") for step in elementwise(flag))
        case Apply(op="eq", args=sides):
            return any(equals(side, 0) for side in sides)
    return getattr(condition, "op", "") == "not"


def _is_steady(condition: Node) -> bool:
    """A sum's last bits may depend on the kernel that adds it."""
    return not any(map(is_sum, postorder([condition], lambda node: not isinstance(node, Tensor))))


def _compacted(fold: Reduce, pairs: _Pairs, new: Mapping[Node, Node]) -> Node:
    own, nothing = pairs.own, identity(fold.op, fold.kind)
    kept, wanted = (all_of(map(new.__getitem__, _sorted(x))) for x in (pairs.masks, pairs.wanted))
    order = sort(convert(apply("not", kept), "int"), own, is_stable=True)
    count = reduce("sum", [own], convert(kept, "int"))
    if pairs.order:
        number, reader = pairs.order
        order = sort(select(kept, rewrite([number], lambda x: x, new)[number], const(INT_MAX)), own)
        count = order.place_of(reader)
    count = mask(wanted, count)
    rows = in_order(count.free | pairs.readers)
    end = load(table("set", [row.size for row in rows], rows, rows, count), rows)

    def is_mixed(node: Node) -> bool:
        return own in node.free and not node.free.isdisjoint(pairs.readers)

    moved: dict[Node, Node] = {}
    for node in postorder([fold.body], is_mixed):
        if is_mixed(node):
            moved[node] = rebuild(node, [moved[child] for child in node.children])
        elif node in pairs.masks:
            moved[node] = TRUE
        elif own in node.free and pairs.moves:
            moved[node] = tabulate(substitute(new[node], {own: order.element_at(own)}))
        else:
            moved[node] = new[node]
    line = reduce(fold.op, [own], select(apply("lt", own, end), moved[fold.body], nothing))
    return reduce(fold.op, set(fold.over) - {own}, line)
