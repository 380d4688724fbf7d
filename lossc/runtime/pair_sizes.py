"""Says from which sizes a pairing's kernels are quicker than loops, by timings on the CPU."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from lossc.runtime.arrays import View
from lossc.runtime.binding import Binding
from lossc.runtime.formula import extent
from lossc.runtime.signature import Signature, SizedProduct


class _Least(NamedTuple):
    rows: int
    columns: int
    terms: int
    work: int
    pairs: int = 48**2  # in each of a batch


# Loops have lanes across one side's rows while those are short, and are then hard to beat, unless
# both sides are one dimension.
_ANY = _Least(48, 48, 112, 2**21), _Least(128, 128, 32, 2**24)
_WITH_ITSELF = _Least(48, 48, 32, 2**21), _Least(48, 48, 16, 2**23)
_SHORT_WITH_ITSELF = _Least(256, 256, 8, 2**22)
_NARROW, _NARROW_AND_BULKY = _Least(32, 8, 112, 2**22), _Least(32, 24, 112, 2**22)
_BESIDE_PICKS = _Least(32, 16, 32, 2**21)
_SMALL_SETS = _Least(16, 16, 64, 2**22, 32**2)
_TERMS_FOR_LOOPS = range(257, 2**14)  # in a small set that is paired with itself
_WORK_AN_ELEMENT = 8  # of the largest input, which stages may have to copy
_FEWEST_ON_GPU = 2**16  # pairs: a block takes 4096, with all their terms
_MOST_BESIDE_SPANS = 2**26  # beyond, loops that visit only a group's pairs may save too much


def is_a_large_pairing(pairing: SizedProduct, call: Binding) -> bool:
    rows, columns, terms, batch = (extent(formula, call.values) for formula in pairing.sizes)
    signature, lead, pairs = call.signature, call.views[call.lead], rows * columns
    is_own = any(p.is_pairing and p.sizes[0] == p.sizes[1] for p in signature.sized_products)
    is_along = not lies_across(lead, terms)  # else loops have lanes across its rows
    suits_loops = pairing.is_bulky or (is_own and terms in _TERMS_FOR_LOOPS)
    kinds = {
        **dict.fromkeys(_ANY, True),
        **dict.fromkeys(_WITH_ITSELF, is_own),
        _SHORT_WITH_ITSELF: is_own and not signature.spans,  # those spare the loops most pairs
        _NARROW_AND_BULKY if pairing.is_bulky else _NARROW: is_along,
        _BESIDE_PICKS: pairing.sizes[2] in signature.picked_rows,  # loops add across a vector
        _SMALL_SETS: is_along and pairs < _NARROW.pairs and not suits_loops,
    }
    sizes = _Least(rows, columns, terms, pairs * terms * batch, pairs)
    is_large = any(all(map(operator.ge, sizes, least)) for least in kinds if kinds[least])
    return is_large and sizes.work >= _WORK_AN_ELEMENT * math.prod(lead.shape)


def suits_a_gpu(pairs: int, batch: int, signature: Signature) -> bool:
    """By an estimate. Its work must also be that of a large matrix product."""
    may_be_few = any(not span.is_masked for span in signature.spans)
    return pairs * batch >= _FEWEST_ON_GPU and not (may_be_few and pairs > _MOST_BESIDE_SPANS)


def lies_across(view: View, terms: int) -> bool:
    """True if its nearest dimension in memory comes before those of the terms, as with channels last."""
    dims = [dim for dim, size in enumerate(view.shape) if size > 1 and view.strides[dim]]
    nearest = min(dims, key=lambda dim: abs(view.strides[dim]), default=None)
    return nearest is not None and nearest != dims[-1] and math.prod(view.shape[nearest:]) > terms
