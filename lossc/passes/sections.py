"""Reads a packed input, such as `x[n, g * K + k]`, from sections that have those indices as dimensions."""

from __future__ import annotations

from dataclasses import dataclass, field

from lossc.ir.build import product, total, unravel
from lossc.ir.indexing import fresh_indices, load, substitute
from lossc.ir.nodes import Index, Input, Load, Node, postorder
from lossc.ir.program import Program, rewrite
from lossc.passes.slices import Slice, as_digits, as_slice, is_whole

Slices = tuple[Slice | None, ...]  # for each dimension of an input; None leaves it as it is
Sections = dict[str, tuple[str, Slices]]  # by name, with the input that each lies in
# Each input's packed dimensions, with the constant at which their interleaved fields begin.
Dims = dict[str, dict[int, int]]


@dataclass(frozen=True)
class Packing:
    dims: Dims = field(default_factory=dict)
    sections: Sections = field(default_factory=dict)
    # Inputs with a single section, which also serves labels and folds over the whole dimension.
    reshapes: dict[str, Slices] = field(default_factory=dict)


def section_of(whole: Input, slices: Slices, name: str) -> Input:
    dims: list[Node] = []
    for dim, own in zip(whole.dims, slices, strict=True):
        dims += [size for size, _ in own.dims] if own else [dim]
    return Input(whole.kind, tuple(dims), name)


class Unpacker:
    """Works while a block is checked, since only then does a label that picks within a section have its range."""

    def __init__(self, packing: Packing) -> None:
        self.dims, self.reshapes = packing.dims, packing.reshapes
        self.sections, self._is_settled = dict(packing.sections), bool(packing.sections)
        self._done: dict[Node, Node] = {}

    def unpacked(self, node: Node) -> Node:
        if not self.dims:
            return node
        self._done = rewrite([node], self._from_a_section, self._done)
        return self._done[node]

    def split(
        self, over: tuple[Index, ...], parts: list[Node], taken: tuple[Index, ...]
    ) -> tuple[tuple[Index, ...], list[Node]]:
        """A fold's indices and parts, with those of a reshape in place of one that runs all over it."""
        if not self.reshapes:
            return over, parts
        nodes = list(postorder(parts))
        places, new = dict[Index, Node](), list[Index]()
        for index in over:
            dims = whole.dims if (whole := self._reshape_along(index, nodes)) else ()
            fresh = fresh_indices((size for size, _ in dims), [*taken, *new])
            new += fresh or [index]
            if fresh:
                places[index] = total(map(product, zip(fresh, (n for _, n in dims), strict=True)))
        return tuple(new), [self.unpacked(substitute(part, places)) for part in parts]

    def _reshape_along(self, index: Index, nodes: list[Node]) -> Slice | None:
        """None if it has any other use or is tested: several indices would make no scan, sort or span."""
        found: set[Slice | None] = set()
        if not any(node.kind == "bool" and index in node.free for node in nodes):
            nodes = [n for n in nodes if not self._is_a_partner(n)]
        for node in nodes:
            if isinstance(node, Load) and isinstance(node.tensor, Input):
                slices = self.reshapes.get(node.tensor.name, [None] * len(node.subscripts))
                places = zip(node.subscripts, node.tensor.dims, slices, strict=True)
                found |= {
                    own if dim is index.size else None for at, dim, own in places if at is index
                }
            elif index in node.children or (node is not index and is_whole(node, index.size)):
                return None
        return found.pop() if len(found) == 1 else None

    def _is_a_partner(self, read: Node) -> bool:
        whole = read.tensor if isinstance(read, Load) else None
        return isinstance(whole, Input) and whole.kind == "float" and whole.name not in self.dims

    def _from_a_section(self, read: Node) -> Node:
        whole = read.tensor if isinstance(read, Load) else None
        if not (isinstance(whole, Input) and whole.name in self.dims):
            return read
        packed, subscripts = self.dims[whole.name], list[Node]()
        slices: list[Slice | None] = []
        for number, (place, dim) in enumerate(zip(read.children[1:], whole.dims, strict=True)):
            found = as_slice(place, dim, packed[number]) if number in packed else (None, [place])
            own = self.reshapes[whole.name][number] if whole.name in self.reshapes else None
            if own and not (found and found[0] == own) and (digits := as_digits(place, own)):
                found = own, digits
            if found is None:  # a later read may yet put a subscript in that index's place
                return read
            slices.append(found[0])
            subscripts += found[1]
        meaning = whole.name, tuple(slices)
        if self._is_settled and meaning not in self.sections.values():
            return read
        name = f"{whole.name}[{', '.join(str(own or '...') for own in slices)}]"
        while self.sections.setdefault(name, meaning) != meaning:  # long sizes are shown cut short
            name += "'"
        return load(section_of(whole, tuple(slices), name), subscripts)


def without_stray_reads(program: Program, packing: Packing) -> Program:
    """A variant's constants may turn a label's read into one that the sections were not found for."""
    names = {whole: name for name, (whole, _) in packing.sections.items()}

    def visit(read: Node) -> Node:
        whole = read.tensor if isinstance(read, Load) else None
        if not (isinstance(whole, Input) and (slices := packing.reshapes.get(whole.name))):
            return read
        subscripts: list[Node] = []
        for place, own in zip(read.children[1:], slices, strict=True):
            subscripts += unravel(place, [size for size, _ in own.dims]) if own else [place]
        return load(section_of(whole, slices, names[whole.name]), subscripts)

    return program.rewrite(visit) if packing.reshapes else program
