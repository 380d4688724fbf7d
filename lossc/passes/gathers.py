"""Finds the reads and the histograms whose places data chooses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from lossc.ir.build import extent, product
from lossc.ir.limits import limited
from lossc.ir.nodes import Index, Input, Load, Node, Table, in_order, is_histogram, reads_data
from lossc.ir.pairs import masked_sides
from lossc.ir.printer import show
from lossc.ir.windows import growing_with
from lossc.passes.formulas import to_dim, to_formula
from lossc.runtime.signature import Gather, Histogram, Span


def _chosen(places: Iterable[Node]) -> tuple[list[Node], frozenset[Index]]:
    """Those that data chooses or that are computed from the same indices, and those indices.

    A constant or a shift of some other index is a place within the chosen row.
    """
    computed = [place for place in places if not isinstance(place, Index)]
    by_data = [p for p in computed if reads_data(p)]
    indices = frozenset[Index]().union(*(place.free for place in by_data))
    chosen = [place for place in computed if place in by_data or place.free & indices]
    return chosen, frozenset[Index]().union(*(place.free for place in chosen))


def find_gathers(nodes: Iterable[Node]) -> Iterator[Gather]:
    """Reads of a float input that make several picks for each place in its other dimensions."""
    for read in nodes:
        if not (isinstance(read, Load) and isinstance(read.tensor, Input) and read.kind == "float"):
            continue
        if picks := in_order(_chosen(read.subscripts)[1].difference(read.subscripts)):
            yield _gather(read.tensor.name, read, picks)


def _gather(name: str, read: Load, picks: Iterable[Index]) -> Gather:
    chosen, varying = _chosen(read.subscripts)
    pairs = list(zip(read.subscripts, read.tensor.dims, strict=True))
    sizes = (
        [index.size for index in picks],
        [dim for place, dim in pairs if place in chosen],
        [dim for place, dim in pairs if place not in chosen and place not in varying],
        [dim for place, dim in pairs if place in varying],
    )
    return Gather(name, *(to_formula(product(map(extent, each))) for each in sizes))


def find_own_picks(nodes: Collection[Node]) -> Iterator[Gather]:
    """The float inputs that are read only at one label for each row."""
    reads: dict[Input, list[Load]] = defaultdict(list)
    for read in nodes:
        if isinstance(read, Load) and isinstance(read.tensor, Input) and read.kind == "float":
            reads[read.tensor].append(read)
    for whole, own in reads.items():
        chosen, varying = _chosen(own[0].subscripts)
        is_alone = all(_chosen(read.subscripts)[0] == chosen for read in own)
        if chosen and is_alone and varying <= set(own[0].subscripts):
            yield _gather(whole.name, own[0], ())


def find_picked_rows(nodes: Collection[Node]) -> Iterator[str]:
    """The dimensions along which rows are read or added to, when data alone says which row."""
    reads = (n for n in nodes if isinstance(n, Load) and isinstance(n.tensor, Input))
    read_whole = {read.tensor for read in reads if not _chosen(read.subscripts)[0]}
    for node in nodes:
        if isinstance(node, Table) or (isinstance(node, Load) and node.tensor not in read_whole):
            places = node.subscripts if isinstance(node, Load) else node.keys
            varying = _chosen(places)[1]
            is_input = isinstance(node, Load) and isinstance(node.tensor, Input)
            for place in places[-1:] if is_input else places:  # a table's order is ours to choose
                if varying and isinstance(place, Index) and place not in varying:
                    yield show(place.size)


def find_spans(nodes: Collection[Node]) -> Iterator[Span]:
    found = dict.fromkeys(limited(nodes, [n.dims for n in nodes if isinstance(n, Input)]))
    spanned = {index for index, _ in found}
    rows: dict[Node, set[str]] = defaultdict(set)
    for read in nodes:
        match read:
            case Load(
                tensor=Input(), kind="float", subscripts=(*_, Index() as row, Index() as end)
            ):
                if row in spanned and end not in spanned:
                    rows[row.size].add(show(end.size))
    # A narrowed range may come to run over its whole dimension, to share its gradient's kernel.
    sizes = (
        (size, readers)
        for index, readers in found
        for size in (index.size, *sorted(growing_with(index.size), key=show))
    )
    for size, readers in dict.fromkeys(sizes):
        count = to_formula(product(map(extent, readers)))
        yield Span(to_dim(size), count, tuple(sorted(rows[size])))


def find_masked_sides(roots: Collection[Node]) -> Iterator[Span]:
    sizes = ((own.size, *(each.size for each in others)) for own, others in masked_sides(roots))
    for own, *others in dict.fromkeys(sizes):
        yield Span(to_dim(own), to_formula(product(map(extent, others))), (), is_masked=True)


def find_histograms(nodes: Iterable[Node]) -> Iterator[Histogram]:
    for whole in (node for node in nodes if isinstance(node, Table) and is_histogram(node)):
        terms = [index.size for index in whole.over if index not in whole.keys]
        pairs = zip(whole.keys, whole.dims, strict=True)
        cells = [dim for key, dim in pairs if not isinstance(key, Index)]
        yield Histogram(*(to_formula(product(map(extent, sizes))) for sizes in (terms, cells)))


def scattered_dims(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those of the terms and of the cells, where each row has a histogram or makes several picks."""
    for node in nodes:
        if isinstance(node, Table) and is_histogram(node):
            places, dims, indices = node.keys, node.dims, set(node.over)
        elif isinstance(node, Load) and node.kind == "float" and reads_data(*node.subscripts):
            places, dims, indices = node.subscripts, node.tensor.dims, set(node.free)
        else:
            continue
        if (terms := indices.difference(places)) and terms != indices:
            yield from (index.size for index in in_order(terms))
            yield from (d for p, d in zip(places, dims, strict=True) if not isinstance(p, Index))
