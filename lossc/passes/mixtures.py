"""Finds the gradient of a mixture's logarithm without a sigmoid, where the mixture itself weighs it.

The adjoint of logaddexp(a, b) is then c * exp(a) + c * exp(b), and each operand's share of it is
just its own term. Entropies of mixtures have this form, in many spellings.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.nodes import Apply, Const, Node

_DEEPEST = 8  # shared subexpressions can make the terms of a deep sum countless


@dataclass
class _Exponential:
    """scale * exp(shift + the sum of count * node)."""

    scale: float = 1
    shift: float = 0
    counts: Counter[Node] = field(default_factory=Counter)

    def multiply(self, factor: Node, depth: int = _DEEPEST) -> None:
        match factor:
            case Const():
                self.scale *= factor.value
            case Apply(op="mul" | "neg") if depth:
                self.scale *= -1 if factor.op == "neg" else 1
                for arg in factor.args:
                    self.multiply(arg, depth - 1)
            case Apply(op="exp", args=(exponent,)):
                self.add(exponent, 1)
            case _:
                self.counts[apply("log", factor)] += 1

    def add(self, exponent: Node, way: int) -> None:
        for sign, term in _terms(exponent, way):
            if isinstance(term, Const):
                self.shift += sign * term.value
            else:
                self.counts[term] += sign

    def equals(self, other: _Exponential) -> bool:
        if self.counts != other.counts or not 0 < self.scale * other.scale < math.inf:
            return False
        logs = [math.log(abs(each.scale)) + each.shift for each in (self, other)]
        return abs(logs[0] - logs[1]) < 2**-50


def _terms(node: Node, sign: int = 1, depth: int = _DEEPEST) -> Iterator[tuple[int, Node]]:
    if not (depth and isinstance(node, Apply) and node.op in ("add", "sub", "neg")):
        yield sign, node
        return
    *first, last = node.args
    for arg in first:
        yield from _terms(arg, sign, depth - 1)
    yield from _terms(last, sign if node.op == "add" else -sign, depth - 1)


def _parts(node: Node, depth: int = _DEEPEST) -> list[Node]:
    """Its terms, with a scale of fewer indices multiplied into them."""
    match node:
        case Apply(op="mul", args=(a, b)) if depth and a.free != b.free:
            scale, rest = (a, b) if len(a.free) < len(b.free) else (b, a)
            if len(parts := _parts(rest, depth - 1)) > 1:
                return [apply("mul", scale, part) for part in parts]
        case Apply(op="neg", args=(a,)) if depth:
            return [apply("neg", part) for part in _parts(a, depth - 1)]
    return [term if sign > 0 else apply("neg", term) for sign, term in _terms(node)]


def _quotient(part: Node, exponent: Node) -> _Exponential:
    quotient = _Exponential()
    quotient.multiply(part)
    quotient.add(exponent, -1)
    return quotient


def mixture_shares(node: Apply, adjoint: Node) -> list[Node] | None:
    """The adjoint's share for each operand of a logaddexp, if it has this form."""
    conditions, value = unmask(adjoint, const(0.0))
    if len(parts := _parts(value)) != len(node.args):
        return None
    for shares in (parts, parts[::-1]):
        first, second = map(_quotient, shares, node.args)
        if first.equals(second):
            return [mask(all_of(conditions), share) for share in shares]
    return None
