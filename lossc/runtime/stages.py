"""A variant that is several kernels, with matrix products or collectives between them.

Its arrays have one axis for each declared dimension. A stage with a `size` is a *sweep*: it runs on
one chunk of a product's rows after another.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

from lossc.runtime.formula import Formula

CHUNK = "$chunk"  # the number of rows in a chunk
ROWS = "$rows"  # the array of their positions
TILE = "$tile"  # what every tile's name starts with
# The arrays of a pairing's kernels, and their sizes
NEAR, FAR, UPSTREAM, SO_FAR, PAIRED = "$near", "$far", "$upstream", "$so_far", "$paired"
PAIR_SIZES = "$batch", "$near_rows", "$far_rows", "$terms"


def part_name(name: str, slot: int, half: int) -> str:
    return f"{name}{slot}_{half}" if slot or half else name


@dataclass(frozen=True)
class PairForm:
    """How many arrays a pairing's kernel takes of each operand."""

    near_slots: int = 1
    far_slots: int = 1
    halves: int = 1  # of the far rows for a tile, and of the terms for a gradient


@dataclass(frozen=True)
class Tile:
    """A chunk of the rows of `own`, times the transpose of `other`."""

    name: str
    own: str
    other: str
    dtype: str
    batch: int = 0  # how many of both operands' first dimensions count products
    inner: int = 1  # and how many of their last ones are summed over
    kernel: int | None = None  # the one that takes the library's place, if it is a pairing


@dataclass(frozen=True)
class Pull:
    """An operand's gradient: a tile's `gradient`, times the opposite operand."""

    name: str
    gradient: str
    operand: str
    is_own: bool  # it is the chunked operand's, and each chunk gives rows of it
    live: str | None  # the rows of `operand` that count; the others may hold anything
    batch: int = 0
    inner: int = 1
    kernel: int | None = None
    subject: str = ""  # for a pairing, the operand whose gradient this is
    addend: str = ""  # the rest of that gradient, which the kernel gives for each chunk


@dataclass(frozen=True)
class Stage:
    size: Formula = None
    rank: int = 0  # how many dimensions those rows are
    needed: str | None = None  # the rows that a sweep cannot skip
    tiles: tuple[Tile, ...] = ()
    pulls: tuple[Pull, ...] = ()
    sliced: tuple[str, ...] = ()  # results of which each chunk gives some rows
    folded: tuple[tuple[str, str], ...] = ()  # (result, op) that chunks give a part each of
    merged: tuple[tuple[str, str, str], ...] = ()  # (name, this process's part, op), afterwards
    is_turned: bool = False  # its kernel takes tiles and their gradients with the chunk's axis last
    # (a folded peak, and its two sums of ir/peaks.py), which each chunk gives under its own peak
    rescaled: tuple[tuple[str, ...], ...] = ()
    # Each *sample*, a place along its first dimension, needs only its own results of
    # the sweep before, and of those that this in turn can follow.
    can_follow: bool = False
    pulled: str | None = None  # the rows whose gradients may not be 0, if it can skip none
    chosen: str | None = None  # of the `needed` rows, those that earlier sweeps have singled out

    def swept(self) -> dict[Tile | Pull, str]:
        """For each product, the array that has the rows."""
        rows: dict[Tile | Pull, str] = {tile: tile.own for tile in self.tiles}
        return rows | {pull: pull.name if pull.is_own else pull.operand for pull in self.pulls}

    def mirrors(self) -> list[tuple[Pull, Pull]]:
        """The two pulls of an operand that is multiplied by itself, its own one first."""
        return [
            (own, other)
            for own, other in itertools.permutations(self.pulls, 2)
            if own.is_own and replace(own, is_own=False) == other
        ]

    def operands(self) -> list[tuple[Tile | Pull, str, bool]]:
        """Each product's use of an array, and whether that is the one whose rows are swept."""
        uses: list[tuple[Tile | Pull, str, bool]] = []
        for tile in self.tiles:
            uses += [(tile, tile.own, True), (tile, tile.other, False)]
        uses += [(pull, pull.subject, pull.is_own) for pull in self.pulls if pull.subject]
        return uses + [(pull, pull.operand, not pull.is_own) for pull in self.pulls]


@dataclass(frozen=True)
class Stages:
    steps: tuple[Stage, ...]  # each has a kernel, and those of pairings come after them all
    dims: dict[str, tuple[Formula, ...]]  # of every array that is not an input
    dtypes: dict[str, str]
    aliases: dict[str, tuple[str, tuple[int, ...]]]  # a transposition of another array
    # A product is compared with itself across sweeps, and its last bits depend on a chunk's size.
    chunks_alike: bool = False
    # Loops are the other way to this call: they let zero win, and hold no product whole.
    replaces_loops: bool = False
    may_leave_range: bool = False  # a product of exponentials, where loops would take a logsumexp
    pair_forms: tuple[PairForm, ...] = ()  # for each kernel of a pairing; if none, the defaults

    @property
    def has_second_try(self) -> bool:
        return self.replaces_loops or self.may_leave_range

    @functools.cached_property
    def has_matmul(self) -> bool:
        return any(use.kernel is None for step in self.steps for use, _, _ in step.operands())

    @property
    def has_batches(self) -> bool:
        return any(use.batch for step in self.steps for use, _, _ in step.operands())
