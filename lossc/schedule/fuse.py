"""Groups jobs into kernels, so that those which read the same data read it together."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from graphlib import TopologicalSorter

from lossc.ir.build import const
from lossc.ir.conditions import masks_and_weights, vanishes
from lossc.ir.nodes import Input, Node, Table, postorder
from lossc.runtime.variant import subject
from lossc.schedule.jobs import Cutter, Job
from lossc.schedule.memory import Rows


@dataclass(eq=False)
class Group:
    """The jobs of one kernel. It runs after every group of a lower stage."""

    stage: int
    rows: Rows
    jobs: list[Job]

    def rows_with(self, job: Job) -> Rows | None:
        """The rows that the group would have with this job in it; None if it does not fit."""
        if (rows := self._common_rows(job)) is None:
            return None
        if not _walks_alike([*self.jobs, job], rows):
            return None
        # Copies limit how finely those rows can be cut, so some others must stay free of them.
        copying = [member for member in (*self.jobs, job) if member.copied_along(rows)]
        is_needless = any(member.rows is None for member in copying)
        return None if is_needless or len({m.copied_along(rows) for m in copying}) > 1 else rows

    def _common_rows(self, job: Job) -> Rows | None:
        if job.chain or self.jobs[0].chain:
            return None
        rows = job.domain if job.rows is None else job.rows
        if rows == self.rows:
            return rows
        is_rigid = any(member.rows is not None for member in self.jobs)
        if not any(isinstance(node, Input) for node in self.common(job)):
            return None
        if job.rows is None and is_rigid and self.rows and self.rows < job.domain:
            return self.rows
        return job.rows if job.rows and not is_rigid and job.rows < self.rows else None

    def skips_other_rows(self, job: Job, every: list[Job]) -> bool:
        """Together, two inputs with masks of their own could skip no row. Some job may need both."""
        if job.rows != self.rows:
            return False
        alike = (other for other in every if other.rows == job.rows and _share_a_row(job, other))
        if any(_share_a_row(member, other) for other in (job, *alike) for member in self.jobs):
            return False
        own, others = _masks(job), [_masks(each) for each in self.jobs if each.rows]
        return bool(own) and any(masks and masks.isdisjoint(own) for masks in others)

    def common(self, job: Job) -> set[Node]:
        return {node for member in self.jobs for node in member.nodes & job.nodes}


def _share_a_row(job: Job, other: Job) -> bool:
    rows = other.rows or Rows()
    return any(node.kind == "float" and node.free > rows for node in job.nodes & other.nodes)


def _masks(job: Job) -> set[Node]:
    """The conditions without which a row of it is 0."""
    body, rows = job.table.body, job.rows or ()
    is_vital = functools.partial(vanishes, body, const(0, body.kind))
    return set(masks_and_weights(body, rows, is_vital))


def _walks_alike(jobs: list[Job], rows: Rows) -> bool:
    """A map only gains from others' rows if they walk its data. A few samples' would starve it."""

    def dims(indices: Rows) -> set[Node]:
        return {size for size in postorder(i.size for i in indices) if not size.children}

    walks = {node.free for job in jobs if job.rows is not None for node in job.nodes}
    maps = (dims(job.domain - rows) for job in jobs if job.rows is None and job.domain != rows)
    return all(any(own <= dims(walk) for walk in walks) for own in maps)


def complete(roots: list[Job], cutter: Cutter) -> list[Job]:
    """The roots and all the jobs that they need, each listing what it must run after."""
    by_table: dict[Table, Job] = {job.table: job for job in roots if job.result is None}
    jobs = list(roots)
    for job in jobs:
        for table in job.needs:
            if table not in by_table:
                by_table[table] = cutter.cut(table)
                jobs.append(by_table[table])
            job.after.append(by_table[table])
    return jobs


def _earliest_stages(jobs: list[Job], may_wait: bool) -> dict[Job, int]:
    """What only goes on to make a scalar from another job's table waits for the arrays.

    That job, such as each sequence's sum, can then join the kernel of the gradient.
    """
    order = list(TopologicalSorter({job: job.after for job in jobs}).static_order())
    for_arrays: set[Job] = set()
    for job in reversed(order):
        if job in for_arrays or (job.result and job.domain):
            for_arrays.update([job, *job.after])
    ranks = {job: _largest_rank(job) for job in jobs}
    small = {job for job in jobs if may_wait and ranks[job] < max(ranks.values())} - for_arrays
    earliest: dict[Job, int] = {}
    for job in sorted(order, key=lambda job: job not in for_arrays):
        earliest[job] = max((earliest[other] + 1 for other in job.after), default=0)
        if job in small and not for_arrays.issuperset(job.after):
            earliest[job] = max([earliest[job], *(earliest[other] + 1 for other in for_arrays)])
    return earliest


def _floats(job: Job) -> set[Input]:
    return {node for node in job.nodes if isinstance(node, Input) and node.kind == "float"}


def _largest_rank(job: Job) -> int:
    return max((len(node.dims) for node in _floats(job)), default=-1)


def _holds_up_a_sum(result: Job, earliest: dict[Job, int]) -> bool:
    """True for a parameter's gradient, such as a bias's, whose terms a later kernel could add up."""
    own = subject(result.result or "")
    sums = (job for job in result.after if job.table.op == "sum")
    return all(each.name == own for each in _floats(result)) and any(
        other.result and other.domain and earliest[other] > earliest[terms]
        for terms, other in itertools.product(sums, earliest)
        if terms not in other.after
        if any(each.name != own for each in _floats(terms) & _floats(other))
    )


def fuse(jobs: list[Job], may_wait: bool) -> list[Group]:
    earliest = _earliest_stages(jobs, may_wait)
    last, results = max(earliest.values()) + 1, (job for job in jobs if job.result)
    # A scalar waits too, and so holds up nothing.
    waiting = [j for j in results if not j.domain or (may_wait and _holds_up_a_sum(j, earliest))]
    earliest |= dict.fromkeys(waiting, last)
    latest = dict.fromkeys(jobs, last)
    groups: list[Group] = []
    # Readers come first, so that a job knows how late it may run.
    for job in sorted(jobs, key=lambda j: (-earliest[j], j.rows is None, -len(j.domain))):
        fitting = [
            (len(group.common(job)), group, rows)
            for group in groups
            if earliest[job] <= group.stage <= latest[job]
            if (rows := group.rows_with(job)) is not None and not group.skips_other_rows(job, jobs)
        ]
        if fitting:
            _, group, rows = max(fitting, key=lambda fit: fit[0])
            group.rows = rows
            group.jobs.append(job)
        else:
            group = Group(earliest[job], job.domain if job.rows is None else job.rows, [job])
            groups.append(group)
        for other in job.after:
            latest[other] = min(latest[other], group.stage - 1)
    # A result may overwrite an input, so its kernel goes last in its stage.
    return sorted(groups, key=lambda g: (g.stage, any(job.result for job in g.jobs)))
