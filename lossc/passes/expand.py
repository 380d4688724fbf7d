"""Expands the primitives that only existed to be differentiated into those that targets have.

It runs last, so that a value and its gradient come to share their exponentials.
"""

from __future__ import annotations

from lossc.ir.build import apply, const, equals, identity, mask, select
from lossc.ir.comparisons import sides_that_must_agree
from lossc.ir.indexing import load, reduce, scan
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Const, Load, Node, Reduce, Scan, Table, is_peak, postorder
from lossc.ir.peaks import peak_and_sums
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite
from lossc.ir.terms import run_rule
from lossc.passes.powers import as_a_product, is_a_product, without_idle_powers
from lossc.passes.softmaxes import (
    exponential,
    is_below_peak,
    regrouped,
    scaled_rest,
    unscaled_sum,
)

_LARGEST_LOG_WEIGHT = 100
_LARGEST_POWER = 1e6
_EMPTY = identity("logsumexp", "float")
Weighted = tuple[Node, Node]  # (log(w), x), for w * exp(x)


def expand(program: Program) -> Program:
    program = without_idle_powers(program)
    sides = sides_that_must_agree(program)
    expander = _Expander()  # one for both, since the rest builds on what is compared
    expander.is_compared, expander.may_share = True, _has_only_own_terms(sides)
    compared = rewrite(sides, expander.visit)
    expander.is_compared, expander.may_share = False, True
    return program.replaced_outermost(rewrite(program.roots, expander.visit, compared))


def _has_only_own_terms(roots: list[Node]) -> bool:
    """True if each logsumexp is only subtracted from its terms, which then all get one form."""

    def is_from_a_term(node: Node) -> bool:
        match node:
            case Apply(op="sub", args=(term, Reduce(op="logsumexp") as whole)):
                return bool(place_of_term(whole.over, whole.body, term))
        return not any(getattr(child, "op", "") == "logsumexp" for child in node.children)

    return all(map(is_from_a_term, postorder(roots)))


class _Expander:
    def __init__(self) -> None:
        # A logsumexp is peak + log1p(rest); this holds (peak, rest) for each such sum.
        self.log_sums: dict[Node, tuple[Node, Node]] = {}
        # Differences from a logsumexp: (the distance from its peak, rest).
        self.log_shares: dict[Node, tuple[Node, Node]] = {}
        # A logaddexp is its larger operand + excess; this holds (the operands, excess).
        self.mixtures: dict[Node, tuple[list[Weighted], Node]] = {}
        # The logarithm of a weighted sum or of a histogram is peak + log; this holds (peak, log).
        self.shifted: dict[Node, tuple[Node, Node]] = {}
        # The logsumexp of a softmax's powers: (the power, the softmax's rest).
        self.powers: dict[Node, tuple[Node, Node]] = {}
        self.finished: set[Node] = set()
        # Such a formula must round alike at all subscripts, so no shortcut may look at those.
        self.is_compared = False
        self.may_share = True  # a softmax may take the exponentials of its logsumexp

    def visit(self, node: Node) -> Node:
        expanded = self._expand(node)
        self.finished.add(expanded)
        return expanded

    def _expand(self, node: Node) -> Node:
        if isinstance(node, Reduce) and (found := self._log_of_powers(node)):
            return found
        if isinstance(node, Reduce | Scan) and node.op == "logsumexp":
            peak, rest = _fold_parts(node) if isinstance(node, Reduce) else _scan_parts(node)
            return self._log_sum(peak, rest)
        match node:  # a stored one keeps its parts apart too
            case Load(tensor=Table(op="set") as whole) if whole.body in self.log_sums:
                parts = self.log_sums[whole.body]
                tables = (
                    Table("float", whole.dims, "set", whole.over, whole.keys, p) for p in parts
                )
                return self._log_sum(*(load(each, node.subscripts) for each in tables))
        if isinstance(node, Reduce) and (found := scaled_rest(node)):
            return found
        if isinstance(node, Reduce) and not self.is_compared:
            return unscaled_sum(node) or node
        if isinstance(node, Scan) and node.op == "peak" and not node.exclusive:
            return _running_peak(node)
        if not isinstance(node, Apply):
            return node
        if rule := PRIMITIVES[node.op].expansion:
            (expanded,) = run_rule(rule, node.args)
            expanded = self._expand_again(expanded)
            if node.op == "logaddexp" and isinstance(expanded, Apply) and expanded.op == "add":
                self.mixtures[expanded] = [*map(self._weighted, node.args)], expanded.args[1]
            return expanded
        match node.op, node.args:
            case "select", (kept, inner, empty) if inner in self.log_sums and empty is _EMPTY:
                peak, rest = self.log_sums[inner]
                self.log_sums[node] = select(kept, peak, empty), mask(kept, rest)
            case "select", (kept, inner, empty) if inner in self.shifted and empty is _EMPTY:
                peak, log = self.shifted[inner]
                self.shifted[node] = mask(kept, peak), select(kept, log, empty)
            case "add", (peak, Apply(op="log" | "log1p") as log) if _holds_a_peak(peak):
                self.shifted[node] = peak, log
            case "sub", (a, b) if a in self.shifted:
                peak, log = self.shifted[a]
                return apply("add", self._expand(apply("sub", peak, b)), log)
            case "sub", (a, b) if b in self.shifted:
                peak, log = self.shifted[b]
                return apply("sub", self._expand(apply("sub", a, peak)), log)
            case "add", _ if (weighted := self._weighted(node))[1] in self.mixtures:
                terms, excess = self.mixtures[weighted[1]]
                self.mixtures[node] = [(apply("add", weighted[0], w), x) for w, x in terms], excess
            case "add", (a, b) if found := self._offset(a, b) or self._offset(b, a):
                return found
            case "sub", (a, b) if above := self._above(b, a):
                return apply("neg", above)
            case "sub", (a, b) if above := self._above(a, b):
                return above
            case "gap", (a, b):
                return self._gap(a, b)
            case "sub", (a, b) if a in self.log_sums or b in self.log_sums:
                return self._difference(a, b)
            case "exp", (x,) if x in self.log_shares:
                return _chance(*self.log_shares[x])
            case "expm1", (x,) if x in self.log_shares:
                gap, rest = self.log_shares[x]
                # Only the peak can have over a half, and what that lacks is the rest.
                lack = apply("times", rest, _chance(const(0.0), rest))
                below = apply("sub", _chance(gap, rest), 1.0)
                return select(apply("eq", gap, 0.0), apply("neg", lack), below)
            case "mul", (a, b) if not self.is_compared:
                return regrouped(a, b) or regrouped(b, a) or node
            case "neg", (Apply(op="mul") as product,):  # its sign was moved out as it was built
                return apply("neg", self._expand(product))
            case "exp", (x,) if not self.is_compared:
                return exponential(x)
            case "pow", (base, Const() as power) if is_a_product(power):
                return as_a_product(base, power.value)
        return node

    def _log_sum(self, peak: Node, rest: Node) -> Node:
        whole = apply("add", peak, apply("log1p", rest))
        self.log_sums[whole] = peak, rest
        return whole

    def _offset(self, whole: Node, offset: Node) -> Node | None:
        """An element may cancel a running logsumexp's peak in a sum, as it does in a difference."""
        parts = self.log_sums.get(whole) or self.shifted.get(whole)
        if self.is_compared or not parts or offset.free != whole.free:
            return None
        if not any(isinstance(node, Scan) for node in postorder([whole])):
            return None
        log = apply("log1p", parts[1]) if whole in self.log_sums else parts[1]
        return apply("add", apply("add", parts[0], offset), log)

    def _log_of_powers(self, fold: Reduce) -> Node | None:
        """Powers of a softmax peak where it does, so its own pass can sum them."""
        if fold.op != "logsumexp" or self.is_compared or not (found := self._power(fold.body)):
            return None
        power, gap, rest = found
        if not (isinstance(gap, Apply) and isinstance(peak := gap.args[1], Reduce)):
            return None
        own_peak, _, ties = peak_and_sums(fold.over, term := gap.args[0])
        if own_peak is not peak:
            return None
        below = exponential(apply("times", power, gap))
        others = reduce("sum", fold.over, select(apply("eq", term, peak), const(0.0), below))
        # An infinite peak leaves the softmax without a value.
        highest = apply("mul", power, apply("sub", apply("sub", peak, peak), apply("log1p", rest)))
        highest = select(apply("lt", 0, reduce("sum", fold.over, const(1))), highest, _EMPTY)
        whole = self._log_sum(highest, apply("add", others, apply("sub", ties, 1.0)))
        self.powers[whole] = power, rest
        return whole

    def _power(self, log: Node) -> tuple[Node, Node, Node] | None:
        """For the logarithm of a softmax's power: that power, and the softmax's gap and rest."""
        match log:
            case Apply(op="mul", args=(Const() as power, x)) if x in self.log_shares:
                return (power, *self.log_shares[x]) if 0 < power.value < _LARGEST_POWER else None
        return None

    def _expand_again(self, root: Node) -> Node:
        """An expansion may use primitives that have expansions themselves."""
        new = postorder([root], lambda node: node not in self.finished)
        old = {node: node for node in new if node in self.finished}
        return rewrite([root], self.visit, old)[root]

    def _gap(self, a: Node, b: Node, minus: str = "gap") -> Node:
        """Weights and normalisers come last: added first, they round a whole row the same way."""
        (log_a, x), (log_b, y) = self._weighted(a), self._weighted(b)
        gap, offset = apply(minus, x, y), apply("gap", log_b, log_a)
        if x in self.log_shares and y in self.log_shares:
            below, rests = zip(self.log_shares[x], self.log_shares[y], strict=True)
            logs = apply("sub", *(apply("log1p", rest) for rest in rests))
            gap = apply("sub", apply(minus, *below), logs)
        return gap if equals(offset, 0) else apply(minus, gap, offset)

    def _above(self, mixture: Node, term: Node) -> Node | None:
        """mixture - term, where that is one of its own terms, which then cancels exactly."""
        if mixture not in self.mixtures:
            return None
        terms, excess = self.mixtures[mixture]
        log_weight, x = self._weighted(term)
        for way, ordered in (("sub", terms), ("add", terms[::-1])):
            if ordered[0][1] is x:
                other = apply(way, ordered[1][0], self._gap(terms[0][1], terms[1][1], "sub"))
                larger = apply("sub", apply("larger", ordered[0][0], other), log_weight)
                return apply("add", larger, excess)
        return None

    def _difference(self, a: Node, b: Node) -> Node:
        """Cancels the peak first, which keeps the digits under a large common offset."""
        if b not in self.log_sums:
            peak, rest = self.log_sums[a]
            return apply("add", apply("sub", peak, b), apply("log1p", rest))
        peak, rest = self.log_sums[b]
        if a in self.log_sums:
            own_peak, own_rest = self.log_sums[a]
            logs = apply("sub", apply("log1p", own_rest), apply("log1p", rest))
            return apply("add", apply("sub", own_peak, peak), logs)
        gap = const(0.0) if a is peak else apply("sub", a, peak)
        if (own := self._power(a)) and self.powers.get(b) == (own[0], own[2]):
            gap = apply("times", own[0], own[1])
        result = apply("sub", gap, apply("log1p", rest))
        if self.may_share and (a is peak or is_below_peak(gap)):
            self.log_shares[result] = gap, rest
        return result

    def _weighted(self, node: Node) -> Weighted:
        """Splits off a logarithm that many elements share. Being small, it is safe to move."""
        if isinstance(node, Apply) and node.op == "add":
            for shared, own in (node.args, node.args[::-1]):
                is_log = isinstance(shared, Apply) and shared.op in ("log", "log1p")
                is_small = isinstance(shared, Const) and abs(shared.value) < _LARGEST_LOG_WEIGHT
                is_shared = not shared.free if self.is_compared else shared.free < own.free
                if (is_log or is_small) and is_shared:
                    return shared, own
        return const(0.0), node


def _holds_a_peak(node: Node) -> bool:
    """True also for one that is masked, bounded or stored."""

    def passes_on(part: Node) -> bool:
        return isinstance(part, Load) or getattr(part, "op", "") in ("select", "max", "set")

    return any(map(is_peak, postorder([node], passes_on)))


def _chance(gap: Node, rest: Node) -> Node:
    total = apply("add", 1.0, rest)
    is_running = isinstance(rest, Scan)  # then each element has its own, of at least 1
    share = apply("inverse_unit", total) if is_running else apply("div", 1.0, total)
    return share if gap is const(0.0) else apply("times", exponential(gap), share)


def _fold_parts(node: Reduce) -> tuple[Node, Node]:
    """The peak's own 1 stays out of the sum, so that a confident row keeps its tiny rest."""
    peak, others, ties = peak_and_sums(node.over, node.body)
    return peak, apply("add", others, apply("sub", ties, 1.0))


def _running_peak(node: Scan) -> Node:
    """It follows from the peak before each term, which saves a scan."""
    (body,) = node.args
    before = scan("peak", node.index, body, reverse=node.reverse, exclusive=True)
    return select(apply("lt", before, body), body, before)


def _scan_parts(node: Scan) -> tuple[Node, Node]:
    """Each step adds the smaller of its term and the peak before it to the rest."""
    (body,) = node.args
    before = scan("peak", node.index, body, reverse=node.reverse, exclusive=True)
    peak = _running_peak(node)
    smaller = apply("exp_nonpositive", apply("neg", apply("abs", apply("sub", body, before))))
    step = select(apply("eq", body, before), const(1.0), smaller)
    return peak, scan("decay", node.index, step, peak, reverse=node.reverse)
