"""Runs a spec's `example` blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lossc import compiler
from lossc.errors import InputError, suggest
from lossc.grammar import syntax as s
from lossc.ir.nodes import Const
from lossc.jit import Jit
from lossc.passes.blocks import Checker
from lossc.passes.expressions import Frame
from lossc.passes.modules import Module
from lossc.runtime.function import Loss
from lossc.runtime.signature import Spec
from lossc.tools.reference import Reference

RTOL, ATOL = 1e-5, 1e-7


class ExampleError(AssertionError):
    """An example did not give what it states."""


@dataclass(frozen=True)
class Example:
    title: str
    at: s.Position
    loss: Loss
    arguments: dict[str, Any]
    expected: dict[tuple[str, str], Any]  # by ("value", ""), ("grad", name), ("output", name)
    error: str | None

    def run(self) -> None:
        """In both arithmetic types, against the stated numbers and two independent checks."""
        if self.error is not None and self.expected:
            raise self._failure("it states an error, and results that could then not be checked")
        for dtype in ("float64", "float32"):
            arguments = self.typed(dtype)
            try:
                found = self.results(self.loss, arguments)
            except InputError as error:
                if self.error is None or self.error not in str(error):
                    raise self._failure(f"the call raised: {error}") from None
                continue
            if self.error is not None:
                raise self._failure(f"expected an error with {self.error!r}, but there was none")
            # The stated numbers are for the inputs as written, which float32 may have to round.
            is_exact = dtype == "float64"
            for key, wanted in self.expected.items() if is_exact else ():
                self._compare(key, found[key], wanted, "the example states")
            reference = Reference.of(self.loss)
            for key, wanted in self.results(reference, arguments).items():
                finite = np.abs(np.where(np.isfinite(wanted), wanted, 0.0))
                if is_exact or finite.max(initial=0) < 1e38:
                    slack = 0 if is_exact else RTOL * max(finite.max(initial=0), 1)
                    self._compare(
                        key, found[key], wanted, f"in {dtype} the interpreter gives", slack
                    )
                if key[0] == "grad" and is_exact:
                    estimate, doubt = reference.last.finite_differences(key[1])
                    estimate = np.where(np.isnan(estimate), found[key], estimate)
                    self._compare(key, found[key], estimate, "finite differences give", doubt)

    def typed(self, dtype: str) -> dict[str, Any]:
        arguments = dict(self.arguments)
        for parameter in self.loss.signature.tensors:
            try:
                array = np.asarray(arguments[parameter.name])
            except (KeyError, ValueError):  # the call says what is wrong
                continue
            if array.dtype.kind in "biuf" and (
                parameter.kind == "float" or array.dtype.kind == "f"
            ):
                with np.errstate(over="ignore"):
                    is_label = array.size == 0 and parameter.kind in ("int", "bool")
                    arguments[parameter.name] = array.astype("int64" if is_label else dtype)
        return arguments

    def results(self, loss: Loss, arguments: dict[str, Any]) -> dict[tuple[str, str], Any]:
        outputs = tuple(name for subject, name in self.expected if subject == "output")
        wrt = tuple(name for subject, name in self.expected if subject == "grad")
        floats = [
            p.name for p in loss.signature.tensors if p.kind == "float" and p.name in arguments
        ]
        wrt = wrt or tuple(floats[:1] if loss.signature.value.kind == "float" else ())
        if wrt:
            value, gradients, extra = loss.value_and_grad(**arguments, wrt=wrt, outputs=outputs)
        else:
            (value, extra), gradients = loss(**arguments, outputs=outputs), ()
        found = {("value", ""): value} | {("output", name): x for name, x in extra.items()}
        return found | {("grad", name): x for name, x in zip(wrt, gradients, strict=True)}

    def _compare(
        self, key: tuple[str, str], found: Any, wanted: Any, source: str, slack: Any = 0
    ) -> None:
        is_same_shape = np.shape(found) == np.shape(wanted)
        if not (is_same_shape and np.allclose(found, wanted, RTOL, ATOL + slack, equal_nan=True)):
            shown = [
                np.array2string(np.asarray(x), precision=9, separator=", ") for x in (found, wanted)
            ]
            raise self._failure(f"{' '.join(key).strip()} is {shown[0]}, but {source} {shown[1]}")

    def _failure(self, message: str) -> ExampleError:
        return ExampleError(f'{self.at.source.file}:{self.at.line}: "{self.title}": {message}')


def examples(spec: Spec) -> list[Example]:
    module = compiler.module_of(spec)
    losses = {sig.name: Loss(sig, Jit(spec, sig)) for sig in spec.signatures}
    return [_example(block, module, losses) for block in module.examples]


def _example(block: s.Example, module: Module, losses: dict[str, Loss]) -> Example:
    name = block.function.name
    if name not in losses:
        hint = suggest(name, losses, "an example calls a loss or an op of its own file")
        raise block.function.at.error(f"the file defines no loss or op '{name}'", hint)
    signature = losses[name].signature
    arguments: dict[str, Any] = {}
    for place, (keyword, datum) in enumerate(block.arguments):
        parameter = (
            keyword.name
            if keyword
            else [*signature.by_name, ""][min(place, len(signature.by_name))]
        )
        if not parameter or parameter in arguments or parameter in ("wrt", "outputs", "out"):
            raise (keyword or block.function).at.error(
                f"argument {place + 1} is one too many", f"the signature is: {signature}"
            )
        arguments[parameter] = _datum(datum, module)
    expected: dict[tuple[str, str], Any] = {}
    known = {"value": [""], "error": [""], "grad": signature.by_name, "output": signature.outputs}
    for line in block.expectations:
        key, value = (
            (line.subject.name, line.name.name if line.name else ""),
            _datum(line.value, module),
        )
        if key[1] not in known.get(key[0], ()) or key in expected:
            raise line.subject.at.error(
                f"an example cannot state '{' '.join(key).strip()}' here",
                "state each once: value, grad INPUT, output NAME, or error",
            )
        try:
            expected[key] = "" + value if key[0] == "error" else np.array(value, np.float64)
        except (TypeError, ValueError):
            raise line.subject.at.error(
                "this is not a value of the right form",
                "an error is a string; the rest are numbers, or lists of equal length",
            ) from None
    error = expected.pop(("error", ""), None)
    return Example(block.title, block.at, losses[name], arguments, expected, error)


def _datum(datum: s.Datum, module: Module) -> Any:
    if isinstance(datum, list):
        return [_datum(item, module) for item in datum]
    if isinstance(datum, str):
        return datum
    node = Frame(Checker(), module).value(datum).node
    if not isinstance(node, Const):
        raise datum.at.error("an example's values must be constants", "write a number")
    return node.value
