"""Rewrites the textbook's unstable spellings, before differentiation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lossc.ir.build import apply, const, mask, select
from lossc.ir.nodes import Apply, Const, Node, Reduce, postorder
from lossc.ir.program import Program, rewrite
from lossc.passes.baselines import Baselines
from lossc.passes.bounds import clipped_log
from lossc.passes.differences import rest_of_a_mixture, without_own_term
from lossc.passes.floors import power_less_one
from lossc.passes.guards import guarded_log
from lossc.passes.identities import (
    by_an_identity,
    exponent_of_a_product,
    inverse_hyperbolic,
    log_beside_a_power,
)
from lossc.passes.likelihoods import log_of_powers
from lossc.passes.logarithms import Logarithms, without_own_shift
from lossc.passes.normalisers import logistic_loss, with_paired_normaliser
from lossc.passes.quotients import quotient
from lossc.passes.rates import is_a_rate
from lossc.passes.tails import in_the_nearer_tail, with_exact_tails
from lossc.passes.weighted import Splitter, Weighted, has_fold, logarithm

_NEGLIGIBLE = 40.0  # exp(-40) is lost beside 1, in float64 too
_DEEPEST_FACTOR = 3
_NEAR_E = 1e-3  # as 2.718 is
_SATURATING = ("exp", "sigmoid", "tanh", "erf", "erfc")
_MIXTURE = "1 less a mixture of p and 1 - p is the opposite mixture"
QUOTIENT = "a quotient of exponentials is one exponential"


@dataclass(frozen=True)
class Rewrite:
    rule: str
    before: Node
    after: Node


def stabilise(program: Program, real: str, note: Callable[[Rewrite], None]) -> Program:
    return program.rewrite(_with_a_positive_pole).rewrite(_Stabiliser(real, note).visit)


def stabilised(node: Node, real: str) -> Node:
    return rewrite([node], _Stabiliser(real, lambda _: None).visit)[node]


class _Stabiliser:
    def __init__(self, real: str, note: Callable[[Rewrite], None]) -> None:
        self.note = note
        self.logs, self.visited = Logarithms(), set[Node]()
        self.splitter = Splitter(self.logs, real)
        self.baselines = Baselines(self.splitter)

    def visit(self, node: Node) -> Node:
        match node:  # a rewritten operand's sign has moved out of its quotient, which is thus new
            case Apply(op="neg", args=(Apply(op="div") as inner,)) if inner not in self.visited:
                node = apply("neg", self.visit(inner))
        if (found := self._rewrite(node)) and found[1] is not node:
            self.note(Rewrite(found[0], node, found[1]))
            node = found[1]
        self.logs.meet(node)
        self.visited.add(node)
        return node

    def _rewrite(self, node: Node) -> tuple[str, Node] | None:
        if not isinstance(node, Apply) or node.kind != "float":
            return None
        if plain := without_own_shift(node):
            return "a logsumexp needs no shift by hand", plain
        if paired := with_paired_normaliser(node):
            return "a logsumexp meets its own term first", paired
        if sided := logistic_loss(node):
            return "softplus(x) - y * x has a form for each side", sided
        if exact := with_exact_tails(node) or by_an_identity(node):
            return exact
        # An exponential that may overflow has to stay in sight of the rules for quotients.
        if not self.logs.may_overflow(node) and (exact := power_less_one(self.logs, node)):
            return exact
        match node.op, node.args:
            case "log1p", (x,) if is_a_rate(self.logs, apply("add", 1.0, x)):
                return None
            case "log", (x,):
                return self._rewrite_log(x)
            case "log1p", (Apply(op="neg", args=(x,)),) if self.logs.log(x) or clipped_log(
                self.logs, x
            ):
                return self._rewrite_log(self.visit(apply("sub", 1.0, x)))
            case "log1p", (x,) if log := self.logs.log(x):
                return "log(1 + exp(x)) is softplus(x)", apply("softplus", log)
            case "log1p", (x,) if self.logs.may_overflow(x) and (
                part := self.splitter.beside_one(x)
            ):
                return "log(1 + w * exp(x)) is shifted where x is large", _shifted_log1p(part)
            case "log1p", (x,):
                return log_beside_a_power(x)
            case "exp", (Apply(op="log_sigmoid", args=(x,)),):
                return "exp(log_sigmoid(x)) is sigmoid(x)", apply("sigmoid", x)
            case "sub", (Const(value=1), Apply(op="sigmoid", args=(x,))):
                return "1 - sigmoid(x) is sigmoid(-x)", apply("sigmoid", apply("neg", x))
            case "sub", (Const(value=1), Apply(op="select", args=(kept, *branches))) if (
                _have_complements(branches)
            ):
                others = (self.visit(apply("sub", 1.0, x)) for x in branches)
                return "each branch has its own complement", select(kept, *others)
            case "sub", (Const(value=1), Apply(op="sub", args=(Const(value=1), x))):
                return "1 - (1 - x) is x", x
            case "sub", (Const(value=1), Apply(op="add") as x) if found := rest_of_a_mixture(
                *x.args
            ):
                return _MIXTURE, found
            case "sub", (Apply(op="sub", args=(Const(value=1), a)), b) if found := (
                rest_of_a_mixture(a, b)
            ):
                return _MIXTURE, found
            case "sub", (whole, own) if found := without_own_term(whole, own):
                return "a sum less one of its exponentials is the others' sum", found
            case "add", (Const(value=1), Apply(op="expm1", args=(x,))):
                return "1 + expm1(x) is exp(x)", self.visit(apply("exp", x))
            case "sub", (bound, p) if (margin := _over_one(bound)) and _may_saturate(p):
                rest = self.visit(apply("sub", 1.0, p))
                return "1 + eps - p is eps + (1 - p)", apply("add", margin, rest)
            case "sub", (Apply(op="softplus", args=(x,)), y) if x is y:
                return "softplus(x) - x is softplus(-x)", apply("softplus", apply("neg", x))
            case "sub", (y, Apply(op="softplus", args=(x,))) if x is y:
                return "x - softplus(x) is log_sigmoid(x)", apply("log_sigmoid", x)
            case "sub", (Const(value=1), Apply(op="exp", args=(x,))):
                return "1 - exp(x) is -expm1(x)", apply("neg", apply("expm1", x))
            case ("sub", (Apply(op="exp" | "sigmoid") as x, Const(value=1))) | (
                "add",
                (Apply(op="exp" | "sigmoid") as x, Const(value=-1))
                | (Const(value=-1), Apply(op="exp" | "sigmoid") as x),
            ):
                if x.op == "exp":
                    return "exp(x) - 1 is expm1(x)", apply("expm1", *x.args)
                flipped = apply("sigmoid", apply("neg", *x.args))
                return "sigmoid(x) - 1 is -sigmoid(-x)", apply("neg", flipped)
            case "div", _ if found := quotient(self.splitter, *node.args):
                self.baselines.note(node, found)
                return QUOTIENT, found
            case "mul", (a, b) if found := self._over_sum(a, b) or self._over_sum(b, a):
                return QUOTIENT, found
            case "pow", (x, Const(value=-1)) if found := quotient(self.splitter, const(1.0), x):
                return QUOTIENT, found
            case "pow", (Const(value=e), x) if math.isclose(e, math.e, rel_tol=_NEAR_E):
                return "e ** x is exp(x)", self.visit(apply("exp", apply("mul", math.log(e), x)))
            case "pow", (Apply(op="sigmoid" | "exp") as base, power) if not _is_small_whole(power):
                exponent = apply("mul", power, self.logs.log(base) or base)
                return "exp(x) ** p is exp(p * x)", apply("exp", exponent)
        return None

    def _over_sum(self, x: Node, factor: Node, depth: int = _DEEPEST_FACTOR) -> Node | None:
        """x * factor, where that is a multiple of 1 over a sum of exponentials."""
        may_overflow = self.logs.may_overflow
        match self.logs.log(factor):
            case Apply(op="neg", args=(Reduce(op="logsumexp") as log,)):
                return quotient(self.splitter, x, apply("exp", log))
            case Apply(op="log_sigmoid", args=(z,)) if x is apply("exp", apply("neg", z)):
                return apply("sigmoid", apply("neg", z))
        match factor if depth and may_overflow(x) else None:
            case Apply(op="div", args=(Apply(op="exp", args=(Apply(op="neg") as peak,)), total)):
                found = has_fold(peak) and quotient(self.splitter, x, apply("exp", *peak.args))
                return apply("div", found, total) if found else None
            case Apply(op="div", args=(scale, Reduce() as whole)) if not may_overflow(scale):
                found = quotient(self.splitter, x, whole)
                return found and apply("mul", scale, found)
            case Apply(op="mul" | "div" as op, args=(inner, scale)) if not may_overflow(scale):
                found = self._over_sum(x, inner, depth - 1)
                return found and apply(op, found, scale)
            case Apply(op="mul", args=(scale, inner)) if not may_overflow(scale):
                found = self._over_sum(x, inner, depth - 1)
                return found and apply("mul", scale, found)
        return None

    def _rewrite_log(self, x: Node) -> tuple[str, Node] | None:
        if log := guarded_log(self.logs, x):
            return "log(p + eps) gets back what the sum rounds off", log
        if log := self.logs.log(x):
            return "the logarithm cancels the exponentials", log
        if log := clipped_log(self.logs, x):
            return "the logarithm of a clipped chance is its logarithm, clipped", log
        match x:
            case Apply(op="add", args=(Const(value=1), y) | (y, Const(value=1))):
                plain = apply("log1p", y)
                return self._rewrite(plain) or ("log(1 + x) is log1p(x)", plain)
            case Apply(op="sub", args=(Const(value=1), y)):
                return "log(1 - x) is log1p(-x)", apply("log1p", apply("neg", y))
            case Apply(op="div", args=(Const(value=1), y)) if found := self._rewrite_log(y):
                return found[0], apply("neg", found[1])
            case Apply(op="neg", args=(Apply(op="expm1", args=(y,)),)):
                lost = apply("sub", apply("sub", 1.0, x), apply("exp", y))
                value = apply("add", plain := apply("log", x), mask(apply("lt", 0.5, x), lost))
                both = apply("sloped", value, plain, 1.0)
                return "log(1 - exp(x)) gets back what the difference rounds off", both
            case Apply(op="expm1", args=(y,)):
                rest = apply("log", apply("neg", apply("expm1", apply("neg", y))))
                return "log(exp(x) - 1) is x + log(1 - exp(-x))", apply("add", y, rest)
            case Apply(op="cosh", args=(y,)):
                return "log(cosh(x)) has a form for each end", _log_cosh(y)
            case Apply(op="softplus", args=(y,)):
                both = select(apply("lt", y, -_NEGLIGIBLE), y, apply("log", x))
                return "log(softplus(x)) is x far below 0", both
            case _ if is_a_rate(self.logs, x):
                return None
            case _ if log := self.baselines.log_of_a_high_power(x):
                return "the logarithm of a power is a multiple of the logarithm", log
            case _ if log := log_of_powers(self.splitter, x, lambda y: self.visit(apply("log", y))):
                return "the logarithm of a product of powers is a sum", log
            case _ if part := self.splitter.split(self.baselines.restored(x)):
                return "the logarithm takes weighted exponentials apart", logarithm(part)
            case _ if (exact := in_the_nearer_tail(x)) is not x:
                return "a difference of sigmoids is taken in the nearer tail", apply("log", exact)
        return inverse_hyperbolic(x)


def _have_complements(branches: list[Node]) -> bool:
    def has_one(chance: Node) -> bool:
        match chance:
            case Apply(op="sigmoid") | Apply(op="neg", args=(Apply(op="expm1"),)):
                return True
        return False

    return any(map(has_one, branches)) and all(has_one(x) or isinstance(x, Const) for x in branches)


def _with_a_positive_pole(node: Node) -> Node:
    """At 0, -expm1(x) would be -0, and a quotient by it infinite with the wrong sign."""
    if isinstance(node, Apply) and node.op == "div":
        return apply("div", node.args[0], _with_positive_factors(node.args[1], _DEEPEST_FACTOR))
    return node


def _with_positive_factors(node: Node, depth: int) -> Node:
    match node:
        case Apply(op="sub", args=(Const(value=1), Apply() as x)):
            if x.op == "exp" or exponent_of_a_product(x):
                return apply("gap", 0.0, apply("neg", node))
        case Apply(op="mul") if depth:
            return apply("mul", *(_with_positive_factors(x, depth - 1) for x in node.args))
        case Apply(op="pow", args=(base, Const(value=power))) if depth and power % 2 == 1:
            return apply("pow", _with_positive_factors(base, depth - 1), power)
    return node


def with_a_positive_zero(node: Node) -> Node:
    """The same for an infinite slope. It comes last, since other rules look for -expm1(x)."""
    match node:
        case Apply(args=(Apply(op="neg", args=(Apply(op="expm1") as less,)), *power)):
            if node.op in ("log", "sqrt", "rsqrt", "pow"):
                return apply(node.op, apply("gap", 0.0, less), *power)
    return node


def _log_cosh(x: Node) -> Node:
    """One exponential serves both ends, and the slope."""
    size = apply("abs", x)
    rise = apply("expm1", apply("min", size, _NEGLIGIBLE / 2))
    excess = apply("mul", rise, apply("div", rise, apply("add", 2.0, apply("mul", 2.0, rise))))
    is_near = apply("lt", size, _NEGLIGIBLE / 2)
    value = select(is_near, apply("log1p", excess), apply("sub", size, math.log(2)))
    double = apply("mul", rise, apply("add", rise, 2.0))
    steepness = apply("div", double, apply("add", double, 2.0))
    slope = select(apply("lt", x, 0), apply("neg", steepness), steepness)
    return apply("sloped", value, x, apply("sloped", slope, apply("tanh", x), 1.0))


def _shifted_log1p(part: Weighted) -> Node:
    """Exactly as written, until the exponential has grown far past 1."""
    excess = apply("sub", part.log, _NEGLIGIBLE)
    is_large = apply("and", apply("lt", 0, excess), apply("lt", excess, math.inf))
    stays_above_one = apply("lt", math.exp(-_NEGLIGIBLE), part.weight)
    shift = apply("stop_gradient", mask(apply("and", stays_above_one, is_large), excess))
    rest = apply("sub", apply("exp", apply("neg", shift)), 1.0)
    return apply("add", shift, apply("log1p", apply("add", part.under(shift), rest)))


def _over_one(node: Node) -> Node | None:
    """The small margin of a bound just above 1, which rounding the bound would lose."""
    match node:
        case Const(value=bound) if 1 < bound < 1.1:
            return const(bound - 1)
        case Apply(op="add", args=(Const(value=1), margin) | (margin, Const(value=1))):
            return None if margin.free else margin
    return None


def _may_saturate(node: Node) -> bool:
    return any(getattr(part, "op", "") in _SATURATING for part in postorder([node]))


def _is_small_whole(power: Node) -> bool:
    return isinstance(power, Const) and power.value in (1, 2, 3, 4)
