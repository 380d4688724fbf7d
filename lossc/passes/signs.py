"""Proves from its form alone that an expression is never negative, or never positive."""

from __future__ import annotations

from lossc.ir.linear import is_nonnegative, linear
from lossc.ir.nodes import Apply, Const, Load, Node, Product, Reduce, Scan, Table

_NEVER_NEGATIVE = ("abs", "relu", "sqrt", "rsqrt", "exp", "softplus", "sigmoid")
_DEEPEST = 4


def is_never_negative(root: Node) -> bool:
    seen, pending = {root}, [root]
    while pending:
        if (parts := _deciding_parts(pending.pop())) is None:
            return False
        pending += set(parts) - seen
        seen.update(parts)
    return True


def is_never_positive(node: Node, depth: int = _DEEPEST) -> bool:
    match node:
        case Const():
            return node.value <= 0
        case Apply(op="neg", args=(x,)):
            return is_never_negative(x)
        case Apply(op="mul" | "div", args=(a, b)) if depth:
            return is_never_positive(a, depth - 1) and is_never_negative(b)
    return False


def is_a_sum_of_squares(node: Node, depth: int = _DEEPEST) -> bool:
    """Or a mean, perhaps under a filter."""
    match node:
        case Apply(op="pow", args=(_, Const(value=2))):
            return True
        case Apply(op="mul", args=(a, b)):
            return a is b
        case Apply(op="add") | Reduce(op="sum") if depth:
            return all(is_a_sum_of_squares(part, depth - 1) for part in node.children)
        case Apply(op="per", args=(x, _)) | Apply(op="select", args=(_, x, Const(value=0))) if (
            depth
        ):
            return is_a_sum_of_squares(x, depth - 1)
    return False


def _deciding_parts(node: Node) -> tuple[Node, ...] | None:
    """It is not negative unless one of these is. None if it may be anyway."""
    match node:
        case Const() if node.value >= 0:
            return ()
        case Apply() if node.op in _NEVER_NEGATIVE:
            return ()
        case Apply(op="float", args=(count,)):
            return () if count.kind == "bool" or is_nonnegative(linear(count)) else None
        case Apply(op="pow", args=(base, power)):
            return () if isinstance(power, Const) and power.value % 2 == 0 else (base,)
        case Apply(op="mul", args=(a, b)) if a is b:
            return ()
        case Apply(op="add" | "mul" | "div" | "per") | Reduce(op="sum") | Scan(op="sum"):
            return node.children
        case Apply(op="select", args=(_, *branches)):
            return tuple(branches)
        case Load(tensor=Table(op="set" | "sum", body=body)):
            return (body,)
        case Load(tensor=Product(term=None, left=Table() as left, right=Table() as right)):
            return left.body, right.body
    return None
