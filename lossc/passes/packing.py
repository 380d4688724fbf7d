"""Finds the inputs that a block reads in sections alone, which could fill them."""

from __future__ import annotations

from collections.abc import Iterable

from lossc.ir.build import equals
from lossc.ir.nodes import Const, Input, Load, Node, is_group, postorder
from lossc.passes.check import CheckedBlock, check_block
from lossc.passes.modules import Entry
from lossc.passes.parameters import Knowns
from lossc.passes.sections import Dims, Packing, Slices
from lossc.passes.slices import affine, constant_term, sample_sizes
from lossc.runtime.runs import filled_sizes
from lossc.runtime.signature import Section

_MOST_SECTIONS = 8  # each has its own gradient's code, and strides in a GPU's 4 KiB of parameters


def find_packing(entry: Entry, block: CheckedBlock) -> Packing:
    """An input that is also read otherwise gets a second try as a plain reshape, and then stays whole."""
    if any(parameter.kind == "axis" for parameter in block.parameters):
        return Packing()
    plain = {p.name for p in block.parameters if p.default is None and p.kind != "number"}
    dims = {name: own for name, own in _may_be_packed(block.roots).items() if name in plain}
    reshapes: dict[str, Slices] = {}
    order = [p.name for p in block.parameters]
    while dims:
        tried = check_block(entry, Knowns(packing=Packing(dims, {}, reshapes)))
        read = {node.name for node in postorder(tried.roots) if isinstance(node, Input)}
        sections = {name: each for name, each in tried.sections.items() if name in read}
        found = {name: [own for of, own in sections.values() if of == name] for name in dims}
        unfit = [
            name
            for name, own in found.items()
            if name in read
            or (name in reshapes and own != [reshapes[name]])
            or not _can_fill(block.tensors[name], own)
        ]
        if not unfit and len(sections) <= _MOST_SECTIONS:
            return Packing(dims, sections, reshapes)
        if not unfit:  # labels have no gradient, and later inputs seldom do, so they gain least
            unfit = [max(found, key=lambda n: (block.tensors[n].kind != "float", order.index(n)))]
        for name in unfit:
            was_tried = reshapes.pop(name, None)
            if not was_tried and (reshape := _find_reshape(block.tensors[name], found[name])):
                reshapes[name] = reshape
            else:
                del dims[name]
    return Packing()


def _may_be_packed(roots: Iterable[Node]) -> Dims:
    """The dimensions that are read in steps, or from a start that is no mere constant."""
    found: Dims = {}
    for read in postorder(roots):
        if not (isinstance(read, Load) and isinstance(read.tensor, Input)):
            continue
        for number, place in enumerate(read.subscripts):
            form = affine(place) if place.free and not is_group(read.tensor.dims[number]) else None
            steps = [step for index, step in form.items() if index] if form else []
            if form and not (
                isinstance(form[None], Const) and all(equals(step, 1) for step in steps)
            ):
                packed, first = found.setdefault(read.tensor.name, {}), constant_term(form[None])
                packed[number] = min(packed.get(number, first), first)
    return found


def as_section(name: str, whole: str, slices: Slices) -> Section:
    return Section(name, whole, tuple(own.run if own else None for own in slices))


def _can_fill(whole: Input, sections: Iterable[Slices]) -> bool:
    """False for those that overlap or leave gaps at any size, as lags and windows do."""
    every = list(sections)
    parts = [own for slices in every for own in slices if own]
    nodes = [node for own in parts for dim in ((own.start,), *own.dims) for node in dim]
    packed = (dim for dim, own in zip(whole.dims, every[0], strict=True) if own) if every else ()
    records = [as_section("", "", slices) for slices in every]
    return bool(every) and bool(filled_sizes(records, sample_sizes(nodes, packed)))


def _find_reshape(whole: Input, sections: Iterable[Slices]) -> Slices | None:
    """The section that could fill its input alone, with several dimensions for each packed one."""
    split = (each for each in sections if all(len(own.dims) > 1 for own in each if own))
    return next((each for each in split if _can_fill(whole, [each])), None)
