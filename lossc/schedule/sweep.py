"""Writes the program that a sweep runs on each chunk."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from lossc.ir.build import (
    TRUE,
    all_of,
    const,
    extent,
    identity,
    product,
)
from lossc.ir.comparisons import compared_sums
from lossc.ir.conditions import has_any_term, row_conditions, vanishes, weight_tests
from lossc.ir.indexing import fresh_indices, load, reduce
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    postorder,
)
from lossc.ir.peaks import peak_and_sums, terms_under
from lossc.ir.program import PairKernel, Program, Result
from lossc.passes.formulas import to_formula
from lossc.runtime.stages import TILE, Pull, Stage, Tile
from lossc.runtime.variant import Layout, Variant, gradient_name
from lossc.schedule.chunk import ROW, Chunk, with_cells
from lossc.schedule.sides import Places
from lossc.schedule.skips import Term, chosen_rows, needed_rows
from lossc.schedule.units import UnchunkableError, Unit, Units

_NAN = const(float("nan"))


@dataclass
class Context:
    """What the stages of one variant share."""

    program: Program
    variant: Variant
    cut: Units
    dtypes: dict[str, str]
    early: dict[str, Result] = field(default_factory=dict)
    pairings: list[PairKernel] = field(default_factory=list)

    def pair_kernel(self, product: Product, side: int, near: str, far: str) -> int | None:
        """For a pairing, the number of the kernel for this side. The CPU widens the far operand first."""
        if product.term is None:
            return None
        far_type = self.variant.real if self.variant.target == "c" else self.dtype(far)
        kernel = PairKernel(
            product.term, side, product.role != "outer", (self.dtype(near), far_type)
        )
        if kernel not in self.pairings:
            self.pairings.append(kernel)
        return self.pairings.index(kernel)

    def dtype(self, name: str) -> str:
        """Of an array as it is stored."""
        if name in self.cut.aliases or name in self.cut.merges:
            return self.dtype((self.cut.aliases.get(name) or self.cut.merges[name])[0])
        return self.dtypes.get(name, self.variant.real)


def whole_result(whole: Table) -> Result:
    cell = tuple(key for key in whole.keys if isinstance(key, Index))
    if tuple(index.size for index in cell) == whole.dims and len(set(cell)) == len(whole.keys):
        rest = set(whole.over).difference(cell)
        return Result(cell, reduce(whole.op, rest, whole.body) if rest else whole.body)
    cell = fresh_indices(whole.dims)
    return Result(cell, load(whole, cell))


class Sweep:
    def __init__(self, context: Context, units: list[Unit], dims: tuple[Node, ...]) -> None:
        self.context, self.cut, self.units, self.dims = context, context.cut, units, dims
        self.side = units[0].side
        self.addends = [addend for unit in units for addend in unit.addends.values()]
        self.chunk = Chunk(dims, self._read_tile)
        self.tiles: dict[Product, Tile] = {}
        self.masks: dict[str, Result] = {}  # of the chunk's rows
        self.terms: list[Term] = []
        # Across the main side, that side's statistics would otherwise differ in every lane.
        is_across = context.variant.target == "cuda" and self.side != self.cut.main
        self.has_fan = any(self.cut.sides.has_fan(p, self.side) for p in self.cut.outers)
        is_plain = not self.has_fan and all(map(_is_elementwise_gradient, units))
        self.is_turned = is_across and is_plain

    def _oriented(self, row: Node, others: Iterable[Node]) -> tuple[Node, ...]:
        return (*others, row) if self.is_turned else (row, *others)

    def _across(self, product: Product, items: Places) -> Places:
        return self.cut.sides.across(product, self.side, items)

    def _outer(self, gradient: Unit) -> Product:
        return self.cut.outer_of(gradient.pulls[0][1], gradient.products)

    def build(self) -> tuple[Stage, Program, Layout]:
        results: dict[str, Result] = {}
        pulls: list[Pull] = []
        sliced, folded, rescaled = [], [], []
        for unit in self.units:
            name, whole, own = unit.name, unit.table, unit.places or ()
            part = self.chunk.part_of(whole, own)
            op = "sum" if whole.op == "set" else whole.op
            self.terms.append(
                Term(unit, self.chunk.places(own), part.body, identity(op, whole.kind))
            )
            is_sliced = whole.keys[: len(own)] == own and whole.dims[: len(own)] == self.dims
            if unit.pulls or is_sliced:
                kept = [i for i, key in enumerate(whole.keys) if key not in own]
                if unit.pulls:  # in the order of its tile
                    kept = list(map(whole.keys.index, self._across(self._outer(unit), whole.keys)))
                keys = self._oriented(ROW, (part.keys[i] for i in kept))
                dims = self._oriented(ROW.size, (whole.dims[i] for i in kept))
                part = with_cells(part, dims, keys)
            if unit.pulls:
                name = self._gradient(unit, pulls)
            elif unit in self.addends:
                self.cut.dims[name] = part.dims
            elif is_sliced:
                sliced += [name, *unit.sums]
            else:
                if whole.kind == "bool":
                    raise UnchunkableError
                if name in self.context.program.results:  # its parts stay in the arithmetic type
                    name = f"$sum{len(self.cut.dims)}"
                    self.cut.dims[name] = whole.dims
                    self.cut.aliases[unit.name] = name, tuple(range(len(whole.dims)))
                part = Table(part.kind, part.dims, op, part.over, part.keys, part.body)
                folded.append((name, op))
                rescaled += [(name, *unit.sums)] if unit.sums else []
            results[name] = whole_result(part)
            if unit.sums:
                results |= zip(unit.sums, _sums_under(part, is_sliced), strict=True)
        results |= self.masks
        size = to_formula(product(map(extent, self.dims)))
        tiles = tuple(self.tiles.values())
        step = Stage(
            size,
            len(self.dims),
            None,
            tiles,
            tuple(pulls),
            (*sliced, *self.masks),
            tuple(folded),
            is_turned=self.is_turned,
            rescaled=tuple(rescaled),
        )
        lead = next(
            (
                node
                for node in postorder(r.node for r in results.values())
                if isinstance(node, Input) and any(node.name == t.name for t in tiles)
            ),
            None,
        )
        layout = Layout((lead.name, len(lead.dims) - 1)) if lead else Layout()
        is_cuda = self.context.variant.target == "cuda"
        if lead and is_cuda and any(lead.dims[-1] in results[name].dims for name, _ in folded):
            layout = replace(layout, split=tuple(range(len(lead.dims))))  # as for any column sums
        if pulls and not tiles:
            layout = Layout((pulls[0].gradient, len(results[pulls[0].gradient].dims) - 1))
        return step, self._without_totals(Program(results, {}, self.context.program.names)), layout

    def _without_totals(self, part: Program) -> Program:
        """A mean's denominator joins the first stage, or each chunk would count it again."""
        compared = set(compared_sums(self.context.program))
        totals = filter(_is_a_total_of_inputs, postorder(part.roots))
        reads = {
            total: load(Input(total.kind, (), self._early((), total)), ())
            for total in totals
            if total not in compared
        }
        return part.replaced_outermost(reads)

    def _read_tile(self, product: Product, subscripts: Places) -> Node:
        return load(self._tile(product), self._oriented(ROW, self._across(product, subscripts)))

    def _tile(self, product: Product) -> Input:
        context, other = self.context, self._across(product, product.dims)
        if product not in self.tiles:
            names = [self.cut.name(operand) for operand in (product.left, product.right)]
            is_native = context.variant.target == "cuda" and context.variant.real == "float32"
            is_native &= not product.term and all(
                context.dtype(name) == "bfloat16" for name in names
            )
            is_native &= not context.variant.has_bare_operands  # their copies would be wide too
            dtype = "bfloat16" if is_native else context.variant.real
            own, opposite = names[self.side], names[1 - self.side]
            form = (
                product.batch,
                product.inner,
                context.pair_kernel(product, self.side, own, opposite),
            )
            tile = Tile(f"{TILE}{len(self.cut.dims)}", own, opposite, dtype, *form)
            self.tiles[product], context.dtypes[tile.name] = tile, dtype
            self.cut.dims[tile.name] = (ROW.size, *other)
        return Input("float", self._oriented(ROW.size, other), self.tiles[product].name)

    def _gradient(self, unit: Unit, pulls: list[Pull]) -> str:
        """Names a product's gradient after the tile, whose memory it may take over."""
        outer = self._outer(unit)
        tile = self._tile(outer) if outer in unit.products else None
        is_narrow = tile and self.context.dtype(tile.name) != self.context.variant.real
        if is_narrow and any(pull.term for _, pull in unit.pulls):
            tile = None  # a pairing's kernels read it in the arithmetic's type
        name = gradient_name(len(pulls), tile.name) if tile else unit.name
        self.context.dtypes[name] = self.context.dtype(tile.name if tile else "")
        self.cut.dims[name] = (ROW.size, *self._across(outer, outer.dims))
        addends = dict(unit.addends)
        for result, pull in unit.pulls:
            is_own = self._is_own(pull)
            rows = outer.along(1 if pull.role == "left" else 0, unit.table.keys)
            indices = tuple(index for index in rows if isinstance(index, Index))
            body = _unpoisoned(unit.table.body)
            is_main = (pull.role == "right") == (self.cut.main == 0)
            live = None if pull.term else self._live(body, indices, not is_own, is_main)
            if finished := self._finished_as(result):
                self.context.dtypes[result] = self.context.dtypes[finished]
            operand = self.cut.name(pull.right)
            subject = self.cut.name(pull.own) if pull.own else ""
            kernel = self.context.pair_kernel(pull, int(pull.role == "right"), subject, operand)
            form = pull.batch, pull.inner, kernel, subject
            addend = addends.pop(result).name if result in addends else ""
            pulls.append(Pull(result, name, operand, is_own, live, *form, addend))
        return name

    def _is_own(self, pull: Product) -> bool:
        return (pull.role == "left") == (self.side == 0)

    def _finished_as(self, total: str) -> str | None:
        """The result that this is, if each chunk gives whole rows of it and so can round them."""
        cut, results = self.cut, self.context.program.results
        pulls = [pull for unit in self.units for name, pull in unit.pulls if name == total]
        if len(pulls) < len(cut.makers[total]) or not all(map(self._is_own, pulls)):
            return None
        while total not in results:
            viewers = [name for name, (source, _) in cut.aliases.items() if source == total]
            if len(viewers) != 1 or cut.readers[total] != 1:
                return None
            total = viewers[0]
        return total

    def _live(
        self, gradient: Node, rows: tuple[Index, ...], is_swept: bool, is_main: bool
    ) -> str | None:
        """The mask of the rows in which it is not 0. A chunk can find its own from its tiles."""
        is_vital = functools.partial(vanishes, gradient, const(0.0))
        early, late = (
            list(filter(is_vital, row_conditions(gradient, rows, way))) for way in (True, False)
        )
        if is_main:  # a class's weight is not worth a copy of the whole head
            early += weight_tests([gradient], rows, is_vital)
        early += filter(None, [has_any_term(gradient, rows)])
        if self.has_fan or not (late and is_swept):
            return self._early(rows, all_of(early)) if early else None
        name = f"$live{len(self.cut.dims)}"
        whole = Table("bool", self.dims, "set", rows, rows, all_of(early + late))
        part = self.chunk.part_of(whole, rows)
        self.cut.dims[name], self.masks[name] = self.dims, Result((ROW,), part.body)
        return name

    def with_skips(self, step: Stage, sweeps: Iterable[Sweep]) -> Stage:
        if _has_batches(step):
            return step
        alike = (s for s in sweeps if (s.dims, s.side) == (self.dims, self.side))
        needed = needed_rows(self.dims, self.terms, [term for s in alike for term in s.terms])
        if needed is not TRUE:
            return replace(step, needed=self._early(fresh_indices(self.dims), needed))
        of_pulls = [term for term in self.terms if term.unit.pulls or term.unit in self.addends]
        pulled = needed_rows(self.dims, of_pulls, of_pulls)
        if pulled is TRUE or self.context.variant.target != "c":
            return step
        return replace(step, pulled=self._early(fresh_indices(self.dims), pulled))

    def choice(self, step: Stage) -> Result | None:
        """The mask of the rows that earlier sweeps single out, if it could skip the others."""
        variant = self.context.variant
        if variant.target != "c" or variant.shard or step.can_follow or _has_batches(step):
            return None
        chosen = chosen_rows(self.dims, self.terms)
        return None if chosen is TRUE else Result(fresh_indices(self.dims), chosen)

    def _early(self, indices: tuple[Index, ...], value: Node) -> str:
        """Has the first stage compute a mask or a total from the call's inputs."""
        early, result = self.context.early, Result(indices, value)
        name = next((name for name in early if early[name] == result), f"$early{len(early)}")
        early[name], self.cut.dims[name] = result, result.dims
        return name


def _is_a_total_of_inputs(node: Node) -> bool:
    if not (isinstance(node, Reduce) and node.op == "sum" and not node.free):
        return False
    parts = [part for part in postorder([node.body]) if isinstance(part, Tensor | Reduce | Scan)]
    return bool(parts) and all(isinstance(p, Input) and not p.name.startswith("$") for p in parts)


def _has_batches(step: Stage) -> bool:
    return any(use.batch for use in step.swept())


def _is_elementwise_gradient(unit: Unit) -> bool:
    nodes = postorder([unit.table.body], lambda node: not isinstance(node, Product))
    folded = postorder(node for node in nodes if isinstance(node, Reduce | Scan | Table))
    return bool(unit.pulls) and not any(isinstance(node, Product) for node in folded)


def _unpoisoned(gradient: Node) -> Node:
    """The NaN that reports bad data passes through a zeroed row as well as through any other."""
    while isinstance(gradient, Apply) and gradient.op == "select" and gradient.args[1] is _NAN:
        gradient = gradient.args[2]
    return gradient


def _sums_under(peaks: Table, is_sliced: bool) -> list[Result]:
    cell = whole_result(peaks).indices
    if is_sliced and cell == peaks.keys:  # spelled as the row's gradient does, which shares them
        sums = peak_and_sums(set(peaks.over).difference(cell), peaks.body)[1:]
        return [Result(cell, each) for each in sums]
    terms = terms_under(load(peaks, peaks.keys), peaks.body)
    return [
        whole_result(Table("float", peaks.dims, "sum", peaks.over, peaks.keys, t)) for t in terms
    ]
