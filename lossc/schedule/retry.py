"""Takes the guards of "zero wins" off the hot path.

A guarded product differs from IEEE's only where that is NaN. So a loop multiplies plainly, and
computes an iteration again with the guards only if something that it hands on is NaN.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from lossc.ir.nodes import Const
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir

_PLAIN = {"mul": "times", "ratio": "div", "gap": "sub"}


def relax_guards(kernel: ir.Kernel, merges: bool) -> None:
    """It `merges` repeats for C, whose compiler cannot see them across a loop's phases."""
    statements = list(ir.walk(kernel.body))
    harmless = {
        s.var
        for s in statements
        if isinstance(s, ir.Given) and isinstance(s.source, Const)
        if 1e-37 < abs(s.source.value) < 1e37
    }
    for let in statements:
        if isinstance(let, ir.Let) and let.op in _PLAIN and let.var.kind == "float":
            is_square = let.op == "mul" and let.args[0] is let.args[1]
            if is_square or not harmless.isdisjoint(let.args):
                let.op = _PLAIN[let.op]
    readers = Counter(var for statement in statements for var in ir.uses(statement))
    for loop in statements:
        if isinstance(loop, ir.Loop):
            runs = itertools.groupby(
                loop.body, lambda s: isinstance(s, ir.Let | ir.Given | ir.Read)
            )
            loop.body[:] = [s for _, run in runs for s in _with_retry(list(run), readers, merges)]


def _with_retry(
    run: list[ir.Statement], readers: Counter[ir.Var], merges: bool
) -> list[ir.Statement]:
    lets = [s for s in run if isinstance(s, ir.Let)]
    # A NaN that reaches a comparison would go unseen, so what leads there keeps its guards.
    exact: set[ir.Var] = set()
    for let in reversed(lets):
        if let.var in exact or not PRIMITIVES[let.op].keeps_nan:
            exact.update(let.args)
    products = [
        let
        for let in lets
        if let.op in _PLAIN and let.var.kind == "float" and let.var.is_varying
        if let.var not in exact
    ]
    if not products:
        return run
    tainted = {let.var for let in products}
    for let in lets:
        if not tainted.isdisjoint(let.args):
            tainted.add(let.var)
    inside = Counter(var for statement in run for var in ir.uses(statement))
    suspects = [
        let.var for let in lets if let.var in tainted and readers[let.var] > inside[let.var]
    ]
    # From the reads on: keeping every operand until the test would cost the hot path its registers.
    again: list[ir.Let] = []
    needed = set(suspects)
    for let in reversed(lets):
        is_integer = "int" in (let.var.kind, let.args[-1].kind)
        if let.var in needed and let.var.is_varying and not is_integer:
            needed.update(let.args)
            again.append(replace(let))
    for let in products:
        let.op = _PLAIN[let.op]
    private = {let.var for let in again if merges and readers[let.var] == inside[let.var]}
    return [*_without_repeats(run, private), ir.Retry(suspects, again[::-1])]


def _without_repeats(run: list[ir.Statement], private: set[ir.Var]) -> Iterator[ir.Statement]:
    """Values that differed only in their guards are now the same."""
    firsts: dict[object, ir.Var] = {}
    same: dict[ir.Var, ir.Var] = {}
    for step in run:
        if isinstance(step, ir.Let):
            step.args = tuple(same.get(arg, arg) for arg in step.args)
            first = firsts.setdefault((step.op, step.args, step.when), step.var)
            if first is not step.var and step.var in private and step.var.kind == "float":
                same[step.var] = first
                continue
        yield step
