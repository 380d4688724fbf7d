"""Finds the logarithm of an expression that is built from exponentials, without taking them."""

from __future__ import annotations

from lossc.ir.build import all_of, apply, const, equals, identity, select, unmask
from lossc.ir.indexing import load, reduce, scan, substitute
from lossc.ir.linear import is_nonnegative, linear
from lossc.ir.nodes import Apply, Const, Load, Node, Product, Reduce, Scan, Table, postorder
from lossc.passes.signs import is_never_negative, is_never_positive

NOTHING = identity("logsumexp", "float")
SMALLEST_NUMBER = 1e-16  # beside which an underflow is lost; a Hessian divides by its square
LARGEST_GUARD = 0.1  # beside a larger number, a small chance's own digits count
_ARITHMETIC = ("neg", "add", "sub", "mul", "div", "per", "pow", "sqrt", "select", "stop_gradient")


class Logarithms:
    """Call `meet` from the leaves up, so that nothing recurses far."""

    def __init__(self) -> None:
        self._logs: dict[Node, Node | None] = {}
        self._found: dict[Node, frozenset[Node]] = {}

    def meet(self, node: Node) -> None:
        self.log(node)
        self.may_overflow(node)

    def log(self, node: Node) -> Node | None:
        if node not in self._logs:
            self._logs[node] = self._find_log(node) if node.kind == "float" else None
        return self._logs[node]

    def may_overflow(self, node: Node) -> bool:
        """True if it is built from an exponential other than a sigmoid or a softmax."""
        return bool(self._exponents(node))

    def is_bounded(self, node: Node) -> bool:
        """True if its exponentials are chances, or bell curves, which may all underflow at once."""
        return all(map(is_never_positive, self._exponents(node)))

    def _exponents(self, node: Node) -> frozenset[Node]:
        if node not in self._found:
            match node:
                case Apply(op="exp" | "expm1", args=(x,)):
                    found = frozenset([] if is_log_of_chance(x) else [x])
                case Apply(op="gap", args=(Const(value=0), x)):
                    found = self._exponents(x)
                case Apply() if node.op not in _ARITHMETIC:
                    found = frozenset()
                case _ if node.kind != "float" or getattr(node, "op", "") in ("logsumexp", "peak"):
                    found = frozenset()
                case _:
                    found = frozenset().union(*map(self._exponents, node.children))
            self._found[node] = found
        return self._found[node]

    def _all(self, *nodes: Node) -> list[Node] | None:
        """The logarithms of operands that are all nonnegative, if one is an exponential."""
        logs = [self.log(node) for node in nodes]
        if not any(logs) or not all(
            log or is_amount(n) for log, n in zip(logs, nodes, strict=True)
        ):
            return None
        return [log or apply("log", node) for log, node in zip(logs, nodes, strict=True)]

    def is_a_guarded_mean(self, node: Node) -> bool:
        """A number plus means of chances is safe as written, and log(count) would cost it digits."""

        def is_open(part: Node) -> bool:
            op = getattr(part, "op", "")
            return op in ("mul", "sum") or (
                op == "div" and self.is_a_guarded_mean(part.children[1])
            )

        match node:
            case Apply(op="add", args=(Const() as guard, rest) | (rest, Const() as guard)):
                is_guard = SMALLEST_NUMBER <= guard.value <= LARGEST_GUARD
                is_safe = is_guard and self.is_bounded(rest) and not self._may_invert(rest)
                return is_safe and any(map(is_a_mean, postorder([rest], is_open)))
        return False

    def _may_invert(self, node: Node) -> bool:
        """A negative power makes much of what underflows."""
        return any(
            self.log(step.args[0]) and not is_never_negative(step.args[1])
            for step in postorder([node], lambda n: getattr(n, "op", "") in (*_ARITHMETIC, "sum"))
            if isinstance(step, Apply) and step.op == "pow"
        )

    def _find_log(self, node: Node) -> Node | None:
        match node:
            case Apply(op="exp", args=(x,)):
                return x
            case Apply(op="sigmoid", args=(x,)):
                return apply("log_sigmoid", x)
            case Apply(op="add") if _is_soft_count(node):
                return None
            case Apply(op="add") if self.is_a_guarded_mean(node) and self._all(*node.args):
                return apply("log", node)
            case Apply(op="add") if logs := self._all(*node.args):
                if equals(logs[0], 0) or equals(logs[1], 0):
                    return apply("softplus", apply("add", *logs))
                return apply("logaddexp", *logs)
            case Apply(op="mul") if logs := self._all(*node.args):
                return log_of_product(*logs)
            case Apply(op="div") if logs := self._all(*node.args):
                return subtract(*logs)
            case Apply(op="per", args=(_, count)) if logs := self._all(*node.args):
                return select(apply("ne", count, 0), subtract(*logs), NOTHING)
            case Apply(op="min" | "max") if (
                len(logs := [*filter(None, map(self.log, node.args))]) == 2
            ):
                # A soft intersection of two sigmoids would take nearly twice as long.
                are_sigmoids = all(getattr(arg, "op", "") == "sigmoid" for arg in node.args)
                return None if are_sigmoids else apply(node.op, *logs)
            case Apply(op="pow", args=(base, power)) if log := self.log(base):
                return apply("mul", power, log)
            case Apply(op="sqrt", args=(x,)) if log := self.log(x):
                return apply("mul", 0.5, log)
            case Apply(op="stop_gradient", args=(x,)) if log := self.log(x):
                return apply("stop_gradient", log)
            case Apply(op="select", args=(kept, *branches)) if logs := self._all(*branches):
                return select(kept, *logs)
            case Reduce(op="sum") if log := self.log(node.body):
                return reduce("logsumexp", node.over, log)
            case Scan(op="sum") if log := self.log(node.args[0]):
                return _log_scan(node, log)
            case Load(tensor=Table(op="sum" | "set") as table) if not is_shifted(table):
                log = self.log(table.body)
                return log and _log_table(node, table, log)
        return None


def is_shifted(table: Table) -> bool:
    """True for a histogram of exponentials under each cell's own peak."""
    match table.body:
        case Apply(op="exp", args=(Apply(op="gap"),)):
            return True
    return False


def _log_scan(node: Scan, log: Node) -> Node:
    running = scan("logsumexp", node.index, log, reverse=node.reverse)
    if not node.exclusive:
        return running
    place = apply("add", node.index, 1 if node.reverse else -1)
    has_terms = apply("lt", place, node.index.size) if node.reverse else apply("le", 0, place)
    return select(has_terms, substitute(running, {node.index: place}), NOTHING)


def table_like(table: Table, op: str, body: Node) -> Table:
    return Table("float", table.dims, op, table.over, table.keys, body)


def _log_table(node: Load, table: Table, log: Node) -> Node:
    if table.op == "set":
        return load(table_like(table, "set", log), node.subscripts)
    peaks = table_like(table, "peak", log)
    weights = table_like(table, "sum", apply("exp", apply("gap", log, load(peaks, table.keys))))
    return apply("add", load(peaks, node.subscripts), apply("log", load(weights, node.subscripts)))


def log_of_product(a: Node, b: Node) -> Node:
    """a + b, where a chance of 0 wins against the inverse of another, as at a class that both mask."""
    total = apply("add", a, b)
    for own, other in ((a, b), (b, a)):
        if _weighs_a_chance(own, 1) and _weighs_a_chance(other, -1):
            total = select(apply("ne", own, NOTHING), total, NOTHING)
    return total


def _weighs_a_chance(log: Node, sign: int, depth: int = 4) -> bool:
    """True if a log-softmax is among its addends, with a factor that may have this sign."""
    match log:
        case Apply(op="sub", args=(own, Reduce(op="logsumexp") as whole)):
            return sign > 0 and own.free > whole.free
        case Apply(op="add" | "sub" | "neg") if depth:
            signs = {"add": (sign, sign), "sub": (sign, -sign), "neg": (-sign,)}[log.op]
            return any(map(_weighs_a_chance, log.args, signs, [depth - 1] * 2))
        case Apply(op="mul", args=args) if depth:
            factor, x = sorted(args, key=lambda arg: len(arg.free))
            signs = (sign,) * (not is_never_positive(factor)) + (-sign,) * (
                not is_never_negative(factor)
            )
            return any(_weighs_a_chance(x, each, depth - 1) for each in signs)
    return False


def subtract(a: Node, b: Node) -> Node:
    """a - b, in a form that keeps its digits when b is a smooth maximum of a and something."""
    match b:
        case Apply(op="softplus", args=(x,)) if equals(a, 0) or a is x:
            return apply("log_sigmoid", x if a is x else apply("neg", x))
        case Apply(op="logaddexp", args=(x, y)) if a in (x, y):
            return apply("log_sigmoid", apply("sub", a, y if a is x else x))
    difference = apply("sub", a, b)
    return without_own_shift(difference) or difference


def without_own_shift(node: Node) -> Node | None:
    """Drops the maximum that a spec subtracts by hand, for which a logsumexp has its own peak."""
    if not (isinstance(node, Apply) and node.op in ("add", "sub")):
        return None
    for other, fold in (node.args, node.args[::-1]):
        if not (parts := _shift_and_rest(fold)):
            continue
        shift, plain = parts
        match node.op, other:
            case "add", _ if other is shift:
                return plain
            case "add", Apply(op="sub", args=(first, x)) if first is shift:
                return apply("sub", plain, x)
            case "sub", Apply(op="sub", args=(x, last)) if last is shift:
                return apply("sub", x, plain) if other is node.args[0] else apply("sub", plain, x)
    return None


def _shift_and_rest(fold: Node) -> tuple[Node, Node] | None:
    """For logsumexp(x - max(x)), that maximum and logsumexp(x)."""
    if not (isinstance(fold, Reduce) and fold.op == "logsumexp"):
        return None
    conditions, term = unmask(fold.body, NOTHING)
    if not (isinstance(term, Apply) and term.op == "sub"):
        return None
    body = select(all_of(conditions), term.args[0], NOTHING)
    maxima = [reduce("max", fold.over, each) for each in (body, term.args[0])]
    if term.args[1] in (*maxima, *(apply("stop_gradient", each) for each in maxima)):
        return term.args[1], reduce("logsumexp", fold.over, body)
    return None


def exponential(x: Node) -> Node:
    is_sigmoid = isinstance(x, Apply) and x.op == "log_sigmoid"
    return apply("sigmoid", *x.children) if is_sigmoid else apply("exp", x)


def is_log_of_chance(node: Node, may_be_scaled: bool = True) -> bool:
    match node:
        case Apply(op="sub", args=(_, Reduce(op="logsumexp"))) | Apply(op="log_sigmoid"):
            return True
        case Apply(op="mul") if may_be_scaled:
            return any(is_log_of_chance(arg, False) for arg in node.args)
    return False


def _is_soft_count(node: Apply) -> bool:
    """True for a number plus a sum of sigmoids, such as a smooth rank, which is safe as written."""
    start, total = sorted(node.args, key=lambda arg: isinstance(arg, Reduce))
    if not (isinstance(start, Const) and start.value > 0 and isinstance(total, Reduce)):
        return False
    term = unmask(total.body, const(0.0))[1]
    return total.op == "sum" and isinstance(term, Apply) and term.op == "sigmoid"


def is_a_mean(node: Node) -> bool:
    match node:
        case Apply(op="per" | "div", args=(Reduce(op="sum") | Load(tensor=Product()), count)):
            return is_amount(count)
    return False


def is_amount(node: Node) -> bool:
    """True for nonnegative constants, sizes and counts."""
    match node:
        case Const():
            return node.value >= 0
        case Apply(op="float", args=(count,)):
            return is_nonnegative(linear(count))
        case Apply(op="div" | "mul", args=(Const() as factor, Apply(op="float") as count)):
            return is_amount(factor) and is_amount(count)
        case Apply(op="max", args=(count, Const(value=1))):
            return is_amount(count)
        case Apply(op="add"):
            return _is_soft_count(node)
        case Reduce(op="sum") | Scan(op="sum"):
            term = unmask(node.children[0], const(0.0))[1]
            return isinstance(term, Const) and term.value >= 0
    return False
