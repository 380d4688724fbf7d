"""Lets the scatters that one kernel makes into a gradient share a table, as a triangle's corners do.

The jobs are cut by now, and know their nodes. So nothing here is built in a way that simplifies.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from lossc.ir.build import const
from lossc.ir.nodes import Apply, Index, Load, Node, Table, postorder
from lossc.ir.primitives import SIGNS
from lossc.schedule.fuse import Group
from lossc.schedule.jobs import Job


def share_scatters(groups: list[Group], roots: list[Node]) -> None:
    """Each then adds to its host's cells, and the result reads only those."""
    uses = Counter([*roots, *(child for node in postorder(roots) for child in node.children)])
    homes = {job.table: (job, group) for group in groups for job in group.jobs}
    for reader in (job for job, _ in homes.values() if job.result):
        steps = _private_steps(reader, uses)
        alike: dict[Hashable, list[tuple[Job, Load, int]]] = defaultdict(list)
        for read, total, sign in _addends(steps, uses):
            if isinstance(whole := read.tensor, Table) and _is_a_scatter(whole, uses):
                job, group = homes[whole]
                owned = tuple(key if key in group.rows else None for key in whole.keys)
                alike[total, group, owned, whole.dims, read.subscripts].append((job, read, sign))
        new: dict[Node, Node] = {}
        for (host, _, own_sign), *guests in alike.values():
            for job, read, sign in guests:
                job.host, new[read] = host, const(0.0)
                if sign != own_sign:
                    _set_body(job, Apply("float", "neg", (job.table.body,)))
        for node in reversed(steps):
            new[node] = Apply(node.kind, node.op, tuple(new.get(x, x) for x in node.args))
        _set_body(reader, new.get(reader.table.body, reader.table.body))


def _private_steps(job: Job, uses: Counter[Node]) -> list[Apply]:
    """The elementwise steps that nothing else needs, not even its own folds. Operands come last."""
    steps, own_uses = [], Counter([job.table.body])
    for node in reversed(list(postorder([job.table.body], lambda node: isinstance(node, Apply)))):
        if isinstance(node, Apply) and own_uses[node] == uses[node] and node not in job.stored:
            steps.append(node)
            own_uses.update(node.args)
    return steps


def _addends(steps: list[Apply], uses: Counter[Node]) -> Iterator[tuple[Load, Node, int]]:
    """Each read that only one sum needs, with that sum and its sign there."""
    within: dict[Node, tuple[Node, int]] = {}
    for step in (step for step in steps if step.op in SIGNS):
        total, sign = within.get(step, (step, 1))
        signs = zip(step.args, SIGNS[step.op], strict=True)
        within |= {x: (total, sign * n) for x, n in signs if uses[x] == 1}
    return ((node, *place) for node, place in within.items() if isinstance(node, Load))


def _is_a_scatter(whole: Table, uses: Counter[Node]) -> bool:
    is_direct = all(isinstance(key, Index) for key in whole.keys)
    return (whole.op, whole.kind, uses[whole]) == ("sum", "float", 1) and not is_direct


def _set_body(job: Job, body: Node) -> None:
    old = job.table
    job.table = Table(old.kind, old.dims, old.op, old.over, old.keys, body)
