"""The compiler's driver: the stages from a spec's text to a target's source."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from lossc.errors import InputError
from lossc.grammar.syntax import Position, Source
from lossc.ir.indexing import has_product
from lossc.ir.nodes import IN_ORDER, Node, Product, postorder
from lossc.ir.program import Program
from lossc.passes.assemble import Assembly
from lossc.passes.cuts import with_cuts
from lossc.passes.fragile import loses_a_rewrite, multiplies_exponentials
from lossc.passes.modules import Importer, Module
from lossc.passes.orders import find_orders
from lossc.passes.pair_kernels import pair_form, pair_program
from lossc.passes.shard import UnsplittableError
from lossc.passes.signatures import check_module
from lossc.passes.unsuited import needs_loops
from lossc.runtime.plan import Plan
from lossc.runtime.sections import in_sections, in_whole_arrays
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.sources import read_import
from lossc.runtime.stages import Stages
from lossc.runtime.variant import Variant
from lossc.schedule.loops import Schedule
from lossc.schedule.plan import schedule
from lossc.schedule.staging import stage
from lossc.schedule.units import UnchunkableError, is_outer
from lossc.schedule.untangle import with_stored_products

# Nodes are interned and the parser has state, so one thread compiles at a time.
_LOCK = threading.RLock()
# A forked child must not inherit it from a thread that it does not have.
os.register_at_fork(
    before=_LOCK.acquire,
    after_in_parent=_LOCK.release,
    after_in_child=_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)


def _load(text: str, file: str, read: Callable[[str], str]) -> tuple[Module, dict[str, str]]:
    importer = Importer(read)
    return importer.load(text, file), importer.texts


def check(text: str, file: str) -> Spec:
    with _LOCK:
        module, imports = _load(text, file, functools.partial(read_import, file))
        if not module.names:
            at = Position(Source(file, ""), 1, 1)
            raise at.error("the spec defines nothing", "start with: loss name(x: float[N]):")
        return Spec(file, text, imports, check_module(module))


def module_of(spec: Spec) -> Module:
    with _LOCK:
        return _parsed(spec.text, spec.file, tuple(spec.imports.items()))


@functools.lru_cache(32)
def _parsed(text: str, file: str, imports: tuple[tuple[str, str], ...]) -> Module:
    return _load(text, file, dict(imports).__getitem__)[0]


def assemble(
    spec: Spec, signature: Signature, variant: Variant, parts_reads: bool = False
) -> Assembly:
    signature, variant = in_sections(signature, variant)
    with _LOCK:
        try:
            return Assembly(module_of(spec).names[signature.name], signature, variant, parts_reads)
        except NotImplementedError as error:
            raise InputError(f"{signature.name} has no derivative of this order: {error}") from None


def _has_products(program: Program) -> bool:
    return any(map(has_product, program.roots))


def _spellings(spec: Spec, signature: Signature, assembly: Assembly) -> Iterator[Program]:
    """The program itself, and then those that cost more products or more memory."""
    yield assembly.program
    if not assembly.variant.shard:
        parted = assemble(spec, signature, assembly.variant, parts_reads=True).program
        if parted.roots != assembly.program.roots:
            yield parted
        yield from with_stored_products(assembly.program)


def _is_unsuited(spec: Spec, signature: Signature, assembly: Assembly) -> bool:
    """True if loops have to serve some of its sized products."""
    if needs_loops(assembly.stages["single"]):
        return True
    taken = set(assembly.variant.products)
    fragile = {each.name for each in signature.sized_products if each.has_exponentials}
    if taken.isdisjoint(fragile):
        return False
    in_loops = assemble(spec, signature, replace(assembly.variant, products=tuple(taken - fragile)))
    return loses_a_rewrite(assembly.stages["stabilised"], in_loops.rewrites)


def _may_leave_range(spec: Spec, signature: Signature, assembly: Assembly) -> bool:
    """True if a plain product, which the library always takes, has cost the program a rewrite."""
    program = assembly.stages["stabilised"]
    if not multiplies_exponentials(program):
        return False
    in_loops = assemble(spec, signature, replace(assembly.variant, chunks="", products=()))
    return loses_a_rewrite(program, in_loops.rewrites)


def _scheduled(part: Program, variant: Variant, whole: Program, call: Variant) -> Schedule:
    """Only a stage's own program shows which of its ranks have a whole row at hand."""
    if not variant.may_be_staged:
        return schedule(part, variant)
    counted, sorts = variant.layout.counted_dims, call.dims_in_order
    variant = replace(variant, layout=replace(variant.layout, sorted_dims=call.layout.sorted_dims))
    products = [n.dims for n in postorder(whole.roots) if isinstance(n, Product) and is_outer(n)]
    cut = with_cuts(part, counted)
    for ranked in [find_orders(cut, sorts), cut] if sorts else [cut]:
        found = schedule(ranked, variant)
        if not (call.layout.spares_ranks and _ranks_in_memory(found, products)):
            return found
    return schedule(with_cuts(part, counted, too_large=products), variant)


def _ranks_in_memory(found: Schedule, shapes: list[tuple[Node, ...]]) -> bool:
    tables = (b for kernel in found.kernels for b in kernel.written("table") if b.op in IN_ORDER)
    return any(Counter(dims) <= Counter(table.dims) for table in tables for dims in shapes)


def lower(
    spec: Spec, signature: Signature, variant: Variant
) -> tuple[list[Schedule], Stages | None]:
    """One schedule, or one for each stage and then those of its pairings."""
    signature, variant = in_sections(signature, variant)
    with _LOCK:
        fewer = replace(variant, products=signature.fewer_products(variant.products))
        try:
            assembly = assemble(spec, signature, variant)
        except UnsplittableError:
            if not (variant.products or variant.layout.entries):
                raise
            return lower(
                spec, signature, replace(fewer, layout=replace(variant.layout, entries=()))
            )
        program = assembly.program
        if variant.products and _is_unsuited(spec, signature, assembly):
            return lower(spec, signature, fewer)
        if not (variant.shard or _has_products(program)):
            return [_scheduled(program, variant, program, variant)], None
        for spelling in _spellings(spec, signature, assembly):
            try:
                stages, programs, pairings = stage(spelling, variant)
            except UnchunkableError:
                continue
            paired = [schedule(*pair_program(kernel, variant)) for kernel in pairings]
            paired = [replace(each, is_pairing=True) for each in paired]
            forms = tuple(pair_form(kernel, variant.target) for kernel in pairings)
            stages = replace(stages, pair_forms=forms)
            is_unusual = spelling is not program or len(variant.request.pullbacks) > 1
            if not variant.shard:
                is_fragile = _may_leave_range(spec, signature, assembly)
                stages = replace(stages, replaces_loops=is_unusual, may_leave_range=is_fragile)
            own = [_scheduled(*each, program, variant) for each in programs]
            return own + paired, stages
        return lower(spec, signature, fewer if variant.products else replace(variant, chunks=""))


def generate(
    spec: Spec, signature: Signature, variant: Variant
) -> tuple[list[tuple[str, Plan]], Stages | None]:
    backend = importlib.import_module(f"lossc.codegen.{variant.target}")
    with _LOCK:
        schedules, stages = lower(spec, signature, variant)
        generated = [backend.generate(each) for each in schedules]
        if variant.chunks and not (
            stages or _has_products(assemble(spec, signature, variant).program)
        ):
            generated = [(text, replace(plan, needs_no_product=True)) for text, plan in generated]
        if variant.unpacks and (unpacked := signature.unpacked):
            generated = [(t, in_whole_arrays(unpacked, variant, plan)) for t, plan in generated]
        return generated, stages
