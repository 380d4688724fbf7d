"""Decides whether a result may be written over an input."""

from __future__ import annotations

from lossc.schedule import loops as ir


def can_overwrite(schedule: ir.Schedule, result: ir.Buffer, source: ir.Buffer) -> bool:
    """True if every element of `source` is read for the last time before it is written."""
    if result.dims != source.dims or result.dtype != source.dtype:
        return False
    writer = next(k for k in schedule.kernels if result in k.written("argument"))
    later = schedule.kernels[schedule.kernels.index(writer) + 1 :]
    if any(_reads(kernel.body, source) for kernel in later):
        return False
    if writer.clears:
        return True
    places = next(w.access.places for w in _writes(writer.body, result))
    # Tasks run in any order, so each may read only the rows that it writes.
    rows = [(i, place) for i, place in enumerate(places) if place.counter in writer.outer]
    if any(read.places[i] != place for read in _reads(writer.body, source) for i, place in rows):
        return False
    return _reads_come_first(writer.body, result, source)


def _reads(body: list[ir.Statement], buffer: ir.Buffer) -> list[ir.Access]:
    return [s.access for s in ir.walk(body) if isinstance(s, ir.Read) and s.access.buffer is buffer]


def _writes(body: list[ir.Statement], buffer: ir.Buffer) -> list[ir.Write]:
    return [s for s in ir.walk(body) if isinstance(s, ir.Write) and s.access.buffer is buffer]


def _reads_come_first(body: list[ir.Statement], result: ir.Buffer, source: ir.Buffer) -> bool:
    for place, statement in enumerate(body):
        writes = _writes([statement], result)
        if not writes:
            continue
        if _reads(body[place + 1 :], source):
            return False
        if isinstance(statement, ir.Branch):
            sides = (statement.body, statement.otherwise)
            return all(_reads_come_first(side, result, source) for side in sides)
        if isinstance(statement, ir.Loop):
            counter, places = statement.counter, writes[0].access.places
            is_in_step = counter.chunk is not None or all(
                read.places[i] == place
                for read in _reads(statement.body, source)
                for i, place in enumerate(places)
                if place.counter is counter
            )
            return is_in_step and _reads_come_first(statement.body, result, source)
    return True
