"""Writes the kernels that stand in for the library's matrix products where a sum is a pairing.

On the CPU all have lanes across the rows of `NEAR`, and so no sum is added across a vector.
"""

from __future__ import annotations

from dataclasses import replace

from lossc.ir.build import apply, const
from lossc.ir.indexing import fresh_indices, load, reduce, substitute
from lossc.ir.nodes import Apply, Index, Input, Load, Node, Symbol, postorder
from lossc.ir.operands import slots_of, stand_ins, with_operands
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import PairKernel, Program, Result, rewrite
from lossc.passes.differentiate import gradients
from lossc.passes.expand import expand
from lossc.passes.remainders import with_exact_remainders
from lossc.passes.stabilise import stabilise
from lossc.runtime.stages import (
    FAR,
    NEAR,
    PAIR_SIZES,
    PAIRED,
    SO_FAR,
    UPSTREAM,
    PairForm,
    part_name,
)
from lossc.runtime.variant import Layout, Variant

_BATCH, _NEAR, _FAR, _TERM = fresh_indices(Symbol("int", name, "size") for name in PAIR_SIZES)
_SEED = load(Input("float", (), "$seed"), ())


def pair_form(kernel: PairKernel, target: str) -> PairForm:
    """One tile of sums would leave a cheap step waiting for the last, and its loads unshared."""
    counts = [len(slots_of(operand)) for operand in stand_ins(kernel.term)]
    near, far = counts[kernel.side], counts[1 - kernel.side]
    is_cheap = target == "c" and not any(map(_is_slow, postorder([kernel.term])))
    return PairForm(near, far, 2 if is_cheap and (near == 1 or not kernel.is_pull) else 1)


def _is_slow(node: Node) -> bool:
    if not isinstance(node, Apply) or (node.op == "pow" and node.args[1] is const(2.0)):
        return False
    is_slow = PRIMITIVES[node.op].is_costly or node.op in ("div", "sqrt", "rsqrt", "softplus")
    return is_slow and any(isinstance(part, Input) for part in postorder([node]))


def pair_program(kernel: PairKernel, variant: Variant) -> tuple[Program, Variant]:
    written = Program({PAIRED: Result((), kernel.term)}, {})
    stable = stabilise(written, variant.real, lambda _: None)
    term = with_exact_remainders(stable, variant.real, lambda _: None).results[PAIRED]
    results: dict[str, Result] = {}
    for half in range(pair_form(kernel, variant.target).halves):
        results |= _pull(kernel, term, half) if kernel.is_pull else _tile(kernel, term, half)
    program = expand(Program(results, {}))
    inputs = (node.name for node in postorder(program.roots) if isinstance(node, Input))
    near, far = kernel.dtypes
    dtypes = {
        name: near if name.startswith(NEAR) else far if name.startswith(FAR) else variant.real
        for name in inputs
    }
    layout = Layout((SO_FAR if kernel.is_pull else NEAR, 1), inner=(2,))
    if variant.target == "cuda":  # tasks share a pull's sums, of which there may be few
        layout = Layout((UPSTREAM, 2), split=(2,)) if kernel.is_pull else Layout((NEAR, 2))
    return program, replace(variant, dtypes=tuple(dtypes.items()), layout=layout)


def _tile(kernel: PairKernel, term: Result, half: int) -> dict[str, Result]:
    body = _for_arrays(term.node, kernel.side, 0, half)
    return {part_name(PAIRED, 0, half): Result((_BATCH, _NEAR, _FAR), reduce("sum", [_TERM], body))}


def _pull(kernel: PairKernel, term: Result, half: int) -> dict[str, Result]:
    own = stand_ins(kernel.term)[kernel.side]
    (slopes,) = gradients([(term, _SEED)], [own])
    upstream: dict[Node, Node] = {_SEED: _read(UPSTREAM, _BATCH, _NEAR, _FAR)}
    cell, results = (_BATCH, _NEAR, _TERM), {}
    for slot, place in enumerate(slots_of(own)):
        slope = substitute(slopes.node, dict(zip(slopes.indices, place, strict=True)))
        slope = rewrite([slope], lambda node: node, upstream)[slope]
        part = _sum_over_far(_for_arrays(slope, kernel.side, half, half))
        so_far = _read(part_name(SO_FAR, slot, half), *cell)
        results[part_name(PAIRED, slot, half)] = Result(cell, apply("add", so_far, part))
    return results


def _sum_over_far(share: Node) -> Node:
    share, scale = _split_factors(share)
    return apply("mul", scale, reduce("sum", [_FAR], share))


def _split_factors(share: Node) -> tuple[Node, Node]:
    """Its factors that depend on the far row, and the product of the others."""
    if _FAR not in share.free:
        return const(1.0), share
    match share:
        case Apply(op="neg", args=(x,)):
            rest, scale = _split_factors(x)
            return rest, apply("neg", scale)
        case Apply(op="mul", args=(a, b)):
            rests, scales = zip(_split_factors(a), _split_factors(b), strict=True)
            return apply("mul", *rests), apply("mul", *scales)
    return share, const(1.0)


def _read(name: str, *cell: Index) -> Node:
    return load(Input("float", tuple(index.size for index in cell), name), cell)


def _for_arrays(formula: Node, near_side: int, near_half: int, far_half: int) -> Node:
    def read(side: int, old: Load) -> Node:
        assert isinstance(old.tensor, Input)
        slot = slots_of(old.tensor).index(old.subscripts)
        if side == near_side:
            return _read(part_name(NEAR, slot, near_half), _BATCH, _NEAR, _TERM)
        return _read(part_name(FAR, slot, far_half), _BATCH, _FAR, _TERM)

    return with_operands(formula, read)
