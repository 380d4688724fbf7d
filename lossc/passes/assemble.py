"""Builds the program that a variant asks for: the list of passes, in order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from lossc.ir.build import apply, const, extent, product, select, unmask
from lossc.ir.indexing import load
from lossc.ir.nodes import Const, Index, Input, Node, Reduce, Symbol, in_order, postorder
from lossc.ir.program import Fault, Program, Result
from lossc.ir.verify import verify
from lossc.passes.apart import with_reads_apart
from lossc.passes.bare import with_bare_operands
from lossc.passes.cells import with_single_cells
from lossc.passes.chains import with_chained_products
from lossc.passes.check import check_block, is_static
from lossc.passes.complements import with_exact_complements
from lossc.passes.coordinates import with_spelled_coordinates
from lossc.passes.cuts import with_cuts
from lossc.passes.differentiate import gradients
from lossc.passes.entries import with_single_entries
from lossc.passes.entropies import with_plain_entropies
from lossc.passes.expand import expand
from lossc.passes.extremes import with_inner_extremes
from lossc.passes.fans import with_fans_last
from lossc.passes.filters import with_filtered_chances
from lossc.passes.folds import mean_parts
from lossc.passes.hessian import hessian_diagonal, with_still_diagonals
from lossc.passes.labels import pin_to_labels
from lossc.passes.mirrors import with_shared_mirrors
from lossc.passes.modules import Entry
from lossc.passes.orders import find_orders
from lossc.passes.others import with_linear_others
from lossc.passes.overlaps import with_shared_overlaps
from lossc.passes.packing import find_packing
from lossc.passes.parameters import Knowns
from lossc.passes.picks import with_picked_operands
from lossc.passes.poison import poison
from lossc.passes.positions import align_with_gradients
from lossc.passes.products import ProductFinder
from lossc.passes.remainders import with_exact_remainders
from lossc.passes.rests import with_exact_rests
from lossc.passes.rows import with_shared_rows
from lossc.passes.scans import find_scans
from lossc.passes.scope import Size
from lossc.passes.sections import without_stray_reads
from lossc.passes.separable import with_separate_sides
from lossc.passes.shard import localise
from lossc.passes.spreads import with_linear_spreads
from lossc.passes.stabilise import Rewrite, stabilise, with_a_positive_zero
from lossc.passes.tallies import with_tallies
from lossc.passes.witnesses import Faults, anywhere, merge, of_ranges
from lossc.runtime import variant as names
from lossc.runtime.formula import names_in
from lossc.runtime.signature import Signature
from lossc.runtime.variant import VALUE, Variant

_DENOMINATOR = "$denominator"
_GUESSED_VALUE = "$guessed"
_GUESS = "$guess"


class Assembly:
    """One variant's program after each stage."""

    def __init__(
        self, entry: Entry, signature: Signature, variant: Variant, parts_reads: bool = False
    ) -> None:
        self.variant, self.request = variant, variant.request
        self.dtypes = dict(variant.dtypes)
        self.wanted = {*self.request.results, *(n for p in self.request.pullbacks for n in p.of)}
        absent = {p.name: p.default or 0 for p in signature.tensors if p.name not in self.dtypes}
        integers = frozenset(name for name, dtype in variant.dtypes if "float" not in dtype)
        sizes = _sizes_in_names(signature, variant)
        constants = absent | {name: value for name, value in variant.baked if name not in sizes}
        may_store = not (variant.may_be_staged or self.request.has_hessian)
        knowns = Knowns(constants, integers, bool(variant.chunks), variant.products, may_store)
        self.generic = check_block(entry, Knowns())
        if signature.sections:
            knowns = replace(knowns, packing=find_packing(entry, self.generic))
        if signature.grid:
            knowns = replace(knowns, grid=self.generic.grid)
        self.block = check_block(entry, knowns)
        self.inputs = self.block.tensors
        orders = variant.dims_in_order, not variant.may_be_staged
        tallied = () if variant.may_be_staged else variant.dims_in_order
        pullbacks = () if variant.reads_early else self.request.pullbacks
        aligned = {name for pullback in pullbacks for name in pullback.wrt}
        split = self._size(variant.shard) if variant.shard else None
        is_second = self.request.has_hessian or len(self.request.pullbacks) > 1
        may_vary = not (self.request.has_hessian or variant.reads_early)
        self.rewrites: list[Rewrite] = []
        self.stages: dict[str, Program] = {}
        passes: dict[str, Callable[[Program], Program]] = {
            "checked": lambda program: without_stray_reads(program, knowns.packing),
            "single": lambda program: with_single_entries(
                program,
                lambda each: each.name in variant.layout.entries,
                ProductFinder(takes_sized=variant.products),
            ),
            "picked": lambda program: with_picked_operands(
                program, lambda p: p.name in variant.products
            ),
            "bared": lambda program: (
                program.rewrite(with_bare_operands) if variant.has_bare_operands else program
            ),
            "fanned": lambda program: with_fans_last(program, variant.fan),
            "parted": with_reads_apart if parts_reads else lambda program: program,
            "celled": with_single_cells,
            "cut": lambda program: (
                program
                if variant.may_be_staged
                else with_cuts(program, variant.layout.counted_dims)
            ),
            "rested": lambda program: with_exact_rests(program, self.rewrites.append),
            "sorted": lambda program: with_tallies(
                find_orders(program, *orders), tallied, is_stable=False
            ),
            # A second derivative would divide by the square of what underflows.
            "weighed": lambda program: (
                program
                if is_second
                else with_plain_entropies(program, variant.real, self.rewrites.append)
            ),
            "stabilised": lambda program: stabilise(program, variant.real, self.rewrites.append),
            "separated": with_separate_sides,
            "spread": lambda program: (
                program if variant.shard else with_linear_spreads(program, tallied)
            ),
            "complemented": lambda program: with_exact_complements(
                program, self.rewrites.append, self.request.has_hessian
            ),
            # At a tie, a second derivative depends on what is inside the fold.
            "extreme": lambda program: (
                program if is_second else with_inner_extremes(program, self.rewrites.append)
            ),
            "shared": (lambda program: program) if variant.shard else with_shared_rows,
            "pinned": lambda program: pin_to_labels(program, self.rewrites.append),
            "scanned": lambda program: find_orders(find_scans(program, split, may_vary), *orders),
            "tallied": lambda program: with_tallies(program, tallied),
            "chained": lambda program: with_chained_products(
                program, lambda p: p.name in variant.products
            ),
            "refined": lambda program: with_exact_remainders(
                program, variant.real, self.rewrites.append
            ),
            "filtered": with_filtered_chances,
            "spelled": with_spelled_coordinates,
            "overlapped": with_shared_overlaps if may_store else lambda program: program,
            "aligned": lambda program: align_with_gradients(program, aligned),
            "still": with_still_diagonals if self.request.has_hessian else lambda program: program,
            "signed": lambda program: program.rewrite(with_a_positive_zero),
            "differentiated": self._differentiate,
        }
        if variant.target == "cuda":
            passes["poisoned"] = poison
        passes["expanded"] = lambda program: with_linear_others(expand(program))
        passes["mirrored"] = with_shared_mirrors
        if split:
            passes["sharded"] = lambda program: localise(program, split)
        self.program = self._forward()
        for stage, run in passes.items():
            before = self.program
            self.program = self.stages[stage] = run(before)
            if stage == "checked" or self.program != before:
                verify(self.program, stage)

    def _size(self, name: str) -> Symbol:
        meaning = self.block.inputs[name]
        assert isinstance(meaning, Size)
        assert isinstance(meaning.axis[0], Symbol)
        return meaning.axis[0]

    def _forward(self) -> Program:
        instance, request = self.block.instance, self.request
        wanted = self.wanted
        definitions = {names.output_name(n): output for n, output in instance.outputs.items()}
        definitions = {
            n: d for n, d in (definitions | {VALUE: instance.elements}).items() if n in wanted
        }
        results = {n: Result(d.indices, d.value.node) for n, d in definitions.items()}
        pairs = zip(self.block.required, self.generic.required, strict=True)
        faults = [(own.indices, own.faults) for own, generic in pairs if not is_static(generic)]
        faults += [(d.indices, d.value.faults) for d in definitions.values()]
        faults += [((), of_ranges(d.indices, self.block.size_faults)) for d in definitions.values()]
        if VALUE in wanted and request.reduction != "none":
            results |= self._reduced()
            if request.reduction != "sum":
                faults.append((instance.elements.indices, instance.weight.faults))
        checks = _checks(faults)
        return Program(results, checks, self.block.names)

    def _reduced(self) -> dict[str, Result]:
        numerator, weights = mean_parts(self.block.instance)

        def denominator(mean: Node) -> Node:
            divisor = Symbol("float", names.DIVISOR, "option")
            is_mean = {"mean": const(True), "sum": const(False)}.get(self.request.reduction)
            return select(is_mean or Symbol("bool", names.IS_MEAN, "option"), mean, divisor)

        results = {VALUE: apply("per", numerator, denominator(weights))}
        if guess := self._guess(weights):
            results[_DENOMINATOR], results[_GUESS] = denominator(weights), denominator(guess)
            results[_GUESSED_VALUE] = apply("per", numerator, denominator(guess))
        return {name: Result((), node) for name, node in results.items()}

    def _guess(self, weights: Node) -> Node | None:
        """The denominator if nothing is left out, where counting first would cost a whole pass.

        The gradient is then computed with the guess, and corrected only if that was wrong.
        """
        pullbacks = self.request.pullbacks
        is_plain = (
            len(pullbacks) == 1 and pullbacks[0].of == (VALUE,) and VALUE in self.request.results
        )
        if not is_plain or self.request.reduction == "sum":
            return None
        if not isinstance(weights, Reduce) or self.variant.may_be_staged:
            return None
        read = {self.dtypes[n.name] for n in postorder([weights]) if isinstance(n, Input)}
        if read == {"bool"}:  # a mask is cheap to count, and seldom keeps everything
            return None
        weight = unmask(weights.body, const(0.0))[1]
        is_whole = all(
            self.dtypes[name] == self.variant.real
            and len(self.inputs[name].dims) == len(weights.over)
            for name in pullbacks[0].wrt
        )
        if not (is_whole and isinstance(weight, Const) and 0 < weight.value < math.inf):
            return None
        return apply("mul", weight, product(extent(index.size) for index in weights.over))

    def _differentiate(self, program: Program) -> Program:
        known, inputs = dict(program.results), dict(self.inputs)
        for level, pullback in enumerate(self.request.pullbacks, 1):
            seeded: list[tuple[Result, Node]] = []
            for name in pullback.of:
                result = known.get(_GUESSED_VALUE, known[name])
                seed: Node = const(1.0)
                if (seed_name := names.seed_name(level, name)) in self.dtypes:
                    inputs[seed_name] = Input("float", result.dims, seed_name)
                    seed = load(inputs[seed_name], result.indices)
                seeded.append((result, seed))
            found = gradients(seeded, [inputs[name] for name in pullback.wrt])
            for name, gradient in zip(pullback.wrt, found, strict=True):
                known[names.gradient_name(level, name)] = gradient
                if names.hessian_name(name) in self.wanted and level == 1:
                    known[names.hessian_name(name)] = hessian_diagonal(gradient, inputs[name])
        results = {name: known[name] for name in self.request.results}
        corrections = {}
        if _GUESS in known:
            factor = apply("per", known[_GUESS].node, known[_DENOMINATOR].node)
            corrections = {name: factor for name in results if name.startswith(("$grad", "$hess"))}
        return replace(program, results=results, corrections=corrections)


def _sizes_in_names(signature: Signature, variant: Variant) -> set[str]:
    """The variant names its choices by their sizes, so an option among those cannot be a constant."""
    named = variant.layout.sorted_dims + variant.layout.counted_dims
    dims = signature.sorted_if_long + signature.ranked
    formulas = [dim.size for dim in dims if dim.text in named]
    runs = (run for section in signature.sections for run in section.runs if run)
    formulas += [part for run in runs for part in (run.start, *run.sizes, *run.steps)]
    for entries in signature.entries:
        formulas += [entries.picks, entries.cells] * (entries.name in variant.layout.entries)
    for each in signature.sized_products:
        if each.name in variant.products:
            formulas += [*each.sizes, each.copies, each.trailing, each.among, each.fits]
            formulas += each.rivals
    return set().union(*map(names_in, formulas))


def _checks(found: list[tuple[tuple[Index, ...], Faults]]) -> dict[Fault, Result]:
    """One witness for each fault, over the indices that it depends on."""
    parts = [
        anywhere(set(indices) - witness.free, {fault: witness})
        for indices, faults in found
        for fault, witness in faults.items()
    ]
    return {fault: Result(in_order(w.free), w) for fault, w in merge(*parts).items()}
