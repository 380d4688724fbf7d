"""Finds when a row buffer's cells are free again, so that a long row's buffers stay in the cache."""

from __future__ import annotations

from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir


def passes_of(kernel: ir.Kernel, write: ir.Write) -> list[ir.Loop]:
    """A row's loops, in order, on the side of any branch that holds the write."""
    bodies = [s.body for s in ir.walk(kernel.body) if isinstance(s, ir.Loop | ir.Branch)]
    bodies += [s.otherwise for s in ir.walk(kernel.body) if isinstance(s, ir.Branch)]
    for body in [kernel.body, *bodies]:
        loops = [s for s in body if isinstance(s, ir.Loop)]
        if any(write in loop.body for loop in loops):
            return loops
    return []


def vacated(kernel: ir.Kernel, write: ir.Write) -> list[ir.Buffer]:
    """The buffers that this row has filled, and whose cell at the write's step it reads no more."""
    steps = list(ir.walk(passes_of(kernel, write)))
    before, after = steps[: steps.index(write)], steps[steps.index(write) :]
    loop = next(s for s in reversed(before) if isinstance(s, ir.Loop) and write in s.body)
    filled = [s.access for s in before if isinstance(s, ir.Write) and s.access.buffer.role == "row"]
    needed = {s.access.buffer for s in after if isinstance(s, ir.Read)}
    return [
        access.buffer
        for access in filled
        if access.places == (ir.Place(loop.counter),) and access.buffer not in needed
        if access.buffer.dtype == write.access.buffer.dtype
        if "keys" not in (access.buffer.op, write.access.buffer.op)
    ]


def shared_rows(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Buffer]:
    """For each row buffer, the first of those that use its memory."""
    homes: dict[ir.Buffer, ir.Buffer] = {}
    for write in ir.walk(kernel.body):
        if isinstance(write, ir.Write) and write.access.buffer.role == "row":
            tenants = {home: buffer for buffer, home in homes.items()}.values()
            free = [homes[buffer] for buffer in vacated(kernel, write) if buffer in tenants]
            homes[write.access.buffer] = free[0] if free else write.access.buffer
    return homes


def deferred_writes(kernel: ir.Kernel, real: str) -> dict[ir.Write, tuple[ir.Buffer, ir.Loop]]:
    """Results that can wait in a row buffer, each with the next row's pass that first fills it.

    Where no buffer is free, a result gets one that the kernel does not otherwise write.
    """
    homes = shared_rows(kernel)
    tenants = {home: buffer for buffer, home in homes.items()}
    found: dict[ir.Write, tuple[ir.Buffer, ir.Loop]] = {}
    for loop in kernel.inner_loops if not kernel.is_across_rows else ():
        for write in loop.body:
            if not isinstance(write, ir.Write) or not _is_plain_result(write.access):
                continue
            free = [homes[b] for b in vacated(kernel, write) if b in tenants.values()]
            for home in free:
                payer = next(p for p in passes_of(kernel, write) if _fills(p, home))
                if not (_runs_backwards(payer) or payer.span):
                    found[write] = home, payer
                    del tenants[home]
                    break
            result = write.access.buffer
            if not (write in found or _runs_backwards(loop)) and result.dtype == real:
                own = ir.Buffer(f"waiting{len(found)}", "float", real, (loop.counter.size,), "row")
                found[write] = own, loop
    return found


def _runs_backwards(loop: ir.Loop) -> bool:
    return loop.reverse and any(isinstance(s, ir.ScanStep) for s in loop.body)


def _is_plain_result(access: ir.Access) -> bool:
    lanes = [place.counter for place in access.places if place.counter and place.is_lanes]
    is_row = len(lanes) == 1 and not is_group(lanes[0].size) and access.is_direct
    return is_row and (access.buffer.role, access.buffer.kind) == ("argument", "float")


def _fills(loop: ir.Loop, buffer: ir.Buffer) -> bool:
    return any(isinstance(s, ir.Write) and s.access.buffer is buffer for s in loop.body)
