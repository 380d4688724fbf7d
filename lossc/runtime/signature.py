"""What the runtime knows of a spec: enough to bind a call without the compiler."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lossc.runtime.formula import Formula

REDUCTIONS = ("none", "sum", "mean", "batchmean")
CALL_ARGUMENTS = ("reduction", "outputs", "wrt", "cotangent", "out", "memory_budget", "shard")
MAX_RANK = 16


def resource_directory(name: str) -> Path:
    """`specs` or `templates`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@dataclass(frozen=True)
class Dim:
    text: str
    size: Formula
    is_group: bool

    def __str__(self) -> str:
        return f"*{self.text}" if self.is_group else self.text


def show_dims(dims: tuple[Dim, ...]) -> str:
    return f"[{', '.join(map(str, dims))}]"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # float, int, bool, number or axis
    dims: tuple[Dim, ...] | None  # None for an option; an axis has the dimension that it places
    default: float | None
    baked: tuple[float, ...] = ()  # an option's values that get kernels of their own
    is_switch: bool = False  # a number that chooses between formulas

    @property
    def is_tensor(self) -> bool:
        return self.dims is not None and self.kind != "axis"

    @property
    def annotation(self) -> str:
        return self.kind + ("" if self.dims is None else show_dims(self.dims))

    def __str__(self) -> str:
        default = "" if self.default is None else f" = {str(self.default).lower()}"
        return f"{self.name}: {self.annotation}{default}"


@dataclass(frozen=True)
class Output:
    dims: tuple[Dim, ...]
    kind: str  # float, int or bool, when every `number` input holds integers
    float_with: tuple[str, ...]  # the `number` inputs that make it a float by being floats
    has_gradient: bool = True


@dataclass(frozen=True)
class Requirement:
    condition: Formula
    message: str


@dataclass(frozen=True)
class SizedProduct:
    """A contraction that loops do better than the library while it is small, such as a batched one."""

    name: str
    sizes: tuple[Formula, ...]  # of one product's rows, columns and terms, and of the batch
    is_pairing: bool = False
    copies: Formula = 1  # of an operand, where a third side, such as a few masks, joins its rows
    trailing: Formula = None  # the last of several columns' dimensions, which it moves to the front
    among: Formula = None  # for picked rows or a chain's result, how many they stand in for
    fits: Formula = True  # its operands, such as gathered rows, are not much larger than the inputs
    masks_by_zeros: bool = False  # its filter is a factor of one operand, so NaN gets past it
    has_exponentials: bool = False
    follows_a_product: bool = False  # which is its operand, and may then be stored whole
    is_bulky: bool = (
        False  # only for speed: stacked, differences, quotients, a pairing's exponentials
    )
    # For a whole chain, whose first size is its multiplications: those of loops, and of each order.
    rivals: tuple[Formula, ...] = ()

    @property
    def gives_way_first(self) -> bool:
        return bool(self.has_exponentials or self.follows_a_product or self.is_bulky or self.rivals)

    @property
    def replaces_loops(self) -> bool:
        """False for another form of a product that the library takes in any case."""
        return self.trailing is None and self.among is None


@dataclass(frozen=True)
class Gather:
    """For each place in a `batch`, data makes some `picks` among the `cells`, each a `row` long."""

    name: str  # of the input
    picks: Formula
    cells: Formula
    row: Formula
    batch: Formula


@dataclass(frozen=True)
class Entries:
    """Data makes some `picks` among the `cells` of a table of all pairs, and needs no others."""

    name: str
    picks: Formula
    cells: Formula


@dataclass(frozen=True)
class Histogram:
    """Each of its rows takes so many `terms` to so many `cells`."""

    terms: Formula
    cells: Formula


@dataclass(frozen=True)
class Slide:
    """A subscript `step * i + u`, of which only a call's sizes say which index reaches farther."""

    mover: Dim  # of i
    offset: Dim  # of u
    step: int


@dataclass(frozen=True)
class Span:
    """A test may leave each of so many `readers` only a short run along a dimension."""

    dim: Dim
    readers: Formula
    rows: tuple[str, ...]  # the dimensions along its elements, where those are vectors
    is_masked: bool = False  # the run is what a mask keeps, once that is moved together


@dataclass(frozen=True)
class Run:
    """The places `start + i * step + j * ...` along a dimension, outermost first."""

    start: Formula
    sizes: tuple[Formula, ...]
    steps: tuple[Formula, ...]


@dataclass(frozen=True)
class Section:
    """A part `of` a packed input. A dimension with no run stays as it is."""

    name: str
    of: str
    runs: tuple[Run | None, ...]


@dataclass(frozen=True)
class Grid:
    """Neighbouring dimensions that a kernel takes as one `whole`."""

    dims: tuple[Dim, ...]
    whole: Dim
    sides: tuple[str, ...]  # the inputs that have only some of them
    is_folded: bool


def find_within(own: Sequence[Hashable], dims: Sequence[Hashable]) -> slice | None:
    """Where these dimensions hold a grid's `own`, side by side and in order."""
    spans = (slice(start, start + len(own)) for start in range(len(dims)))
    return next((span for span in spans if tuple(dims[span]) == tuple(own)), None)


@dataclass(frozen=True)
class Signature:
    name: str
    is_loss: bool
    doc: str
    parameters: tuple[Parameter, ...]
    value: Output
    outputs: dict[str, Output]
    requirements: tuple[Requirement, ...]
    ordered_groups: tuple[str, ...]  # those whose row-major order matters to the result
    folded_dims: tuple[str, ...]  # those that a row of the computation runs along
    has_products: bool
    alike: tuple[tuple[str, str], ...] = ()  # (outer, inner) neighbours that may run as one
    sequential_dims: tuple[str, ...] = ()  # those that a scan runs or a read is shifted along
    sized_products: tuple[SizedProduct, ...] = ()
    scans: tuple[tuple[str, str], ...] = ()  # (along, across): a scan's dimension, and its rows'
    gathers: tuple[Gather, ...] = ()
    picked_rows: tuple[str, ...] = ()  # the dimensions along rows that data picks
    sortable: tuple[Dim, ...] = ()  # those along which each two keys are compared or subtracted
    nests: tuple[tuple[str, ...], ...] = ()  # the dimensions of each fold that runs in a row
    entries: tuple[Entries, ...] = ()
    ranked: tuple[Dim, ...] = ()  # those along which a top k is taken
    scattered_dims: tuple[str, ...] = ()  # those of a row's histogram or picks, terms and cells
    histograms: tuple[Histogram, ...] = ()
    slides: tuple[Slide, ...] = ()
    spans: tuple[Span, ...] = ()
    unpacked: Signature | None = None  # the same block, over sections or a flat grid
    sections: tuple[Section, ...] = ()  # those among its own parameters
    marginals: tuple[tuple[str, str], ...] = ()  # (along, across): folds of their rows' own folds
    own_picks: tuple[Gather, ...] = ()  # of the inputs that are read at a row's label alone
    grid: Grid | None = None  # which its own parameters hold flat

    # Views of the parameters. They are filled in at once, since torch.compile cannot trace a cache.
    by_name: ClassVar[dict[str, Parameter]]
    tensors: ClassVar[tuple[Parameter, ...]]
    options: ClassVar[tuple[Parameter, ...]]
    option_defaults: ClassVar[dict[str, float | None]]  # the axis is among these
    axis: ClassVar[Parameter | None]

    def __post_init__(self) -> None:
        vars(self).update(
            by_name={p.name: p for p in self.parameters},
            tensors=tuple(p for p in self.parameters if p.is_tensor),
            options=tuple(p for p in self.parameters if p.dims is None),
            option_defaults={p.name: p.default for p in self.parameters if not p.is_tensor},
            axis=next((p for p in self.parameters if p.kind == "axis"), None),
        )

    def __str__(self) -> str:
        keyword = "loss" if self.is_loss else "op"
        parameters = ", ".join(map(str, self.parameters))
        return f"{keyword} {self.name}({parameters}) -> {self.show_result(self.value)}"

    def result_kind(self, name: str, dtypes: Mapping[str, str]) -> str:
        """The kind of a value or an output, given the inputs' dtypes."""
        output = self.outputs.get(name.removeprefix("$output:"), self.value)
        is_float = any("float" in dtypes.get(number, "float") for number in output.float_with)
        return "float" if is_float else output.kind

    @property
    def sorted_if_long(self) -> tuple[Dim, ...]:
        """What a layout's `sorted_dims` are chosen from."""
        dims = (*self.sortable, *(span.dim for span in self.spans))
        return tuple({dim.text: dim for dim in dims}.values())

    def fewer_products(self, taken: tuple[str, ...]) -> tuple[str, ...]:
        """What to try next, where these sized products cannot all be taken."""
        first = {each.name for each in self.sized_products if each.gives_way_first}
        return () if first.isdisjoint(taken) else tuple(n for n in taken if n not in first)

    @staticmethod
    def show_result(output: Output) -> str:
        return ("number" if output.float_with else output.kind) + show_dims(output.dims)


@dataclass(frozen=True)
class Spec:
    """A spec file with all that it imports, so that it compiles the same anywhere."""

    file: str
    text: str
    imports: dict[str, str]  # by library name, or by path from the spec's own directory
    signatures: tuple[Signature, ...]
