"""Everything about a call that follows from its shapes, strides, types and options.

It is worked out once and kept, so that calling again costs little more than the kernel.
"""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.arrays import (
    ITEM_BYTES,
    Evaluator,
    Library,
    View,
    dense_view,
    memory_order,
)
from lossc.runtime.binding import Binding, check_types, known
from lossc.runtime.choice import MOST_BYTES_UNASKED, choose, stored_bytes
from lossc.runtime.faults import first_fault
from lossc.runtime.kernel import Bound, Provider
from lossc.runtime.overlap import StillNeededError, check_out
from lossc.runtime.sections import place_sections
from lossc.runtime.shares import agreed_variant, holds_for_all, partial_gradients
from lossc.runtime.signature import Signature
from lossc.runtime.sized import large_products
from lossc.runtime.strides import Placed, find_pieces, merge_alike
from lossc.runtime.unrolled import Source, listed
from lossc.runtime.variant import Request, Variant

if TYPE_CHECKING:
    from lossc.runtime.cuda import BoundCuda


class Call(Binding):
    def __init__(
        self,
        signature: Signature,
        provider: Provider,
        library: Library,
        request: Request,
        views: Mapping[str, View],
        options: Mapping[str, Any],
        out: Mapping[str, View],
        is_second_try: bool = False,
        reads_early: bool = False,
        agreed: Variant | None = None,
        may_unpack: bool = True,
    ) -> None:
        super().__init__(signature, request, views, options)
        check_types(signature, {**views, **out})
        wanted, self.has_out = self.variant(), bool(out)
        if reads_early:
            layout = replace(wanted.layout, patched=(), sorted_dims=())
            wanted = replace(wanted, layout=layout, reads_early=True)
        self._again = functools.partial(
            Call, signature, provider, library, request, views, options, out
        )
        self._is_second_try, self._reads_early = is_second_try, reads_early
        self._agreed: dict[Variant, Call] = {}
        takes_pairings = library.has_values and len(request.pullbacks) < 2
        large = large_products(self, takes_pairings) if library.has_matmul else []
        sized = tuple(each.name for each in large if not (is_second_try and each.replaces_loops))
        if may_unpack and not (large or reads_early or self.shard):
            wanted = self.unpacked(wanted, out)
        self.built = built = (
            provider.built(agreed, self.device)
            if agreed
            else choose(self, provider, wanted, library.has_matmul, sized, is_second_try)
        )
        # Zero does not win in the library's products, and a call's size must not change its result.
        taken = (each for each in signature.sized_products if each.name in built.variant.products)
        ways = [each.replaces_loops for each in taken]
        if stages := built.stages:  # under jax.vmap, loops would run on ordinary inputs too
            ways.append(stages.has_second_try if library.has_values else stages.replaces_loops)
        self._checks_results = self.device is None and any(ways)
        self._adapt_inputs()
        self._place_results(wanted, out)
        self.pipeline = None
        if built.stages:
            from lossc.runtime.pipeline import Pipeline

            self.pipeline = Pipeline(self, built)
            self._warn_of_wide_gradients()
        else:
            self._bind()

    def _bind(self) -> None:
        signature, placed = self.signature, self.placed
        arrays = [placed[self.lead], *placed.values()]
        self.pieces = {
            group: find_pieces(group, known(shape), arrays, group in signature.ordered_groups)
            for group, shape in self.sizes.groups.items()
        }
        if self.built.variant.unpacks and signature.unpacked:
            signature = signature.unpacked
            placed = place_sections(signature, placed, self.values)
            self.placed = placed | self.placed
        values = self.values | merge_alike(signature, placed.values())
        kernel, arrays_as_read = self.built.kernels[0], self.placed | placed
        self.bound = Bound(kernel, values, arrays_as_read, self.pieces, self.device)
        self.bound.results = {name: self.results[name] for name in kernel.plan.results}

    @functools.cached_property
    def _in_loops(self) -> Call | None:
        """A step that has diverged should give its NaN, and not run out of memory."""
        try:
            call = self._again(True, self._reads_early)
        except InputError:  # loops cannot keep the budget
            return None
        size = 0 if call.pipeline and not call.shard else stored_bytes(call, call.built)
        is_affordable = size <= min(call.values.get(names.BUDGET, size), MOST_BYTES_UNASKED)
        return call if is_affordable else None

    @functools.cached_property
    def _early(self) -> Call:
        """The next to try, where `out` is an input that this one still needs."""
        if self.built.variant.unpacks:
            return self._again(self._is_second_try, may_unpack=False)
        return self._again(self._is_second_try, True)

    def _taking(self, agreed: Variant) -> Call:
        if agreed not in self._agreed:
            self._agreed[agreed] = self._again(self._is_second_try, self._reads_early, agreed)
        return self._agreed[agreed]

    def _warn_of_wide_gradients(self) -> None:
        for name in self.finishing if names.BUDGET in self.values else ():
            whole, own = self.results[name], self.finishing[name]
            size = math.prod(whole.shape) * ITEM_BYTES[whole.dtype]
            if whole.shape != own.shape and size > self.values[names.BUDGET]:
                warnings.warn(
                    f"'memory_budget' cannot be kept: the gradient of '{names.subject(name)}' is "
                    f"computed at its declared shape {whole.shape}. Declare it as it is given",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _adapt_inputs(self) -> None:
        """A package's kernel may take other types than the call has, and inputs that it left out."""
        self.conversions: dict[str, View] = {}
        self.constants: dict[str, Any] = {}
        for name, dtype in self.built.variant.dtypes:
            if name not in self.views:
                is_seed = name.startswith("$")
                value = 1 if is_seed else self.signature.by_name[name].default
                self.constants[name] = np.array(value, dtype)
                self.placed[name] = self.place(name, View(dtype, (), (), self.device))
            elif dtype != (view := self.views[name]).dtype:
                packed = dense_view(dtype, view.shape, memory_order(view), self.device)
                self.conversions[name], self.placed[name] = packed, self.place(name, packed)
        self._adopted: dict[str, Any] | None = None

    def _place_results(self, wanted: Variant, out: Mapping[str, View]) -> None:
        self.results: dict[str, View] = {}  # as they are computed
        self.finishing: dict[str, View] = {}  # as the caller gets them, where that differs
        dtypes = {name: view.dtype for name, view in self.views.items()}
        built = self.built
        for name in built.variant.request.results:
            dtype = (built.stages.dtypes if built.stages else built.kernels[0].plan.results)[name]
            of, shape, dims = names.subject(name), self.shape(name), self.dims(name)
            like = self.placed.get(of, self.placed[self.lead])
            order = memory_order(like.view) if like.dims == dims else range(len(shape))
            view = final = dense_view(dtype, shape, order, self.device)
            if name.startswith(("$grad", "$hessian")) and name in self.request.results:
                source = self.views.get(name.partition(":")[2], view)
                dtypes[name] = names.result_dtype(name, "float", dtypes, wanted.real)
                may_be_partial = self.shard and 1 in shape
                if (dtypes[name], source.shape) != (dtype, shape) or may_be_partial:
                    final = self.finishing[name] = View(dtypes[name], source.shape, ())
            if name in out and out[name][:2] != final[:2]:
                raise InputError(
                    f"'out' must be {final.dtype} with the shape {final.shape}, "
                    f"but it is {out[name].dtype} with the shape {out[name].shape}"
                )
            self.results[name] = out[name] if name in out and final is view else view
            self.placed[name] = Placed(self.results[name], dims, self.sizes.axes(dims))

    def _operands(self, library: Library, arrays: dict[str, Any]) -> dict[str, Any]:
        """The inputs as the kernel takes them."""
        like = arrays[self.lead]
        if self._adopted is None:
            self._adopted = {name: library.adopt(x, like) for name, x in self.constants.items()}
        copies = {n: library.repack(arrays[n], view) for n, view in self.conversions.items()}
        return arrays | self._adopted | copies

    @property
    def can_repeat(self) -> bool:
        return self.device is not None and not (self.pipeline or self.finishing)

    def repeat(
        self, library: Library, arrays: dict[str, Any], out: dict[str, Any], is_wanted: Any
    ) -> None:
        """Fills earlier results again, if the device finds the boolean array `is_wanted` true."""
        bound = copy.copy(self.bound)
        launch = cast("BoundCuda", bound.launch)
        bound.launch = functools.partial(launch, is_wanted=library.address(is_wanted))
        library.execute(bound, self._operands(library, arrays), out, arrays[self.lead])

    def run(
        self, library: Library, arrays: dict[str, Any], out: dict[str, Any], rounds: bool = True
    ) -> list[Any]:
        """Unless it `rounds`, a gradient that was summed in a wider type may come in that type."""
        own = self.built.variant
        agreed = agreed_variant(self, own, arrays[self.lead]) if self.shard else own
        return (self if agreed is own else self._taking(agreed))._run(library, arrays, out, rounds)

    def _run(
        self, library: Library, arrays: dict[str, Any], out: dict[str, Any], rounds: bool
    ) -> list[Any]:
        direct = out
        if out:  # a staged call fills `out` last of all, so it may be any input
            try:
                check_out(library, arrays, out, None if self.pipeline else self.bound.plan)
            except StillNeededError:
                if self._reads_early:
                    raise
                return self._early.run(library, arrays, out, rounds)
            direct = {name: x for name, x in out.items() if name not in self.finishing}
        given = arrays
        if self.constants or self.conversions:
            arrays = self._operands(library, arrays)
        if self.pipeline:
            results = self.pipeline.execute(library, arrays, self.results, direct, rounds)
            if self._checks_results:
                keep = functools.partial(self._finish, library, arrays, results, out)
                for_all = functools.partial(holds_for_all, self, like=arrays[self.lead])

                def try_again() -> list[Any]:
                    loops = self._in_loops
                    is_possible = for_all(loops is not None)
                    return (
                        loops.run(library, given, out, rounds) if loops and is_possible else keep()
                    )

                return library.if_finite(results.values(), keep, try_again, for_all)
        else:
            results, witnesses = library.execute(self.bound, arrays, direct, arrays[self.lead])
            if witnesses:
                self._raise_fault(library, witnesses, arrays)
        return self._finish(library, arrays, results, out)

    def _finish(
        self, library: Library, arrays: dict[str, Any], results: dict[str, Any], out: dict[str, Any]
    ) -> list[Any]:
        if self.pipeline:
            results = dict(results)  # JAX traces both ways from the same ones
            for name, array in out.items():  # last of all, since a result may be a view of one
                if name not in self.finishing:
                    results[name] = library.algebra().assign(array, ..., results[name])
        partial = partial_gradients(self, arrays[self.lead])
        for name, view in self.finishing.items():
            total = library.sum_to(results[name], view.shape)
            if self.shard and name in partial:
                total = self.shard.merge(library.convert(total, self.built.variant.real), "sum")
            results[name] = library.convert(total, view.dtype)
            if name in out:
                out[name][...], results[name] = results[name], out[name]
        return [results[name] for name in self.request.results]

    def evaluator(
        self, library: Library, inputs: tuple[str, ...], rounds: bool = True
    ) -> Evaluator:
        """`run` for arrays in this order. A small call would spend its time on finding them by name."""
        if self.pipeline or self.constants or self.conversions or self.finishing:
            return lambda arrays: self.run(
                library, dict(zip(inputs, arrays, strict=True)), {}, rounds
            )
        source, bound, every = Source(), self.bound, (*inputs, *self.bound.results)
        local = {name: f"array{place}" for place, name in enumerate(every)}
        like = local[self.lead]

        def fail(witnesses: list[int], *arrays: Any) -> None:
            self._raise_fault(library, witnesses, dict(zip(every, arrays, strict=True)))

        addresses = library.spell_addresses(source, [local[n] for n in bound.plan.arguments])
        return source.function(
            "arrays",
            f"{listed(map(local.get, inputs))} = arrays",
            *(
                f"{local[name]} = {source.name(library.allocator(view))}({like})"
                for name, view in bound.results.items()
            ),
            f"if found := {source.name(bound.launch)}({addresses}, {source.name(library)}, {like}):",
            f"    {source.name(fail)}(found, *{listed(local.values())})",
            f"return {listed(map(local.get, self.request.results))}",
        )

    def _raise_fault(self, library: Library, witnesses: list[int], arrays: dict[str, Any]) -> None:
        plan = self.bound.plan
        if fault := first_fault(plan, witnesses, self, self.values, self.pieces, library, arrays):
            raise fault
