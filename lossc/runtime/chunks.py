"""Cuts a sweep's rows into chunks of at most so many."""

from __future__ import annotations

import math

_GOOD_ROWS = 128  # the matrix libraries work in tiles, which a multiple of this fills


def _chunk_size(rows: int, most: int) -> int:
    """All about alike, with no small last one."""
    grain = _GOOD_ROWS if rows > most >= _GOOD_ROWS else 1
    chunks = max(math.ceil(rows / (most // grain * grain)), 1)
    return max(math.ceil(rows / chunks / grain), 1) * grain


def cut_rows(shape: tuple[int, ...], most: int) -> list[slice]:
    """Of the flattened rows. Each is whole products of a batch, or lies within one."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    grain, span = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
    size = _chunk_size(shape[axis], most // grain) * grain
    return [
        slice(start, min(start + size, base + span))
        for base in range(0, math.prod(shape), span)
        for start in range(base, base + span, size)
    ]


def cut_samples(sizes: list[int], most: int) -> list[slice]:
    """Chunks of whole samples, which have these numbers of rows. None at all if one is too long."""
    if not 0 < max(sizes, default=0) <= most:
        return []
    chunks = [slice(0, 0)]
    for size in sizes:
        start, stop = chunks[-1].start, chunks[-1].stop
        if stop + size - start <= most:
            chunks[-1] = slice(start, stop + size)
        else:
            chunks.append(slice(stop, stop + size))
    return chunks
