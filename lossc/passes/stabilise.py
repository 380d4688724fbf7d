"""Rewrites the textbook's unstable spellings, before differentiation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lossc.ir.build import all_of, apply, const, equals, identity, mask, select, unmask
from lossc.ir.indexing import load, reduce, scan, substitute
from lossc.ir.linear import is_nonnegative, linear
from lossc.ir.nodes import Apply, Const, Load, Node, Reduce, Scan, Table
from lossc.ir.program import Program

_NOTHING = identity("logsumexp", "float")


@dataclass(frozen=True)
class Rewrite:
    rule: str
    before: Node
    after: Node


def stabilise(program: Program, note: Callable[[Rewrite], None] = lambda rewrite: None) -> Program:
    return program.rewrite(_Stabiliser(note).visit)


class _Stabiliser:
    def __init__(self, note: Callable[[Rewrite], None]) -> None:
        self.note = note
        # For each node that is built from exponentials, its logarithm without them.
        self.logs: dict[Node, Node | None] = {}

    def visit(self, node: Node) -> Node:
        found = self._rewrite(node) if isinstance(node, Apply) and node.kind == "float" else None
        if found:
            self.note(Rewrite(found[0], node, found[1]))
            node = found[1]
        self._log(node)  # leaves first, so that it never recurses far
        return node

    def _rewrite(self, node: Apply) -> tuple[str, Node] | None:
        match node.op, node.args:
            case "log", (x,):
                return self._rewrite_log(x)
            case "log1p", (Apply(op="neg", args=(x,)),) if self._log(x):
                return self._rewrite_log(self.visit(apply("sub", 1.0, x)))
            case "log1p", (x,) if log := self._log(x):
                return "log(1 + exp(x)) is softplus(x)", apply("softplus", log)
            case "exp", (Apply(op="log_sigmoid", args=(x,)),):
                return "exp(log_sigmoid(x)) is sigmoid(x)", apply("sigmoid", x)
            case "sub", (Const(value=1), Apply(op="sigmoid", args=(x,))):
                return "1 - sigmoid(x) is sigmoid(-x)", apply("sigmoid", apply("neg", x))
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
            case "div", (numerator, denominator) if not _is_sum_of_chances(denominator):
                if quotient := self._rewrite_quotient(numerator, denominator):
                    return "a quotient of exponentials is one exponential", quotient
            case "pow", (Apply(op="sigmoid" | "exp") as base, power) if not _is_small_whole(power):
                exponent = apply("mul", power, self._log(base) or base)
                return "exp(x) ** p is exp(p * x)", apply("exp", exponent)
        return None

    def _rewrite_log(self, x: Node) -> tuple[str, Node] | None:
        if log := self._log(x):
            return "the logarithm cancels the exponentials", log
        match x:
            case Apply(op="add", args=(Const(value=1), y) | (y, Const(value=1))):
                return "log(1 + x) is log1p(x)", apply("log1p", y)
            case Apply(op="sub", args=(Const(value=1), y)):
                return "log(1 - x) is log1p(-x)", apply("log1p", apply("neg", y))
            case Apply(op="neg", args=(Apply(op="expm1", args=(y,)),)):
                far = apply("log1p", apply("neg", apply("exp", y)))
                both = select(apply("lt", y, -math.log(2)), far, apply("log", x))
                return "log(1 - exp(x)) has a form for each end", both
            case Apply(op="expm1", args=(y,)):
                rest = apply("log", apply("neg", apply("expm1", apply("neg", y))))
                return "log(exp(x) - 1) is x + log(1 - exp(-x))", apply("add", y, rest)
            case Apply(op="cosh", args=(y,)):
                half = apply("sinh", apply("mul", 0.5, y))
                near = apply("log1p", apply("mul", 2.0, apply("mul", half, half)))
                size = apply("abs", y)
                both = select(apply("lt", size, 20.0), near, apply("sub", size, math.log(2)))
                return "log(cosh(x)) has a form for each end", both
            case Reduce(op="sum") if shifted := self._shifted_sum(x):
                peak, total = shifted
                return "a sum of exponentials is shifted", apply("add", peak, apply("log", total))
        return None

    def _shifted_sum(self, node: Reduce) -> tuple[Node, Node] | None:
        """(peak, the sum over exp(peak)), for weights that may be zero or negative."""
        conditions, value = unmask(node.body, const(0.0))
        if not (isinstance(value, Apply) and value.op == "mul"):
            return None
        kept = all_of(conditions)
        for weight, power in (value.args, value.args[::-1]):
            if log := self._log(power):
                counts = apply("and", kept, apply("ne", weight, 0))
                peak = reduce("peak", node.over, select(counts, log, _NOTHING))
                peak = select(apply("isinf", peak), const(0.0), peak)
                term = apply("mul", weight, apply("exp", apply("sub", log, peak)))
                return peak, reduce("sum", node.over, mask(kept, term))
        return None

    def _rewrite_quotient(self, numerator: Node, denominator: Node) -> Node | None:
        if log := self._log(denominator):
            return self._quotient(numerator, log)
        if not (isinstance(denominator, Reduce) and denominator.op == "sum"):
            return None
        shifted = self._shifted_sum(denominator)
        scaled = shifted and self._quotient(numerator, shifted[0])
        return apply("div", scaled, shifted[1]) if shifted and scaled else None

    def _quotient(self, numerator: Node, log_denominator: Node) -> Node | None:
        """numerator / exp(log_denominator), if a factor of the numerator is an exponential."""
        log = self._log(numerator) or (const(0.0) if equals(numerator, 1) else None)
        if log:
            return _exponential(_subtract(log, log_denominator))
        match numerator:
            case Apply(op="neg", args=(x,)) if quotient := self._quotient(x, log_denominator):
                return apply("neg", quotient)
            case Apply(op="select", args=(kept, x, Const(value=0))):
                quotient = self._quotient(x, log_denominator)
                return quotient and mask(kept, quotient)
            case Apply(op="mul", args=args):
                for other, factor in (args, args[::-1]):
                    if log := self._log(factor):
                        return apply("mul", other, _exponential(_subtract(log, log_denominator)))
        if isinstance(log_denominator, Apply) and log_denominator.op == "softplus":
            return apply("mul", numerator, _exponential(_subtract(const(0.0), log_denominator)))
        return None

    def _log(self, node: Node) -> Node | None:
        if node not in self.logs:
            self.logs[node] = self._find_log(node) if node.kind == "float" else None
        return self.logs[node]

    def _logs(self, *nodes: Node) -> list[Node] | None:
        """The logarithms of operands that are all nonnegative, if one is an exponential."""
        logs = [self._log(node) for node in nodes]
        if not any(logs) or not all(
            log or _is_nonnegative(n) for log, n in zip(logs, nodes, strict=True)
        ):
            return None
        return [log or apply("log", node) for log, node in zip(logs, nodes, strict=True)]

    def _find_log(self, node: Node) -> Node | None:
        match node:
            case Apply(op="exp", args=(x,)):
                return x
            case Apply(op="sigmoid", args=(x,)):
                return apply("log_sigmoid", x)
            case Apply(op="add") if logs := self._logs(*node.args):
                if equals(logs[0], 0) or equals(logs[1], 0):
                    return apply("softplus", apply("add", *logs))
                return apply("logaddexp", *logs)
            case Apply(op="mul") if logs := self._logs(*node.args):
                return apply("add", *logs)
            case Apply(op="div") if logs := self._logs(*node.args):
                return _subtract(*logs)
            case Apply(op="per", args=(_, count)) if logs := self._logs(*node.args):
                return select(apply("ne", count, 0), _subtract(*logs), _NOTHING)
            case Apply(op="pow", args=(base, power)) if log := self._log(base):
                return apply("mul", power, log)
            case Apply(op="select", args=(kept, *branches)) if logs := self._logs(*branches):
                return select(kept, *logs)
            case Reduce(op="sum") if log := self._log(node.body):
                return reduce("logsumexp", node.over, log)
            case Scan(op="sum") if log := self._log(node.args[0]):
                return _log_scan(node, log)
            case Load(tensor=Table(body=Apply(op="exp", args=(Apply(op="gap"),)))):
                return None  # it is shifted by its peaks already
            case Load(tensor=Table(op="sum" | "set") as table) if log := self._log(table.body):
                return _log_table(node, table, log)
        return None


def _log_scan(node: Scan, log: Node) -> Node:
    running = scan("logsumexp", node.index, log, reverse=node.reverse)
    if not node.exclusive:
        return running
    place = apply("add", node.index, 1 if node.reverse else -1)
    has_terms = apply("lt", place, node.index.size) if node.reverse else apply("le", 0, place)
    return select(has_terms, substitute(running, {node.index: place}), _NOTHING)


def _log_table(node: Load, table: Table, log: Node) -> Node:
    def like(op: str, body: Node) -> Table:
        return Table("float", table.dims, op, table.over, table.keys, body)

    if table.op == "set":
        return load(like("set", log), node.subscripts)
    peaks = like("peak", log)
    weights = like("sum", apply("exp", apply("gap", log, load(peaks, table.keys))))
    return apply("add", load(peaks, node.subscripts), apply("log", load(weights, node.subscripts)))


def _subtract(a: Node, b: Node) -> Node:
    """a - b, in a form that keeps its digits when b is a smooth maximum of a and something."""
    match b:
        case Apply(op="softplus", args=(x,)) if equals(a, 0) or a is x:
            return apply("log_sigmoid", x if a is x else apply("neg", x))
        case Apply(op="logaddexp", args=(x, y)) if a in (x, y):
            return apply("log_sigmoid", apply("sub", a, y if a is x else x))
    return apply("sub", a, b)


def _exponential(x: Node) -> Node:
    is_sigmoid = isinstance(x, Apply) and x.op == "log_sigmoid"
    return apply("sigmoid", *x.children) if is_sigmoid else apply("exp", x)


def _is_sum_of_chances(node: Node) -> bool:
    """True for a constant plus a sum of sigmoids or of softmax values, as under a Dice score.

    It can neither overflow nor vanish, and taking its logarithm would cost further passes.
    """
    match node:
        case Apply(
            op="add",
            args=(Const(), Reduce(op="sum") as total) | (Reduce(op="sum") as total, Const()),
        ):
            match unmask(total.body, const(0.0))[1]:
                case Apply(op="exp", args=(Apply(op="sub", args=(_, Reduce(op="logsumexp"))),)):
                    return True
                case Apply(op="sigmoid"):
                    return True
    return False


def _is_small_whole(power: Node) -> bool:
    return isinstance(power, Const) and power.value in (1, 2, 3, 4)


def _is_nonnegative(node: Node) -> bool:
    """True for constants, sizes and counts."""
    match node:
        case Const():
            return node.value >= 0
        case Apply(op="float", args=(count,)):
            return is_nonnegative(linear(count))
        case Apply(op="div" | "mul", args=(Const() as factor, Apply(op="float") as count)):
            return _is_nonnegative(factor) and _is_nonnegative(count)
        case Reduce(op="sum") | Scan(op="sum"):
            term = unmask(node.children[0], const(0.0))[1]
            return isinstance(term, Const) and term.value >= 0
    return False
