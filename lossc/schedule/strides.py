"""Computes the gradient of a strided read, such as `x[2 * b]` or `x[g * K + k]`, where it is needed.

It would otherwise be scattered to a table of float64 as large as the input.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from lossc.ir.build import all_of, apply, const, in_range, mask
from lossc.ir.indexing import fresh_indices, load, reduce, substitute, tabulate
from lossc.ir.linear import linear
from lossc.ir.nodes import Apply, Index, Input, Load, Node, Table, postorder
from lossc.ir.primitives import SIGNS
from lossc.ir.program import Program, Result
from lossc.schedule.memory import Memory


def without_strided_tables(program: Program, memory: Memory, is_cpu: bool) -> Program:
    def visit(read: Node) -> Node:
        if not (isinstance(read, Load) and isinstance(read.tensor, Table)):
            return read
        whole = read.tensor
        pairs = zip(read.subscripts, whole.dims, strict=True)
        if whole.op == "sum" and all(isinstance(i, Index) and i.size is dim for i, dim in pairs):
            # Along the CPU's lanes, each element would be gathered alone.
            keyed = zip(whole.keys, whole.dims, strict=True)
            strided = [dim for key, dim in keyed if _stride(key) or _digits(key)]
            if strided and not (is_cpu and any(map(memory.is_lanes, strided))):
                return _inlined(whole, read.subscripts)
        return read

    return program.rewrite(visit).rewrite(_as_division)


def with_strided_patches(program: Program, names: Iterable[str]) -> Program:
    """Adds the scatters that are left to these results in place, one after another."""
    results, patches = dict(program.results), dict(program.patches)
    for name in (name for name in names if name not in patches):
        rest, scatters = _without_scatters(result := results[name])
        if scatters:
            own = Input("float", result.dims, name)
            results[name] = replace(result, node=rest)
            patches[name] = tuple(_added_to(own, *each) for each in scatters)
    return replace(program, results=results, patches=patches)


def _without_scatters(result: Result) -> tuple[Node, list[tuple[int, Table]]]:
    """The rest of a sum, and its strided scatters with their signs."""
    rests: dict[Node, Node] = {}
    taken: dict[Node, list[tuple[int, Table]]] = defaultdict(list)
    for node in postorder([result.node], lambda node: getattr(node, "op", "") in SIGNS):
        match node:
            case Load(tensor=Table() as whole) if node.subscripts == result.indices:
                if whole.dims == result.dims and _meets_no_cell_twice(whole):
                    rests[node], taken[node] = const(0.0), [(1, whole)]
            case Apply() if node.op in SIGNS:
                rests[node] = apply(node.op, *(rests.get(arg, arg) for arg in node.args))
                for sign, arg in zip(SIGNS[node.op], node.args, strict=True):
                    taken[node] += [(sign * own, whole) for own, whole in taken[arg]]
    return rests.get(result.node, result.node), taken[result.node]


def _meets_no_cell_twice(whole: Table) -> bool:
    strides = [_stride(key) for key in whole.keys]
    movers = [found[0] if found else key for key, found in zip(whole.keys, strides, strict=True)]
    is_a_scatter = (whole.op, whole.kind) == ("sum", "float") and any(strides)
    return is_a_scatter and Counter(movers) == Counter(whole.over)


def _added_to(result: Input, sign: int, scatter: Table) -> Table:
    """Its terms are stored, since two scatters often share them."""
    cell = apply("add" if sign > 0 else "sub", load(result, scatter.keys), tabulate(scatter.body))
    return Table("float", scatter.dims, "set", scatter.over, scatter.keys, cell)


def _stride(key: Node) -> tuple[Index, int] | None:
    """The index and its factor, if the key is a multiple of one index plus something fixed."""
    moving = [(atom, count) for atom, count in linear(key).items() if atom and atom.free]
    match moving:
        case [(Index() as index, stride)] if 1 < stride < 2**31:
            return index, stride
    return None


def _digits(key: Node) -> tuple[Index, Index] | None:
    """g and k, if the key is `g * K + k` plus something fixed, and k runs over K."""
    moving = {atom: count for atom, count in linear(key).items() if atom and atom.free}
    for high, low in itertools.permutations(key.free, 2):
        if moving == {apply("mul", high, low.size): 1, low: 1}:
            return high, low
    return None


def _inlined(whole: Table, cell: tuple[Node, ...]) -> Node:
    taken = frozenset[Index]().union(*(place.free for place in cell))
    over = fresh_indices((index.size for index in whole.over), taken)
    places: dict[Index, Node] = dict(zip(whole.over, over, strict=True))
    solved, tests = set[Node](), list[Node]()
    for key, place in zip(whole.keys, cell, strict=True):
        if (found := _stride(key)) and places[found[0]] in over:
            index, stride = found
            multiple = apply("sub", place, apply("sub", key, apply("mul", stride, index)))
            solved.add(places[index])
            places[index] = apply("quotient", multiple, stride)
            is_hit = apply("eq", apply("mod", multiple, stride), 0)
            tests += is_hit, in_range(places[index], index.size)
        elif (digits := _digits(key)) and all(places[index] in over for index in digits):
            flat = apply("sub", place, substitute(key, dict.fromkeys(digits, const(0))))
            for index, op in zip(digits, ("floordiv", "mod"), strict=True):
                solved.add(places[index])
                places[index] = apply(op, flat, digits[1].size)
                tests.append(in_range(places[index], index.size))
    tests += (
        apply("eq", substitute(key, places), i) for key, i in zip(whole.keys, cell, strict=True)
    )
    term = mask(all_of(tests), substitute(whole.body, places))
    return reduce("sum", (index for index in over if index not in solved), term)


def _as_division(node: Node) -> Node:
    is_quotient = isinstance(node, Apply) and node.op == "quotient"
    return apply("floordiv", *node.children) if is_quotient else node
