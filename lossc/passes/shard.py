"""Turns a program into one process's share of it, for a dimension that processes split.

The dimension's own symbol keeps its meaning, the whole size. Arrays and loops get a local size
instead, and each fold over the dimension becomes a local fold that the processes then merge.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from lossc.errors import InputError
from lossc.ir.build import apply, mask, select
from lossc.ir.indexing import fresh_indices, has_product, load, rebuild, reduce, table, tabulate
from lossc.ir.nodes import (
    Index,
    Input,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Symbol,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.peaks import as_peak_sum, peak_and_sums
from lossc.ir.program import Program, Result
from lossc.runtime.variant import LOCAL_SIZE, SHARD_OFFSET

_OFFSET = Symbol("int", SHARD_OFFSET, "option")


class UnsplittableError(InputError):
    """The program needs elements that other processes hold."""


def localise(program: Program, whole: Symbol) -> Program:
    shard = _Shard(whole)
    new = shard.new
    for node in postorder(program.roots):
        new[node] = shard.visit(node, [new[child] for child in node.children])

    def local(result: Result) -> Result:
        if sum(index.size is whole for index in result.indices) > 1:
            raise shard.refusal("a result has it twice")
        return Result(tuple(map(shard.index, result.indices)), new[result.node])

    return Program(
        {name: local(result) for name, result in program.results.items()},
        {fault: local(check) for fault, check in program.checks.items()},
        {new[node]: name for node, name in program.names.items() if node in new},
    )


class _Shard:
    def __init__(self, whole: Symbol) -> None:
        self.whole, self.local = whole, Symbol("int", LOCAL_SIZE, "size")
        self.new: dict[Node, Node] = {}

    def refusal(self, cause: str) -> InputError:
        return UnsplittableError(f"'shard' cannot split the dimension {self.whole.name}: {cause}")

    def dim(self, size: Node) -> Node:
        if size is not self.whole and self.whole in postorder([size]):
            raise self.refusal("another size is computed from it")
        return self.local if size is self.whole else size

    def index(self, index: Index) -> Index:
        return Index("int", self.dim(index.size), index.number)

    def places(self, subscripts: Sequence[Node], dims: Sequence[Node]) -> list[Node]:
        pairs = zip(subscripts, dims, strict=True)
        return [
            apply("sub", place, _OFFSET) if dim is self.whole else place for place, dim in pairs
        ]

    def merged(self, op: str, part: Node) -> Node:
        """The fold over the processes of what each has."""
        if any(index.size is self.local for index in part.free):
            raise self.refusal("an element needs elements that other processes hold")
        cell = in_order(part.free)
        own = table("set", [index.size for index in cell], cell, cell, part)
        return load(Merged(part.kind, own.dims, op, own), cell)

    def visit(self, node: Node, children: list[Node]) -> Node:
        if sum(index.size is self.whole for index in node.free) > 1:
            raise self.refusal("the spec pairs each of its elements with others")
        match node, children:
            case Index(), _:
                local = self.index(node)
                return apply("add", local, _OFFSET) if node.size is self.whole else local
            case Input(), _:
                return Input(node.kind, tuple(map(self.dim, node.dims)), node.name)
            case Load(), (Tensor() as tensor, *subscripts):
                return self._load(node, tensor, self.places(subscripts, node.tensor.dims))
            case Reduce(), (body,):
                part = reduce(node.op, map(self.index, node.over), body)
                is_split = any(index.size is self.whole for index in node.over)
                return self.merged(node.op, self._rescaled(node) or part) if is_split else part
            case Scan(), _ if self.dim(node.index.size) is self.local:
                raise self.refusal("the spec has a running sum or maximum along it")
            case Table(), (body, *keys):
                return self._table(node, body, self.places(keys, node.dims))
            case Product(), _:
                return self._product(node, cast("list[Table]", children))
        return rebuild(node, children)

    def _rescaled(self, node: Reduce) -> Node | None:
        """A part of a product's logsumexp, from sums under the process's own peak.

        Waiting for the peak of all would take the product once more.
        """
        found = as_peak_sum(node)
        if not (found and has_product(node)):
            return None
        peak, is_ties = found
        own = peak_and_sums([*map(self.index, peak.over)], self.new[peak.body])
        low, others, ties = map(tabulate, own)
        is_highest, gap = (apply(op, low, self.new[peak]) for op in ("eq", "sub"))
        lowered = apply("times", apply("add", others, ties), apply("exp", gap))
        return mask(is_highest, ties) if is_ties else select(is_highest, others, lowered)

    def _load(self, node: Load, tensor: Tensor, places: list[Node]) -> Node:
        """A label's class is one process's. The others read out of range, which gives 0."""
        pairs = zip(places, tensor.dims, strict=True)
        is_own = all(
            isinstance(p, Index) and p.size is dim for p, dim in pairs if dim is self.local
        )
        found = load(tensor, places)
        if is_own:
            return found
        merged = self.merged("sum", apply("int", found) if node.kind == "bool" else found)
        return apply("ne", merged, 0) if node.kind == "bool" else merged

    def _table(self, node: Table, body: Node, keys: list[Node]) -> Node:
        over, dims = tuple(map(self.index, node.over)), tuple(map(self.dim, node.dims))
        part = Table(node.kind, dims, node.op, over, tuple(keys), body)
        split = [index for index in over if index.size is self.local]
        if not split or (len(split) == 1 and split[0] in keys):
            return part
        if self.local in dims or len(split) > 1:
            raise self.refusal("an element is added to elements that other processes hold")
        return Merged(node.kind, dims, node.op, part)

    def _product(self, node: Product, operands: list[Table]) -> Node:
        left, right, *_ = operands
        dims = tuple(map(self.dim, node.dims))
        is_summed = node.role == "outer" and self.local in right.dims[-node.inner :]
        if dims.count(self.local) + is_summed > 1:
            raise self.refusal("a matrix product needs elements that other processes hold")
        part = node.of(dims, *operands)
        if is_summed:  # the processes add up their parts, which are therefore stored whole
            cell = fresh_indices(dims)
            return Merged(node.kind, dims, "sum", table("set", dims, cell, cell, load(part, cell)))
        if self.local in dims or self.local not in left.dims:
            return part
        return Merged(node.kind, dims, "sum", part)
