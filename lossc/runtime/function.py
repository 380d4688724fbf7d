"""A loss or an op as a Python callable."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.arguments import gather, match, missing, names_of, take_options, take_settings
from lossc.runtime.arrays import Library
from lossc.runtime.call import Call
from lossc.runtime.kernel import Provider
from lossc.runtime.shapes import Shape, Sizes
from lossc.runtime.signature import REDUCTIONS, Signature
from lossc.runtime.variant import VALUE, Pullback, Request, value_and_gradients

_CALLS_KEPT = 256
_SEED = names.seed_name(1, VALUE)
_KEYS = itertools.count()
# For frameworks whose compiled graphs can hold a number, but no object.
LOSSES: weakref.WeakValueDictionary[int, Loss] = weakref.WeakValueDictionary()


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


class Loss:
    """A loss or an op. The arrays that it is called on choose the back end."""

    def __new__(cls, signature: Signature, provider: Provider) -> Loss:
        # help() documents an object's class, so each loss has a class of its own.
        declared = [f"output {n}: {signature.show_result(o)}" for n, o in signature.outputs.items()]
        doc = "\n\n".join(filter(None, [str(signature), signature.doc, "\n".join(declared)]))
        own: type[Loss] = type(signature.name, (cls,), {"__doc__": doc, "__module__": "lossc"})
        return super().__new__(own)

    def __init__(self, signature: Signature, provider: Provider) -> None:
        self.signature, self.provider = signature, provider
        self.__name__ = signature.name
        self.__signature__ = python_signature(signature)
        self._calls: dict[Hashable, Call] = {}
        self.usual_upstream = 1.0  # the last backward pass's cotangent, which the next likely has
        self.key = next(_KEYS)
        LOSSES[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Loss, (self.signature, self.provider)

    def __deepcopy__(self, memo: object) -> Loss:
        return self

    def __repr__(self) -> str:
        return f"<{self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The value; with `outputs=`, the pair of the value and a dict."""
        outputs = self._outputs(kwargs)
        request = value_and_gradients(self._reduction(kwargs), outputs or (), ())
        library, arrays, options = self._bind(args, kwargs, None)
        value, *rest = map(library.present, library.evaluate(self, request, arrays, options, {}))
        return value if outputs is None else (value, dict(zip(outputs, rest, strict=True)))

    def value_and_grad(
        self,
        /,
        *args: Any,
        wrt: str | Sequence[str] | None = None,
        cotangent: Any = None,
        out: Any = None,
        **kwargs: Any,
    ) -> Any:
        """(value, gradient) in one fused pass; with `outputs=`, a dict comes third.

        `wrt` names one input, by default the first float one, or several for a tuple of gradients.
        `cotangent` weighs the value's elements. `out` is where to put the gradient, or a tuple.
        """
        outputs, reduction = self._outputs(kwargs), self._reduction(kwargs)
        library, arrays, options = self._bind(args, kwargs, cotangent)
        inputs = self._wrt(wrt, library, arrays)
        request = value_and_gradients(reduction, outputs or (), inputs)
        buffers = (
            {} if out is None else _buffers(library, out, request.results[1 : 1 + len(inputs)])
        )
        results = library.evaluate(self, request, arrays, options, buffers)
        value, *rest = map(library.present, results)
        gradient = rest[0] if wrt is None or isinstance(wrt, str) else tuple(rest[: len(inputs)])
        if outputs is None:
            return value, gradient
        return value, gradient, dict(zip(outputs, rest[len(inputs) :], strict=True))

    def grad_and_hessian(
        self, /, *args: Any, wrt: str | None = None, cotangent: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The gradient for one input and the exact diagonal of its Hessian, in one pass."""
        reduction = self._reduction(kwargs)
        library, arrays, options = self._bind(args, kwargs, cotangent)
        name, *others = self._wrt(wrt, library, arrays)
        if others:
            raise InputError("'wrt' must name one input for a Hessian")
        results = names.gradient_name(1, name), names.hessian_name(name)
        request = Request(reduction, results, (Pullback((VALUE,), (name,)),))
        gradient, hessian = map(
            library.present, library.evaluate(self, request, arrays, options, {})
        )
        return gradient, hessian

    def infer(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result's shape from the inputs' shapes, in which None or -1 is unknown."""
        outputs, reduction = self._outputs(kwargs), self._reduction(kwargs)
        given = match(self.signature, args, kwargs)
        options = take_options(self.signature, given)
        shapes = {name: _shape(name, shape) for name, shape in given.items() if shape is not None}
        sizes = Sizes(self.signature, shapes, options)
        value, *rest = (
            sizes.shape(sizes.dims(name, reduction))
            for name in value_and_gradients(reduction, outputs or (), ()).results
        )
        return value if outputs is None else (value, dict(zip(outputs, rest, strict=True)))

    def prepare(
        self,
        library: Library,
        request: Request,
        arrays: dict[str, Any],
        options: dict[str, Any],
        out: dict[str, Any],
    ) -> Call:
        every = arrays | out if out else arrays
        key = (library, request, *every, *map(library.key, every.values()), *options.values())
        call = self._calls.get(key)
        if call is None:
            views = [{name: library.view(x) for name, x in some.items()} for some in (arrays, out)]
            call = Call(
                self.signature, self.provider, library, request, views[0], options, views[1]
            )
            if len(self._calls) >= _CALLS_KEPT:
                self._calls = {}
            self._calls[key] = call
        return call

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], cotangent: Any
    ) -> tuple[Library, dict[str, Any], dict[str, Any]]:
        settings = take_settings(kwargs) if kwargs else {}
        arrays = match(self.signature, args, kwargs)
        options = take_options(self.signature, arrays) | settings
        for parameter in self.signature.tensors:
            if parameter.default is None and parameter.name not in arrays:
                raise missing(self.signature, parameter)
        if not arrays:
            raise missing(self.signature, self.signature.tensors[0])
        if cotangent is not None:
            arrays[_SEED] = cotangent
        if _is_compiling():
            from lossc.torch import compiling

            return compiling.gather(self.signature, arrays), arrays, options
        return gather(self.signature, arrays), arrays, options

    def _reduction(self, kwargs: dict[str, Any]) -> str:
        if not self.signature.is_loss:
            if "reduction" in kwargs:
                raise InputError(f"{self.signature.name} is an op, which takes no 'reduction'")
            return "none"
        reduction = kwargs.pop("reduction", "mean")
        if not isinstance(reduction, str) or reduction not in REDUCTIONS:
            raise InputError(f"'reduction' must be one of {REDUCTIONS}, not {reduction!r}")
        return reduction

    def _outputs(self, kwargs: dict[str, Any]) -> tuple[str, ...] | None:
        wanted = kwargs.pop("outputs", None)
        return (
            None
            if wanted is None
            else names_of(wanted, self.signature.outputs, "outputs", "output")
        )

    def _wrt(self, wrt: Any, library: Library, arrays: dict[str, Any]) -> tuple[str, ...]:
        floats = {}
        for parameter in self.signature.tensors:
            name, kind = parameter.name, parameter.kind
            if name in arrays and (
                kind == "float" or (kind == "number" and "float" in library.dtype(arrays[name]))
            ):
                floats[name] = True
                if wrt is None:
                    return (name,)
        if wrt is None or wrt == ():
            raise InputError(f"there is no float input of {self.signature.name} for 'wrt' to name")
        return names_of(wrt, floats, "wrt", "float input of this call")


def _buffers(library: Library, out: Any, results: tuple[str, ...]) -> dict[str, Any]:
    arrays = out if isinstance(out, tuple) else (out,)
    if len(arrays) != len(results):
        raise InputError(f"'out' must have an array for each of the {len(results)} gradient(s)")
    buffers = {name: x for name, x in zip(results, arrays, strict=True) if x is not None}
    for array in buffers.values():
        if not library.owns(array):
            raise InputError(
                f"'out' must be a {library.name} array in the machine's byte order, like the "
                f"inputs, not a {type(array).__name__}"
            )
    return buffers


def _shape(name: str, shape: Any) -> Shape:
    shape = getattr(shape, "shape", shape)
    if isinstance(shape, tuple | list) and all(
        size is None or (hasattr(size, "__index__") and size >= -1) for size in shape
    ):
        return tuple(None if size is None or size == -1 else int(size) for size in shape)
    raise InputError(
        f"'{name}' must be a tuple of sizes, with None or -1 if unknown, not {shape!r}"
    )


def python_signature(signature: Signature) -> inspect.Signature:
    make = inspect.Parameter
    parameters = [
        make(
            p.name,
            make.POSITIONAL_OR_KEYWORD,
            default=make.empty if p.default is None else p.default,
            annotation=p.annotation,
        )
        for p in signature.parameters
    ]
    if signature.is_loss:
        parameters.append(make("reduction", make.KEYWORD_ONLY, default="mean"))
    parameters.append(make("outputs", make.KEYWORD_ONLY, default=None))
    # A spec may put a required parameter after an optional one, which Python's own syntax forbids.
    return inspect.Signature(parameters, __validate_parameters__=False)


class Losses:
    """The losses and ops of one spec, as attributes."""

    def __init__(self, functions: dict[str, Loss]) -> None:
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Loss:
        raise AttributeError(
            f"the spec has no loss or op '{name}'; it has: {', '.join(vars(self))}"
        )

    def __repr__(self) -> str:
        return f"<spec with {', '.join(vars(self))}>"
