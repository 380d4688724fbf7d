"""Variants of a signature without a call: the usual one, and the set that a package needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lossc.runtime.gathers import SHORTEST_SLOT, with_picking_lanes
from lossc.runtime.layout import SHORTEST_RUN, folded_dims
from lossc.runtime.signature import Parameter, Signature
from lossc.runtime.variant import VALUE, Layout, Variant, seed_name, value_and_gradients

_MOST_BAKED_FLAGS = 3


@dataclass(frozen=True)
class Wish:
    target: str = "c"
    dtype: str = "float32"
    wrt: tuple[str, ...] | None = None  # None for the default; empty for the value alone
    outputs: tuple[str, ...] = ()
    integers: frozenset[str] = frozenset()  # the `number` inputs that hold them


def _lead(signature: Signature) -> Parameter:
    return max(signature.tensors, key=lambda p: (p.default is None, len(p.dims or ())))


def layouts(signature: Signature, target: str = "c", wrt: Sequence[str] = ()) -> list[Layout]:
    """A layout near each that the runtime can choose for the main input; the usual one is first."""
    lead = _lead(signature)
    places = range(len(lead.dims or ()))
    texts = folded_dims(signature, lead.dims or (), wrt)
    folded = [(i,) for i, dim in enumerate(lead.dims or ()) if dim.text in texts]
    if not places or signature.has_products:  # a product's chunks have a layout of their own
        return [Layout((lead.name, places[-1])) if places else Layout()]
    sizes = [dim.size for dim in lead.dims or ()]
    long = [i for i in places if not isinstance(size := sizes[i], int) or size >= SHORTEST_RUN]
    lanes = (long or [places[-1]])[::-1]
    groups = [i for i, dim in enumerate(lead.dims or ()) if dim.is_group]
    rows = {  # the dimensions that the CPU may take as one short row
        i: tuple(places[i + 1 :]) if target == "c" and max(groups, default=0) <= i else ()
        for i in lanes
    }
    fewest = 1 if (lead.dims or ())[-1].text in signature.sequential_dims else 2
    found = [
        Layout((lead.name, i), split, inner=rows[i] if split == (i,) else ())
        for split in [(), *folded]
        for i in lanes
    ]
    if len(places) > 1 and not (folded or places[-1] in groups):
        found.append(Layout((lead.name, places[-2]), inner=(places[-1],)))
    found += [Layout((lead.name, i), inner=rows[i]) for i in lanes if len(rows[i]) >= fewest]
    return found


def variant(
    signature: Signature,
    wish: Wish,
    reduction: str | None = None,
    layout: Layout | None = None,
    baked: Sequence[tuple[str, float]] | None = None,
) -> Variant:
    """With `baked` it takes every optional input and any other option's value; else none."""
    reduction = reduction or ("mean" if signature.is_loss else "none")
    types = {"int": "int64", "bool": "bool"}
    dtypes = {
        p.name: "int64" if p.name in wish.integers else types.get(p.kind, wish.dtype)
        for p in signature.tensors
        if p.default is None or baked is not None or p.name in (wish.wrt or ())
    }
    floats = [name for name, dtype in dtypes.items() if "float" in dtype]
    is_differentiable = signature.result_kind(VALUE, dtypes) == "float"
    wrt = tuple(floats[:1] if is_differentiable else ()) if wish.wrt is None else wish.wrt
    real = "float64" if wish.dtype == "float64" and floats else "float32"
    if baked is None:
        baked = [(p.name, p.default) for p in signature.options if p.default is not None]
    elif wrt:
        dtypes[seed_name(1, VALUE)] = real
    return Variant(
        value_and_gradients(reduction, wish.outputs, wrt),
        wish.target,
        real,
        tuple(sorted(dtypes.items())),
        tuple(baked),
        layout or layouts(signature)[0],
        chunks="rows" if signature.has_products else "",
    )


def _reductions(signature: Signature) -> list[str]:
    return ["none", "any"] if signature.is_loss else ["none"]


def general(
    signature: Signature, wish: Wish, layout: Layout, fixed: Sequence[tuple[str, float]] = ()
) -> Iterator[Variant]:
    """Variants that between them take any reduction, optional input and option but the `fixed`."""
    flags = [p.name for p in signature.options if p.kind == "bool"][:_MOST_BAKED_FLAGS]
    for values in itertools.product([False, True], repeat=len(flags)):
        for reduction in _reductions(signature):
            baked = [*zip(flags, values, strict=True), *fixed]
            yield variant(signature, wish, reduction, layout, baked)


def _with_spans(signature: Signature, wish: Wish) -> list[Layout]:
    """The usual layout, and those that a long spanned dimension gets."""
    spanned = [span.dim for span in signature.spans]
    long = [(i,) for i, dim in enumerate(_lead(signature).dims or ()) if dim in spanned]
    usual, *others = layouts(signature, wish.target, wish.wrt or ())
    chosen = [usual, *(each for each in others if each.split in long)] if spanned else []
    sorts = tuple(dim.text for dim in signature.sorted_if_long)
    return [replace(layout, sorted_dims=sorts) for layout in chosen]


def for_a_package(signature: Signature, wish: Wish) -> Iterator[Variant]:
    """General variants for any call, and lean ones for calls with the default options.

    A formula that an option switches on slows a kernel even when it is off, so there are also
    general variants without those.
    """
    for layout in (
        layouts(signature.unpacked, wish.target, wish.wrt or ()) if signature.unpacked else ()
    ):
        yield from (replace(each, unpacks=True) for each in general(signature, wish, layout))
    switches = [p for p in signature.options if p.is_switch and p.kind != "bool"]
    unswitched = [(p.name, p.default) for p in switches if p.default is not None]
    has_defaults = any(p.default is not None and p.kind != "axis" for p in signature.parameters)
    every = layouts(signature, wish.target, wish.wrt or ())
    if wish.target == "cuda" and every[0].lanes:
        every.append(replace(every[0], has_long_lanes=True))
    if wish.target == "c":
        picking = (with_picking_lanes(layout, signature) for layout in every)
        every += [layout for layout in picking if layout.picking_dims]
        every += [replace(every[0], has_sparse_cells=True)] * bool(signature.histograms)
    movers = (
        s for s in signature.slides if s.step > 1 or s.mover.text not in signature.folded_dims
    )
    if usual_reaches := tuple(sorted({(s.mover.text, s.offset.text) for s in movers})):
        every.append(replace(every[0], reaches=usual_reaches))
    wrt = {name for each in variant(signature, wish).request.pullbacks for name in each.wrt}
    sparse = replace(every[0], entries=tuple(each.name for each in signature.entries))
    every += [sparse] if sparse.entries else []
    if rows := {g.name: g.row for g in signature.gathers if g.name in wrt}:
        patched = tuple(x for x, n in rows.items() if isinstance(n, int) and n < SHORTEST_SLOT)
        slotted = tuple(x for x in rows if x not in patched)
        every.append(replace(sparse, slotted=slotted, patched=patched))
        if wish.target == "c" and (binned := tuple(x for x, n in rows.items() if n == 1)):
            every.append(replace(every[-1], binned=binned))
    if ranked := tuple(dim.text for dim in signature.ranked):
        every += [replace(layout, counted_dims=ranked) for layout in every if not layout.split]
    if sortable := tuple(dim.text for dim in signature.sortable):
        every.append(replace(every[0], sorted_dims=sortable))
    every += _with_spans(signature, wish)
    if signature.has_products and (ranked or signature.sortable):
        every.append(replace(every[0], spares_ranks=True))
    for layout in every:
        if has_defaults and not layout.split:
            yield from (variant(signature, wish, r, layout) for r in _reductions(signature))
        if unswitched and not layout.split:
            yield from general(signature, wish, layout, unswitched)
        yield from general(signature, wish, layout)
    plain = dict.fromkeys(replace(layouts(signature)[0], entries=e) for e in ((), sparse.entries))
    for usual in (each for layout in plain for each in general(signature, wish, layout)):
        large = with_sized_products(signature, usual)
        while large.products:
            yield large
            large = replace(large, products=signature.fewer_products(large.products))
        yield from (
            replace(usual, products=(p.name,)) for p in signature.sized_products if p.rivals
        )


def for_large_arrays(signature: Signature, plain: Variant) -> Variant:
    """With its products in the library, or else with packed inputs in sections."""
    large = with_sized_products(signature, plain)
    if large.products or not signature.unpacked:
        return large
    return replace(plain, layout=layouts(signature.unpacked)[0], unpacks=True)


def with_sized_products(signature: Signature, plain: Variant) -> Variant:
    """As for a call in which they are all large, and chains go in their written order."""
    is_host = plain.target == "c"
    single = (p for p in signature.sized_products if not p.rivals)
    taken = (p.name for p in single if is_host or not p.masks_by_zeros)
    return replace(plain, products=tuple(taken))
