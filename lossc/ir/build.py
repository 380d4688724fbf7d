"""Builds elementwise nodes, converting types and simplifying on the way.

Every fold gives the value that the unfolded expression has under lossc's numerical rules.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from lossc.ir.linear import (
    circular_shifts,
    combine,
    difference,
    from_linear,
    is_nonnegative,
    linear,
)
from lossc.ir.nodes import Apply, Const, Index, Kind, Node, Reduce, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.special import INT_MAX, INT_MIN

NUMPY_TYPES = {"float": np.float64, "int": np.int64, "bool": np.bool_}


def const(value: float, kind: Kind | None = None) -> Const:
    if kind is None:
        kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
    return Const(kind, {"float": float, "int": int, "bool": bool}[kind](value))


TRUE, FALSE = const(True), const(False)


def equals(node: Node, value: float) -> bool:
    return isinstance(node, Const) and node.value == value


def identity(op: str, kind: Kind) -> Const:
    """What a fold over nothing gives."""
    if op == "sum":
        return const(0, kind)
    if kind == "int":
        return const(INT_MAX if op == "min" else INT_MIN)
    return const(math.inf if op == "min" else -math.inf)


def convert(node: Node, kind: Kind) -> Node:
    if node.kind == kind:
        return node
    if kind == "bool":
        return apply("ne", node, 0)
    if node.kind == "bool":
        return select(node, const(1, kind), const(0, kind))
    match node:
        case Apply(op="select", args=(condition, Const() as a, Const() as b)):
            return select(condition, convert(a, kind), convert(b, kind))
        case Apply(op="select", args=(has_terms, best, end)) if end is identity("max", "int"):
            return select(has_terms, convert(best, kind), identity("max", kind))
        case Reduce(op="max" | "min", kind="int"):  # integers have no infinity to be empty with
            is_empty = apply("eq", node, identity(node.op, "int"))
            return select(is_empty, identity(node.op, "float"), Apply(kind, kind, (node,)))
    return _evaluate(kind, kind, (node,)) or Apply(kind, kind, (node,))


def apply(op: str, *operands: Node | float) -> Node:
    """The primitive `op` on operands of any kind."""
    args = tuple(x if isinstance(x, Node) else const(x) for x in operands)
    typing = PRIMITIVES[op].typing
    if op in ("float", "int"):
        return convert(args[0], "float" if op == "float" else "int")
    if op == "select":
        return select(*args)
    taken: Kind = "bool" if typing == "logic" else "float"
    if typing in ("numeric", "compare") and all(arg.kind != "float" for arg in args):
        taken = "int"
    args = tuple(convert(arg, taken) for arg in args)
    kind: Kind = "bool" if typing in ("compare", "test") else taken
    kind = "int" if typing == "number" else kind
    fold = {"bool": _fold_logic, "int": _fold_int, "float": _fold_float}[taken]
    return _evaluate(kind, op, args) or fold(op, args) or Apply(kind, op, args)


def select(condition: Node, then: Node, otherwise: Node) -> Node:
    condition = convert(condition, "bool")
    if then.kind != otherwise.kind:
        kind: Kind = "float" if "float" in (then.kind, otherwise.kind) else "int"
        then, otherwise = convert(then, kind), convert(otherwise, kind)
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if then is otherwise:
        return then
    if then.kind == "bool":
        rest = apply("and", apply("not", condition), otherwise)
        return apply("or", apply("and", condition, then), rest)
    if isinstance(then, Apply) and then.op == "select" and then.args[2] is otherwise:
        return select(apply("and", condition, then.args[0]), then.args[1], otherwise)
    return Apply(then.kind, "select", (condition, then, otherwise))


def mask(condition: Node, value: Node) -> Node:
    return select(condition, value, const(0, value.kind))


def _chain(op: str, start: Node, operands: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, op), operands, start)


def all_of(conditions: Iterable[Node]) -> Node:
    return _chain("and", TRUE, conditions)


def all_in_order(conditions: Iterable[Node]) -> Node:
    """The same node for a set, however that is walked."""
    return all_of(sorted(conditions, key=lambda condition: condition.digest))


def any_of(conditions: Iterable[Node]) -> Node:
    return _chain("or", FALSE, conditions)


def total(terms: Iterable[Node]) -> Node:
    return _chain("add", const(0), terms)


def product(factors: Iterable[Node]) -> Node:
    return _chain("mul", const(1), factors)


def in_range(position: Node, size: Node) -> Node:
    return apply("and", apply("le", 0, position), apply("lt", position, size))


def extent(size: Node) -> Node:
    """How many values `range(size)` has."""
    return size if is_nonnegative(linear(size)) else apply("max", size, 0)


def flat_position(positions: Iterable[Node], dims: Iterable[Node]) -> Node:
    flat: Node = const(0)
    for position, dim in zip(positions, dims, strict=True):
        flat = apply("add", apply("mul", flat, dim), position)
    return flat


def unravel(position: Node, dims: Sequence[Node]) -> list[Node]:
    places: list[Node] = []
    for size in reversed(dims[1:]):
        places.append(apply("mod", position, size))
        position = apply("floordiv", position, size)
    return [position, *reversed(places)] if dims else []


def unmask(node: Node, filler: Node) -> tuple[list[Node], Node]:
    """(conditions, value) such that the node is the value where all hold, else `filler`."""
    if not (isinstance(node, Apply) and node.op == "select" and node.args[2] is filler):
        return [], node
    return conjuncts(node.args[0]), node.args[1]


def conjuncts(condition: Node) -> list[Node]:
    def is_and(node: Node) -> bool:
        return isinstance(node, Apply) and node.op == "and"

    return [node for node in postorder([condition], is_and) if not is_and(node)]


def _evaluate(kind: Kind, op: str, args: tuple[Node, ...]) -> Node | None:
    values = [NUMPY_TYPES[arg.kind](arg.value) for arg in args if isinstance(arg, Const)]
    if len(values) < len(args):
        return None
    with np.errstate(all="ignore"):
        return const(np.asarray(PRIMITIVES[op].reference(*values)).item(), kind)


def _fold_logic(op: str, args: tuple[Node, ...]) -> Node | None:
    match op, args:
        case "not", (Apply(op="not", args=(inner,)),):
            return inner
        case "not", (Apply(op="eq" | "ne" as test, args=(a, b)),):
            return apply("ne" if test == "eq" else "eq", a, b)
        case "not", (Apply(op="lt" | "le" as test, args=(a, b)),) if a.kind == "int":
            return apply("le" if test == "lt" else "lt", b, a)
        case "and" | "or", (Const() as known, other) | (other, Const() as known):
            return other if known.value == (op == "and") else known
        case "and" | "or", (a, b):
            for whole, part in ((a, b), (b, a)):
                if whole is part or (
                    isinstance(whole, Apply) and whole.op == op and part in whole.args
                ):
                    return whole
    return None


def _by_cases(op: str, args: tuple[Node, ...]) -> Node | None:
    """Arithmetic on a boolean picks one of two constants, and needs no 64-bit lanes."""
    match [arg for arg in args if not isinstance(arg, Const)]:
        case [Apply(op="select", args=(test, Const() as a, Const() as b)) as flag]:
            cases = (apply(op, *(own if x is flag else x for x in args)) for own in (a, b))
            return select(test, *cases)
    return None


def _fold_int(op: str, args: tuple[Node, ...]) -> Node | None:
    if found := _by_cases(op, args):
        return found
    match op, args:
        case "add" | "sub", (a, b):
            return from_linear(combine((1, linear(a)), (1 if op == "add" else -1, linear(b))))
        case "neg", (a,):
            return from_linear(combine((-1, linear(a))))
        case "mul", (Const(value=factor), a) | (a, Const(value=factor)):
            return from_linear(combine((int(factor), linear(a))))
        case "mul", _:
            return _lift_mask(op, args)
        case "mod", (Index() as index, size) if index.size is size:
            return index
        case "mod", (a, size):  # a circular shift of a circular shift
            for atom, count in linear(a).items():
                if (
                    count == 1
                    and isinstance(atom, Apply)
                    and circular_shifts(atom)
                    and atom.args[1] is size
                ):
                    return apply("mod", apply("add", apply("sub", a, atom), atom.args[0]), size)
        case "lt" | "le", (a, b):
            if is_nonnegative(difference(b, a, -1 if op == "lt" else 0)):
                return TRUE
            if is_nonnegative(difference(a, b, 0 if op == "lt" else -1)):
                return FALSE
        case "eq" | "ne", (a, b) if set(gap := difference(a, b)) <= {None}:
            return const(bool(gap) == (op == "ne"))
        case "min" | "max", (a, b):
            for low, high in ((a, b), (b, a)):
                if is_nonnegative(difference(high, low)) or equals(high, INT_MAX) or a is b:
                    return low if op == "min" else high
    return None


def _fold_float(op: str, args: tuple[Node, ...]) -> Node | None:
    match op, args:
        case "neg", (Apply(op="neg", args=(a,)),):
            return a
        case "abs", (Apply(op="neg" | "abs", args=(a,)),):
            return apply("abs", a)
        case "neg", _:
            return _lift_mask(op, args)
        case "add" | "sub", (a, b):
            return _fold_sum(op, a, b)
        case "mul" | "div" | "ratio", (a, b):
            return _fold_product(op, a, b)
        case "pow", (a, Const(value=0 | 1 as exponent)):
            return a if exponent else const(1.0)
        case "pick_by_sign", (Apply(op="neg", args=(x,)), a, b):
            return apply(op, x, b, a)
    return None


def _fold_sum(op: str, a: Node, b: Node) -> Node | None:
    if equals(b, 0):
        return a
    if equals(a, 0):
        return b if op == "add" else apply("neg", b)
    match a, b:
        case _, Apply(op="neg", args=(c,)):
            return apply("sub" if op == "add" else "add", a, c)
        case Apply(op="neg", args=(c,)), _ if op == "add":
            return apply("sub", b, c)
        case (
            Apply(op="select", args=(p, x, Const(value=0))),
            Apply(op="select", args=(q, y, Const(value=0))),
        ) if p is q:
            return mask(p, apply(op, x, y))
    return None


def _fold_product(op: str, a: Node, b: Node) -> Node | None:
    if equals(b, 1):
        return a
    if op != "div" and equals(a, 0):
        return const(0.0)
    match op, a, b:
        case "mul", _, Const():
            return apply("mul", b, a)
        case "mul", Const(value=1 | -1 as sign), _:
            return b if sign > 0 else apply("neg", b)
        case _, Apply(op="neg", args=(c,)), _:
            return apply("neg", apply(op, c, b))
        case _, _, Apply(op="neg", args=(c,)):
            return apply("neg", apply(op, a, c))
        case "div" | "ratio", _, Const(value=c) if math.frexp(c)[0] == 0.5 and 1e-30 < c < 1e30:
            return apply("mul", 1 / c, a)
    return None if op == "div" else _lift_mask(op, (a, b))


def _lift_mask(op: str, args: tuple[Node, ...]) -> Node | None:
    """Moves a mask out of a product, where a reduction can see it."""
    for i, arg in enumerate(args if op == "mul" else args[:1]):
        match arg:
            case Apply(op="select", args=(condition, value, Const(value=0))):
                return mask(condition, apply(op, *args[:i], value, *args[i + 1 :]))
    return None
