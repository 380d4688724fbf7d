"""Cuts a program wherever a kernel cannot go on alone: at matrix products and at merges.

A *unit* is a table that goes to memory. One that reads a product is *swept*: it is computed for a
chunk of one side of that product at a time, so the product never exists whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lossc.ir import indexing
from lossc.ir.build import all_of, apply, const, identity, in_range, mask, select
from lossc.ir.conditions import needed_if, read_if
from lossc.ir.indexing import fresh_indices, has_product, load
from lossc.ir.linear import solve
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.peaks import as_peak_sum
from lossc.ir.program import rewrite
from lossc.runtime.variant import Variant
from lossc.schedule.sides import Places, Sides
from lossc.schedule.totals import Total, as_total, is_pull, pulls_in

_JOINS = {"set": "add", "sum": "add", "max": "max", "peak": "max", "min": "min"}


class UnchunkableError(Exception):
    """The spec reads a product in a way that needs all of it at once."""


@dataclass(eq=False)
class Unit:
    name: str
    table: Table  # with what other units compute read from inputs
    side: int  # 0 for a product's rows, 1 for its columns
    places: Places | None  # the subscripts of that side; None if the unit is not swept
    products: list[Product]
    needs: list[str]
    # If it is a product's gradient, its pulls, each with the array that it adds to.
    pulls: list[tuple[str, Product]] = field(default_factory=list)
    # If it is a logsumexp's peak, the two sums that its sweep also takes.
    sums: tuple[str, ...] = ()
    addends: dict[str, Unit] = field(default_factory=dict)  # what each chunk adds to such a pull


def is_outer(node: Node) -> bool:
    return isinstance(node, Product) and node.role == "outer"


def as_view(table: Table) -> tuple[Tensor, tuple[int, ...]] | None:
    """The tensor and the order of its axes, if the table is only a transposition of it."""
    body = table.body
    if table.op != "set" or not isinstance(body, Load) or is_outer(body.tensor):
        return None
    if not _reads_each_cell(body) or Counter(body.subscripts) != Counter(table.keys):
        return None
    return body.tensor, tuple(map(body.subscripts.index, table.keys))


def _reads_each_cell(read: Load) -> bool:
    indices = dict.fromkeys(place for place in read.subscripts if isinstance(place, Index))
    return tuple(index.size for index in indices) == read.tensor.dims


def _outside_its_rows(unit: Unit, sides: Sides) -> Table | None:
    """The terms that no chunk visits, since the row that they would read does not exist."""
    if unit.places is None:
        return None
    whole, product = unit.table, unit.products[0]
    exists = all_of(map(in_range, unit.places, sides.along(product, unit.side, product.dims)))
    nodes = postorder(whole.children, lambda node: not is_outer(node))
    reads = [node for node in nodes if isinstance(node, Load) and is_outer(node.tensor)]
    new = rewrite(whole.children, lambda node: node, dict.fromkeys(reads, const(0.0)))
    nothing = identity("sum" if whole.op == "set" else whole.op, whole.kind)
    body, keys = select(exists, nothing, new[whole.body]), tuple(new[key] for key in whole.keys)
    return (
        None if body is nothing else Table(whole.kind, whole.dims, whole.op, whole.over, keys, body)
    )


def _is_a_rows_label(key: Node, places: Iterable[Places]) -> bool:
    is_read = isinstance(key, Load) and isinstance(key.tensor, Input)
    return is_read and any(key.free <= set(each) for each in places)


class Units:
    """Units are swept along `main`. Crosswise, an operand's gradient is swept along that operand.

    The `kept` tables are units in any case, so that no two stages compute them. With `cuts_wide`,
    a table that is as large as a product exists only in the chunks of the sweeps that read it.
    """

    def __init__(
        self, roots: list[Node], main: int, variant: Variant, kept: set[Node], cuts_wide: bool
    ) -> None:
        self.main, self.kept = main, kept
        self.is_crosswise, self.sides = variant.chunks == "crosswise", Sides(variant.fan)
        self.roots, self.cuts_wide = roots, cuts_wide
        self._wide: dict[tuple[Node, int], list[int]] = {}  # each one's axes along a side
        self.units: dict[str, Unit] = {}
        self.dims: dict[str, tuple[Node, ...]] = {}
        self.aliases: dict[str, tuple[str, tuple[int, ...]]] = {}
        self.merges: dict[str, tuple[str, str]] = {}
        # Of each operand's gradient, and each sum under a peak.
        self.makers: dict[str, list[Unit]] = {}
        self.outers = [
            node for node in postorder(roots) if isinstance(node, Product) and is_outer(node)
        ]
        self.readers = Counter[str]()
        self._uses = Counter([*roots, *(x for node in postorder(roots) for x in node.children)])
        self._names: dict[Tensor, str] = {}
        self._gradients: dict[tuple[Table, int, int], Unit] = {}
        self._along = [dict[Node, frozenset[Places]]() for _ in range(2)]
        self._cuts: list[set[Node]] = [set(), set()]

    @property
    def cuts(self) -> set[Node]:
        """The nodes that one stage stores and a later one reads."""
        return self._cuts[0] | self._cuts[1]

    def name(self, tensor: Tensor) -> str:
        """The array that holds a tensor. Asking for it sees to it that something computes it."""
        if isinstance(tensor, Input):
            return tensor.name
        if tensor not in self._names:
            name = self._names[tensor] = f"$t{len(self._names)}"
            self.dims[name] = tensor.dims
            match tensor:
                case Merged():
                    self.merges[name] = self.name(tensor.part), tensor.op
                case Product():
                    self._pull(name, tensor)
                case Table():
                    self.define(name, tensor)
        self.readers[self._names[tensor]] += 1
        return self._names[tensor]

    def define(self, name: str, table: Table) -> None:
        self.dims[name] = table.dims
        if (view := as_view(table)) and not self._is_a_plain_scatter(view[0]):
            self.aliases[name] = self.name(view[0]), view[1]
            return
        if (total := as_total(table)) and self._adds_up(name, total):
            return
        table = self._apart_from_pulls(table)
        is_read = isinstance(table.body, Load) and is_outer(table.body.tensor)
        self._survey(table.body, self.main)
        is_crosswise = is_read and table.body in self._cuts[self.main]
        unit = self._unit(name, table, 1 - self.main if is_crosswise else self.main)
        outside = _outside_its_rows(unit, self.sides)
        if outside is None:
            self.units[name] = unit
            return
        parts = [unit, Unit(name, outside, 0, None, [], unit.needs)]
        for part in parts:
            part.name = f"$part{len(self.dims)}"
            self.units[part.name], self.dims[part.name] = part, table.dims
        cell = fresh_indices(table.dims)
        reads = (load(Input(table.kind, table.dims, part.name), cell) for part in parts)
        joined = Table(table.kind, table.dims, "set", cell, cell, apply(_JOINS[table.op], *reads))
        self.units[name] = Unit(name, joined, 0, None, [], [part.name for part in parts])

    def _adds_up(self, name: str, total: Total) -> bool:
        """Crosswise, chunks also add the rest, so that they can round the finished gradient."""
        whole, first = f"$total{len(self.dims)}", total.pulls[0]
        if any(self._uses[step] > 1 for step in total.steps):
            return False
        if total.rest:
            side = self._side_of(first)
            rows = self.sides.along(self.outer_of(first), side, first.left.dims)
            places = total.rest.keys[: len(rows)]
            if not (self.is_crosswise and self._stays_in(total.rest, side, places)):
                return False
        self.dims[whole], self.aliases[name] = first.dims, (whole, total.order)
        self.readers[whole] += 1
        for pull in total.pulls:
            self._pull(whole, pull)
        if total.rest:
            gradient, addend = self.makers[whole][0], self._unit(f"{whole}rest", total.rest, side)
            addend.places, gradient.addends[whole] = places, addend
            gradient.needs += addend.needs
        return True

    def _stays_in(self, table: Table, side: int, places: Places) -> bool:
        """True if it reads no other rows of any product."""
        self._survey(table.body, side)
        return self._along[side][table.body] <= {places}

    def _is_a_plain_scatter(self, tensor: Tensor) -> bool:
        """Its reader can then take it in its own order, and perhaps from a compact table."""
        if not isinstance(tensor, Table) or all(isinstance(key, Index) for key in tensor.keys):
            return False
        self._survey(tensor, self.main)
        return tensor not in self._cuts[self.main] and (tensor, self.main) not in self._wide

    def _apart_from_pulls(self, table: Table) -> Table:
        """Stores the rows' values that join an operand's gradient, as those behind a norm do.

        That gradient is ready only after its sweep, so they would take the product once more.
        """
        self._survey(table.body, self.main)
        along = self._along[self.main]

        def is_row_value(node: Node) -> bool:
            rows = {index for places in along[node] for place in places for index in place.free}
            return bool(rows) and node.free == rows < table.body.free

        nodes = list(
            postorder([table.body], lambda n: isinstance(n, Apply) and not is_row_value(n))
        )
        tensors = (node.tensor for node in nodes if isinstance(node, Load))
        if not any(is_pull(tensor) or pulls_in(tensor) for tensor in tensors):
            return table
        stored = {node: indexing.tabulate(node) for node in filter(is_row_value, nodes)}
        body = rewrite([table.body], lambda node: node, stored)[table.body]
        return Table(table.kind, table.dims, table.op, table.over, table.keys, body)

    def _side_of(self, pull: Product) -> int:
        return int(pull.role != "left") if self.is_crosswise else self.main

    def _pull(self, name: str, pull: Product) -> None:
        side = self._side_of(pull)
        # In a chain, an operand comes of an earlier pull from the same table.
        earlier = (n for n in postorder([pull.right]) if isinstance(n, Product))
        key = pull.left, side, sum(each.left is pull.left for each in earlier)
        makers = self.makers.setdefault(name, [])
        if key not in self._gradients:
            gradient = self._unit(f"$upstream{len(makers)}{name}", pull.left, side)
            outer = self.outer_of(pull)
            own = self.sides.along(outer, side, pull.left.keys)
            if gradient.places not in (None, own):
                raise UnchunkableError
            gradient.places = own
            self._gradients[key] = self.units[gradient.name] = gradient
        makers.append(gradient := self._gradients[key])
        gradient.pulls.append((name, pull))
        gradient.needs += [self.name(operand) for operand in (pull.right, pull.own) if operand]

    def outer_of(self, pull: Product, preferred: Iterable[Product] = ()) -> Product:
        """A product that this is a gradient of, or one of its shape if nothing reads that."""
        opposite = 1 if pull.role == "left" else 0
        found = (
            p
            for p in (*preferred, *self.outers)
            if (p.dims, p.batch, p.inner) == (pull.left.dims, pull.batch, pull.inner)
            if p.children[opposite] is pull.right
        )
        cell = fresh_indices(pull.dims)
        own = Table("float", pull.dims, "set", cell, cell, const(0.0))
        left, right = (own, pull.right) if opposite else (pull.right, own)
        form = pull.batch, pull.inner, None, None
        return next(found, Product("float", pull.left.dims, "outer", left, right, *form))

    def _unit(self, name: str, table: Table, side: int) -> Unit:
        for child in table.children:
            self._survey(child, side)
        cuts, along = self._cuts[side], self._along[side]
        places = frozenset[Places]().union(*(along[child] for child in table.children))
        if len(places) > 1 or (isinstance(table.body, Load) and table.body in cuts and not places):
            raise UnchunkableError
        nodes = list(postorder(table.children, lambda n: n not in cuts and not is_outer(n)))
        products = [node for node in nodes if isinstance(node, Product) and is_outer(node)]
        stored = {node: self._stored(node) for node in nodes if node in cuts}
        needs = [n.name for n in postorder(stored.values()) if isinstance(n, Input)]
        needs += [self.name(operand) for p in products for operand in (p.left, p.right)]
        new = rewrite(table.children, lambda node: node, stored | {p: p for p in products})
        keys = tuple(new[key] for key in table.keys)
        body = new[table.body]
        if products and table.op != "set":  # a sweep can then skip the rows that are in no group
            cells = zip(keys, table.dims, strict=True)
            inside = all_of(in_range(*cell) for cell in cells if _is_a_rows_label(cell[0], places))
            body = select(inside, body, identity(table.op, table.kind))
        table = Table(table.kind, table.dims, table.op, table.over, keys, body)
        return Unit(name, table, side, next(iter(places), None), products, needs)

    def _stored(self, node: Node) -> Node:
        is_computed = type(node) is Table and not (as_view(node) or pulls_in(node))
        if isinstance(node, Table) and is_computed and node.op == "set" and has_product(node):
            body = mask(all_of(read_if([node], self.roots)), node.body)
            node = Table(node.kind, node.dims, node.op, node.over, node.keys, body)
        if isinstance(node, Tensor):
            return Input(node.kind, node.dims, self.name(node))
        cell = in_order(node.free)
        if (found := as_peak_sum(node)) and (sums := self._sums_under(found[0])):
            return load(Input("float", tuple(index.size for index in cell), sums[found[1]]), cell)
        op, over, body = ("set", cell, node)
        if isinstance(node, Reduce):
            op, over, body = node.op, cell + node.over, node.body
        # Its sweep can then skip the samples that `where` leaves out, as the gradient's does.
        if op == "sum" and has_product(node):
            body = mask(all_of(needed_if(node, self.roots)), body)
        stored = indexing.table(op, [index.size for index in cell], over, cell, body)
        return load(Input(node.kind, stored.dims, self.name(stored)), cell)

    def _sums_under(self, peak: Reduce) -> tuple[str, ...]:
        """Waiting for the peak of all chunks would take the product once more."""
        if peak not in self.cuts:
            return ()
        read = self._stored(peak)
        assert isinstance(read, Load)
        assert isinstance(read.tensor, Input)
        unit = self.units[read.tensor.name]
        if unit.places is not None and not unit.sums:
            unit.sums = f"{unit.name}others", f"{unit.name}ties"
            self.dims |= dict.fromkeys(unit.sums, unit.table.dims)
            self.makers |= {name: [unit] for name in unit.sums}
        return unit.sums

    def _rows_in(self, table: Table, side: int, places: Places) -> list[int]:
        """The axes of a wide table in which each term adds to the very row that it reads."""
        if not self.cuts_wide or table in self.kept or not all(map(solve, places)):
            return []
        axes = [table.keys.index(place) for place in places if place in table.keys]
        is_wide = any(
            self.sides.along(p, side, p.dims) == tuple(table.dims[axis] for axis in axes)
            for p in self.outers
            if Counter(p.dims) <= Counter(table.dims)
        )
        return axes if is_wide and len(axes) == len(places) else []

    def _survey(self, root: Node, side: int) -> None:
        """Notes the subscripts by which each node reads that side, and the nodes that end a sweep."""
        along, cuts = self._along[side], self._cuts[side]
        for node in postorder(
            [root], lambda n: n not in along and not isinstance(n, Product | Merged)
        ):
            if node in along:
                continue
            is_opaque = isinstance(node, Product | Merged)
            found = frozenset[Places]().union(
                *(() if is_opaque else map(along.__getitem__, node.children))
            )
            used = {index for places in found for place in places for index in place.free}
            is_cut = is_opaque and not is_outer(node)
            match node:
                case Load(tensor=Product(role="outer") as product):
                    places = self.sides.along(product, side, node.subscripts)
                    indices = [solve(place) for place in places if place.free]
                    is_cut = None in indices or len(set(indices)) < len(indices)
                    found |= {places}
                case Load() if axes := self._wide.get((node.tensor, side)):
                    places = tuple(node.subscripts[axis] for axis in axes)
                    if not _reads_each_cell(node):
                        raise UnchunkableError
                    found |= {places}
                case Reduce():
                    is_cut = not used.isdisjoint(node.over)
                case Scan() if node.index in used:
                    raise UnchunkableError
                case Table() if len(found) == 1 and (axes := self._rows_in(node, side, *found)):
                    self._wide[node, side], found = axes, frozenset()
                case Table():
                    is_cut = bool(found or pulls_in(node)) or node in self.kept
            along[node] = frozenset() if is_cut else found
            if is_cut:
                cuts.add(node)
