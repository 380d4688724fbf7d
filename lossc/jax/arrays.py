"""JAX arrays, under `jit`, `grad` and `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from lossc.errors import InputError
from lossc.jax.ffi import after, invoke
from lossc.jax.meshes import is_manual, placed_alike, varying, varying_axes
from lossc.runtime.algebra import FOLDS, Algebra, Block
from lossc.runtime.arrays import ITEM_BYTES, Evaluator, Library, View, dense_view
from lossc.runtime.binding import arithmetic_type
from lossc.runtime.cuda import BoundCuda, is_checking
from lossc.runtime.variant import seed_name

if TYPE_CHECKING:
    from lossc.runtime.function import Loss
    from lossc.runtime.kernel import Bound
    from lossc.runtime.variant import Request

_FEWEST_ROWS = 16


def _is_traced(arrays: dict[str, Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays.values())


def _with_weak_numbers(arrays: dict[str, Any]) -> list[Any]:
    """A Python number that has been traced widens the arithmetic no more than a plain one does."""
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    floats = {name: t.dtype.name for name, t in types.items() if "float" in t.dtype.name}
    weak = {name for name in floats if types[name].weak_type and not types[name].shape}
    others = {name: dtype for name, dtype in floats.items() if name not in weak}
    real = arithmetic_type(others or floats)
    return [jnp.asarray(x, real) if name in weak else x for name, x in arrays.items()]


def _product(a: Any, b: Any, dtype: Any) -> Any:
    # Left to itself, a GPU would round float32 operands to 11 bits.
    is_open = a.dtype == jnp.float32 and not jax.config.jax_default_matmul_precision
    precision = "highest" if is_open else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=dtype)


class _Algebra(Algebra):
    """Nothing is written in place: XLA decides what shares memory."""

    can_skip_rows = False
    copies = 2
    _last: Sequence[Any] = ()

    @property
    def wide(self) -> str:  # type: ignore[override]
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        return jnp.zeros(shape, dtype)

    def assign(self, array: Any, where: Any, value: Any) -> Any:
        return array.at[where].set(jnp.asarray(value, array.dtype))

    def end_chunk(self, results: Iterable[Any]) -> None:
        self._last = [x for x in results if isinstance(x, jax.core.Tracer)]

    def after_last_chunk(self, array: Any) -> Any:
        return after(array, self._last, self.library.view(array).device) if self._last else array

    def arange(self, count: int, like: Any) -> Any:
        return jnp.arange(count, dtype="int32")

    def fold(self, op: str, total: Any, part: Any) -> Any:
        return getattr(jnp, FOLDS[op])(total, part)

    def over_blocks(
        self, total: Any, count: int, size: int, add: Callable[[Any, Block], Any]
    ) -> Any:
        """In a loop of XLA's. Unrolled, the blocks that chunks share would all be kept."""
        blocks, rest = divmod(count, size)
        total = add(total, Block(blocks * size, rest))  # under shard_map, it then has its type
        if not blocks:
            return total
        return jax.lax.fori_loop(0, blocks, lambda i, x: add(x, Block(i * size, size)), total)

    def take(self, array: Any, block: Block, axis: int) -> Any:
        return jax.lax.dynamic_slice_in_dim(array, *block, array.ndim + axis)

    def multiply(self, a: Any, b: Any, into: Any, adds: bool, scratch: int) -> Any:
        if not adds:
            return _product(a, b, into.dtype)
        # A GPU adds as it multiplies. The CPU first stores the product, or for a loop, a copy of `a`.
        if self.library.view(into).device is not None or into.size <= a.size:
            return into + _product(a, b, into.dtype)

        def add(total: Any, rows: Block) -> Any:
            new = self.take(total, rows, -2) + _product(self.take(a, rows, -2), b, total.dtype)
            return jax.lax.dynamic_update_slice_in_dim(total, new, rows.start, total.ndim - 2)

        fitting = scratch * into.shape[-2] // (into.size * into.dtype.itemsize)
        return self.over_blocks(into, into.shape[-2], max(fitting, _FEWEST_ROWS), add)

    def multiply_in_blocks(self, a: Any, b: Any, into: Any, scratch: int) -> Any:
        return self.multiply(a, b, into, False, scratch)  # each block would be unrolled


class Jax(Library):
    name = "JAX"
    has_values = False

    def evaluate(
        self,
        loss: Loss,
        request: Request,
        arrays: dict[str, Any],
        options: dict[str, Any],
        out: dict[str, Any],
    ) -> list[Any]:
        if out:
            raise InputError("'out' cannot be used with JAX arrays, which are immutable")
        names = tuple(arrays)

        def primal(*values: Any) -> list[Any]:
            own = dict(zip(names, values, strict=True))
            return loss.prepare(self, request, own, options, {}).run(self, own, {})

        if not _is_traced(arrays):
            return primal(*arrays.values())

        def forward(*given: Any) -> tuple[list[Any], Any]:
            own = {name: jnp.asarray(x.value) for name, x in zip(names, given, strict=True)}
            # Only a pytree's structure is static, so the keys say which inputs are wanted.
            wrt = {
                name: None
                for name, x in zip(names, given, strict=True)
                if x.perturbed and "float" in own[name].dtype.name
            }
            # Gradients that came with the value would save a product, but `lax.scan` would stack them.
            return self.evaluate(loss, request, own, options, {}), (own, wrt)

        def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
            own, wrt = saved
            seeds = {
                name: jnp.asarray(g)  # `jax.vjp` passes on NumPy arrays and numbers as they come
                for name, g in zip(request.results, cotangents, strict=True)
                if not isinstance(g, jax.custom_derivatives.SymbolicZero)
                and jax.typeof(g).dtype != jax.dtypes.float0
            }
            if not (seeds and wrt):
                return (None,) * len(names)
            pulled = request.pulled_back(tuple(seeds), tuple(wrt))
            own = own | {seed_name(len(pulled.pullbacks), name): g for name, g in seeds.items()}
            gradients = dict(zip(wrt, self.evaluate(loss, pulled, own, options, {}), strict=True))
            return tuple(map(gradients.get, names))

        function = jax.custom_vjp(primal)
        function.defvjp(forward, backward, symbolic_zeros=True)
        # Outside jit, shard_map has no symbolic zeros.
        run = jax.jit(function) if is_manual() else function
        return list(run(*placed_alike(_with_weak_numbers(arrays))))

    def evaluator(
        self, loss: Loss, request: Request, arrays: dict[str, Any], options: dict[str, Any]
    ) -> Evaluator:
        names = tuple(arrays)
        return lambda values: self.evaluate(
            loss, request, dict(zip(names, values, strict=True)), options, {}
        )

    def execute(
        self, bound: Bound, operands: dict[str, Any], out: dict[str, Any], like: Any
    ) -> tuple[dict[str, Any], list[int] | None]:
        # Inside jit even an operation on constants is traced.
        is_traced = _is_traced(operands | {"": jnp.zeros(()) + 0})
        results, rest = invoke(bound, operands, out, raises=is_traced)
        if is_traced or not bound.plan.faults:
            return results, None
        if not isinstance(bound.launch, BoundCuda):
            return results, np.asarray(rest).view(np.int64).tolist()
        if not is_checking():
            return results, None
        return results, bound.launch.witnesses(rest.block_until_ready().unsafe_buffer_pointer())

    def if_finite(
        self,
        arrays: Iterable[Any],
        then: Callable[[], list[Any]],
        otherwise: Callable[[], list[Any]],
        for_all_processes: Callable[[bool], bool],
    ) -> list[Any]:
        holds = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
        if isinstance(holds, jax.core.Tracer):
            axes = varying_axes([holds])
            return list(
                jax.lax.cond(
                    holds, lambda: varying(then(), axes), lambda: varying(otherwise(), axes)
                )
            )
        return then() if holds else otherwise()

    def algebra(self) -> Algebra:
        return _Algebra(self, jnp)

    def owns(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def adopt(self, array: np.ndarray[Any, Any], like: Any) -> Any:
        with jax.ensure_compile_time_eval():
            adopted = jnp.asarray(array)
        if array.dtype.kind in "iu" and not np.array_equal(adopted, array):
            raise InputError("an integer input does not fit JAX's 32 bits: set jax_enable_x64")
        return adopted

    def key(self, array: Any) -> Hashable:
        return self.view(array)

    def view(self, array: Any) -> View:
        # A transformation hands a NumPy argument on in a wrapper that has no device.
        is_known = self.owns(array) and not isinstance(array, jax.core.Tracer)
        default = jax.config.jax_default_device
        device = next(iter(array.devices())) if is_known else default or jax.devices()[0]
        platform = getattr(device, "platform", device)
        if platform not in ("cpu", "gpu", "cuda"):
            raise InputError(f"a JAX array must be on the CPU or on CUDA, not on '{platform}'")
        if array.dtype.name not in ITEM_BYTES:
            return View(array.dtype.name, array.shape, ())
        # XLA picks the GPU at run time, so the first stands for all of them.
        number = None if platform == "cpu" else 0
        return dense_view(array.dtype.name, array.shape, range(array.ndim), number)

    def repack(self, array: Any, view: View) -> Any:
        with jax.enable_x64(True):
            return array.astype(view.dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def sum_to(self, array: Any, shape: tuple[int, ...]) -> Any:
        padded = (1,) * (array.ndim - len(shape)) + shape
        return array.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)


LIBRARIES = dict.fromkeys(("jax", "jaxlib"), Jax())
