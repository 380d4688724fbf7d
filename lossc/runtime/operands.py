"""Gives a sweep's operands as matrices, and a chunk's rows of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lossc.runtime.algebra import Algebra
from lossc.runtime.budget import Budget
from lossc.runtime.matrices import matrix_parts
from lossc.runtime.stages import Pull, Stage, Tile


class Operands:
    """A chunk is given by the positions of its rows, `chosen`, and by `where`: those or a slice."""

    def __init__(
        self,
        step: Stage,
        budget: Budget,
        algebra: Algebra,
        get: Callable[[str], Any],
        like: Any,
        partner: Operands | None = None,
    ) -> None:
        """A `partner`'s sweep takes turns with this one, so they share their copies."""
        self.step, self.budget, self.algebra, self.get, self.like = step, budget, algebra, get, like
        self.shape = budget.shapes[next(iter(step.swept().values()))][: step.rank]
        self.fans = budget.fans(step)
        self.can_skip = algebra.can_skip_rows and algebra.library.view(like).device is None
        self._matrices: dict[tuple[str, tuple[int, ...]], Any] = (
            partner._matrices if partner else {}
        )

    def matrix_shape(self, name: str, use: Tile | Pull) -> tuple[int, ...]:
        return tuple(map(math.prod, matrix_parts(self.budget.shapes[name], use)))

    def matrix(self, name: str, use: Tile | Pull) -> Any:
        shape = self.matrix_shape(name, use)
        if (name, shape) not in self._matrices:  # it may be a copy
            self._matrices[name, shape] = self.get(name).reshape(shape)
        return self._matrices[name, shape]

    def locate(self, use: Tile | Pull, where: Any) -> tuple[Any, Any]:
        """A chunk's subscripts in the opposite operand, and in the swept one."""
        if (fan := self.fans[use]) > 1 and isinstance(where, slice):
            return ..., slice(where.start * fan, where.stop * fan)
        if fan > 1:
            return ..., (where[:, None] * fan + self.algebra.arange(fan, self.like)).reshape(-1)
        if not use.batch:
            return ..., where
        rows = math.prod(self.shape[use.batch :])
        products, first = slice(where.start // rows, -(-where.stop // rows)), where.start % rows
        return products, (products, slice(first, first + where.stop - where.start))

    def swept_rows(self, name: str, use: Tile | Pull, chosen: Any, where: Any) -> Any:
        if use.batch or (use, name) not in self.budget.uneven:
            return self.matrix(name, use)[self.locate(use, where)[1]]
        places = (chosen // math.prod(self.shape[i + 1 :]) % n for i, n in enumerate(self.shape))
        return self.get(name)[tuple(places)].reshape(len(chosen) * self.fans[use], -1)

    def opposite(self, name: str, use: Tile | Pull, where: Any) -> Any:
        return self.matrix(name, use)[self.locate(use, where)[0]]
