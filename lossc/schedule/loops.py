"""The loop IR, which both back ends print.

A kernel is cut into tasks along its outer loops. On any path through it at most one loop runs in
*lanes*: several iterations at once, in a SIMD vector on the CPU or a team of threads on the GPU.
A value that depends on that loop's counter is *varying*.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from lossc.ir.nodes import Kind, Node
from lossc.ir.program import Fault


@dataclass(eq=False)
class Var:
    name: str
    kind: Kind
    is_varying: bool


@dataclass(eq=False)
class Counter:
    name: str
    size: Node
    is_lanes: bool
    chunk: int | None = None  # for an outer loop, its place among them: a task runs a part of it


@dataclass(eq=False)
class Buffer:
    """An "argument" is the caller's. The rest live for one call, densely packed:

    a "table" is written once a cell; a "partial" has one copy, a slot, for each task that folds
    into the same cells, and the slots are then merged into the first; a "carry" holds each
    task's share of a long scan; a "row" is private to a task, and spans one inner loop. So are
    "bins", in which data picks the cells. Where lanes are rows, their last subscript is the lane.
    """

    name: str
    kind: Kind
    dtype: str
    dims: tuple[Node, ...]
    role: Literal["argument", "table", "partial", "carry", "row", "bins"]
    op: str = "set"
    shared: tuple[int, ...] = ()  # the outer loops whose tasks need slots of their own
    is_scattered: bool = False  # its cells are chosen by data
    reverse: bool = False
    among: Buffer | None = None  # the keys, if it is a `Cut`

    @property
    def is_folded(self) -> bool:
        """True if a write folds into the cell."""
        return self.role in ("partial", "bins") and self.op != "set"

    @property
    def cut_row(self) -> tuple[Node, ...]:
        return self.among.dims[len(self.dims) :] if self.among else ()


@dataclass(frozen=True)
class Place:
    """One subscript: a counter, a value, or their sum. Checked ones may be out of range."""

    counter: Counter | None
    offset: Var | None = None
    is_checked: bool = False

    @property
    def is_lanes(self) -> bool:
        return self.counter is not None and self.counter.is_lanes

    @property
    def is_varying(self) -> bool:
        return self.is_lanes or (self.offset is not None and self.offset.is_varying)


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    places: tuple[Place, ...]

    @property
    def is_varying(self) -> bool:
        return any(place.is_varying for place in self.places)

    @property
    def is_gather(self) -> bool:
        return any(place.offset and place.offset.is_varying for place in self.places)

    @property
    def is_a_run(self) -> bool:
        """True if the lanes are neighbours along one dimension."""
        return not self.is_gather and sum(place.is_lanes for place in self.places) == 1

    @property
    def is_direct(self) -> bool:
        return all(place.offset is None and not place.is_checked for place in self.places)


@dataclass(eq=False)
class Let:
    """A primitive. Where `when` does not hold, nothing depends on its value."""

    var: Var
    op: str
    args: tuple[Var, ...]
    when: Var | None = None
    is_last_fixed: bool = False  # its last operand is the same throughout the call


@dataclass(eq=False)
class Given:
    """A constant, an option, a size, what the host works out from those, or a counter."""

    var: Var
    source: Node | Counter


@dataclass(eq=False)
class Read:
    var: Var
    access: Access


@dataclass(eq=False)
class Write:
    """Stores a value, or folds it into the cell if the buffer `is_folded`."""

    access: Access
    value: Var


@dataclass(eq=False)
class Fold:
    """One step of the reduction whose result is `var`, after the loop that lists it."""

    var: Var
    op: str
    value: Var
    when: Var | None = None  # rarely true; elsewhere the value is the identity


@dataclass(eq=False)
class ScanStep:
    var: Var
    op: str
    args: tuple[Var, ...]
    exclusive: bool
    carry: Access | None = None  # where tasks hand the scan on, if its loop is an outer one


@dataclass(eq=False)
class Selection:
    """Finds the k-th largest of the keys that a pass has left in the first half of a row buffer."""

    var: Var
    position: Var
    keys: Buffer
    length: Node
    k: Var


@dataclass(eq=False)
class Clear:
    """Empties a row's bins."""

    buffer: Buffer


@dataclass(eq=False)
class Probe:
    """Unless the condition holds in some step of a block, that block stores only zeros."""

    body: list[Statement]
    condition: Var


@dataclass(eq=False)
class Loop:
    counter: Counter
    body: list[Statement]
    reverse: bool = False
    when: Var | None = None  # unless it holds, the loop need not run
    span: tuple[Var, Var] | None = None  # it need only run from the first until the second
    probe: Probe | None = None


@dataclass(eq=False)
class Branch:
    """On a condition that does not vary."""

    condition: Var
    body: list[Statement]
    otherwise: list[Statement]


@dataclass(eq=False)
class Retry:
    """Computes the suspects again, with zero winning, if one of them is NaN."""

    suspects: list[Var]
    body: list[Let]


Statement = Let | Given | Read | Write | Fold | ScanStep | Selection | Clear | Loop | Branch | Retry


def walk(body: Iterable[Statement], into_loops: bool = True) -> Iterator[Statement]:
    """Each statement in order. Those of a `Retry` are repeats, and are left out."""
    for statement in body:
        yield statement
        if isinstance(statement, Branch):
            yield from walk([*statement.body, *statement.otherwise], into_loops)
        elif isinstance(statement, Loop) and into_loops:
            yield from walk(statement.body)


def uses(statement: Statement) -> list[Var]:
    """The variables that a statement reads itself, apart from those of its body."""
    found: list[Var | None] = []
    if isinstance(statement, Let | ScanStep):
        found += statement.args
    if isinstance(statement, Write | Fold):
        found.append(statement.value)
    if isinstance(statement, Read | Write):
        found += [place.offset for place in statement.access.places]
    if isinstance(statement, Let | Fold | Loop):
        found.append(statement.when)
    if isinstance(statement, Loop):
        found += statement.span or ()
    if isinstance(statement, Selection):
        found.append(statement.k)
    if isinstance(statement, Branch):
        found.append(statement.condition)
    return [var for var in found if var]


@dataclass(eq=False)
class Kernel:
    name: str
    outer: tuple[Counter, ...]
    body: list[Statement]
    has_long_lanes: bool = False  # it runs along the layout's lanes, and those are long
    clears: Buffer | None = None  # a result that it fills with zeros, in place of a body

    @property
    def inner_loops(self) -> list[Loop]:
        return [s for s in walk(self.body) if isinstance(s, Loop) and s.counter.chunk is None]

    @property
    def row_loop(self) -> Loop:
        loops = (s for s in walk(self.body) if isinstance(s, Loop))
        return next(loop for loop in loops if loop.counter is self.outer[-1])

    @property
    def has_spans(self) -> bool:
        return any(isinstance(s, Loop) and s.span for s in walk(self.body))

    @property
    def is_across_rows(self) -> bool:
        """True if the lanes are rows, False if they run along each row."""
        return any(counter.is_lanes for counter in self.outer)

    def written(self, *roles: str) -> list[Buffer]:
        accesses = [s.access for s in walk(self.body) if isinstance(s, Write)]
        accesses += [s.carry for s in walk(self.body) if isinstance(s, ScanStep) and s.carry]
        buffers = [self.clears] if self.clears else [access.buffer for access in accesses]
        return list(dict.fromkeys(buffer for buffer in buffers if buffer.role in roles))


@dataclass
class Schedule:
    real: str
    kernels: list[Kernel]
    arguments: list[Buffer]  # the inputs that are read, then the results
    results: list[Buffer]
    checks: dict[Fault, Buffer] = field(default_factory=dict)
    sizes: dict[Node, int] = field(default_factory=dict)  # those that are constants in the code
    short: tuple[Node, ...] = ()  # dimensions that together make a short row
    long: tuple[Node, ...] = ()  # those that are too long for a thread to copy
    is_pairing: bool = False  # in place of a matrix product, so its sums take products unrounded
