"""Immutable, interned nodes: equal expressions are one object.

A node is a tensor whose axes are its free indices. Build nodes through `build` and `indexing`,
which fold constants and keep bound indices canonical.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Kind = Literal["float", "int", "bool"]


def _fingerprint(part: object) -> str:
    if isinstance(part, Node):
        return str(part.digest)
    if isinstance(part, tuple):
        return f"({','.join(map(_fingerprint, part))})"
    return repr(part)


class _Interned(type):
    _alive: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # repr tells 0.0 from -0.0, and finds NaN again
        key = (cls, *(repr(part) if isinstance(part, float) else part for part in fields))
        node = cls._alive.get(key)
        if node is None:
            node = cls._alive[key] = super().__call__(*fields)
            digest = zlib.crc32(f"{cls.__name__}{_fingerprint(fields)}".encode())
            vars(node).update(digest=digest, free=node.find_free())
        return node


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    kind: Kind
    free: frozenset[Index] = field(init=False)
    digest: int = field(init=False)  # orders nodes the same way in every process

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def find_free(self) -> frozenset[Index]:
        return frozenset().union(*(child.free for child in self.children))


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Node):
    """A scalar that the call supplies."""

    name: str
    role: Literal["size", "group", "option"]


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    """Runs over `range(size)`. `number` tells indices of one size apart.

    A negative number marks a placeholder, which will be substituted before anything runs.
    """

    size: Node
    number: int

    def find_free(self) -> frozenset[Index]:
        return frozenset([self])


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    op: str
    args: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Node):
    """An array in memory, which only a `Load` reads."""

    dims: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Tensor):
    name: str


SORTS = "rank", "place"
# Tables that are set, and stored in the order of their dimensions.
IN_ORDER = *SORTS, "keys", "cut"


@dataclass(frozen=True, eq=False, repr=False)
class Table(Tensor):
    """For each point of `over`, folds `body` into the cell at `keys`, unless that is out of range.

    With the op "set", the keys are the indices and each cell is written once. So it is with the
    `SORTS`, which then sort the integers along the last dimension. The cell i holds the element that
    comes i-th, times 2^32, plus the place of the element i. A "rank" gives equals their first place.
    """

    op: str
    over: tuple[Index, ...]
    keys: tuple[Node, ...]
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.keys)

    def find_free(self) -> frozenset[Index]:
        return frozenset()


@dataclass(frozen=True, eq=False, repr=False)
class Cut(Table):
    """Each cell is set to a number k, and then gets the position of the k-th largest in its row of `among`.

    That table's op is "keys", and its further dimensions make up a row. Equal keys go in order, and
    NaN does not count. Where there is no k-th, the position is -1.
    """

    among: Table

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, *self.keys, self.among)


@dataclass(frozen=True, eq=False, repr=False)
class Product(Tensor):
    """A matrix product, which the array library computes.

    In the role "outer" it sums over the last `inner` dimensions of both operands, and there is one
    product for each place in their first `batch` dimensions. In the roles "left" and
    "right" it is that operand's gradient, from the product's gradient and the opposite operand.

    A *pairing*, such as a distance, sums some other `term` of the two operands (`operands.py`), in
    kernels of its own. It is not linear, so an operand's gradient needs that operand as well: its `own`.
    """

    role: Literal["outer", "left", "right"]
    left: Table
    right: Table
    batch: int
    inner: int
    term: Node | None
    own: Table | None

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.left, self.right, self.own) if self.own else (self.left, self.right)

    def of(
        self, dims: tuple[Node, ...], left: Table, right: Table, own: Table | None = None
    ) -> Product:
        form = self.batch, self.inner, self.term
        return Product(self.kind, dims, self.role, left, right, *form, own)

    def pulled(self, role: Literal["left", "right"], gradient: Table) -> Product:
        own, other = (self.left, self.right) if role == "left" else (self.right, self.left)
        form = self.batch, self.inner, self.term
        return Product(
            self.kind, own.dims, role, gradient, other, *form, own if self.term else None
        )

    def along(self, side: int, items: tuple[Node, ...]) -> tuple[Node, ...]:
        """Of an outer product's dimensions or subscripts, those of one operand, with the batch."""
        return items[: self.batch] + self.across(1 - side, items)

    def across(self, side: int, items: tuple[Node, ...]) -> tuple[Node, ...]:
        """Those that this operand lacks. Side 0 is the left one."""
        rank = len(self.left.dims) - self.inner
        return items[self.batch : rank] if side else items[rank:]


@dataclass(frozen=True, eq=False, repr=False)
class Merged(Tensor):
    """The fold, over the processes that share a call, of the `part` that each has."""

    op: str
    part: Tensor

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.part,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    """Reads 0 out of range. A program's checks decide whether that is an error."""

    tensor: Tensor
    subscripts: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.tensor, *self.subscripts)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Folds by "sum", "max", "min", "logsumexp" or "peak".

    A peak is a maximum that only keeps exponents in range: it has no gradient and may skip NaN.
    """

    op: str
    over: tuple[Index, ...]
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def find_free(self) -> frozenset[Index]:
        return self.body.free.difference(self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Kth(Reduce):
    """One cell of a `Cut`, as a fold: its position, or as a float the key there (NaN if none)."""

    k: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, self.k)

    def find_free(self) -> frozenset[Index]:
        return super().find_free() | self.k.free

    @property
    def twins(self) -> tuple[Kth, Kth]:
        """The key and the position, which one selection gives."""
        rest = self.op, self.over, self.body, self.k
        return Kth("float", *rest), Kth("int", *rest)


@dataclass(frozen=True, eq=False, repr=False)
class Bins(Reduce):
    """One row of a `table`, as a fold that takes each term to the cell at its `key` along that `axis`."""

    key: Node
    table: Table
    axis: int

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body, self.key)

    def find_free(self) -> frozenset[Index]:
        return (self.body.free | self.key.free).difference(self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Bin(Node):
    """Reads one cell of `Bins`, or 0 out of range."""

    bins: Bins
    place: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.bins, self.place)


WEIGHTED_SCANS = "decay", "segment", "discount"


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """The running fold of `args[0]` along `index`.

    Besides the ops of `Reduce` there are two sums that follow a monotone level, `args[1]`:
    "decay" weighs a term by exp(its level - the current one), and "segment" starts again whenever
    the level changes. A "discount" multiplies its sum by `args[1]` at each step.
    A "group_peak" starts again wherever `args[1]` is 0, and not 1.
    Only "sum" and "peak" may be exclusive.
    """

    op: str
    index: Index
    reverse: bool
    exclusive: bool
    args: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args

    def find_free(self) -> frozenset[Index]:
        return super().find_free() | {self.index}


def in_order(indices: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(sorted(indices, key=lambda index: (index.size.digest, index.number)))


def is_group(dim: Node) -> bool:
    return isinstance(dim, Symbol) and dim.role == "group"


def is_peak(node: Node) -> bool:
    return isinstance(node, Reduce | Scan | Table) and node.op in ("peak", "group_peak")


def is_histogram(node: Node) -> bool:
    folds = isinstance(node, Table) and node.op in ("sum", "max", "min", "peak")
    return folds and not all(isinstance(key, Index) for key in node.children[1:])


def postorder(
    roots: Iterable[Node], descend: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """Each node once, children first, without recursion: definitions may chain for miles."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if descend(node):
                stack.extend((child, False) for child in reversed(node.children))


def elementwise(root: Node) -> Iterator[Node]:
    """An expression's steps, down to and including its reads and folds."""
    return postorder([root], lambda node: isinstance(node, Apply))


def reads_data(*roots: Node) -> bool:
    return any(isinstance(node, Load | Bin) for node in postorder(roots))
