"""What the runtime asks the compiler for: one computation, for one kind of arguments.

Arrays go by name. A parameter has its own. The others say what they are: "$value", "$output:lse",
"$grad1:logits", "$hessian:logits", and "$seed1:$value" for the cotangent of "$value" in the first
differentiation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

VALUE = "$value"
DIVISOR = "$divisor"  # the option that the reduction "sum" divides by: 1, or a batch's size
IS_MEAN = "$is_mean"  # the option by which the reduction "any" picks "mean" or "sum"
LOCAL_SIZE = "$local"  # this process's share of a dimension that processes split
SHARD_OFFSET = "$offset"  # and where that share starts
BUDGET, SHARD = "$budget", "$shard"  # a call's settings, which travel with its options


def output_name(name: str) -> str:
    return f"$output:{name}"


def gradient_name(level: int, of: str) -> str:
    return f"$grad{level}:{of}"


def seed_name(level: int, of: str) -> str:
    return f"$seed{level}:{of}"


def hessian_name(of: str) -> str:
    return f"$hessian:{of}"


def subject(name: str) -> str:
    """The parameter, value or output whose shape an array has."""
    while name.startswith(("$grad", "$seed", "$hessian")):
        name = name.partition(":")[2]
    return name


class Shard(Protocol):
    """The processes that split the dimension `dim` of a call."""

    @property
    def dim(self) -> str: ...

    @property
    def rank(self) -> int: ...

    def exchange(self, numbers: list[int], like: Any) -> list[list[int]]:
        """Every process's numbers, in rank order."""

    def merge(self, array: Any, op: str) -> Any:
        """The fold of every process's array."""


class Pullback(NamedTuple):
    """One differentiation. A seed that the call does not pass is all ones."""

    of: tuple[str, ...]
    wrt: tuple[str, ...]


class Request(NamedTuple):
    reduction: str
    results: tuple[str, ...] = (VALUE,)
    pullbacks: tuple[Pullback, ...] = ()

    @property
    def has_hessian(self) -> bool:
        return any(name.startswith("$hessian") for name in self.results)

    def pulled_back(self, of: tuple[str, ...], wrt: tuple[str, ...]) -> Request:
        """The request for the gradients of some of these results, and for nothing else."""
        level = len(self.pullbacks) + 1
        gradients = tuple(gradient_name(level, name) for name in wrt)
        return Request(self.reduction, gradients, (*self.pullbacks, Pullback(of, wrt)))


def value_and_gradients(reduction: str, outputs: tuple[str, ...], wrt: tuple[str, ...]) -> Request:
    results = (VALUE, *[gradient_name(1, name) for name in wrt], *map(output_name, outputs))
    return Request(reduction, results, (Pullback((VALUE,), wrt),) if wrt else ())


@dataclass(frozen=True)
class Layout:
    """What the schedule takes from the strides and sizes.

    A layout is right for any arrays that have its `sizes`.
    """

    lanes: tuple[str, int] | None = None  # the input and dimension that is best read in vectors
    split: tuple[int, ...] = ()  # its dimensions that are too long to fold within one task
    sizes: tuple[tuple[int, int], ...] = ()  # its short dimensions whose size the code may assume
    inner: tuple[int, ...] = ()  # short ones that make up a row, whether or not they are folded
    thin: tuple[int, ...] = ()  # those across which a table would save little, and be large
    has_long_lanes: bool = False  # enough to fill warps, in a call that is not tiny
    # Inputs of which data picks a few rows, or a few elements.
    slotted: tuple[str, ...] = ()
    patched: tuple[str, ...] = ()
    binned: tuple[str, ...] = ()  # those of them for which a row's bins are faster, if it has any
    sorted_dims: tuple[str, ...] = ()  # those long enough for a sort or a span to pay
    entries: tuple[str, ...] = ()  # those of the signature's that are computed one by one
    counted_dims: tuple[str, ...] = ()  # those so short that comparing them beats finding a top k
    spares_ranks: bool = False  # they are counted where their table would be as large as a product
    picking_dims: tuple[str, ...] = ()  # long ones that pick along the lanes, and get lanes too
    has_sparse_cells: bool = False  # a histogram has more cells than terms
    # Of the sizes of two indices in one subscript, that which reaches farther and the other.
    reaches: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Variant:
    request: Request  # its reduction is "none", "sum", "mean" or "any"
    target: str  # "c" or "cuda"
    real: str  # the arithmetic type
    dtypes: tuple[tuple[str, str], ...]  # of each array that is passed
    baked: tuple[tuple[str, float], ...]  # options that are constants in the code
    layout: Layout
    checks_first: bool = False  # even checks on floats pass before a result is written
    # How matrix products are cut. "rows" takes three of them. "crosswise" takes four, and needs no
    # sum across chunks for either operand. With "" they are plain loops.
    chunks: str = ""
    shard: str = ""  # the dimension that processes split
    products: tuple[str, ...] = ()  # those of the signature's `sized_products` that are cut too
    reads_early: bool = False  # it forgoes the savings that may need an input after its gradient
    fan: str | int | None = None  # the size of a short dimension of the rows, which no chunk cuts
    unpacks: bool = False  # its arrays and its layout are those of the `unpacked` signature
    has_bare_operands: bool = False  # inputs are multiplied whole, and normalised afterwards

    @property
    def may_be_staged(self) -> bool:
        return bool(self.chunks or self.products or self.shard)

    @property
    def dims_in_order(self) -> tuple[str, ...]:
        """Those whose folds run in sorted order. A Hessian would gather from a table of all pairs."""
        return () if self.request.has_hessian else self.layout.sorted_dims


def result_dtype(name: str, kind: str, dtypes: dict[str, str], real: str) -> str:
    """A gradient has its input's type if that is a float; other floats are of the type `real`."""
    if name.startswith(("$grad", "$hessian")):
        own = dtypes[name.partition(":")[2]]
        return own if "float" in own else real
    return {"float": real, "int": "int64", "bool": "bool"}[kind]
