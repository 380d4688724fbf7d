"""Finds how few values a filter leaves to a bound index, as in a stencil and its gradient.

Sizes are not known yet. An index is taken to be *long* if it runs along the same dimension as a free
index that it is tied to, so that visiting all of it for each of those would be quadratic.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lossc.ir.build import apply, const, extent, total
from lossc.ir.linear import Linear, combine, difference, from_linear, linear
from lossc.ir.nodes import Apply, Const, Index, Load, Node, Symbol, elementwise, postorder

Shorter = Callable[[Node, Node], bool]
_WIDEST_UNCLIPPED = 256


@dataclass(frozen=True)
class Window:
    """The index matters only at `first` and the values after it, `count` in all."""

    index: Index
    first: Node
    count: Node


def growing_with(size: Node) -> set[Node]:
    """The dimensions that a size grows with."""
    if isinstance(size, Apply):
        join = set.intersection if size.op == "min" else set.union
        return join(*map(growing_with, size.args))
    return {size} if isinstance(size, Symbol) and size.role != "option" else set()


def _is_long(size: Node, place: Node, over: Collection[Index]) -> bool:
    return any(growing_with(size) & growing_with(tied.size) for tied in place.free.difference(over))


def is_cheap_to_fix(over: Collection[Index], index: Index, place: Node) -> bool:
    """False where an index would stay, with no window for it. A histogram then costs less."""
    if isinstance(place, Load):  # a label, beside which no free index could be a histogram's cell
        return True
    atoms = (atom for atom in linear(place) if atom and not isinstance(atom, Index))
    hidden = [atom for atom in atoms if not atom.free.isdisjoint(over)]
    # A few taps may stay, as in `t + dilation * u`, but not the groups of `g * K + k`.
    parts = postorder(hidden, lambda node: isinstance(node, Apply))
    sizes = (
        part.size if isinstance(part, Index) else part for part in parts if part.free <= set(over)
    )
    are_many = any(_is_long(size, place, over) for size in sizes if not size.free)
    return not hidden or (_is_long(index.size, place, over) and not are_many)


def effort_after_fixing(over: Collection[Index], index: Index, place: Node) -> tuple[bool, ...]:
    """Orders the indices that equalities could fix: the shortest ones should stay."""
    if isinstance(place, Index) or place.free.isdisjoint(over):
        return not isinstance(place, Index), False, False
    return True, not _is_long(index.size, place, over), isinstance(index.size, Const)


def margins(tests: Iterable[Apply]) -> Iterator[Linear]:
    """Forms that are at least 0 where the tests hold."""
    for test in tests:
        margin = difference(test.args[1], test.args[0], -1 if test.op == "lt" else 0)
        yield margin
        for atom, factor in margin.items():
            for bound in _bounds(atom, factor) if isinstance(atom, Apply) else ():
                yield combine((1, margin), (-factor, {atom: 1}), (factor, linear(bound)))


def _bounds(atom: Apply, factor: int) -> Sequence[Node]:
    """What it can be replaced by, without making a sum that has it this many times smaller."""
    if atom.op == "abs" and factor < 0:
        return atom.args[0], apply("neg", atom.args[0])
    return atom.args if atom.op == ("max" if factor < 0 else "min") else ()


def find_window(
    over: Collection[Index], tests: Iterable[Apply], is_shorter: Shorter | None = None
) -> Window | None:
    """It is always shorter than its index, so that narrowing again and again comes to an end.

    Where only a call's sizes show that, `is_shorter` tells it from the index's size and the width.
    """
    for index, (low, high) in itertools.product(over, itertools.permutations(margins(tests), 2)):
        step, moving = low.get(index, 0), _moving(low)
        if step <= 0 or combine((1, moving), (1, _moving(high))):
            continue
        # step * index lies from `before` below the centre to `after` above it.
        centre = from_linear(combine((-1, moving), (step, {index: 1})))
        before, after = (from_linear(combine((1, m), (-1, _moving(m)))) for m in (low, high))
        if index in centre.free or not centre.free.difference(over):
            continue
        width = total([before, after, const(1)])
        if is_shorter and is_shorter(index.size, width) and _is_formula(before, after):
            pass
        elif isinstance(width, Const) and width.value <= _WIDEST_UNCLIPPED:
            if isinstance(index.size, Const) and step * (index.size.value - 1) < width.value:
                continue
        elif _can_clip(index, centre, width, over) and _is_formula(before, after):
            before = apply("min", before, _extreme(centre, 1))
            last = apply("mul", step, apply("sub", index.size, 1))
            after = apply("min", after, apply("sub", last, _extreme(centre, -1)))
            width = total([before, after, const(1)])
            if _is_long(width, centre, over):  # a dimension had cancelled between the bounds
                continue
        else:
            continue
        return Window(index, *(_divided_up(n, step) for n in (apply("sub", centre, before), width)))
    return None


def _moving(form: Linear) -> Linear:
    return {atom: factor for atom, factor in form.items() if atom and atom.free}


def _can_clip(index: Index, centre: Node, width: Node, over: Collection[Index]) -> bool:
    is_plain = all(isinstance(atom, Index) for atom in linear(centre))
    return is_plain and _is_long(index.size, centre, over) and not _is_long(width, centre, over)


def _is_formula(*bounds: Node) -> bool:
    """True if options and sizes give them before the call, as a loop's extent needs."""
    return all(n.kind == "int" and isinstance(n, Apply | Const | Symbol) for n in postorder(bounds))


def _extreme(centre: Node, sign: int) -> Node:
    return total(
        apply("mul", factor, apply("sub", index.size, 1))
        for index, factor in linear(centre).items()
        if isinstance(index, Index) and sign * factor > 0
    )


def _divided_up(number: Node, step: int) -> Node:
    return number if step == 1 else apply("floordiv", apply("add", number, step - 1), step)


def length_within(index: Index, tests: Iterable[Node]) -> Node | None:
    """How many of its values pass, if each test compares just the index with a bound."""
    low: Node = const(0)
    high = extent(index.size)
    for test in tests:
        if not (isinstance(test, Apply) and test.op in ("lt", "le") and index in test.args):
            return None
        left, right = test.args
        if index in left.free & right.free:
            return None
        is_end = left is index
        step = int(is_end == (test.op == "le"))
        # Clipped before the step, so that no integer wraps around.
        bound = apply("max", right if is_end else left, -step)
        bound = apply("add", apply("min", bound, apply("sub", extent(index.size), step)), step)
        low, high = (low, apply("min", high, bound)) if is_end else (apply("max", low, bound), high)
    return apply("max", apply("sub", high, low), 0)


def stencil_widths(node: Node) -> Counter[Node]:
    """At how many places it reads each array, outside its folds."""
    return Counter(x.tensor for x in elementwise(node) if isinstance(x, Load) and x.free)


def is_a_stencil(node: Node) -> bool:
    return any(width > 1 for width in stencil_widths(node).values())
