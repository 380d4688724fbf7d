"""Builds the nodes that bind indices, and substitutes for free ones.

`reduce` is where a filtered fold becomes a single read, a window, a scan or a histogram.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from lossc.ir.build import (
    all_of,
    apply,
    equals,
    extent,
    identity,
    in_range,
    product,
    select,
    unmask,
)
from lossc.ir.linear import circular_shifts, difference, isolate, linear
from lossc.ir.nodes import (
    Apply,
    Bin,
    Bins,
    Cut,
    Index,
    Kth,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    postorder,
    reads_data,
)
from lossc.ir.windows import (
    Shorter,
    effort_after_fixing,
    find_window,
    is_cheap_to_fix,
    length_within,
)


def fresh_indices(sizes: Iterable[Node], taken: Collection[Index] = ()) -> tuple[Index, ...]:
    """The lowest-numbered indices of these sizes that are not taken."""
    chosen: list[Index] = []
    for size in sizes:
        candidates = (Index("int", size, number) for number in itertools.count())
        chosen.append(next(i for i in candidates if i not in taken and i not in chosen))
    return tuple(chosen)


def load(tensor: Tensor, subscripts: Sequence[Node]) -> Node:
    return Load(tensor.kind, tensor, tuple(subscripts))


def table(
    op: str, dims: Sequence[Node], over: Iterable[Index], keys: Sequence[Node], body: Node
) -> Table:
    old = tuple(dict.fromkeys([*(k for k in keys if isinstance(k, Index)), *in_order(over)]))
    new = fresh_indices(index.size for index in old)
    renaming = dict(zip(old, new, strict=True))
    keys = tuple(substitute(key, renaming) for key in keys)
    return Table(body.kind, tuple(dims), op, new, keys, substitute(body, renaming))


def seen_from(
    whole: Table, row: Mapping[Node, Node], taken: Collection[Index]
) -> tuple[tuple[Index, ...], Node, list[Node]]:
    """A table's other indices, its term and its keys, for a reader that fixes those in `row`."""
    others = [index for index in whole.over if index not in row]
    over = fresh_indices((index.size for index in others), taken)
    places = {i: row[i] for i in whole.over if i in row} | dict(zip(others, over, strict=True))
    return over, substitute(whole.body, places), [substitute(key, places) for key in whole.keys]


def tabulate(node: Node) -> Node:
    """The same value, computed once for each point and read from memory."""
    indices = in_order(node.free)
    return load(table("set", [index.size for index in indices], indices, indices, node), indices)


def scan(op: str, index: Index, *args: Node, reverse: bool, exclusive: bool = False) -> Node:
    if args[0] is identity("sum" if len(args) > 1 else op, args[0].kind):
        return args[0]
    if op == "sum" and index not in args[0].free:
        others = apply("sub", apply("sub", index.size, 1), index) if reverse else index
        return apply("mul", apply("add", others, int(not exclusive)), args[0])
    return Scan(args[0].kind, op, index, reverse, exclusive, args)


def substitute(root: Node, replacements: Mapping[Index, Node]) -> Node:
    """Replaces free indices, all at once."""
    mapping = {old: new for old, new in replacements.items() if old is not new}
    done: dict[Node, Node] = {}

    def is_touched(node: Node) -> bool:
        return not node.free.isdisjoint(mapping)

    for node in postorder([root], lambda n: is_touched(n) and isinstance(n, Apply | Load | Bin)):
        if not is_touched(node):
            done[node] = node
        elif isinstance(node, Index):
            done[node] = mapping[node]
        elif isinstance(node, Reduce | Scan):
            done[node] = _substitute_fold(
                node, frozenset((i, mapping.get(i, i)) for i in node.free)
            )
        else:
            done[node] = rebuild(node, [done[child] for child in node.children])
    return done[root]


@functools.lru_cache(2**12)  # each step of an unrolled iteration reaches all earlier steps' folds
def _substitute_fold(node: Reduce | Scan, pairs: frozenset[tuple[Index, Node]]) -> Node:
    mapping = dict(pairs)
    free = frozenset().union(*(new.free for new in mapping.values()))
    # A fold that is read at computed places, or at more places than it has, is computed once.
    reached = [new.free for new in mapping.values() if _is_shift(new)]
    is_cheap = free <= frozenset().union(*reached)
    # And so is one over a product, whose rows a chunk must meet under one set of subscripts.
    if not all(new.free and not _is_strided(new) for new in mapping.values()):
        is_cheap &= not has_product(node)
    if isinstance(node, Reduce) and (is_cheap or _has_placeholder(node.free) or node.op == "bins"):
        over = fresh_indices((index.size for index in node.over), free)
        renaming = mapping | dict(zip(node.over, over, strict=True))
        body = substitute(node.body, renaming)
        if isinstance(node, Bins):
            key = substitute(node.key, renaming)
            return Bins(node.kind, node.op, over, body, key, node.table, node.axis)
        if isinstance(node, Kth):
            return Kth(node.kind, node.op, over, body, substitute(node.k, mapping))
        return reduce(node.op, over, body)
    if isinstance(node, Scan) and is_cheap:
        index = mapping[node.index]
        is_shared = any(index in new.free for old, new in mapping.items() if old is not node.index)
        is_renamed = isinstance(index, Index) and index.size is node.index.size
        if isinstance(index, Index) and is_renamed and not is_shared and index.number >= 0:
            args = [substitute(arg, mapping) for arg in node.args]
            return scan(node.op, index, *args, reverse=node.reverse, exclusive=node.exclusive)
    return substitute(tabulate(node), mapping)


def reader_of(key: Node, other: Node, index: Index) -> Index | None:
    """The index at which `other` is the same key: of the data, or a block's number such as `i // 8`."""
    is_a_block = getattr(key, "op", "") in ("floordiv", "mod") and key.kind == "int"
    if index in key.free and (is_a_block or reads_data(key)):
        for reader in other.free - key.free:
            if reader.size is index.size and substitute(key, {index: reader}) is other:
                return reader
    return None


def has_product(node: Node) -> bool:
    return any(isinstance(part, Product) for part in postorder([node]))


def _has_placeholder(indices: Iterable[Index]) -> bool:
    """A table over a placeholder would be filled for values that it never takes."""
    return any(index.number < 0 for index in indices)


def _is_shift(node: Node) -> bool:
    atoms = [atom for atom in linear(node) if atom is not None and atom.free]
    return len(atoms) <= 1 and all(isinstance(atom, Index) for atom in atoms)


def _is_strided(node: Node) -> bool:
    return any(isinstance(atom, Index) and abs(n) > 1 for atom, n in linear(node).items())


def rebuild(node: Node, children: Sequence[Node]) -> Node:
    """The node with other children, simplified afresh."""
    if tuple(children) == node.children:
        return node
    match node, children:
        case Apply(), _:
            return apply(node.op, *children)
        case Load(), (Tensor() as tensor, *subscripts):
            return load(tensor, subscripts)
        case Kth(), (body, k):
            return Kth(node.kind, node.op, node.over, body, k)
        case Bins(), (body, key):
            return Bins(node.kind, node.op, node.over, body, key, node.table, node.axis)
        case Bin(), (Bins() as bins, place):
            return Bin(node.kind, bins, place)
        case Reduce(), (body,):
            return reduce(node.op, node.over, body)
        case Scan(), _:
            return scan(
                node.op, node.index, *children, reverse=node.reverse, exclusive=node.exclusive
            )
        case Cut(), (body, *keys, Table() as among):
            return Cut(body.kind, node.dims, node.op, node.over, tuple(keys), body, among)
        case Table(), (body, *keys):
            return Table(body.kind, node.dims, node.op, node.over, tuple(keys), body)
        case Product(), (Table() as left, Table() as right):
            return node.of(node.dims, left, right)
        case Product(), (Table() as left, Table() as right, Table() as own):
            return node.of(node.dims, left, right, own)
        case Merged(), (Tensor() as part,):
            return Merged(node.kind, node.dims, node.op, part)
    raise AssertionError(f"cannot rebuild a {type(node).__name__}")


def reduce(op: str, indices: Iterable[Index], body: Node) -> Node:
    """Folds `body` over `indices`. A filter is a select whose other value is the identity."""
    over = in_order(indices)
    nothing = identity(op, body.kind)
    if not over or body is nothing:
        return body
    if any(equals(extent(index.size), 0) for index in over):
        return nothing
    conditions, value = unmask(body, nothing)
    if outside := [c for c in conditions if c.free.isdisjoint(over)]:
        inside = all_of(c for c in conditions if c not in outside)
        return select(all_of(outside), reduce(op, over, select(inside, value, nothing)), nothing)
    if unused := [index for index in over if index not in body.free]:
        once = reduce(op, body.free.intersection(over), body)
        return _repeat(op, once, product(extent(index.size) for index in unused))
    if op == "sum" and isinstance(value, Apply) and value.op == "neg":
        return apply("neg", reduce(op, over, select(all_of(conditions), value.args[0], nothing)))
    fold = _Filtered(op, over, conditions, value)
    found = fold.as_single_read() or fold.as_shifted_back() or fold.as_window() or fold.as_scaled()
    found = found or fold.as_one_sum() or fold.as_a_length()
    if not found and not _has_placeholder(body.free):
        # Under an order or a scan, a histogram would still visit each pair.
        found = None if fold.is_ordered() else fold.as_histogram()
        if found and (running := fold.as_scan(along_itself=True)):
            return tabulate(running)
        found = found or fold.as_scan() or fold.as_two_histograms()
    if found:
        return found
    canonical = fresh_indices((index.size for index in over), body.free.difference(over))
    if canonical != over:
        body = substitute(body, dict(zip(over, canonical, strict=True)))
    return Reduce(body.kind, op, canonical, body)


def opened(fold: Reduce, taken: Collection[Index]) -> tuple[tuple[Index, ...], Node]:
    """Its indices and its term, under names that are not taken."""
    over = fresh_indices((index.size for index in fold.over), taken)
    return over, substitute(fold.body, dict(zip(fold.over, over, strict=True)))


def unsorted(fold: Reduce) -> Node:
    """The histogram that `reduce` held back for the sake of a sort."""
    filtered = _Filtered(fold.op, fold.over, *unmask(fold.body, identity(fold.op, fold.kind)))
    return (filtered.as_histogram() if filtered.is_ordered() else None) or fold


def narrowed(fold: Reduce, is_shorter: Shorter) -> Node | None:
    """The window that only a call's sizes show to be shorter than its index."""
    filtered = _Filtered(fold.op, fold.over, *unmask(fold.body, identity(fold.op, fold.kind)))
    return filtered.as_window(is_shorter)


def _repeat(op: str, value: Node, count: Node) -> Node:
    if op == "sum":
        return apply("mul", count, value)
    if op == "logsumexp":
        value = apply("add", value, apply("log", count))
    return select(apply("lt", 0, count), value, identity(op, value.kind))


def _tests_keys(condition: Node) -> bool:
    """True if it cannot hold without an equality that reads data."""
    match condition:
        case Apply(op="or" | "and", args=parts):
            return (all if condition.op == "or" else any)(map(_tests_keys, parts))
        case Apply(op="eq"):
            return reads_data(condition)
    return False


class _Filtered:
    """A fold under a filter, and the cheaper forms that it may have."""

    def __init__(
        self, op: str, over: tuple[Index, ...], conditions: list[Node], value: Node
    ) -> None:
        self.op, self.over, self.conditions, self.value = op, over, conditions, value
        self.nothing = identity(op, value.kind)

    def _without(self, *conditions: Node) -> Node:
        rest = all_of(c for c in self.conditions if c not in conditions)
        return select(rest, self.value, self.nothing)

    def _tests(self, *ops: str) -> list[Apply]:
        return [
            c
            for c in self.conditions
            if isinstance(c, Apply) and c.op in ops and c.args[0].kind == "int"
        ]

    def _solutions(self, indices: Iterable[Index]) -> list[tuple[Node, Index, Node]]:
        return [
            (test, index, solved[1])
            for index in indices
            for test in self._tests("eq")
            if (solved := isolate(difference(test.args[0], test.args[1]), index))
        ]

    def as_single_read(self) -> Node | None:
        """An equality that fixes a bound index leaves one term."""
        solutions = [s for s in self._solutions(self.over) if is_cheap_to_fix(self.over, *s[1:])]
        if not solutions:
            return None
        test, index, place = min(solutions, key=lambda s: effort_after_fixing(self.over, *s[1:]))
        term = substitute(self._without(test), {index: place})
        term = select(in_range(place, index.size), term, self.nothing)
        return reduce(self.op, (i for i in self.over if i is not index), term)

    def as_one_sum(self) -> Node | None:
        """A sum over the classes of one over each class's members needs only the members."""
        inner = self.value
        if not (type(inner) is Reduce and inner.op == self.op == "sum"):
            return None
        members = _Filtered(inner.op, inner.over, *unmask(inner.body, self.nothing))
        if not any(isinstance(place, Load) for *_, place in members._solutions(self.over)):
            return None
        over, body = opened(inner, {*self._without().free, *self.over})
        return reduce(
            "sum", [*self.over, *over], select(all_of(self.conditions), body, self.nothing)
        )

    def as_shifted_back(self) -> Node | None:
        """So does one with a circular shift of it. A sweep could not follow that, though."""
        for test in self._tests("eq"):
            for place, other in (test.args, test.args[::-1]):
                for index, shift in circular_shifts(place).items():
                    is_free = isinstance(other, Index) and other not in self.over
                    if is_free and index in self.over and not has_product(self.value):
                        back = apply("mod", apply("add", other, shift), index.size)
                        term = substitute(self._without(test), {index: back})
                        term = select(in_range(other, index.size), term, self.nothing)
                        return reduce(self.op, (i for i in self.over if i is not index), term)
        return None

    def as_window(self, is_shorter: Shorter | None = None) -> Node | None:
        """Bounds that slide together leave only the terms between them."""
        window = find_window(self.over, self._tests("lt", "le"), is_shorter)
        # A sweep must meet a product's row under a plain subscript.
        if not window or has_product(self.value):
            return None
        place, over = window.first, [i for i in self.over if i is not window.index]
        if not equals(window.count, 1):
            over += fresh_indices([window.count], {*self._without().free, *self.over})
            place = apply("add", place, over[-1])
        term = substitute(self._without(), {window.index: place})
        return reduce(self.op, over, select(in_range(place, window.index.size), term, self.nothing))

    def as_a_length(self) -> Node | None:
        """The count of a range whose ends are read from data needs no loop."""
        is_a_count = self.op == "sum" and self.value.free.isdisjoint(self.over)
        if not is_a_count or len(self.over) > 1 or not any(map(reads_data, self.conditions)):
            return None
        length = length_within(self.over[0], self.conditions)
        return length and apply("mul", length, self.value)

    def as_scaled(self) -> Node | None:
        """A factor with indices of its own leaves the sum, which then is needed less often."""
        if self.op != "sum" or not (isinstance(self.value, Apply) and self.value.op == "mul"):
            return None
        for factor, rest in (self.value.args, self.value.args[::-1]):
            if factor.free.isdisjoint(self.over) and not factor.free <= rest.free:
                rest = select(all_of(self.conditions), rest, self.nothing)
                return apply("mul", factor, reduce("sum", self.over, rest))
        return None

    def as_histogram(self) -> Node | None:
        """Equalities that fix free indices send each term to one cell."""
        exact = [part for condition in self.conditions for part in self._in_integers(condition)]
        if exact != self.conditions:
            return _Filtered(self.op, self.over, exact, self.value).as_histogram()
        free = in_order(self._without().free.difference(self.over))
        keys: dict[Index, Node] = {}
        used: list[Node] = []
        for test, index, place in self._solutions(free):
            is_tangled = not place.free.isdisjoint(keys) or any(
                index in key.free for key in keys.values()
            )
            if not (index in keys or test in used or is_tangled or self._is_read_densely(index)):
                keys[index] = place
                used.append(test)
        if not keys:
            return None
        body = substitute(self._without(*used), keys)
        dims, cell = [index.size for index in free], [keys.get(index, index) for index in free]
        over = [*self.over, *(index for index in free if index not in keys)]
        if self.op != "logsumexp":
            return load(table(self.op, dims, over, cell, body), free)
        peaks = table("peak", dims, over, cell, body)
        weight = apply("exp", apply("gap", body, load(peaks, cell)))
        weights = table("sum", dims, over, cell, weight)
        return apply("add", load(peaks, free), apply("log", load(weights, free)))

    def as_two_histograms(self) -> Node | None:
        """A term that either of two keys sends to a cell, as an edge goes to both its ends."""
        # Two maxima would share a gradient among ties in another way than one.
        is_divisible = self.op == "sum" or self.value.kind == "int"
        forks = (c for c in self.conditions if getattr(c, "op", "") == "or" and _tests_keys(c))
        if not (is_divisible and (test := next(forks, None))) or self.is_ordered():
            return None
        either, other = test.children
        halves = []
        for side in (either, apply("and", other, apply("not", either))):
            term = select(side, self._without(test), self.nothing)
            half = _Filtered(self.op, self.over, *unmask(term, self.nothing))
            if not (found := half.as_histogram() or half.as_two_histograms()):
                return None
            halves.append(found)
        return apply("add" if self.op == "sum" else self.op, *halves)

    def is_ordered(self) -> bool:
        """True if one condition compares each two keys, and nothing else depends on its reader."""
        return any(
            reader not in self._without(condition).free
            for condition in self.conditions
            for test in postorder([condition], lambda node: node.kind == "bool")
            if isinstance(test, Apply) and test.op in ("lt", "le")
            for sides, index in itertools.product(itertools.permutations(test.args), self.over)
            if (reader := reader_of(sides[0], sides[1], index))
        )

    def _in_integers(self, test: Node) -> list[Node]:
        """A float that equals a free index, as `floor(x)` may, is a whole number."""
        sides = test.args if isinstance(test, Apply) and test.op == "eq" else ()
        for cell, key in itertools.permutations(sides, 2):
            if isinstance(cell, Apply) and cell.op == "float" and cell.free.isdisjoint(self.over):
                whole = apply("int", key)
                return [apply("eq", whole, *cell.args), apply("eq", whole, key)]
        return [test]

    def _is_read_densely(self, index: Index) -> bool:
        """True if an input is as large as the plain fold, which then costs nothing extra."""
        return any(
            isinstance(node, Load) and {index, *self.over} <= set(node.subscripts)
            for node in postorder([self.value], lambda node: index in node.free)
        )

    def as_scan(self, along_itself: bool = False) -> Node | None:
        """A bound index that is compared with an index that nothing else depends on."""
        for test, index in itertools.product(self._tests("lt", "le"), self.over):
            left, right = test.args
            solved = isolate(difference(right, left, -1 if test.op == "lt" else 0), index)
            rest = self._without(test)
            if not (solved and solved[1].free.isdisjoint(self.over)):
                continue
            if any(i.size is index.size or not along_itself for i in solved[1].free - rest.free):
                line = reduce(self.op, (i for i in self.over if i is not index), rest)
                return self._scan_until(index, line, solved[1], reverse=solved[0] > 0)
        return None

    def _scan_until(self, index: Index, line: Node, last: Node, reverse: bool) -> Node:
        after = apply("sub" if reverse else "add", last, 1)
        exclusive = self.op == "sum" and isinstance(after, Index) and after.size is index.size
        running = scan(self.op, index, line, reverse=reverse, exclusive=exclusive)
        if exclusive:
            return substitute(running, {index: after})
        end = apply("sub", index.size, 1)
        place = apply("max", last, 0) if reverse else apply("min", last, end)
        found = substitute(running, {index: place})
        return select(in_range(place, index.size), found, self.nothing)
