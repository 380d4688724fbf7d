"""Says when chunks should hold all of a short dimension of the rows, such as a sample's views.

A fold along it then runs within a chunk, where it would otherwise need a table of nearly the product's size.
"""

from __future__ import annotations

import math

from lossc.runtime.budget import Budget

_WIDEST_FAN = 32  # a wider one's tables are small beside the product
_FEWEST_CELLS = 2**20  # a smaller product does not repay compiling again


def fan_to_try(budget: Budget) -> str | int | None:
    """Only where these stages store a table that has a product's other dimensions, or repeat it."""
    stages, found = budget.stages, []
    stored = (name for name in sorted(budget.whole) if len(stages.dims[name]) > 1)
    largest = max(stored, key=lambda name: math.prod(budget.shapes[name]), default="")
    for tile in (tile for step in stages.steps for tile in step.tiles):
        sides = [
            list(zip(budget.shapes[name], stages.dims[name], strict=True))[: -tile.inner]
            for name in (tile.own, tile.other)
        ]
        cells = math.prod(count for side in sides for count, _ in side)
        if (
            tile.kernel is None
            and not tile.batch
            and (cells >= _FEWEST_CELLS or budget.fewest_rows < 1)
        ):
            found += [
                (size in stages.dims.get(largest, ()), count, size)
                for side in sides
                for count, size in side
                if len(side) > 1 and 1 < count <= _WIDEST_FAN and isinstance(size, str | int)
                if budget.fixed >= 4 * cells // count or _repeats(budget)
            ]
    return min(found, key=lambda each: each[:2])[2] if found else None


def is_better(fanned: Budget, plain: Budget) -> bool:
    if fanned.fewest_rows < 1 and (fanned.is_asked and plain.fewest_rows >= 1):
        return False
    return 2 * fanned.fixed < plain.fixed or _repeats(fanned) < _repeats(plain)


def _repeats(budget: Budget) -> int:
    """How many tiles are computed again."""
    steps = (step for step in budget.stages.steps if not step.can_follow)
    tiles = [frozenset([tile.own, tile.other]) for step in steps for tile in step.tiles]
    return len(tiles) - len(set(tiles))
