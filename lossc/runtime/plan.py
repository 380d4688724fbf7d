"""What the compiler tells the runtime about a built variant. Compiled packages store it as JSON."""

from __future__ import annotations

from dataclasses import dataclass

from lossc.runtime.formula import Formula

MAX_PIECES = 16
NO_FAULT = 2**63 - 1  # the witness of a check that passed
C_ENTRY = "lossc_run"
LARGEST_TEAM = 1024  # the most threads that share a row on a GPU
MOST_SLICES = 8  # of a row: the largest cluster that a kernel may ask for
RUNS_A_MERGE = 4  # in a sort on a GPU
TALLY_BYTES = 8 * (2 + 256)  # for each long row whose k-th key a GPU finds


@dataclass(frozen=True)
class Word:
    """A field of the kernels' parameter block that the runtime fills in, in units of 8 bytes.

    "int", "extent" (never negative) and "float" are the value of `formula`. "stride" is the byte
    stride of the dimension `dim` of the array `name`. A group is a few *pieces*, innermost first:
    "pieces" is their count and then their sizes, and "strides" has one stride for each.
    """

    kind: str
    formula: Formula = None
    name: str = ""
    dim: int = 0


@dataclass(frozen=True)
class FaultReport:
    message: str
    culprit: str | None
    size: Formula
    temporary: int  # the one that holds its witness


@dataclass(frozen=True)
class Temporary:
    """Working memory: a cell for each point of `dims`, in each slot."""

    role: str
    dims: tuple[Formula, ...]
    cell_bytes: int
    kernel: int  # the one that writes it
    shared: tuple[int, ...]  # that kernel's outer loops whose tasks need slots of their own
    is_scattered: bool
    is_sorted: bool = False  # along its last dimension, once that kernel has run
    cut_row: tuple[Formula, ...] = ()  # the sizes of a row of keys, if each cell then gets its k-th
    key_bytes: int = 0  # of those keys, if there are CUDA kernels that tally them


@dataclass(frozen=True)
class KernelShape:
    """What planning a launch needs to know of a CUDA kernel."""

    name: str
    outer: tuple[Formula, ...]
    is_across_rows: bool
    inner: tuple[Formula, ...]  # the iterations of each of its inner loop nests
    vector: int  # elements that a thread takes at a time
    staged_bytes: int  # shared memory for each element of a row that stays on the chip
    needs_one_warp: bool
    largest_team: int = 1024  # as many threads as a multiprocessor has the registers for
    kept_bytes: int = 0  # like `staged_bytes`, but of use only if the whole row fits
    has_scan: bool = False  # along the team
    thread_bytes: int = 0  # shared memory for each thread
    folds_columns: bool = False  # down the rows, into a table that has a slot for each part of them
    has_long_lanes: bool = False  # so each team must be a block, of whole warps
    lanes: tuple[Formula, ...] = ()  # of each nest's iterations, those along its innermost loop
    most_slices: int = 1  # blocks of a cluster that may share each row
    square: int = 0  # each task is this many sums each way, in the second and third loops


@dataclass(frozen=True)
class Plan:
    words: tuple[Word, ...]
    arguments: tuple[str, ...]  # the arrays whose addresses follow the words
    results: dict[str, str]  # the dtype of each
    faults: tuple[FaultReport, ...]
    checks_first: bool  # no result is written before all checks have passed
    overwrites: tuple[tuple[str, str], ...]  # (result, input) pairs that may share their memory
    temporaries: tuple[Temporary, ...]
    kernels: tuple[KernelShape, ...] = ()
    has_whole: bool = False  # it has a CUDA kernel that runs all the others in one block
    needs_no_product: bool = False  # the spec's matrix products are all unused in this variant
    # If kernels take sections in place of the arguments: each, with the argument that it lies in.
    pointers: tuple[tuple[str, int], ...] = ()

    def argument(self, name: str) -> str:
        """The one that is, or holds, the array of this name."""
        return next((self.arguments[place] for own, place in self.pointers if own == name), name)
