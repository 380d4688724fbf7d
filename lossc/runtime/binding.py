"""Checks a call's arrays against the signature, and names the variant that would run it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.arrays import ITEM_BYTES, View
from lossc.runtime.formula import names_in
from lossc.runtime.gathers import (
    has_sparse_cells,
    picked_elements,
    with_picking_lanes,
    with_sparse_reads,
)
from lossc.runtime.grids import is_worth_flattening
from lossc.runtime.layout import choose_layout, counted_dims, reaches, sorted_dims
from lossc.runtime.sections import fill_their_inputs, place_sections, section_names
from lossc.runtime.shapes import Sizes
from lossc.runtime.signature import Dim, Signature
from lossc.runtime.strides import Placed, merge_alike
from lossc.runtime.variant import Layout, Request, Shard, Variant


def arithmetic_type(dtypes: Mapping[str, str]) -> str:
    is_wide = any(dtype == "float64" and not name.startswith("$") for name, dtype in dtypes.items())
    return "float64" if is_wide else "float32"


class Binding:
    has_out = False

    def __init__(
        self,
        signature: Signature,
        request: Request,
        views: Mapping[str, View],
        options: Mapping[str, Any],
    ) -> None:
        self.signature, self.request, self.views = signature, request, views
        check_types(signature, views)
        inputs = {name: view.shape for name, view in views.items() if not name.startswith("$")}
        self.sizes = Sizes(signature, inputs, options)
        for parameter in signature.tensors:
            self.shape(parameter.name)
        self.values = self.sizes.values | self._reduction_options()
        self.shard: Shard | None = options.get(names.SHARD)
        if self.shard and self.shard.dim not in self.sizes.names:
            listed = ", ".join(self.sizes.names)
            raise InputError(f"'shard' names {self.shard.dim!r}, but the dimensions are {listed}")
        if self.shard:
            self.values[names.LOCAL_SIZE] = self.values[self.shard.dim]
        self.device = next(iter(views.values())).device
        self.placed = {name: self.place(name, view) for name, view in views.items()}
        # The input that the schedule is chosen for.
        self.lead = _lead(signature, {name: self.placed[name] for name in inputs}, self.values)

    def dims(self, name: str) -> tuple[Dim, ...]:
        return self.sizes.dims(name, self.request.reduction)

    def shape(self, name: str) -> tuple[int, ...]:
        dims = self.dims(name)
        for dim in dims:
            if unknown := names_in(dim.size) - self.sizes.values.keys():
                raise InputError(
                    f"no argument shows the size {unknown.pop()}: pass one that has it"
                )
        return known(self.sizes.shape(dims))

    def place(self, name: str, view: View) -> Placed:
        """The array, broadcast to its declared shape."""
        dims, shape = self.dims(name), self.shape(name)
        of = names.subject(name)
        own = self.views[of].shape if of in self.views else shape
        if name.startswith("$") and view.shape not in (own, shape, ()):
            raise InputError(f"'cotangent' must have the result's shape {own}, not {view.shape}")
        steps = [
            0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)
        ]
        strides = (0,) * (len(shape) - len(steps)) + tuple(steps)
        return Placed(View(view.dtype, shape, strides, view.device), dims, self.sizes.axes(dims))

    def _is_broadcast(self, name: str) -> bool:
        return name in self.views and self.views[name].shape != self.placed[name].view.shape

    def variant(self) -> Variant:
        request = self.request
        dtypes = {name: view.dtype for name, view in self.views.items()}
        real = arithmetic_type(dtypes)
        wrt = [name for pullback in request.pullbacks for name in pullback.wrt]
        for name in wrt:
            if self._is_broadcast(name) and names.hessian_name(name) in request.results:
                raise InputError(f"the Hessian needs '{name}' at its full shape {self.shape(name)}")
            if self._is_broadcast(name):  # its gradient is summed first, and rounded after
                dtypes[name] = real
        baked = [(p.name, self.values[p.name]) for p in self.signature.options]
        reduction = "sum" if request.reduction == "batchmean" else request.reduction
        layout = self._layout(self.signature, self.placed, self.lead, wrt)
        return Variant(
            Request(reduction, request.results, request.pullbacks),
            "c" if self.device is None else "cuda",
            real,
            tuple(sorted(dtypes.items())),
            tuple((n, value) for n, value in baked if value in self.signature.by_name[n].baked),
            self._of_a_share(layout, self.shard.dim) if self.shard else layout,
            shard=self.shard.dim if self.shard else "",
        )

    def unpacked(self, variant: Variant, out: Mapping[str, View]) -> Variant:
        """The variant that reads sections or a flat grid, where these arrays allow that."""
        unpacked = self.signature.unpacked
        if not (unpacked and fill_their_inputs(unpacked, self.placed, self.values)):
            return variant
        wrt = section_names(unpacked, (n for each in self.request.pullbacks for n in each.wrt))
        if unpacked.grid:
            fitting = {n: view for n, view in out.items() if view.shape == self.shape(n)}
            every = self.placed | {name: self.place(name, view) for name, view in fitting.items()}
            if not is_worth_flattening(unpacked.grid, every, self.lead, wrt):
                return variant
        placed = place_sections(unpacked, self.placed, self.values)
        lead = _lead(unpacked, {n: placed[n] for n in placed if n in unpacked.by_name}, self.values)
        return replace(variant, layout=self._layout(unpacked, placed, lead, [*wrt]), unpacks=True)

    def _layout(
        self, signature: Signature, placed: Mapping[str, Placed], lead: str, wrt: list[str]
    ) -> Layout:
        merged = {} if self.shard else merge_alike(signature, placed.values())
        sized = signature, self.values, placed[lead].view
        sorts = sorted_dims(*sized)
        layout = choose_layout(signature, lead, placed[lead], merged, wrt, sorts)
        layout = with_sparse_reads(layout, signature, wrt, self.values, placed)
        if self.device is None:
            layout = with_picking_lanes(layout, signature, self.values)
        return replace(
            layout,
            has_sparse_cells=self.device is None and has_sparse_cells(signature, self.values),
            reaches=reaches(signature, self.values),
            counted_dims=counted_dims(*sized),
            sorted_dims=sorts,
        )

    def _of_a_share(self, layout: Layout, split: str) -> Layout:
        """A share is not the whole size, and an entry's operands must be at hand."""
        entries = tuple(
            each.name
            for each in self.signature.entries
            if each.name in layout.entries
            if split in names_in(each.picks) or split not in names_in(each.cells)
        )
        return replace(layout, sizes=(), slotted=(), patched=(), binned=(), entries=entries)

    def _reduction_options(self) -> dict[str, Any]:
        reduction = self.request.reduction
        batch = known(self.sizes.shape(self.signature.value.dims))[:1]
        divisor = batch[0] if batch and reduction == "batchmean" else 1
        return {names.DIVISOR: divisor, names.IS_MEAN: reduction == "mean"}


def _lead(signature: Signature, inputs: Mapping[str, Placed], values: Mapping[str, Any]) -> str:
    """The largest input, or if that holds labels, one of whose rows they pick more."""
    largest = max(inputs, key=lambda name: _weight(inputs[name]))
    if signature.by_name[largest].kind != "int":
        return largest
    picked = {name: picked_elements(signature, name, inputs[name], values) for name in inputs}
    most = max(picked, key=picked.__getitem__)
    return most if picked[most] > _weight(inputs[largest])[0] else largest


def _weight(array: Placed) -> tuple[int, bool]:
    pairs = zip(array.view.shape, array.view.strides, strict=True)
    return math.prod(max(size, 1) for size, step in pairs if step), len(array.dims) > 1


def known(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return cast("tuple[int, ...]", shape)


def check_types(signature: Signature, views: Mapping[str, View]) -> None:
    first, device = next((name, view.device) for name, view in views.items())
    for name, view in views.items():
        shown = "cotangent" if name.startswith("$seed") else "out" if name.startswith("$") else name
        if view.dtype not in ITEM_BYTES:
            raise InputError(
                f"'{shown}' must hold booleans, integers or floats of 16 to 64 bits, not {view.dtype}"
            )
        kind = signature.by_name[name].kind if name in signature.by_name else "float"
        if kind in ("int", "bool") and "float" in view.dtype:
            raise InputError(f"'{name}' is declared {kind}, but the array is {view.dtype}")
        if view.device != device:
            places = [
                "the CPU" if d is None else f"the CUDA device {d}" for d in (view.device, device)
            ]
            raise InputError(f"'{shown}' is on {places[0]}, but '{first}' is on {places[1]}")
