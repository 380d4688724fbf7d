"""Everything about a call that follows from its shapes, strides, types and options.

It is worked out once and kept, so that calling again costs little more than the kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.arrays import Library, View, dense_view, memory_order
from lossc.runtime.binding import Binding, check_types, known
from lossc.runtime.formula import evaluate, extent
from lossc.runtime.kernel import Provider
from lossc.runtime.layout import Placed, find_pieces
from lossc.runtime.overlap import check_out
from lossc.runtime.plan import MAX_PIECES, FaultReport, Word
from lossc.runtime.signature import Signature
from lossc.runtime.variant import Request, Variant

_NO_FAULT = 2**63 - 1


class Call(Binding):
    def __init__(
        self,
        signature: Signature,
        provider: Provider,
        request: Request,
        views: Mapping[str, View],
        options: Mapping[str, Any],
        out: Mapping[str, View],
    ) -> None:
        super().__init__(signature, request, views, options)
        check_types(signature, {**views, **out})
        wanted = self.variant()
        self.kernel = provider.kernel(wanted, self.device)
        if out and self.device is None and not self.kernel.plan.checks_first:
            self.kernel = provider.kernel(wanted.checking_first(), self.device)
        self.plan = self.kernel.plan
        self._adapt_inputs()
        self._place_results(wanted, out)
        arrays = [self.placed[self.lead], *self.placed.values()]
        self.pieces = {
            group: find_pieces(group, known(shape), arrays, group in signature.ordered_groups)
            for group, shape in self.sizes.groups.items()
        }
        self.words = b"".join(map(self._pack, self.plan.words))
        self.launch = self.kernel.bind(self.words, self.values, self.device)

    def _adapt_inputs(self) -> None:
        """A package's kernel may take other types than the call has, and inputs that it left out."""
        self.conversions: dict[str, View] = {}
        self.constants: dict[str, Any] = {}
        for name, dtype in self.kernel.variant.dtypes:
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
        self.results: dict[str, View] = {}  # as the kernel writes them
        self.finishing: dict[str, View] = {}  # as the caller gets them, where that differs
        dtypes = {name: view.dtype for name, view in self.views.items()}
        for name, dtype in self.plan.results.items():
            of, shape = names.subject(name), self.shape(name)
            dims = self.dims(name)
            like = self.placed.get(of, self.placed[self.lead])
            order = memory_order(like.view) if like.dims == dims else range(len(shape))
            view = final = dense_view(dtype, shape, order, self.device)
            if name.startswith(("$grad", "$hessian")) and name in self.request.results:
                source = self.views.get(name.partition(":")[2], view)
                dtypes[name] = names.result_dtype(name, "float", dtypes, wanted.real)
                if (dtypes[name], source.shape) != (dtype, shape):
                    final = self.finishing[name] = View(dtypes[name], source.shape, ())
            if name in out and out[name][:2] != final[:2]:
                raise InputError(
                    f"'out' must be {final.dtype} with the shape {final.shape}, "
                    f"but it is {out[name].dtype} with the shape {out[name].shape}"
                )
            self.results[name] = out[name] if name in out and final is view else view
            self.placed[name] = Placed(self.results[name], dims, self.sizes.axes(dims))

    def _pack(self, word: Word) -> bytes:
        if word.kind == "float":
            return struct.pack("d", self.values[word.formula])
        if word.kind in ("int", "extent"):
            numbers = [(extent if word.kind == "extent" else evaluate)(word.formula, self.values)]
        elif word.kind == "stride":
            numbers = self.placed[word.name].strides_of(word.dim)
        elif word.kind == "pieces":
            sizes = [size for size, _ in self.pieces[word.name].runs] or [1]
            numbers = [len(sizes), *sizes, *[0] * (MAX_PIECES - len(sizes))]
        else:
            array = self.placed[word.name]
            runs = self.pieces[array.dims[word.dim].text].runs
            numbers = [array.strides_of(word.dim)[dim] for _, dim in runs]
            numbers += [0] * (MAX_PIECES - len(numbers))
        return struct.pack(f"{len(numbers)}q", *numbers)

    def _operands(self, library: Library, arrays: dict[str, Any]) -> dict[str, Any]:
        """The inputs as the kernel takes them."""
        like = arrays[self.lead]
        if self._adopted is None:
            self._adopted = {name: library.adopt(x, like) for name, x in self.constants.items()}
        copies = {n: library.repack(arrays[n], view) for n, view in self.conversions.items()}
        return arrays | self._adopted | copies

    def run(self, library: Library, arrays: dict[str, Any], out: dict[str, Any]) -> list[Any]:
        if out:
            check_out(library, arrays, out, self.plan)
        if self.constants or self.conversions:
            arrays = self._operands(library, arrays)
        direct = {name: x for name, x in out.items() if name not in self.finishing} if out else out
        results = library.execute(self, arrays, direct)
        for name, view in self.finishing.items():
            results[name] = library.convert(library.sum_to(results[name], view.shape), view.dtype)
            if name in out:
                out[name][...], results[name] = results[name], out[name]
        return [results[name] for name in self.request.results]

    def raise_fault(self, library: Library, arrays: dict[str, Any], witnesses: list[int]) -> None:
        for report, witness in zip(self.plan.faults, witnesses, strict=False):
            if witness != _NO_FAULT:
                raise self._fault(library, arrays, report, witness)

    def _fault(
        self, library: Library, arrays: dict[str, Any], report: FaultReport, witness: int
    ) -> InputError:
        message = report.message
        if report.size is not None:
            size = extent(report.size, self.values)
            message += (
                f"; the valid range is [0, {size}), 0 to {size - 1}" if size else ", which is empty"
            )
        if report.culprit is None:
            return InputError(
                message + (f", and it is {witness}" if report.size is not None else "")
            )
        position = self._position(report.culprit, witness)
        value = library.element(arrays[report.culprit], position)
        where = f"[{', '.join(map(str, position))}]" if position else ""
        return InputError(f"{report.culprit}{where} is {value}: {message}")

    def _position(self, name: str, flat: int) -> tuple[int, ...]:
        """Where the kernel's flat position is in the caller's array."""
        array = self.placed[name]
        walk = [
            axes[place]
            for dim, axes in zip(array.dims, array.axes, strict=True)
            for place in (self.pieces[dim.text].order if dim.is_group else [0])
        ]
        position = [0] * len(walk)
        for axis in reversed(walk):
            flat, position[axis] = divmod(flat, max(array.view.shape[axis], 1))
        own = self.views[name].shape if name in self.views else ()
        return tuple(
            i % max(n, 1) for i, n in zip(position[len(walk) - len(own) :], own, strict=True)
        )
