"""Takes a rising function out of a maximum or a minimum, so that it is computed once.

The extreme of the logits needs no pass after the softmax's, and has no ties that rounding made.
A logsumexp is a smooth maximum, which a softmax's normaliser leaves in the same way.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, const, identity, mask, select, unmask
from lossc.ir.comparisons import sides_with_one_source
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Apply, Index, Node, Reduce, Symbol, postorder
from lossc.ir.program import Program
from lossc.passes.logarithms import Logarithms
from lossc.passes.signs import is_never_negative
from lossc.passes.stabilise import Rewrite

EXTREME = "a rising function is taken of the extreme, and not of each term"
_RISING = ("exp", "expm1", "sigmoid", "log_sigmoid", "softplus", "tanh")
_RISING_FROM_ZERO = ("sqrt", "log", "log1p")
_OPPOSITES = {"max": "min", "min": "max"}
_DEEPEST = 6


def with_inner_extremes(program: Program, note: Callable[[Rewrite], None]) -> Program:
    opened: set[Node] = set()

    def rewritten(node: Node) -> Node | None:
        match node:
            case Reduce(op="max" | "min" | "logsumexp", kind="float"):
                return _outside(node)
            case Apply(op="log", args=(Apply(op="select") as extreme,)) if extreme in opened:
                has_terms, value, nothing = extreme.args
                log = Logarithms().log(value)
                return log and select(has_terms, log, apply("log", nothing))
        return None

    def visit(node: Node) -> Node:
        if found := rewritten(node):
            note(Rewrite(EXTREME, node, found))
            opened.update([found] if isinstance(node, Reduce) else [])
        return found or node

    # The functions round, and so are not sure to rise in their last bit.
    return program.rewrite(visit, postorder(sides_with_one_source(program)))


def _outside(fold: Reduce) -> Node | None:
    # A pool's terms are stored, since its windows share them.
    if not all(isinstance(i.size, Symbol) and i.size.role != "option" for i in fold.over):
        return None
    nothing = identity(fold.op, "float")
    conditions, term = unmask(fold.body, nothing)
    kept = all_of(conditions)
    found = _Extremes(fold.over, kept).outside(fold.op, term, _DEEPEST)
    has_terms = apply("lt", 0, reduce("sum", fold.over, mask(kept, const(1.0))))
    return found and select(has_terms, found, nothing)


class _Extremes:
    def __init__(self, over: tuple[Index, ...], kept: Node) -> None:
        self.over, self.kept = over, kept

    def outside(self, op: str, term: Node, depth: int) -> Node | None:
        """The extreme of the terms, if some costly step can wait until it is found."""
        if not (depth and isinstance(term, Apply)):
            return None
        match term.op, term.args:
            case "sub", (x, Reduce(op="logsumexp") as whole) if whole.free.isdisjoint(self.over):
                if op != "min":  # which would miss the NaN of an infinite logit
                    return apply("sub", self._extreme(op, x, depth - 1), whole)
            case _ if op == "logsumexp":
                return None
            case "exp", (Apply(op="sub", args=(_, Reduce(op="logsumexp"))) as x,):
                # Only the largest logit's chance gets the bits that the softmax has.
                found = self.outside(op, x, depth - 1)
                return found and apply("exp", found)
            case name, (x,) if name in _RISING or (
                name in _RISING_FROM_ZERO and is_never_negative(x)
            ):
                return apply(name, self._extreme(op, x, depth - 1))
            case "neg", (x,) if found := self.outside(_OPPOSITES[op], x, depth - 1):
                return apply("neg", found)
        return None

    def _extreme(self, op: str, term: Node, depth: int) -> Node:
        if isinstance(term, Apply) and term.op == "neg" and op in _OPPOSITES:
            return apply("neg", self._extreme(_OPPOSITES[op], term.args[0], depth))
        body = select(self.kept, term, identity(op, "float"))
        return self.outside(op, term, depth) or reduce(op, self.over, body)
