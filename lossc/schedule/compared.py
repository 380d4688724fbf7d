"""Gives a float sum one value wherever it is compared with itself.

An argmax, a rank and the gradient of a maximum all do that. A sum that two kernels add up in
different orders would differ in its last bits, and the maximum would then equal none of its terms.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping
from typing import TypeVar

from lossc.ir.comparisons import exact_tests, is_sum, sides_with_one_source
from lossc.ir.matching import as_read_of
from lossc.ir.nodes import (
    Load,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    is_group,
    postorder,
)
from lossc.ir.program import Program
from lossc.schedule import loops as ir
from lossc.schedule.cost import vectors_in_a_tile
from lossc.schedule.jobs import surface

Outcome = TypeVar("Outcome")


def order_of_terms(kernel: ir.Kernel, nest: Iterable[ir.Loop], is_cpu: bool) -> Hashable:
    """Equal for two nests of loops only if they add their terms in the same order."""
    order: list[Hashable] = []
    for loop in nest:
        counter, has_scan = loop.counter, any(isinstance(s, ir.ScanStep) for s in loop.body)
        order += [counter.size, loop.reverse and (has_scan or (counter.is_lanes and not is_cpu))]
        if counter.is_lanes:
            order.append(vectors_in_a_tile(kernel) if is_cpu else kernel)
        if is_group(counter.size):  # its blocks follow the arrays that the kernel reads
            order.append(kernel)
        if loop.span:
            order.append(loop)
    return tuple(order)


def unsteady_sums(program: Program, orders: Mapping[Node, set[Hashable]]) -> dict[Node, Load]:
    """The compared sums that are added up in several orders, each with a read to replace it by."""
    tests, unsteady = list(exact_tests(program)), dict[Node, Load]()
    for reads in _spellings(tests):
        is_varied = len(set().union(*(orders.get(fold, ()) for fold in reads))) > 1
        if is_varied and any(_meets_itself(test, reads) for test in tests):
            unsteady |= reads
    return unsteady


def compares_unlike_sums(program: Program) -> bool:
    """True if a test may meet one sum in spellings that do not match, as `y[0]` and `y[t]` can be.

    Those agree only while their loops take the same steps.
    """
    related = set(sides_with_one_source(program))
    for test in (test for test in exact_tests(program) if related.issuperset(test.children)):
        sides = [set(postorder([side])) for side in test.children]
        if any(side.isdisjoint(reads) for reads in _spellings([test]) for side in sides):
            return True
    return False


def compared_across(program: Program, cuts: Container[Node]) -> tuple[dict[Node, Load], bool]:
    """The same for sums that several stages would compute, and whether a product is such a sum."""
    tests, unsteady = list(exact_tests(program)), dict[Node, Load]()
    homes = [[_homes(side, cuts) for side in test.children] for test in tests]

    def is_apart(spellings: Collection[Node]) -> bool:
        found = ([{n: side[n] for n in spellings if n in side} for side in both] for both in homes)
        return any(left and right and left != right for left, right in found)

    for reads in filter(is_apart, _spellings(tests)):
        unsteady |= reads
    return unsteady, any(is_apart([n]) for n in postorder(tests) if isinstance(n, Product))


def until_steady(
    program: Program, attempt: Callable[[Program, set[Node]], tuple[Outcome, dict[Node, Load]]]
) -> Outcome:
    """Tries again with the unsteady sums stored. An attempt also gets the tables made so far."""
    tables: set[Node] = set()
    while True:
        outcome, unsteady = attempt(program, tables)
        reads: dict[Node, Node] = {
            fold: read
            for fold, read in unsteady.items()
            if not (read.tensor in tables and fold in read.tensor.children)  # it fills that table
        }
        if not reads:
            return outcome
        # A sum around a replaced one is a new node, and waits for the next round.
        program = program.replaced(reads)
        tables |= {read.tensor for read in unsteady.values()} & {*postorder(program.roots)}


def _homes(root: Node, cuts: Container[Node]) -> dict[Node, set[Node | None]]:
    """For each node within the root, the nearest cuts around it."""
    homes: dict[Node, set[Node | None]] = defaultdict(set)
    homes[root].add(None)
    for node in reversed(list(postorder([root], lambda node: not isinstance(node, Product)))):
        if node in cuts:
            homes[node] = {node}
        for child in () if isinstance(node, Product) else node.children:
            homes[child] |= homes[node]
    return dict(homes)


def _meets_itself(test: Node, spellings: Collection[Node]) -> bool:
    """True if the test's sides have the sum within different folds or tables."""
    left, right = (
        {
            part
            for part in surface(side)
            if isinstance(part, Reduce | Scan | Table)
            if any(node in spellings for node in postorder([part]))
        }
        for side in test.children
    )
    return bool(left and right) and len(left | right) > 1


def _spellings(tests: list[Node]) -> list[dict[Node, Load]]:
    """For each sum within the tests, that sum at any subscripts, as reads of one table."""
    folds = list(filter(is_sum, postorder(tests)))
    folds.sort(key=lambda fold: (-len(fold.free), len([*postorder([fold])]), fold.digest))
    by_table: dict[Node, dict[Node, Load]] = defaultdict(dict)
    for fold in folds:
        read = next(read for general in folds if (read := as_read_of(general, fold)))
        by_table[read.tensor][fold] = read
    return list(by_table.values())
