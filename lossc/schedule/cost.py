"""How much arithmetic statements hold, and how large a tile the CPU therefore gives a kernel."""

from __future__ import annotations

from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir

# The costliest kernel that gets this many vectors a tile; beyond, it would compile too slowly.
_COPIES = {4: 260, 2: 700}
_SPANNED_COPIES = 2  # a short span fills little of a larger tile
_COSTLY_STEP = 8
COSTLY = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.is_costly)
SLOW = COSTLY | {"div", "ratio", "sqrt"}


def cost_of_step(op: str) -> int:
    return _COSTLY_STEP if op in COSTLY else 1


def cost_of(body: list[ir.Statement]) -> int:
    return sum(
        _COSTLY_STEP if isinstance(s, ir.ScanStep) else cost_of_step(s.op)
        for s in body
        if isinstance(s, ir.Let | ir.ScanStep) and s.var.is_varying
    )


def vectors_in_a_tile(kernel: ir.Kernel) -> int:
    cost = cost_of(list(ir.walk(kernel.body)))
    count = next((count for count, most in _COPIES.items() if cost <= most), 1)
    return min(count, _SPANNED_COPIES) if kernel.has_spans else count
