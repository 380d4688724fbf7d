"""Runs calls through the float64 interpreter instead of a kernel, and takes finite differences."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossc import compiler
from lossc.errors import InputError
from lossc.ir.interpreter import Array, Interpreter
from lossc.ir.nodes import Apply, Node, postorder
from lossc.ir.program import Program
from lossc.ir.special import INT_MAX
from lossc.runtime.arrays import NUMPY, Evaluator
from lossc.runtime.binding import Binding
from lossc.runtime.function import Loss
from lossc.runtime.signature import Spec
from lossc.runtime.variant import VALUE, Request


class Reference(Loss):
    """The same callable as a compiled loss, for NumPy arrays. Every float result is a float64."""

    @classmethod
    def of(cls, loss: Loss) -> Reference:
        reference = cls(loss.signature, loss.provider)
        assert isinstance(reference, Reference)
        return reference

    def prepare(self, library: Any, request: Request, *arguments: Any) -> Any:
        arrays, options, _ = arguments
        self.last = Interpretation(self.provider.spec, self, request, arrays, options)
        return self.last


class Interpretation:
    def __init__(
        self,
        spec: Spec,
        loss: Loss,
        request: Request,
        arrays: Mapping[str, Array],
        options: Mapping[str, Any],
    ) -> None:
        views = {name: NUMPY.view(array) for name, array in arrays.items()}
        self.binding = Binding(loss.signature, request, views, options)
        variant = dataclasses.replace(self.binding.variant(), real="float64")
        self.stages = compiler.assemble(spec, loss.signature, variant).stages
        self.arrays = dict(arrays)

    def _arguments(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        arguments = dict(self.binding.values)
        for name, array in arrays.items():
            placed = self.binding.placed[name]
            full = np.broadcast_to(array, placed.view.shape)
            sizes = [math.prod(full.shape[axis] for axis in axes) for axes in placed.axes]
            arguments[name] = full.transpose([a for axes in placed.axes for a in axes]).reshape(
                sizes
            )
        return arguments

    def _result(self, interpreter: Interpreter, program: Program, name: str) -> Array:
        result = interpreter.result(program.results[name])
        if name in program.corrections:
            factor = interpreter.value(program.corrections[name])
            result = result * factor if factor else np.zeros_like(result)
        shape = self.binding.shape(name)
        order = [a for axes in self.binding.sizes.axes(self.binding.dims(name)) for a in axes]
        return result.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def run(self, library: Any, arrays: Mapping[str, Array], out: Any) -> list[Array]:
        program, interpreter = self.stages["differentiated"], Interpreter(self._arguments(arrays))
        for fault, check in program.checks.items():
            if (interpreter.result(check) != INT_MAX).any():
                raise InputError(fault.message)
        results = []
        for name in self.binding.request.results:
            result, source = self._result(interpreter, program, name), name.partition(":")[2]
            is_gradient = name.startswith("$grad") and source in arrays
            results.append(NUMPY.sum_to(result, arrays[source].shape) if is_gradient else result)
        return results

    def evaluator(self, library: Any, inputs: tuple[str, ...]) -> Evaluator:
        return lambda arrays: self.run(library, dict(zip(inputs, arrays, strict=True)), {})

    def finite_differences(self, name: str, most: int = 64) -> tuple[Array, Array]:
        """The gradient of the value as it was written, and how far off each element may be.

        It is NaN where there is no estimate: at a kink, at an input or a value that is not finite,
        and beyond `most` elements. What is inside a `stop_gradient` stays as it is.
        """
        program, base = self.stages["checked"], self.arrays[name].astype(np.float64)
        origin = Interpreter(self._arguments(self.arrays))
        stopped = [
            n for n in postorder(program.roots) if isinstance(n, Apply) and n.op == "stop_gradient"
        ]
        fixed: dict[Node, Array] = {node: origin.value(node) for node in stopped}
        seed = self.arrays.get(f"$seed1:{VALUE}", np.ones(()))

        def total(position: int, step: float) -> float:
            moved = base.copy()
            moved.flat[position] += step
            interpreter = Interpreter(self._arguments(self.arrays | {name: moved}), fixed)
            return float((self._result(interpreter, program, VALUE) * seed).sum())

        estimate, error = np.full(base.shape, np.nan), np.zeros(base.shape)
        with np.errstate(all="ignore"):
            for position in np.linspace(0, base.size - 1, min(most, base.size), dtype=int):
                h = 1e-6 * max(1.0, min(abs(base.flat[position]), 1e3))
                values = np.array([total(position, k * h) for k in (-2, -1, 0, 1, 2)])
                slopes = np.diff(values) / h
                noise = 1e-14 * np.abs(values).max() / h + 1e-9
                is_smooth = np.ptp(slopes) <= 1e-3 * np.abs(slopes).max() + 1e-4 + noise
                if np.isfinite([base.flat[position], *values]).all() and is_smooth:
                    estimate.flat[position] = slopes[1:3].mean()
                    error.flat[position] = np.ptp(slopes) + noise
        return estimate, error
