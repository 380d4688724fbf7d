"""Cuts a pairing's gradient down to the pairs that have one. Behind a minimum, those are few.

A kernel's lanes are near rows that share their far ones. So each *group* of near rows becomes one
of a batch, with just the far rows that any of them is paired with.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lossc.runtime.arrays import Library

_GROUP = 32
_LEAST_WORK = 2**24  # terms in all, to repay the launches
_MOST_CELLS, _MOST_ROWS = 2**21, 1024  # at a time


class Share(NamedTuple):
    """Batches of matrices. The kernel adds to `sums`, which are views."""

    upstream: Any
    near: Any
    far: Any
    sums: Any


def shares(library: Library, whole: Share) -> Iterator[Share]:
    batch, rows, columns = whole.upstream.shape
    terms = whole.far.shape[-1]
    is_large = batch and rows >= _GROUP and rows * columns * terms >= _LEAST_WORK
    if not is_large or _partners(np.asarray(whole.upstream[0, :_GROUP])[None], terms) is None:
        yield whole
        return
    end, most = (
        rows // _GROUP * _GROUP,
        min(max(_MOST_CELLS // columns // _GROUP, 1) * _GROUP, _MOST_ROWS),
    )
    for number, start in itertools.product(range(batch), range(0, end, most)):
        yield from _by_groups(library, _part(whole, number, slice(start, min(start + most, end))))
    if end < rows:
        yield _part(whole, ..., slice(end, rows))


def _part(whole: Share, products: Any, rows: slice) -> Share:
    upstream, near, far, sums = (array[products] for array in whole)
    return Share(upstream[..., rows, :], near[..., rows, :], far, sums[..., rows, :])


def _partners(upstream: np.ndarray[Any, Any], terms: int) -> np.ndarray[Any, Any] | None:
    """Each group's far rows, filled up with others whose share is 0. None if they are too many."""
    is_used = (upstream != 0).any(1)
    width = int(is_used.sum(1).max())
    # Looking at a pair takes as long as 24 terms do, and one that is gathered takes six times as long.
    if 6 * max(width, _GROUP) * (terms + 16) > is_used.shape[1] * (terms - 24):
        return None
    return np.argsort(~is_used, kind="stable")[:, :width]


def _by_groups(library: Library, own: Share) -> Iterator[Share]:
    upstream, near, sums = (
        x.reshape(len(x) // _GROUP, _GROUP, -1)
        for x in (np.asarray(own.upstream), own.near, own.sums)
    )
    if (partners := _partners(upstream, own.far.shape[-1])) is None:
        yield Share(*(array[None] for array in own))
        return
    groups, step = np.arange(len(upstream))[:, None], _MOST_ROWS // len(upstream)
    for start in range(0, partners.shape[1], step):
        some = partners[:, start : start + step]
        yield Share(
            library.adopt(upstream[groups, :, some], near).swapaxes(1, 2), near, own.far[some], sums
        )
