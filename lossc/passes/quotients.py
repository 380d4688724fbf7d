"""Takes an exponential denominator into the exponentials of its numerator."""

from __future__ import annotations

from lossc.ir.build import apply, const, convert, equals, mask, unmask
from lossc.ir.indexing import load, reduce, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Load,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    elementwise,
    postorder,
)
from lossc.passes.logarithms import NOTHING, exponential, is_amount, subtract, table_like
from lossc.passes.weighted import DEEPEST, Splitter, has_fold, runs_down_a_product


def quotient(splitter: Splitter, numerator: Node, denominator: Node) -> Node | None:
    logs = splitter.logs
    may_overflow = logs.may_overflow(denominator)
    is_plain = logs.log(denominator) or isinstance(denominator, Reduce)
    is_safe = _is_sum_of_chances(denominator) or logs.is_a_guarded_mean(denominator)
    if is_safe or not (may_overflow or is_plain):
        return None
    if may_overflow and (found := _over_a_multiple(splitter, numerator, denominator)):
        return found
    if not (below := splitter.split(denominator)):
        return None
    divider = _Divider(splitter, below.log)
    is_a_moment = isinstance(numerator, Reduce) and _is_weighted_by_position(numerator.body)
    found = None if may_overflow and is_a_moment else divider.by_factor(numerator)
    if not found and may_overflow:
        found = divider.throughout(numerator, DEEPEST - 1)
        if found and any(isinstance(n, Reduce | Scan | Table) for n in postorder([below.log])):
            # A sum of nothing must still give 0 / 0, where zero would now win.
            one_or_zero = convert(apply("lt", NOTHING, below.log), "float")
            found = apply("div", found, one_or_zero)
    if not found and isinstance(below.log, Apply) and below.log.op == "softplus":
        found = apply("mul", numerator, divider.reciprocal)
    return found and apply("div", found, below.weight)


def _over_a_multiple(splitter: Splitter, numerator: Node, denominator: Node) -> Node | None:
    """Of a sum of exponentials. Added to a large logsumexp, the factor's logarithm would be lost."""
    match denominator:
        case Apply(op="mul", args=(factor, Reduce() as whole) | (Reduce() as whole, factor)):
            op = "div"
        case Apply(op="div", args=(Reduce() as whole, factor)):
            op = "mul"
        case Apply(op="per", args=(Reduce() as whole, count)) if is_amount(count):
            op, factor = "mul", apply("max", count, 1.0)
        case _:
            return None
    is_plain = is_amount(factor) and not equals(factor, 0) and splitter.logs.log(whole)
    found = quotient(splitter, numerator, whole) if is_plain else None
    return found and apply(op, found, factor)


class _Divider:
    """Each method gives its node over exp(log), or None if it finds no exponential for that."""

    def __init__(self, splitter: Splitter, log: Node) -> None:
        self.splitter, self.log = splitter, log
        self.reciprocal = exponential(subtract(const(0.0), log))

    def by_factor(self, node: Node) -> Node | None:
        if equals(node, 1):
            return self.reciprocal
        if found := self._beside_a_factor(node):
            return found
        if log := self.splitter.logs.log(node):
            return exponential(subtract(log, self.log))
        match node:
            case Apply(op="neg", args=(x,)) if found := self.by_factor(x):
                return apply("neg", found)
            case Apply(op="select", args=(kept, x, Const(value=0))) if found := self.by_factor(x):
                return mask(kept, found)
            case Apply(op="mul", args=args):
                for other, factor in (args, args[::-1]):
                    if self.splitter.logs.log(factor) and (found := self.by_factor(factor)):
                        return apply("mul", other, found)
        return None

    def _beside_a_factor(self, node: Node) -> Node | None:
        """One that only scales a softmax stays out of the exponent, where a large offset would round it."""
        logs = self.splitter.logs
        if not (isinstance(node, Apply) and node.op in ("mul", "div") and (log := logs.log(node))):
            return None
        if self._is_own_term(log) or not has_fold(self.log):
            return None
        for own, factor in (node.args, node.args[::-1]) if node.op == "mul" else [node.args]:
            if not (logs.may_overflow(own) and (log := logs.log(own))):
                continue
            is_chance = node.op == "mul" and not logs.may_overflow(factor)
            is_chance &= isinstance(self.log, Reduce)  # any other divisor may be as small
            if is_amount(factor) or (is_chance and self._is_own_term(log)):
                return apply(node.op, self.by_factor(own) or own, factor)
        return None

    def _is_own_term(self, log: Node) -> bool:
        folds = (node for node in elementwise(self.log) if isinstance(node, Reduce))
        return any(place_of_term(f.over, unmask(f.body, NOTHING)[1], log) for f in folds)

    def throughout(self, node: Node, depth: int) -> Node | None:
        """Goes into sums too, whose terms then share the exponentials of a softmax."""
        if not (depth and self.splitter.logs.may_overflow(node)):
            return None
        if self.log.free <= node.free and (found := self._into(node, depth - 1)):
            return found
        part = self.splitter.split(node, depth)
        return part and apply("mul", part.weight, exponential(subtract(part.log, self.log)))

    def _either(self, node: Node, depth: int) -> Node | None:
        if _is_weighted_by_position(node):
            return self.throughout(node, depth)
        return self.by_factor(node) or self.throughout(node, depth)

    def _has_a_scale(self, node: Node) -> bool:
        """An exponential, or a power such as a density's normaliser."""
        has_power = any(getattr(part, "op", "") == "pow" for part in elementwise(node))
        is_scaled = has_power and not self.splitter.logs.log(node) and self.splitter.split(node)
        return self.splitter.logs.may_overflow(node) or bool(is_scaled)

    def _into(self, node: Node, depth: int) -> Node | None:
        may_overflow = self._has_a_scale
        match node:
            case Apply(op="add" | "sub"):
                terms = [
                    self._either(x, depth) or apply("mul", x, self.reciprocal) for x in node.args
                ]
                return apply(node.op, *terms)
            case Apply(op="neg" | "mul" | "div" | "per", args=(x, *rest)) if not any(
                map(may_overflow, rest)
            ):
                found = self._either(x, depth)
                return found and apply(node.op, found, *rest)
            case Apply(op="mul", args=(other, x)) if not may_overflow(other):
                found = self._either(x, depth)
                return found and apply("mul", other, found)
            case Apply(op="select", args=(kept, x, Const(value=0))):
                found = self._either(x, depth)
                return found and mask(kept, found)
            case Reduce(op="sum") if not runs_down_a_product(node):
                found = self._either(node.body, depth)
                return found and reduce("sum", node.over, found)
            case Load(tensor=Product(role="outer", term=None) as product):
                return self._into_product(node, product, depth)
        return None

    def _into_product(self, node: Load, product: Product, depth: int) -> Node | None:
        operands = [product.left, product.right]
        for side, operand in enumerate(operands):
            places = product.along(side, node.subscripts)
            keys = {
                p: k for p, k in zip(places, operand.keys, strict=False) if isinstance(p, Index)
            }
            if self.log.free <= keys.keys():
                divider = _Divider(self.splitter, substitute(self.log, keys))
                if body := divider._either(operand.body, depth):
                    operands[side] = table_like(operand, "set", body)
                    return load(product.of(product.dims, operands[0], operands[1]), node.subscripts)
        return None


def _is_weighted_by_position(term: Node) -> bool:
    """As in a soft argmax, whose terms would not share the softmax if they took in log(position)."""
    match unmask(term, const(0.0))[1]:
        case Apply(op="mul", args=args):
            return any(isinstance(x, Apply) and x.op == "float" and x.free for x in args)
    return False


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
