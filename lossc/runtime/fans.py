"""Says when chunks should hold all of a short dimension of the rows, such as a sample's views.

A fold along it then runs within a chunk, where it would otherwise need a table of nearly the product's size.
"""

from __future__ import annotations

import math
from collections import Counter

from lossc.runtime.budget import Budget

_WIDEST_FAN = 32  # a wider one's tables are small beside the product
_FEWEST_CELLS = 2**20  # a smaller product does not repay compiling again


def fan_to_try(budget: Budget) -> str | int | None:
    """One for whose sake these stages store a table, or sweep the opposite side again and again."""
    stages, found = budget.stages, []
    tables = [Counter(map(str, stages.dims[name])) for name in budget.whole]
    for tile in (tile for step in stages.steps for tile in step.tiles):
        own, other = (
            list(zip(budget.shapes[name], stages.dims[name], strict=True))[: -tile.inner]
            for name in (tile.own, tile.other)
        )
        is_large = math.prod(count for count, _ in own + other) >= _FEWEST_CELLS
        if tile.kernel is not None or tile.batch or not (is_large or budget.fewest_rows < 1):
            continue
        dims = Counter(str(size) for _, size in own + other)
        found += [
            (count, size)
            for side in (own, other)
            for count, size in side
            if len(side) > 1 and 1 < count <= _WIDEST_FAN and isinstance(size, str | int)
            if any(dims - Counter([str(size)]) <= table for table in tables)
            or (side is other and _repeats(budget))
        ]
    return min(found, key=lambda each: each[0])[1] if found else None


def is_better(fanned: Budget, plain: Budget) -> bool:
    """Not where plain stages fit and skip rows that the fan would hold, such as padded views."""
    if fanned.is_asked and fanned.fewest_rows < 1 <= plain.fewest_rows:
        return False
    if _skips_rows(plain) and not _skips_rows(fanned) and 2 * plain.fixed < plain.total:
        return False
    return 2 * fanned.fixed < plain.fixed or _repeats(fanned) < _repeats(plain)


def _skips_rows(budget: Budget) -> bool:
    return any(step.needed for step in budget.stages.steps)


def _repeats(budget: Budget) -> int:
    """How many tiles are computed again."""
    steps = (step for step in budget.stages.steps if not step.can_follow)
    tiles = [frozenset([tile.own, tile.other]) for step in steps for tile in step.tiles]
    return len(tiles) - len(set(tiles))
