"""Orders a program's units into stages, and writes the program of each stage's kernel."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lossc.ir.indexing import has_product, load, table
from lossc.ir.nodes import (
    Const,
    Input,
    Load,
    Node,
    Product,
    Symbol,
    Table,
    postorder,
)
from lossc.ir.program import PairKernel, Program, Result
from lossc.passes.formulas import to_formula
from lossc.runtime.stages import ROWS, Stage, Stages
from lossc.runtime.variant import Layout, Variant, result_dtype
from lossc.schedule.compared import compared_across, until_steady
from lossc.schedule.memory import array_dims
from lossc.schedule.samples import can_follow
from lossc.schedule.sweep import Context, Sweep, whole_result
from lossc.schedule.totals import with_summed_pulls
from lossc.schedule.units import UnchunkableError, Unit, Units
from lossc.schedule.untangle import (
    untangled,
    with_stored_folds,
    with_stored_rivals,
    with_stored_rows,
    with_stored_steps,
    with_stored_weights,
)

Staged = tuple[Stages, list[tuple[Program, Variant]], list[PairKernel]]
_Built = tuple[Stage, Program, Layout]
_CHOSEN = "$chosen"


def stage(program: Program, variant: Variant) -> Staged:
    """Sweeps along whichever side stores less of the products' size, and then takes fewer of them."""
    program = program.rewrite(with_stored_steps).rewrite(with_summed_pulls)
    for respelling in (with_stored_weights, with_stored_rivals, untangled, with_stored_folds):
        program = program.rewrite(respelling)
        if stagers := _stagers(program, variant):
            stagers += [found for each in stagers for found in _with_fewer_sweeps(each)]
            return min(stagers, key=lambda stager: (stager.whole_copies, stager.sweeps)).built
    raise UnchunkableError


def _with_fewer_sweeps(stager: _Stager) -> list[_Stager]:
    stored = with_stored_rows(stager.program, stager.again)
    is_new = stored.roots != stager.program.roots
    return _stagers(stored, stager.variant, [stager.cut.main]) if is_new else []


def _stagers(program: Program, variant: Variant, mains: Iterable[int] = (0, 1)) -> list[_Stager]:
    found = []
    for main in mains:
        for cuts_wide in (True, False):
            with contextlib.suppress(UnchunkableError):
                found.append(_steady(program, variant, main, cuts_wide))
                break
    return found


def _steady(program: Program, variant: Variant, main: int, cuts_wide: bool) -> _Stager:
    """Stages among which a sum that is compared with itself has one value."""

    def attempt(spelling: Program, kept: set[Node]) -> tuple[_Stager, dict[Node, Load]]:
        cut = Units(spelling.roots, main, variant, kept, cuts_wide)
        stager = _Stager(spelling, variant, cut)
        return stager, stager.unsteady

    return until_steady(program, attempt)


def _holds(dims: tuple[Node, ...], others: tuple[Node, ...]) -> bool:
    """True if they grow with all that the others do, as a reshaped or shortened copy's would."""
    names = [
        Counter(part for dim in each for part in postorder([dim]) if isinstance(part, Symbol))
        for each in (dims, others)
    ]
    numbers = [math.prod(x.value for x in each if isinstance(x, Const)) for each in (dims, others)]
    return names[0] >= names[1] and numbers[0] >= numbers[1]


@dataclass(eq=False)
class _Step:
    level: int
    units: list[Unit]
    dims: tuple[Node, ...] | None  # those that a sweep runs along

    @property
    def products(self) -> set[Product]:
        return {product for unit in self.units for product in unit.products}


class _Stager:
    def __init__(self, program: Program, variant: Variant, cut: Units) -> None:
        self.program, self.variant, self.cut = program, variant, cut
        self.dtypes = dict(variant.dtypes) | {ROWS: "int32"}
        for name, result in program.results.items():
            whole = Table(
                result.node.kind, result.dims, "set", result.indices, result.indices, result.node
            )
            cut.define(name, whole)
            self.dtypes[name] = result_dtype(name, whole.kind, self.dtypes, variant.real)
        for number, check in enumerate(program.checks.values()):
            if has_product(check.node):  # a sweep finds the witness, and a later stage reports it
                check = Result((), load(table("min", (), check.indices, (), check.node), ()))
            cut.define(f"$check{number}", Table("int", (), "min", check.indices, (), check.node))
        self.unsteady, self.chunks_alike = compared_across(program, cut.cuts)
        sides = {unit.side for unit in cut.units.values() if unit.products}
        if self.chunks_alike and len(sides) > 1:
            raise UnchunkableError
        self.levels: dict[str, int] = {}
        self.steps = self._order()
        self.sweeps = sum(len(step.products) for step in self.steps)
        stored = (unit.table.dims for unit in cut.units.values() if not unit.pulls)
        self.whole_copies = sum(any(_holds(dims, p.dims) for p in cut.outers) for dims in stored)
        self.built = self._build()

    @property
    def again(self) -> list[Table]:
        """What sweeps compute that take an earlier one's products again, and for no gradient."""
        return [
            unit.table
            for number, step in enumerate(self.steps)
            if not any(unit.pulls for unit in step.units)
            if any(step.products & earlier.products for earlier in self.steps[:number])
            for unit in step.units
        ]

    def _level(self, name: str) -> int:
        """The first level at which an array is ready."""
        if name not in self.levels:
            self.levels[name] = max((self._earliest(u) + 1 for u in self._sources(name)), default=0)
        return self.levels[name]

    def _earliest(self, unit: Unit) -> int:
        return max(map(self._level, unit.needs), default=0)

    def _sources(self, name: str) -> list[Unit]:
        cut = self.cut
        if name in cut.aliases or name in cut.merges:
            return self._sources((cut.aliases.get(name) or cut.merges[name])[0])
        return [cut.units[name]] if name in cut.units else cut.makers.get(name, [])

    def _order(self) -> list[_Step]:
        """Swept units run as late as they may, where they can share a sweep and its products."""
        units = sorted(self.cut.units.values(), key=lambda u: (-self._earliest(u), not u.pulls))
        last = max(map(self._earliest, units), default=0) + 1
        latest = dict.fromkeys(units, last)
        steps: list[_Step] = []
        for unit in units:
            dims, level = self._swept_dims(unit), self._earliest(unit)
            if dims is None and level:
                level = latest[unit]  # so that it holds up no sweep
            fitting = (
                step
                for step in steps
                if step.dims == dims and (dims is None or step.units[0].side == unit.side)
                if level <= step.level <= (level if dims is None else latest[unit])
            )
            shared = {step: len(step.products.intersection(unit.products)) for step in fitting}
            step = max(shared, key=shared.__getitem__, default=_Step(level, [], dims))
            if not step.units:
                steps.append(step)
            step.units += [unit, *unit.addends.values()]
            for source in itertools.chain(*map(self._sources, unit.needs)):
                latest[source] = min(latest[source], step.level - 1)
        return sorted(steps, key=lambda step: (step.level, step.dims is not None))

    def _swept_dims(self, unit: Unit) -> tuple[Node, ...] | None:
        products = [*unit.products, *(self.cut.outer_of(pull) for _, pull in unit.pulls)]
        found = {self.cut.sides.along(p, unit.side, p.dims) for p in products}
        if len(found) > 1:
            raise UnchunkableError
        return next(iter(found), None)

    def _build(self) -> Staged:
        cut = self.cut
        context = Context(self.program, self.variant, cut, self.dtypes)
        sweeps = {s: Sweep(context, s.units, s.dims) for s in self.steps if s.dims is not None}
        built = [sweeps[s].build() if s in sweeps else self._plain(s) for s in self.steps]
        built = [
            (sweeps[s].with_skips(step, sweeps.values()) if s in sweeps else step, program, layout)
            for s, (step, program, layout) in zip(self.steps, built, strict=True)
        ]
        leaders: list[Unit] = []  # of the sweeps that the next one may follow
        for number, (last, now) in enumerate(itertools.pairwise(self.steps), 1):
            step, program, layout = built[number]
            leaders += last.units
            are_alike = now.dims and now.dims == last.dims and not self.variant.shard
            if are_alike and can_follow(cut, leaders, now.units, step):
                built[number] = replace(step, can_follow=True), program, layout
            else:
                leaders = []
        sources = [set(step.units) for step in self.steps]
        if sweeps and not self.chunks_alike:
            self._choose_rows(built, sources, *sweeps.popitem())
        if context.early:  # they depend on inputs alone, and so join the first stage
            if self.steps[0].dims is not None or self.steps[0].level:
                built.insert(0, (Stage(), Program({}, {}), Layout()))
                sources.insert(0, set())
            built[0][1].results.update(context.early)
        for _, program, _ in built:
            for name, result in program.results.items():
                self.dtypes.setdefault(
                    name, result_dtype("", result.node.kind, {}, self.variant.real)
                )
        steps, programs = [], []
        for (step, program, layout), units in zip(built, sources, strict=True):
            merged = tuple((n, *m) for n, m in cut.merges.items() if units & {*self._sources(n)})
            own = replace(step, needed=None, pulled=None) if self.chunks_alike else step
            steps.append(replace(own, merged=merged))
            inputs = [node.name for node in postorder(program.roots) if isinstance(node, Input)]
            dtypes = self.dtypes | {name: context.dtype(name) for name in inputs}
            programs.append(
                (program, replace(self.variant, dtypes=tuple(dtypes.items()), layout=layout))
            )
        dims = {name: tuple(map(to_formula, sizes)) for name, sizes in cut.dims.items()}
        dtypes = {name: self.dtypes.get(name) or context.dtype(name) for name in dims}
        return (
            Stages(tuple(steps), dims, dtypes, cut.aliases, self.chunks_alike),
            programs,
            context.pairings,
        )

    def _choose_rows(
        self, built: list[_Built], sources: list[set[Unit]], last: _Step, sweep: Sweep
    ) -> None:
        """Only for the last sweep, whose tiles no other takes over."""
        step, program, layout = built[number := self.steps.index(last)]
        if choice := sweep.choice(step):
            self.cut.dims[_CHOSEN] = choice.dims
            mask = Program({_CHOSEN: choice}, {}, self.program.names)
            step = replace(step, chosen=_CHOSEN, pulled=None)
            built[number : number + 1] = (
                (Stage(), mask, self._layout(mask)),
                (step, program, layout),
            )
            sources.insert(number, set())

    def _plain(self, step: _Step) -> _Built:
        results = {
            u.name: whole_result(u.table) for u in step.units if not u.name.startswith("$check")
        }
        tables = {unit.name: unit.table for unit in step.units}
        checks = {
            fault: Result(own.over, own.body)
            for number, fault in enumerate(self.program.checks)
            if (own := tables.get(f"$check{number}"))
        }
        program = Program(results, checks, self.program.names)
        return Stage(), program, self._layout(program)

    def _layout(self, part: Program) -> Layout:
        """The call's. A stage without the largest input follows another that ends in its lanes."""
        layout, own = self.variant.layout, array_dims(part)
        if not layout.lanes or layout.lanes[0] in own:
            return layout
        lead, axis = layout.lanes
        lanes = array_dims(self.program).get(lead, ())[axis : axis + 1]
        alike = [name for name, dims in own.items() if lanes and dims[-1:] == lanes]
        if not alike:
            return layout
        name = max(alike, key=lambda each: len(own[each]))
        lanes_of_it = name, len(own[name]) - 1
        return replace(layout, lanes=lanes_of_it, split=(), sizes=(), inner=(), thin=())
