"""Recognises a fold, or a term of one, as another at other subscripts."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence

from lossc.ir.build import apply
from lossc.ir.indexing import substitute, table
from lossc.ir.linear import Linear, combine, from_linear, linear
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, Scan, Tensor, in_order, postorder


def as_read_of(general: Node, fold: Node) -> Load | None:
    """The fold as a read of the general one's table."""
    if _outline(general) != _outline(fold):
        return None
    indices = in_order(general.free)
    choices = (
        sorted({*_whole_places(index, fold), *_shifted_places(index, general, fold)}, key=_plainest)
        for index in indices
    )
    for chosen in itertools.product(*choices):
        if substitute(general, dict(zip(indices, chosen, strict=True))) is fold:
            whole = table("set", [index.size for index in indices], indices, indices, general)
            pairs = zip(indices, chosen, strict=True)
            return Load(fold.kind, whole, tuple(_wrapped(general, *pair) for pair in pairs))
    return None


def place_of_term(over: Sequence[Index], term: Node, node: Node) -> dict[Index, Node] | None:
    """The values of these indices for which the term is the node."""
    choices = (sorted(set(_whole_places(index, node)), key=_plainest) for index in over)
    places = (dict(zip(over, chosen, strict=True)) for chosen in itertools.product(*choices))
    return next((place for place in places if substitute(term, place) is node), None)


def _wrapped(general: Node, index: Index, place: Node) -> Node:
    """A fold that is circular in the index has values past the table's end."""
    after = apply("add", index, 1)
    shifts = after, apply("mod", after, index.size)
    plain, circular = (substitute(general.children[0], {index: shift}) for shift in shifts)
    return apply("mod", place, index.size) if plain is circular else place


def _plainest(place: Node) -> tuple[bool, int]:
    return not isinstance(place, Index), place.digest


def _outline(fold: Node) -> Hashable:
    assert isinstance(fold, Reduce | Scan)
    return fold.op, isinstance(fold, Reduce) and tuple(index.size for index in fold.over)


def _parts(fold: Node) -> Iterator[Node]:
    return postorder([fold], lambda node: not isinstance(node, Tensor))


def _whole_places(index: Index, fold: Node) -> Iterator[Node]:
    """What the fold has along the index's dimension."""
    yield from (own for own in fold.free if own.size is index.size)
    for read in (node for node in _parts(fold) if isinstance(node, Load)):
        pairs = zip(read.subscripts, read.tensor.dims, strict=True)
        yield from (
            place for place, size in pairs if size is index.size and place.free <= fold.free
        )


def _shifted_places(index: Index, general: Node, fold: Node) -> Iterator[Node]:
    """What the index must be for a sum in the general fold, such as `index + k`, to be the fold's."""
    for (steps, ours), (other_steps, theirs) in itertools.product(
        _offsets(general), _offsets(fold)
    ):
        if steps == other_steps and (factor := ours.get(index)):
            scaled = combine((1, theirs), (-1, ours), (factor, {index: 1}))
            if not any(n % factor for n in scaled.values()):
                place = from_linear({atom: n // factor for atom, n in scaled.items()})
                yield from [place] if place.free <= fold.free else []


def _offsets(fold: Node) -> Iterator[tuple[list[int], Linear]]:
    """For each integer sum, the steps of what the fold binds, and the rest."""
    for node in _parts(fold):
        if isinstance(node, Apply) and node.kind == "int":
            form = linear(node)
            fixed = {atom: n for atom, n in form.items() if not atom or atom.free <= fold.free}
            yield sorted(n for atom, n in form.items() if atom not in fixed), fixed
