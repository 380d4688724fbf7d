"""Cuts a loop's long chains of arithmetic into phases, each of which runs over a block in turn.

A processor overlaps successive steps only as far as its queue of waiting instructions reaches. One
costly function that feeds another fills that queue, and leaves most of its units idle.
"""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir
from lossc.schedule.order import for_few_registers


@dataclass
class Phase:
    body: list[ir.Statement]
    takes: list[ir.Var]  # from earlier phases


def phases(loop: ir.Loop) -> list[Phase]:
    """Earlier phases only read and compute. Everything else is in the last."""
    if not loop.counter.is_lanes or any(isinstance(s, ir.Loop | ir.Branch) for s in loop.body):
        return [Phase(loop.body, [])]
    found: list[Phase] = []
    rest, done = loop.body, set[ir.Var]()
    while early := _leading_to(_first_links(rest), rest):
        found.append(Phase(early, _taken(early, done)))
        moved = [s for s in early if isinstance(s, ir.Let | ir.Read) and not _is_repeated(s)]
        done |= {s.var for s in moved}
        rest = [s for s in rest if s not in moved]
    return [*found, Phase(for_few_registers(rest), _taken(rest, done))]


def _is_repeated(statement: ir.Let | ir.Read) -> bool:
    return isinstance(statement, ir.Read) and not statement.access.is_gather


def _first_links(body: list[ir.Statement]) -> set[ir.Var]:
    """The costly values that wait for no other, and for which another waits."""
    links: set[ir.Var] = set()
    behind: dict[ir.Var, set[ir.Var]] = {}  # the first costly values on the way to each
    pinned: set[ir.Var] = set()  # what depends on a step that cannot move
    for step in body:
        if isinstance(step, ir.Retry):
            pinned.update(step.suspects)
        if not isinstance(step, ir.Let | ir.Read | ir.ScanStep):
            continue
        sources = set[ir.Var]().union(*(behind.get(var, ()) for var in ir.uses(step)))
        if isinstance(step, ir.ScanStep) or not pinned.isdisjoint(ir.uses(step)):
            pinned.add(step.var)
        is_costly = isinstance(step, ir.Let) and PRIMITIVES[step.op].is_costly
        links |= sources if is_costly else set()
        behind[step.var] = sources or ({step.var} if is_costly else set())
    return links - pinned


def _leading_to(wanted: set[ir.Var], body: list[ir.Statement]) -> list[ir.Statement]:
    found: list[ir.Statement] = []
    for step in reversed(body):
        if isinstance(step, ir.Let | ir.Read | ir.Given) and step.var in wanted:
            wanted = wanted | set(ir.uses(step))
            found.append(step)
    return found[::-1]


def _taken(body: list[ir.Statement], done: set[ir.Var]) -> list[ir.Var]:
    used = [var for step in body for var in ir.uses(step)]
    for retry in body:
        if isinstance(retry, ir.Retry):
            own = {let.var for let in retry.body}
            used += [arg for let in retry.body for arg in let.args if arg not in own]
            used += retry.suspects
    return [var for var in dict.fromkeys(used) if var in done]
