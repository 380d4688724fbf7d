"""Says which of a call's sized products are computed sooner in tiles than in loops, or in another form.

The CPU's limits come from timings on two cores. A GPU's are estimates: loops take about as long
over its least work as the host does to launch the stages.
"""

from __future__ import annotations

import math

from lossc.runtime.binding import Binding
from lossc.runtime.budget import Budget
from lossc.runtime.formula import evaluate, extent, names_in
from lossc.runtime.pair_sizes import is_a_large_pairing, lies_across, suits_a_gpu
from lossc.runtime.signature import SizedProduct
from lossc.runtime.stages import Tile

_SHORTEST_SIDE, _FEWEST_TERMS, _LEAST_WORK = 4, 16, 2**21
_SHORTEST_SIDE_ON_GPU, _LEAST_WORK_ON_GPU = 16, 2**28
_SHORTEST_FOLLOWING_SIDE = 8  # the product before it may have to be stored
_FEWEST_TANGLED_TERMS = 32
_FEW_CHANNELS, _SMALL_MATRIX, _MANY_MIXES = 16, 128, 2**12
_FEWEST_LANES = 32  # a tile's kernel runs along its last dimension
_MOST_COPIES = 32  # a filter with more cases may be a scan or a histogram, which costs less
_SAVING_OF_A_CHAIN = 8  # from which its products need not each be large
_WORK_A_TRANSPOSED_ELEMENT = 40


def large_products(call: Binding, takes_pairings: bool) -> list[SizedProduct]:
    known = [
        each
        for each in call.signature.sized_products
        if takes_pairings or not each.is_pairing
        if call.device is None or not each.masks_by_zeros  # a GPU cannot try again after a NaN
        if None not in each.sizes
        if names_in(["mul", *each.sizes, each.fits, *each.rivals]) <= call.values.keys()
    ]
    large = [each for each in known if _pays(each, call)]
    # Within a sweep, loops would take a few coordinates' distance again and again, across a vector.
    swept = [each.sizes[:2] for each in large if each.is_pairing]
    return [
        each
        for each in known
        if each in large or (each.is_pairing and each.sizes[:2] in swept and _fits(each, call))
    ]


def are_slight(call: Binding, budget: Budget) -> bool:
    """True if loops are quicker than stages that take more products than usual, or store one."""
    tiles = [tile for step in budget.stages.steps for tile in step.tiles]
    terms = [math.prod(budget.shapes[tile.own][-tile.inner :]) for tile in tiles]
    works = [math.prod(budget.shapes[t.own] + budget.shapes[t.name][1:]) for t in tiles]
    least_work = _LEAST_WORK if call.device is None else _LEAST_WORK_ON_GPU
    return bool(tiles) and (max(terms) < _FEWEST_TANGLED_TERMS or sum(works) < least_work)


def are_thin(budget: Budget) -> bool:
    """True if each product has many rows or columns, with few multiplications for each."""

    def is_thin(tile: Tile) -> bool:
        own, other = budget.shapes[tile.own], budget.shapes[tile.other]
        smaller, larger = sorted(map(math.prod, (own, other)))
        terms = math.prod(own[-tile.inner :])
        return terms <= _FEW_CHANNELS and smaller <= _SMALL_MATRIX and larger >= _MANY_MIXES * terms

    tiles = [tile for step in budget.stages.steps for tile in step.tiles]
    return bool(tiles) and all(map(is_thin, tiles))


def _pays(product: SizedProduct, call: Binding) -> bool:
    rows, columns = (extent(formula, call.values) for formula in product.sizes[:2])
    if product.rivals:
        in_loops, *orders = (extent(formula, call.values) for formula in product.rivals)
        least_work = _LEAST_WORK if call.device is None else _LEAST_WORK_ON_GPU
        saves = in_loops >= max(least_work, _SAVING_OF_A_CHAIN * rows)
        return saves and rows == min(orders) and _fits(product, call)
    if product.among is not None:
        return rows <= extent(product.among, call.values) and _fits(product, call)
    if product.trailing is not None:
        last = extent(product.trailing, call.values)
        return last < _FEWEST_LANES and last * last < columns and _is_large(product, call)
    most_copies = 1 if product.has_exponentials else _MOST_COPIES
    has_few_copies = extent(product.copies, call.values) <= most_copies
    return has_few_copies and _fits(product, call) and _is_large(product, call)


def _fits(product: SizedProduct, call: Binding) -> bool:
    return bool(evaluate(product.fits, call.values))


def _is_large(product: SizedProduct, call: Binding) -> bool:
    rows, columns, terms, batch = (extent(formula, call.values) for formula in product.sizes)
    shortest_side, fewest_terms, least_work = _SHORTEST_SIDE, _FEWEST_TERMS, _LEAST_WORK
    if call.device is not None:
        shortest_side, least_work = _SHORTEST_SIDE_ON_GPU, _LEAST_WORK_ON_GPU
        if product.is_pairing and not suits_a_gpu(rows * columns, batch, call.signature):
            return False
    elif product.is_pairing:
        return is_a_large_pairing(product, call)
    elif product.follows_a_product:
        shortest_side = _SHORTEST_FOLLOWING_SIDE
    elif product.has_exponentials and lies_across(call.views[call.lead], terms):
        # Loops read it as it lies, and stages would transpose it twice.
        least_work = max(least_work, _WORK_A_TRANSPOSED_ELEMENT * (rows + columns) * terms * batch)
    is_thick = min(rows, columns) >= shortest_side and terms >= fewest_terms
    return is_thick and rows * columns * terms * batch >= least_work
