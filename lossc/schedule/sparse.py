"""Spares the gradient of a sparse gather its table of float64, which is as large as the input.

Where whole rows are picked, each row that occurs gets a *slot* in a compact table. Where single
elements are, the gradient is written as if none were, and a *patch* then sets those few again.
A gradient that is 0 wherever nothing was picked is *blank*: the CPU clears it, and patches the rest.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from lossc.ir.build import (
    all_of,
    apply,
    const,
    equals,
    extent,
    flat_position,
    in_range,
    mask,
    product,
    select,
    unmask,
)
from lossc.ir.indexing import fresh_indices, load, reduce, substitute, table, tabulate
from lossc.ir.nodes import (
    Apply,
    Index,
    Load,
    Node,
    Reduce,
    Scan,
    Table,
    in_order,
    postorder,
    reads_data,
)
from lossc.ir.program import Program, Result, rewrite
from lossc.runtime.variant import Layout, subject
from lossc.schedule.jobs import surface

_ZERO = const(0.0)


class _Scatter:
    """A sum by keys that data chooses, as a result reads it: each cell once."""

    def __init__(self, read: Load, whole: Table) -> None:
        self.read, self.whole = read, whole
        places = list(enumerate(zip(whole.keys, whole.dims, strict=True)))
        self.direct = {key: i for i, (key, dim) in places if _is_whole(key, dim)}
        self.picked = [i for i, _ in places if i not in self.direct.values()]
        self.in_keys = frozenset[Index]().union(*(whole.keys[i].free for i in self.picked))
        self.picks = in_order(index for index in self.in_keys if index not in self.direct)

    def renaming(self, subscripts: tuple[Node, ...], taken: frozenset[Index]) -> dict[Index, Node]:
        """Its indices as a reader at these subscripts sees them."""
        own = [index for index in self.whole.over if index not in self.direct]
        fresh = fresh_indices((index.size for index in own), taken)
        shared = {i: subscripts[self.direct[i]] for i in self.whole.over if i in self.direct}
        return shared | dict(zip(own, fresh, strict=True))

    def places(self) -> dict[Index, Node]:
        """Its keys, for those of the result's indices that data picks."""
        subscripts = self.read.subscripts
        renaming = self.renaming(subscripts, self.read.free)
        return {
            index: substitute(self.whole.keys[i], renaming)
            for i in self.picked
            if isinstance(index := subscripts[i], Index)
        }


def _is_whole(place: Node, dim: Node) -> bool:
    return isinstance(place, Index) and place.size is dim


def with_sparse_scatters(program: Program, layout: Layout, may_clear: bool) -> Program:
    results, patches = dict(program.results), dict(program.patches)
    reads: dict[Node, Node]
    for name, result in program.results.items():
        if subject(name) in layout.slotted:
            scatters = _scatters(result)
            reads = {each.read: _in_slots(each) for each in scatters}
            results[name] = replace(result, node=(whole := _with(result.node, reads)))
            if may_clear and scatters and is_blank(_unpicked(result, scatters)):
                results[name], picked = replace(result, node=_ZERO), (s.places() for s in scatters)
                patches[name] = tuple(_at(result, at, substitute(whole, at)) for at in picked)
        elif subject(name) in layout.patched and (scatters := _patchable(result)):
            results[name] = _unpicked(result, scatters)
            patches[name] = tuple(_patch(result, each, scatters) for each in scatters)
        elif subject(name) in layout.patched and may_clear and (places := _own_pick(result)):
            results[name] = replace(result, node=_ZERO)
            patches[name] = (_at(result, places, _stored(substitute(result.node, places))),)
    return replace(program, results=results, patches=patches)


def is_blank(result: Result) -> bool:
    return equals(result.node, 0)


def _unpicked(result: Result, scatters: list[_Scatter]) -> Result:
    return replace(result, node=_with(result.node, {each.read: _ZERO for each in scatters}))


def _own_pick(result: Result) -> dict[Index, Node]:
    """The places that a row's labels name, if the result is 0 at all others."""
    places: dict[Index, Node] = {}
    tests = (test for test in unmask(result.node, _ZERO)[0] if getattr(test, "op", "") == "eq")
    for index, label in (pair for test in tests for pair in itertools.permutations(test.children)):
        if isinstance(index, Index) and reads_data(label):
            tried = places | {index: label}
            is_tangled = any(not place.free.isdisjoint(tried) for place in tried.values())
            places = places if is_tangled else tried
    return places


def _at(result: Result, places: dict[Index, Node], value: Node) -> Table:
    keys = [places.get(index, index) for index in result.indices]
    over = frozenset[Index]().union(*(key.free for key in keys))
    return table("set", result.dims, over, keys, value)


def _with(root: Node, replacements: dict[Node, Node]) -> Node:
    finished: dict[Node, Node] = {n: n for n in surface(root) if not isinstance(n, Apply)}
    return rewrite([root], lambda node: node, finished | replacements)[root]


def _scatters(result: Result) -> list[_Scatter]:
    found = (
        _Scatter(read, read.tensor)
        for read in postorder([result.node], lambda node: isinstance(node, Apply))
        if isinstance(read, Load) and isinstance(read.tensor, Table)
        if (read.tensor.op, read.kind) == ("sum", "float")
        if reads_data(*read.tensor.keys)
        if len(read.subscripts) == len(result.indices) and set(read.subscripts) == {*result.indices}
        if all(map(_is_whole, read.subscripts, read.tensor.dims))
    )
    return [each for each in found if each.picks]


def _in_slots(scatter: _Scatter) -> Node:
    """A row's slot is the first pick that names it."""
    whole, subscripts = scatter.whole, scatter.read.subscripts
    naming = [
        i for i, key in enumerate(whole.keys) if i in scatter.picked or key in scatter.in_keys
    ]
    dims, keys = ([items[i] for i in naming] for items in (whole.dims, whole.keys))
    sizes = [extent(index.size) for index in scatter.picks]
    first = table("min", dims, scatter.in_keys, keys, flat_position(scatter.picks, sizes))
    slot = select(all_of(map(in_range, keys, dims)), load(first, keys), const(-1))

    def compact(items: tuple[Node, ...], picked: Node) -> list[Node]:
        return [picked, *(items[i] for i in scatter.direct.values())]

    cells = compact(whole.dims, product(sizes))
    sums = table("sum", cells, whole.over, compact(whole.keys, slot), whole.body)
    return load(sums, compact(subscripts, load(first, [subscripts[i] for i in naming])))


def _patchable(result: Result) -> list[_Scatter]:
    """Its scatters, unless a patch would need a table of a fold that differs from cell to cell."""
    scatters = _scatters(result)
    picked = {each.read.subscripts[i] for each in scatters for i in each.picked}
    folds = (node for node in surface(result.node) if isinstance(node, Reduce | Scan))
    return scatters if all(picked.isdisjoint(fold.free) for fold in folds) else []


def _patch(result: Result, scatter: _Scatter, every: list[_Scatter]) -> Table:
    """The result at one scatter's keys. It reads tables alone, since an input may be overwritten."""
    places, reads = scatter.places(), {each.read: each for each in every}
    found: dict[Node, Node] = {}  # for what depends on a scatter
    for node in postorder([result.node], lambda node: isinstance(node, Apply)):
        if isinstance(node, Load) and node in reads:
            found[node] = _gathered(
                reads[node], tuple(substitute(s, places) for s in node.subscripts)
            )
        elif isinstance(node, Apply) and not found.keys().isdisjoint(node.args):
            args = (found.get(arg) or _stored(substitute(arg, places)) for arg in node.args)
            found[node] = apply(node.op, *args)
    return _at(result, {i: _stored(place) for i, place in places.items()}, found[result.node])


def _gathered(scatter: _Scatter, subscripts: tuple[Node, ...]) -> Node:
    """One cell, as the sum of the terms that have its keys."""
    whole, taken = scatter.whole, frozenset[Index]().union(*(place.free for place in subscripts))
    renaming = scatter.renaming(subscripts, taken)
    hits = (
        apply("eq", substitute(_stored(whole.keys[i]), renaming), _stored(subscripts[i]))
        for i in scatter.picked
    )
    term = reduce("sum", set(whole.over) - scatter.in_keys - scatter.direct.keys(), whole.body)
    picks = frozenset[Index]().union(*(renaming[index].free for index in scatter.picks))
    return reduce("sum", picks, mask(all_of(hits), substitute(_stored(term), renaming)))


def _stored(node: Node) -> Node:
    is_labels = isinstance(node, Load) and node.kind == "int"
    reads = [n for n in postorder([node]) if isinstance(n, Load)]
    is_plain = is_labels and all(read.kind == "int" for read in reads)
    return tabulate(node) if reads and not is_plain else node
