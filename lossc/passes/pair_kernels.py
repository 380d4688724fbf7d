"""Writes the kernels that stand in for the library's matrix products where a sum is a pairing.

All have lanes across the rows of `NEAR`, and so no sum is added across a vector.
"""

from __future__ import annotations

from dataclasses import replace

from lossc.ir.build import apply, const
from lossc.ir.indexing import fresh_indices, load, reduce
from lossc.ir.nodes import OPERANDS, Apply, Index, Input, Node, Symbol
from lossc.ir.program import PairKernel, Program, Result, rewrite
from lossc.passes.differentiate import gradients
from lossc.passes.expand import expand
from lossc.passes.pairings import unscaled
from lossc.passes.remainders import with_exact_remainders
from lossc.passes.stabilise import stabilise
from lossc.runtime.stages import FAR, NEAR, PAIR_SIZES, PAIRED, SO_FAR, UPSTREAM
from lossc.runtime.variant import Layout, Variant

_BATCH, _NEAR, _FAR, _TERM = fresh_indices(Symbol("int", name, "size") for name in PAIR_SIZES)


def pair_program(kernel: PairKernel, variant: Variant) -> tuple[Program, Variant]:
    written = Program({PAIRED: Result((), kernel.term)}, {})
    stable = stabilise(written, variant.real, lambda _: None)
    term = with_exact_remainders(stable, variant.real, lambda _: None).results[PAIRED]
    if kernel.is_pull:
        (slope,) = gradients([(term, const(1.0))], [OPERANDS[kernel.side]])
        part = _weighted_sum(_for_arrays(slope.node, kernel.side))
        cell = _BATCH, _NEAR, _TERM
        result = Result(cell, apply("add", _read(SO_FAR, *cell), part))
    else:
        body = _for_arrays(term.node, kernel.side)
        result = Result((_BATCH, _NEAR, _FAR), reduce("sum", [_TERM], body))
    layout = Layout((SO_FAR if kernel.is_pull else NEAR, 1), inner=(2,))
    dtypes = dict.fromkeys((FAR, UPSTREAM, SO_FAR), variant.real) | {NEAR: kernel.dtype}
    own = replace(variant, dtypes=tuple(dtypes.items()), layout=layout)
    return expand(Program({PAIRED: result}, {})), own


def _weighted_sum(slope: Node) -> Node:
    if isinstance(slope, Apply) and slope.op == "neg":
        return apply("neg", _weighted_sum(*slope.args))
    slope, scales = unscaled(slope, frozenset([_FAR]))
    total = reduce("sum", [_FAR], apply("mul", _read(UPSTREAM, _BATCH, _NEAR, _FAR), slope))
    for op, scale in scales:
        total = apply(op, total, scale)
    return total


def _read(name: str, *cell: Index) -> Node:
    return load(Input("float", tuple(index.size for index in cell), name), cell)


def _for_arrays(formula: Node, side: int) -> Node:
    reads = {
        load(OPERANDS[side], ()): _read(NEAR, _BATCH, _NEAR, _TERM),
        load(OPERANDS[1 - side], ()): _read(FAR, _BATCH, _FAR, _TERM),
    }
    return rewrite([formula], lambda node: node, reads)[formula]
