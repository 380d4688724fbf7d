"""Combines the witnesses of bad data, so that checking a fold costs no more than the fold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lossc.ir.build import TRUE, all_of, apply, conjuncts, const, select, unmask
from lossc.ir.indexing import reduce, tabulate
from lossc.ir.linear import combine, difference, is_nonnegative
from lossc.ir.nodes import Apply, Index, Node, postorder
from lossc.ir.program import Fault
from lossc.ir.special import INT_MAX
from lossc.passes.positions import Terms, by_position

Faults = dict[Fault, Node]
NO_FAULT = const(INT_MAX)
_MOST_READS = 32  # a witness shares its parts, and so may be vast when it is spelt out
_Read = tuple[tuple[Node, ...], Node]  # the conditions under which it is bad, and its witness then


def merge(*parts: Faults) -> Faults:
    merged: Faults = {}
    for part in parts:
        for fault, witness in part.items():
            if witness is not NO_FAULT:
                merged[fault] = apply("min", merged[fault], witness) if fault in merged else witness
    return merged


def only_if(condition: Node, faults: Faults) -> Faults:
    """A read that the condition keeps in range needs no check."""
    given = conjuncts(condition)
    return {
        fault: select(condition, witness, NO_FAULT)
        for fault, witness in faults.items()
        if not any(_exclude(a, b) for a in given for b in unmask(witness, NO_FAULT)[0])
    }


def _exclude(*tests: Node) -> bool:
    """True for inequalities of integers that cannot all hold."""
    excesses = [
        (1, difference(test.args[0], test.args[1], int(test.op == "lt")))
        for test in tests
        if isinstance(test, Apply) and test.op in ("lt", "le") and test.args[0].kind == "int"
    ]
    return len(excesses) == len(tests) and is_nonnegative(combine(*excesses, (-1, {None: 1})))


def of_ranges(indices: Iterable[Index], size_faults: Mapping[Node, Faults]) -> Faults:
    """Those of working out their sizes, which an empty range does not excuse."""
    return merge(*(size_faults.get(index.size, {}) for index in indices))


def anywhere(over: Iterable[Index], faults: Faults) -> Faults:
    indices = tuple(over)
    return merge(
        *(
            {fault: _least(indices, part)}
            for fault, witness in faults.items()
            for part in (_parts(witness) if indices else [witness])
        )
    )


def stored(faults: Faults) -> Faults:
    """In tables, each over as few indices as it can be."""
    alike: dict[tuple[Fault, frozenset[Index]], list[Faults]] = {}
    for fault, witness in faults.items():
        for part in _parts(witness):
            alike.setdefault((fault, part.free), []).append({fault: part})
    wholes = (item for parts in alike.values() for item in merge(*parts).items())
    # A read beyond a table gives 0, which must stand for no fault.
    tables = ((fault, tabulate(apply("sub", whole, NO_FAULT))) for fault, whole in wholes)
    return merge(*({fault: apply("add", read, NO_FAULT)} for fault, read in tables))


def _parts(witness: Node) -> list[Node]:
    """Reads at different indices apart. Together they would be no histogram, scan or sort."""

    def is_open(node: Node) -> bool:
        is_masked = unmask(node, NO_FAULT)[1] is not node
        return is_masked or (isinstance(node, Apply) and (node.op, node.kind) == ("min", "int"))

    reads: dict[Node, list[_Read]] = {}
    for node in postorder([witness], is_open):
        conditions, value = unmask(node, NO_FAULT)
        found: list[_Read] = [((), node)]
        if conditions:
            found = [((*conditions, *more), same) for more, same in reads[value]]
        elif is_open(node):
            found = _widest([read for child in node.children for read in reads[child]])
        reads[node] = found if len(found) <= _MOST_READS else [((), node)]
    if all(value.free == witness.free for _, value in reads[witness]):
        return [witness]
    return [select(all_of(conditions), value, NO_FAULT) for conditions, value in reads[witness]]


def _widest(reads: list[_Read]) -> list[_Read]:
    """Without those that another one reports under fewer conditions."""
    return [
        (conditions, value)
        for conditions, value in dict.fromkeys(reads)
        if not any(value is same and set(fewer) < set(conditions) for fewer, same in reads)
    ]


def _least(over: tuple[Index, ...], witness: Node) -> Node:
    conditions, value = unmask(witness, NO_FAULT)
    filters = all_of(c for c in conditions if not c.free.isdisjoint(over))
    if value.free and value.free.isdisjoint(over) and filters is not TRUE:
        # Each term repeats this read, which is therefore made if there is any.
        is_met = apply("eq", reduce("min", over, select(filters, const(0), NO_FAULT)), 0)
        rest = (c for c in conditions if c.free.isdisjoint(over))
        return select(all_of([is_met, *rest]), value, NO_FAULT)
    for moved in by_position(Terms(over[0], conditions, witness)) if len(over) == 1 else ():
        if moved.along.size is over[0].size:  # a lag as long as the row, as in a discounted sum
            term = select(all_of(moved.conditions), moved.value, NO_FAULT)
            return reduce("min", [moved.along], term)
    return reduce("min", over, witness)
