"""Reverse-mode differentiation, from IR to IR.

A node's adjoint is an expression in the node's own free indices. The transpose of a broadcast or a
read is a sum, which `reduce` then turns into a plain read, a scan or a histogram where it can.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from lossc.ir.build import (
    all_of,
    apply,
    const,
    convert,
    equals,
    identity,
    in_range,
    mask,
    total,
    unmask,
)
from lossc.ir.conditions import row_conditions, vanishes
from lossc.ir.indexing import fresh_indices, has_product, load, reduce, scan, substitute, tabulate
from lossc.ir.linear import linear
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    is_peak,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Result, rewrite
from lossc.ir.windows import is_a_stencil
from lossc.passes.mixtures import mixture_shares
from lossc.passes.slopes import Slopes, chain


def gradients(seeded: Iterable[tuple[Result, Node]], wrt: Sequence[Input]) -> list[Result]:
    """The gradient of the sum of result * seed over the pairs, for each input."""
    return Backward().run(seeded, wrt)


class Backward:
    kept: frozenset[Index] = frozenset()  # indices that are parameters, and never summed

    def run(self, seeded: Iterable[tuple[Result, Node]], wrt: Sequence[Input]) -> list[Result]:
        seeds = list(seeded)
        order = list(postorder(result.node for result, _ in seeds))
        self.has_products = any(isinstance(node, Product) for node in order)
        self.active: set[Node] = set(wrt)
        for node in order:
            if _passes_gradient(node) and not self.active.isdisjoint(node.children):
                self.active.add(node)
        self.slopes = Slopes(self.active)
        self.shares: dict[Node, dict[frozenset[Index], list[Node]]] = defaultdict(dict)
        for result, seed in seeds:
            self._add(result.node, seed, frozenset(result.indices))
        for node in reversed(order):
            if node in self.shares and not isinstance(node, Input):
                self._push(node, self._adjoint(node))
        return [Result(self._cell(tensor), self._adjoint(tensor)) for tensor in wrt]

    def sum(self, over: Iterable[Index], term: Node) -> Node:
        return reduce("sum", over, term)

    def sum_at(self, places: list[tuple[Node, Index]], over: Iterable[Index], term: Node) -> Node:
        """The sum of the terms for which each place is its index."""
        return reduce("sum", over, mask(all_of(apply("eq", *pair) for pair in places), term))

    def _cell(self, tensor: Tensor) -> tuple[Index, ...]:
        return fresh_indices(tensor.dims, self.kept)

    def _add(self, node: Node, share: Node, indices: frozenset[Index]) -> None:
        if node in self.active and not equals(share, 0):
            terms = self.shares[node].setdefault(indices - node.free - self.kept, [])
            if (opposite := apply("neg", share)) in terms:
                terms.remove(opposite)
            else:
                terms.append(share)

    def _adjoint(self, node: Node) -> Node:
        # Terms that read a product by rows and by columns cannot be summed in the same sweep.
        sums = (
            self.sum(over, part)
            for over, terms in self.shares[node].items()
            for part in (terms if self.has_products and len(over) > 1 else [total(terms)])
        )
        return convert(total(sums), "float")

    def _push(self, node: Node, adjoint: Node) -> None:
        match node:
            case Apply(op="logaddexp") if shares := mixture_shares(node, adjoint):
                for arg, share in zip(node.args, shares, strict=True):
                    self._add(arg, share, node.free)
            case Apply():
                for arg, partial in self.slopes.partials(node):
                    self._add(arg, chain(adjoint, partial), node.free)
                for divisor, power in self.slopes.divisors(node):
                    # What many quotients share divides the sum of their terms, and not each.
                    over = node.free - divisor.free - self.kept
                    terms = apply("mul", power, self.sum(over, apply("mul", adjoint, node)))
                    for part, slope in self.slopes.of_log(divisor):
                        self._add(part, chain(terms, slope), divisor.free)
            case Load():
                self._add(node.tensor, self._scatter(node, adjoint), frozenset())
            case Reduce():
                share = apply("mul", adjoint, _weight(node))
                self._add(node.body, share, node.free | set(node.over))
            case Scan():
                share = self._scan_share(node, adjoint)
                self._add(node.args[0], share, node.free)
                if node.op == "discount" and node.args[1] in self.active:
                    before = apply("add", node.index, 1 if node.reverse else -1)
                    earlier = substitute(node, {node.index: before})  # it reads 0 past the end
                    self._add(node.args[1], apply("mul", share, earlier), node.free)
            case Table():
                is_chained = len(self.shares[node][frozenset()]) > 1 and is_a_stencil(node.body)
                if is_chained and node.op == "set" and not (self.kept or self.has_products):
                    adjoint = tabulate(adjoint)  # each of its own reads would spell that out again
                self._add(node.body, self._gather(node, adjoint), frozenset(node.over))
            case Product(role="outer"):
                self._pull(node, adjoint)
            case Product():
                self._unchain(node, adjoint)

    def _pull(self, node: Product, adjoint: Node) -> None:
        cell = self._cell(node)
        gradient = Table("float", node.dims, "set", cell, cell, adjoint)
        for side, own in enumerate([node.left, node.right]):
            share = load(node.pulled("right" if side else "left", gradient), self._cell(own))
            if has_product(own):
                rows = [index for index in cell if index in node.along(side, cell)]
                places = dict(zip(rows, self._cell(own), strict=False))
                share = mask(substitute(_live(adjoint, rows), places), share)
            self._add(own, share, frozenset())

    def _unchain(self, node: Product, adjoint: Node) -> None:
        """For a `wide` table times an operand: an earlier gradient, or from `passes/chains.py`."""
        assert node.term is None  # a pairing is in loops for a second derivative
        wide, cell, entry = node.left, self._cell(node), self._cell(node.left)
        side = int(node.role == "right")
        gradient = Table("float", node.dims, "set", cell, cell, adjoint)
        operands = (node.right, gradient) if side else (gradient, node.right)
        outer = Product("float", wide.dims, "outer", *operands, node.batch, node.inner, None, None)
        rows = cell[: -node.inner]
        places = dict(zip(rows, outer.along(side, entry), strict=True))
        live = substitute(_live(adjoint, list(rows)), places)
        self._add(wide, mask(live, load(outer, entry)), frozenset())
        kept = Table("float", wide.dims, "set", entry, entry, mask(live, wide.body))
        opposite = outer.pulled("left" if side else "right", kept)
        self._add(node.right, load(opposite, self._cell(node.right)), frozenset())

    def _scatter(self, node: Load, adjoint: Node) -> Node:
        if not (self.kept or self.has_products) and any(map(_slides, node.subscripts)):
            adjoint = _once_a_window(adjoint, node.free)
        rows = [place for place in node.subscripts if isinstance(place, Index)]
        if self.has_products and node.free.difference(rows):  # a table would hide the dead rows
            adjoint = mask(_live(adjoint, rows), adjoint)
        cell = self._cell(node.tensor)
        own = sorted(node.free - self.kept, key=lambda index: index.digest)
        over = fresh_indices((index.size for index in own), {*cell, *self.kept})
        renaming = dict(zip(own, over, strict=True))
        places = [substitute(subscript, renaming) for subscript in node.subscripts]
        return self.sum_at(
            list(zip(places, cell, strict=True)), over, substitute(adjoint, renaming)
        )

    def _gather(self, node: Table, adjoint: Node) -> Node:
        share = substitute(adjoint, dict(zip(self._cell(node), node.keys, strict=True)))
        inside = (in_range(key, dim) for key, dim in zip(node.keys, node.dims, strict=True))
        share = mask(all_of(inside), share)
        if node.op in ("sum", "set"):
            return share
        hit = _hit(node.op, node.body, load(node, node.keys))
        ties = Table("float", node.dims, "sum", node.over, node.keys, convert(hit, "float"))
        return mask(hit, apply("ratio", share, load(ties, node.keys)))

    def transposed_scan(self, node: Scan, op: str, *args: Node) -> Node:
        return scan(op, node.index, *args, reverse=not node.reverse, exclusive=node.exclusive)

    def _scan_share(self, node: Scan, adjoint: Node) -> Node:
        body = node.args[0]
        if node.op in ("sum", "decay", "segment"):
            levels = (apply("neg", level) for level in node.args[1:])
            return self.transposed_scan(node, node.op, adjoint, *levels)
        if node.op == "discount":
            after = apply("add", node.index, -1 if node.reverse else 1)
            return self.transposed_scan(
                node, node.op, adjoint, substitute(node.args[1], {node.index: after})
            )
        if node.op == "logsumexp":
            peak = scan("peak", node.index, body, reverse=node.reverse)
            scaled = apply("mul", adjoint, apply("exp", apply("sub", peak, node)))
            later = self.transposed_scan(node, "decay", scaled, apply("neg", peak))
            return apply("mul", later, apply("exp", apply("sub", body, peak)))
        hit, level = _hit(node.op, body, node), apply("stop_gradient", node)
        ties = scan("segment", node.index, convert(hit, "float"), level, reverse=node.reverse)
        each = apply("per", adjoint, ties)
        return mask(hit, self.transposed_scan(node, "segment", each, level))


def _live(gradient: Node, rows: list[Index]) -> Node:
    """The rows in which a product's gradient is not 0, so that an earlier product drops the others."""
    return all_of(c for c in row_conditions(gradient, rows) if vanishes(gradient, const(0.0), c))


def _slides(subscript: Node) -> bool:
    return sum(isinstance(atom, Index) for atom in linear(subscript)) > 1


def _once_a_window(adjoint: Node, indices: frozenset[Index]) -> Node:
    """Stores what all terms of a window share, which each would otherwise compute from its folds."""

    def surface(root: Node, is_open: Callable[[Node], bool]) -> Iterator[Node]:
        return postorder([root], lambda node: isinstance(node, Apply) and is_open(node))

    # What is compared must round as it does in the value, and so keeps its spelling.
    compared = set(postorder(node for node in surface(adjoint, bool) if node.kind == "bool"))
    stored = {
        part: tabulate(part)
        for part in surface(adjoint, lambda node: node.free == indices)
        if part.kind == "float" and part.free and part.free < indices and part not in compared
        if any(isinstance(n, Reduce) and n.free == part.free for n in surface(part, bool))
    }
    return rewrite([adjoint], lambda node: node, stored)[adjoint]


def _passes_gradient(node: Node) -> bool:
    if isinstance(node, Apply):
        return node.kind == "float" and PRIMITIVES[node.op].partials is not None
    return node.kind == "float" and not is_peak(node)


def _hit(op: str, body: Node, best: Node) -> Node:
    """Where a term that the filter keeps is the maximum or minimum."""
    conditions, value = unmask(body, identity(op, "float"))
    return all_of([*conditions, apply("or", apply("eq", value, best), apply("isnan", value))])


def _weight(node: Reduce) -> Node:
    """The derivative of a fold by each of its terms."""
    if node.op == "sum":
        return const(1.0)
    if node.op == "logsumexp":
        return apply("exp", apply("sub", node.body, node))
    hit = _hit(node.op, node.body, node)
    return mask(hit, apply("div", 1.0, reduce("sum", node.over, convert(hit, "float"))))
