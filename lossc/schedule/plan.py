"""Schedules a whole program."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from lossc.ir.build import TRUE, apply
from lossc.ir.indexing import load
from lossc.ir.nodes import Input, Load, Node, Table, postorder
from lossc.ir.program import Program, Result
from lossc.runtime.variant import Variant, subject
from lossc.schedule.bins import NotInARowError, binned_axes, check_bins, with_bins
from lossc.schedule.compaction import with_compact_sides
from lossc.schedule.compared import (
    compares_unlike_sums,
    order_of_terms,
    unsteady_sums,
    until_steady,
)
from lossc.schedule.fuse import Group, complete, fuse
from lossc.schedule.jobs import Cutter, Job
from lossc.schedule.lookups import with_tabled_lookups
from lossc.schedule.loops import Kernel, Loop, Schedule, walk
from lossc.schedule.lower import Lowering
from lossc.schedule.memory import Memory, array_dims, find_stand_ins
from lossc.schedule.retry import relax_guards
from lossc.schedule.revisits import without_revisits
from lossc.schedule.scatters import share_scatters
from lossc.schedule.selections import repeated_selections, with_cuts_in_rows
from lossc.schedule.shifts import with_bare_bounds, with_shorter_windows, without_circles
from lossc.schedule.spans import SpanFinder
from lossc.schedule.sparse import is_blank, with_sparse_scatters
from lossc.schedule.storage import Storage
from lossc.schedule.strides import with_strided_patches, without_strided_tables

_PATCHES_A_TABLE = 4  # a strided patch stores at most half of the cells, in half the bytes


def schedule(program: Program, variant: Variant) -> Schedule:
    layout = variant.layout
    if layout.binned and not variant.may_be_staged:
        slotted, patched = (
            tuple(name for name in some if name not in layout.binned)
            for some in (layout.slotted, layout.patched)
        )
        plain = replace(layout, slotted=slotted, patched=patched)
        found = _schedule(program, replace(variant, layout=plain))
        if not _tables_like(found, [n for n in program.results if subject(n) in layout.binned]):
            return found
    return _schedule(program, variant)


def _tables_like(found: Schedule, results: list[str]) -> int:
    """How many of its sums are as large as one of those."""
    shapes = [Counter(each.dims) for each in found.results if each.name in results]
    tables = (table for kernel in found.kernels for table in kernel.written("partial"))
    return sum(any(shape <= Counter(table.dims) for shape in shapes) for table in tables)


def _schedule(program: Program, variant: Variant) -> Schedule:
    if variant.layout.reaches:
        program = with_shorter_windows(program, variant.layout.reaches)
    memory = _memory(program, variant)[0]
    if not variant.reads_early:
        program = without_strided_tables(program, memory, variant.target == "c")
    may_clear = variant.target == "c" and not variant.reads_early
    program = with_sparse_scatters(program, variant.layout, may_clear)
    found = _in_loops(program, variant, memory)
    wide = [x.name for x in found.results if x.dtype == variant.real and x.dims and may_clear]
    if (tables := _tables_like(found, wide)) > 1:
        patched = with_strided_patches(program, wide)
        if 0 < len(patched.roots) - len(program.roots) <= _PATCHES_A_TABLE * tables:
            return _in_loops(patched, variant, memory)
    return found


def _in_loops(program: Program, variant: Variant, memory: Memory) -> Schedule:
    program = with_bare_bounds(without_circles(program, memory), memory)
    if variant.layout.sorted_dims and not variant.shard:
        program, whole = with_compact_sides(program, memory, variant.layout.sorted_dims)
        kept = {axis for axis, dim in enumerate(memory.order) if dim in whole}
        split = tuple(axis for axis in variant.layout.split if axis not in kept)
        variant = replace(variant, layout=replace(variant.layout, split=split))
        memory = _memory(program, variant)[0]
    program = without_revisits(program, memory)
    if variant.target == "c":
        program = program if variant.layout.has_sparse_cells else with_tabled_lookups(program)
        program = with_cuts_in_rows(program, memory)
    return until_steady(program, lambda spelling, _: _with_bins(spelling, variant))


def _with_bins(program: Program, variant: Variant) -> tuple[Schedule, dict[Node, Load]]:
    """An attempt that keeps as many tables within rows as it can."""
    may_bin = variant.target == "c" and not variant.reads_early
    memory, are_sparse = _memory(program, variant)[0], variant.layout.has_sparse_cells
    axes = binned_axes(program, memory, are_sparse) if may_bin else {}
    while axes:
        try:
            found, unsteady = _attempt(with_bins(program, axes), variant)
        except NotInARowError as error:
            axes = {whole: axis for whole, axis in axes.items() if whole not in error.tables}
            continue
        if not unsteady:
            return found, unsteady
        break
    return _attempt(program, variant)


def _memory(program: Program, variant: Variant) -> tuple[Memory, dict[Node, int]]:
    """The layout in the program's own dimensions, and the sizes that it fixes."""
    shapes = array_dims(program)
    memory, sizes = Memory(), {}
    if variant.layout.lanes and (dims := shapes.get(variant.layout.lanes[0])):
        split = tuple(dims[i] for i in variant.layout.split)
        inner = tuple(dims[i] for i in variant.layout.inner)
        thin = tuple(dims[i] for i in variant.layout.thin)
        lanes = dims[variant.layout.lanes[1]]
        is_cpu = variant.target == "c"
        memory = Memory(dims, lanes, split, inner, is_cpu, thin, (*shapes.values(),), not is_cpu)
        stand_ins = find_stand_ins(program, dims, {near for _, near in variant.layout.reaches})
        memory = replace(memory, picking=variant.layout.picking_dims, stand_ins=stand_ins)
        sizes = {dims[i]: size for i, size in variant.layout.sizes}
    return memory, sizes


def _attempt(program: Program, variant: Variant) -> tuple[Schedule, dict[Node, Load]]:
    """A schedule, and the folds that should be stored, each with its read."""
    memory = _memory(program, variant)[0]
    is_cpu, is_off = variant.target == "c", compares_unlike_sums(program)
    spans = SpanFinder(memory, variant.layout.sorted_dims, is_cpu, is_off)
    while True:
        granted = {job: dict(tables) for job, tables in spans.wishes.items()}
        found = _lowered(program, variant, Cutter(program.roots, memory, granted), spans)
        if spans.wishes == granted:
            return found


def _lowered(
    program: Program, variant: Variant, cutter: Cutter, spans: SpanFinder
) -> tuple[Schedule, dict[Node, Load]]:
    memory, sizes = _memory(program, variant)
    results = [_result_job(name, result, cutter) for name, result in program.results.items()]
    checks = {
        fault: Table("int", (), "min", check.indices, (), check.node)
        for fault, check in program.checks.items()
    }
    check_jobs = [cutter.cut(table) for table in dict.fromkeys(checks.values())]
    if variant.target == "c":
        # Labels are cheap to check first. Floats are checked on the way, unless that is too late.
        first = [job for job in check_jobs if variant.checks_first or not _reads_floats(job)]
        for job in results:
            job.after += first
    is_cpu = variant.target == "c"
    blank = {name for name in program.patches if is_cpu and is_blank(program.results[name])}
    patches = [_patch_job(name, p, cutter) for name, some in program.patches.items() for p in some]
    for_patches = map(cutter.cut, dict.fromkeys(table for job in patches for table in job.needs))
    corrections = []
    for name, factor in program.corrections.items():
        old = program.results[name]
        corrected = apply("mul", load(Input("float", old.dims, name), old.indices), factor)
        corrections.append(_result_job(name, Result(old.indices, corrected), cutter))
        results[0].needs += corrections[-1].needs  # the value needs the denominator anyway
    storage = Storage(variant, memory, program)
    kernels: list[Kernel] = []
    orders: dict[Node, set[Hashable]] = defaultdict(set)
    folds: list[set[Node]] = []  # of each kernel
    stored: set[tuple[Node, Table]] = set()
    values_of: dict[Table, Node] = {}

    def lower(group: Group, condition: Node = TRUE) -> None:
        lowering = Lowering(group, storage, spans, f"kernel{len(kernels)}")
        kernels.append(kernel := lowering.kernel(condition))
        kernel.has_long_lanes = variant.layout.has_long_lanes and _runs_along(kernel, memory)
        relax_guards(kernel, merges=is_cpu)
        for fold, nest in lowering.folded:
            orders[fold].add(order_of_terms(kernel, nest, is_cpu))
        folds.append({fold for fold, _ in lowering.folded})
        stored.update(lowering.stored.items())
        values_of.update(lowering.values_of)

    filled = [job for job in results if job.result not in blank]
    jobs = complete([*filled, *check_jobs, *for_patches], cutter)
    groups = fuse(jobs, may_wait=not variant.reads_early)
    last = [Group(0, job.domain if job.rows is None else job.rows, [job]) for job in patches]
    check_bins(groups + last)
    share_scatters(groups, program.roots)
    for group in groups:
        lower(group)
    for buffer in (storage.destination(job, ()) for job in results if job not in filled):
        kernels.append(Kernel(f"kernel{len(kernels)}", (), [], clears=buffer))
    for group in last:
        lower(group)
    for job, factor in zip(corrections, program.corrections.values(), strict=True):
        lower(Group(0, job.domain, [job]), apply("ne", factor, 1))
    for fold, table in stored:  # one that tasks share has an order of its own
        is_in_a_row = values_of[table].free == fold.free and values_of[table] in orders
        orders[fold] |= orders[values_of[table]] if is_in_a_row else {table}
    written = [storage.arguments[name] for name in program.results]
    read = [buffer for buffer in storage.arguments.values() if buffer not in written]
    faults = {fault: storage.buffer(table) for fault, table in checks.items()}
    return Schedule(
        variant.real, kernels, read + written, written, faults, sizes, memory.inner, memory.split
    ), unsteady_sums(program, orders) | repeated_selections(folds)


def _runs_along(kernel: Kernel, memory: Memory) -> bool:
    """True if it has lanes along the layout's dimension."""
    counters = [s.counter for s in walk(kernel.body) if isinstance(s, Loop)]
    return any(counter.is_lanes and memory.is_lanes(counter.size) for counter in counters)


def _result_job(name: str, result: Result, cutter: Cutter) -> Job:
    indices = result.indices
    job = cutter.cut(Table(result.node.kind, result.dims, "set", indices, indices, result.node))
    job.result = name
    return job


def _patch_job(name: str, patch: Node, cutter: Cutter) -> Job:
    assert isinstance(patch, Table)
    return replace(cutter.cut(patch), result=name)


def _reads_floats(job: Job) -> bool:
    return any(isinstance(n, Input) and n.kind == "float" for n in postorder([job.table]))
