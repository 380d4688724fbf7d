"""Orders a loop's statements so that few values wait in registers while a costly function runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir

_Value = ir.Let | ir.Given | ir.Read


def for_few_registers(body: list[ir.Statement]) -> list[ir.Statement]:
    ordered: list[ir.Statement] = []
    for is_value, run in itertools.groupby(body, lambda step: isinstance(step, _Value)):
        steps = list(run)
        ordered += (
            _deepest_first([s for s in steps if isinstance(s, _Value)]) if is_value else steps
        )
    return _with_early_sinks(ordered)


def _deepest_first(run: list[_Value]) -> Iterator[_Value]:
    """An operand that is quickly had comes after those that take long."""
    pending, depths = {step.var: step for step in run}, dict[ir.Var, int]()
    for step in run:
        is_costly = isinstance(step, ir.Let) and PRIMITIVES[step.op].is_costly
        depths[step.var] = max((depths.get(v, 0) for v in ir.uses(step)), default=0) + is_costly
    used = {var for step in run for var in ir.uses(step)}
    stack = [step.var for step in reversed(run) if step.var not in used]
    while stack:
        if stack[-1] not in pending:
            stack.pop()
        elif missing := [var for var in ir.uses(pending[stack[-1]]) if var in pending]:
            stack.append(max(missing, key=depths.__getitem__))
        else:
            yield pending.pop(stack.pop())


def _with_early_sinks(body: list[ir.Statement]) -> list[ir.Statement]:
    """Folds each term, and stores each kept value, as soon as it is final."""
    ordered: list[ir.Statement] = []
    for step in body:
        place = len(ordered)
        while place and _can_precede(step, ordered[place - 1]):
            place -= 1
        ordered.insert(place, step)
    return ordered


def _can_precede(step: ir.Statement, other: ir.Statement) -> bool:
    is_kept = isinstance(step, ir.Write) and step.access.buffer.role == "row"
    if not (is_kept or isinstance(step, ir.Fold)):
        return False
    if isinstance(other, ir.Retry):  # it reads again
        return not (is_kept or any(var in other.suspects for var in ir.uses(step)))
    if is_kept and isinstance(other, ir.Read) and other.access.buffer.role == "row":
        return False  # rows may share their memory
    return not (isinstance(other, _Value | ir.ScanStep) and other.var in ir.uses(step))
