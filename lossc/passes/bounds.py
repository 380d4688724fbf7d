"""Takes a logarithm, or a subtraction from 1, inside the bounds with which a spec clips a chance."""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.build import apply, select
from lossc.ir.nodes import Apply, Const, Node, postorder, reads_data
from lossc.passes.logarithms import NOTHING, Logarithms

_DEEPEST = 6
_HALF = 0.5


@dataclass(frozen=True)
class Bounds:
    """Those of a `clamp`, a `max` or a `min`. They have no gradient."""

    low: Node | None
    high: Node | None

    def around(self, x: Node) -> Node:
        op = "clamp" if self.low and self.high else "max" if self.low else "min"
        return apply(op, x, *filter(None, (self.low, self.high)))

    def of_the_rest(self) -> Bounds:
        # Where the bounds cross, the upper one wins.
        least = apply("min", self.low, self.high) if self.low and self.high else self.low
        return Bounds(self.high and one_less(self.high), least and one_less(least))

    def around_the_log(self, log: Node) -> Node:
        parts = postorder([log], lambda node: isinstance(node, Apply))
        is_logistic = any(getattr(part, "op", "") == "log_sigmoid" for part in parts)
        take = _log_beside_a_sigmoid if is_logistic else _log
        low = self.low and select(apply("lt", self.low, 0), NOTHING, take(self.low))
        return Bounds(low, self.high and take(self.high)).around(log)


def clipped(node: Node) -> tuple[Node, Bounds] | None:
    match node:
        case Apply(op="clamp", args=(x, low, high)) if _is_fixed(low) and _is_fixed(high):
            return x, Bounds(low, high)
        case Apply(op="max" | "min", args=args):
            for x, bound in (args, args[::-1]):
                if _is_fixed(bound):
                    return x, Bounds(bound, None) if node.op == "max" else Bounds(None, bound)
    return None


def one_less(node: Node) -> Node:
    match node:
        case Apply(op="sub", args=(Const(value=1), x)):
            return x
        case Apply(op="neg", args=(Apply(op="expm1", args=(x,)),)):
            return apply("exp", x)
        case Apply(op="exp", args=(x,)):
            return apply("neg", apply("expm1", x))
    return apply("sub", 1.0, node)


def clipped_log(
    logs: Logarithms, node: Node, of_the_rest: bool = False, depth: int = _DEEPEST
) -> Node | None:
    """The logarithm of a clipped exponential or sigmoid, or of 1 less the latter."""
    if not depth:
        return None
    if found := clipped(node):
        bounds = found[1].of_the_rest() if of_the_rest else found[1]
        log = clipped_log(logs, found[0], of_the_rest, depth - 1)
        return log and bounds.around_the_log(log)
    match node:
        case Apply(op="sub", args=(Const(value=1), x)):
            return clipped_log(logs, x, not of_the_rest, depth - 1)
        case Apply(op="select", args=(kept, *branches)):
            a, b = (clipped_log(logs, x, of_the_rest, depth - 1) for x in branches)
            if a and b:
                return select(kept, a, b)
        case Apply(op="sigmoid", args=(x,)):
            return apply("log_sigmoid", apply("neg", x) if of_the_rest else x)
    # A sum of chances is safe within its bounds, and its logarithm would cost further passes.
    pays = logs.may_overflow(node) or getattr(node, "op", "") == "exp"
    return logs.log(node) if pays and not of_the_rest else None


def _log(bound: Node) -> Node:
    match bound:
        case Apply(op="sub", args=(Const(value=1), margin)):
            return apply("log1p", apply("neg", margin))
    return apply("log", bound)


def _log_beside_a_sigmoid(bound: Node) -> Node:
    """A half must round as the kernel's log_sigmoid(0) does, or zero logits would miss their tie."""
    half = apply("log_sigmoid", apply("sub", bound, _HALF))
    return select(apply("eq", bound, _HALF), half, _log(bound))


def _is_fixed(bound: Node) -> bool:
    if isinstance(bound, Const):
        return bound.value != _HALF  # the compiler would round its logarithm, and not the kernel
    return not (bound.free or reads_data(bound))
