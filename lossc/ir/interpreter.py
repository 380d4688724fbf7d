"""Evaluates the IR with NumPy in float64: the oracle for the back ends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossc.ir import special
from lossc.ir.build import NUMPY_TYPES, identity
from lossc.ir.nodes import (
    IN_ORDER,
    SORTS,
    Apply,
    Const,
    Cut,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    Table,
    in_order,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Result

Array = NDArray[Any]
_FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "peak": np.fmax,
    "logsumexp": np.logaddexp,
}


class Interpreter:
    """`arguments` holds symbols and inputs by name, each input with one axis a declared dimension.

    A node's value has one axis for each free index, in the order of `in_order`. Nodes in `fixed`
    are not evaluated but have the value given.
    """

    def __init__(
        self, arguments: Mapping[str, Any], fixed: Mapping[Node, Array] | None = None
    ) -> None:
        self.arguments = arguments
        self.values: dict[Node, Array] = dict(fixed or {})

    def result(self, result: Result) -> Array:
        return self._spread(result.node, result.indices)

    def value(self, root: Node) -> Array:
        if root not in self.values:
            with np.errstate(all="ignore"):
                for node in postorder([root], lambda node: node not in self.values):
                    if node not in self.values:
                        self.values[node] = np.asarray(self._evaluate(node), NUMPY_TYPES[node.kind])
        return self.values[root]

    def _shape(self, sizes: Iterable[Node]) -> tuple[int, ...]:
        return tuple(max(int(self.value(size)), 0) for size in sizes)

    def _spread(self, node: Node, axes: Sequence[Index]) -> Array:
        own = in_order(node.free)
        value = self.value(node).transpose([own.index(axis) for axis in axes if axis in own])
        value = np.expand_dims(value, [i for i, axis in enumerate(axes) if axis not in own])
        return np.broadcast_to(value, self._shape(axis.size for axis in axes))

    def _cells(
        self, places: Sequence[Node], shape: tuple[int, ...], axes: Sequence[Index]
    ) -> tuple[Array, Array]:
        """Which points of `axes` fall inside `shape`, and the flat positions of those."""
        is_inside = np.ones(self._shape(axis.size for axis in axes), bool)
        flat = np.zeros(is_inside.shape, np.int64)
        for place, size in zip(places, shape, strict=True):
            position = self._spread(place, axes)
            is_inside &= (position >= 0) & (position < size)
            flat = flat * size + position
        return is_inside, np.asarray(flat)[is_inside]

    def _evaluate(self, node: Node) -> Any:
        axes = in_order(node.free)
        match node:
            case Const():
                return node.value
            case Symbol() | Input():
                return self.arguments[node.name]
            case Index():
                return np.arange(*self._shape([node.size]))
            case Apply():
                return PRIMITIVES[node.op].reference(*(self._spread(a, axes) for a in node.args))
            case Load():
                tensor = self.values[node.tensor]
                is_inside, cells = self._cells(node.subscripts, tensor.shape, axes)
                read = np.zeros(is_inside.shape, tensor.dtype)
                read[is_inside] = tensor.reshape(-1)[cells]
                return read
            case Reduce():
                # NumPy adds in memory order, which must not depend on how the indices are named.
                body = np.ascontiguousarray(self._spread(node.body, (*axes, *node.over)))
                over = tuple(range(len(axes), body.ndim))
                if node.op == "logsumexp":
                    return special.logsumexp(body, over)
                return _FOLDS[node.op].reduce(
                    body, over, initial=identity(node.op, node.kind).value
                )
            case Scan():
                return self._scan(node, axes)
            case Cut():
                return special.cut_rows(self.values[node.among], self._table(node))
            case Table():
                return self._table(node)
        raise AssertionError(type(node).__name__)

    def _table(self, node: Table) -> Array:
        body, shape = self._spread(node.body, node.over), self._shape(node.dims)
        is_inside, cells = self._cells(node.keys, shape, node.over)
        if node.op in ("set", *IN_ORDER):
            table = np.zeros(shape, body.dtype)
            table.reshape(-1)[cells] = body[is_inside]
            table = special.sort_rows(table, node.op == "rank") if node.op in SORTS else table
        else:
            table = np.full(shape, identity(node.op, node.kind).value, body.dtype)
            _FOLDS[node.op].at(table.reshape(-1), cells, body[is_inside])
        return table

    def _scan(self, node: Scan, axes: tuple[Index, ...]) -> Array:
        axis, step = axes.index(node.index), -1 if node.reverse else 1
        body, *levels = (np.moveaxis(self._spread(a, axes), axis, 0)[::step] for a in node.args)
        if node.op == "discount":
            running = body.copy()
            for i in range(1, len(body)):
                running[i] += special.multiply(levels[0][i], running[i - 1])
        elif node.op == "group_peak":
            running = np.fmax(body, -np.inf)
            for i in range(1, len(body)):
                running[i] = np.fmax(running[i], np.where(levels[0][i], running[i - 1], -np.inf))
        elif levels:
            running, level = body.copy(), levels[0]
            for i in range(1, len(body)):
                kept = np.exp(level[i - 1] - level[i]) if node.op == "decay" else 0.0
                weight = np.where(level[i - 1] == level[i], 1.0, kept)
                is_restart = node.op == "segment" and weight == 0
                running[i] += np.where(is_restart, 0.0, weight * running[i - 1])
        else:
            start = np.full((1, *body.shape[1:]), identity(node.op, node.kind).value, body.dtype)
            running = _FOLDS[node.op].accumulate(np.concatenate([start, body]))
            running = running[:-1] if node.exclusive else running[1:]
        return np.moveaxis(running[::step], 0, axis)
