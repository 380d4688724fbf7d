"""Spells a mask between two indices by what it keeps, as the folds' cheaper forms expect it."""

from __future__ import annotations

import math

from lossc.ir.build import apply, conjuncts, convert, select
from lossc.ir.nodes import Apply, Const, Node

_FILLERS = 0, math.inf, -math.inf


def as_kept(node: Node) -> Node:
    """For `0 if k > c else x[k]`, `not (k > c or bad[k])` and `1 - (k > c)`."""
    match node:
        case Apply(op="select", args=(dropped, Const() as filler, x)) if filler.value in _FILLERS:
            kept = _kept_unless(dropped)
            return select(kept, x, filler) if kept else node
        case Apply(op="not", args=(dropped,)):
            return _kept_unless(dropped) or node
        case Apply(op="sub", args=(Const(value=1), flag)):
            return _complement(flag) or node
    return node


def _complement(flag: Node) -> Node | None:
    match flag:
        case Apply(op="select", args=(dropped, Const(value=1), Const(value=0))):
            kept = _kept_unless(dropped)
            return kept and convert(kept, flag.kind)
    return None


def _kept_unless(dropped: Node) -> Node | None:
    kept = _negated(dropped)
    tests = (test for test in conjuncts(kept) if getattr(test, "op", "") in ("lt", "le", "eq"))
    return kept if any(len(test.free) > 1 for test in tests) else None


def _negated(condition: Node) -> Node:
    if isinstance(condition, Apply) and condition.op == "or":
        return apply("and", *map(_negated, condition.args))
    return apply("not", condition)
