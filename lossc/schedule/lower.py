"""Lowers one group of jobs to a kernel's loops.

Each value is computed in the outermost loop that binds its indices. Within a row, folds that do not
depend on each other share a pass; even passes may scan forwards and odd ones backwards.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lossc.ir.build import TRUE, all_in_order, apply, const, identity, in_range, select
from lossc.ir.linear import isolate, linear
from lossc.ir.nodes import (
    Apply,
    Bin,
    Bins,
    Const,
    Index,
    Kth,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    Table,
    Tensor,
    is_group,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir
from lossc.schedule.cost import SLOW
from lossc.schedule.demand import Demand, costly_branches, demands, row_shortcut
from lossc.schedule.fuse import Group
from lossc.schedule.jobs import following, surface, with_summed_rows_inside
from lossc.schedule.probes import wanted_rows
from lossc.schedule.scopes import (
    Cell,
    Nest,
    Scope,
    Sink,
    Work,
    is_plain_fold,
    term_of,
    with_identity,
)
from lossc.schedule.spans import SpanFinder, span_of
from lossc.schedule.storage import Storage, identifier


class Lowering:
    def __init__(self, group: Group, storage: Storage, spans: SpanFinder, name: str) -> None:
        memory = self.memory = storage.memory
        self.storage, self.spans, self.is_cpu, self.name = storage, spans, spans.is_cpu, name
        self.jobs = group.jobs
        self.rows, self.chain = group.rows, group.jobs[0].chain
        self.stored = {fold: table for job in group.jobs for fold, table in job.stored.items()}
        self.outer = memory.nest(group.rows)
        if not self.is_cpu:
            self.outer = with_summed_rows_inside(self.outer, group.jobs)
        if self.chain:
            self.outer = (*(i for i in self.outer if i is not self.chain.index), self.chain.index)
        self.sinks: list[Sink] = []
        self.values_of: dict[Table, Node] = {}  # what a row adds to each job's table
        for job in group.jobs:
            table, nest = job.table, self._order(job.domain - group.rows, job.table.children)
            value = table.body
            if nest and all(key.free <= group.rows for key in table.keys):
                value, nest = Reduce(value.kind, table.op, nest, value), ()
            self.values_of[table] = value
            buffer = storage.destination(job, self.outer)
            self.sinks.append(Sink(buffer, storage.arrange(buffer, table.keys), value, nest))
        self._find_demands(self.sinks)
        self.numbers = itertools.count()
        self.inner_counters: dict[tuple[Index, bool], ir.Counter] = {}
        self.earlier: dict[Node, Scope] = {}  # what an earlier pass over the row computed
        self.kept: dict[Node, ir.Access] = {}
        self.bins: dict[Node, ir.Buffer] = {}
        self.costly: set[Node] = set()
        self.gathered: set[Node] = set()
        self.folded: list[tuple[Node, list[ir.Loop]]] = []  # each fold, with the loops that run it

    @staticmethod
    def _roots(sinks: Iterable[Sink]) -> list[Node]:
        return [node for sink in sinks for node in (sink.value, *sink.keys)]

    def _find_demands(self, sinks: Iterable[Sink]) -> None:
        roots = self._roots(sinks)
        self.demand = demands(roots, self._is_inside)
        steps = filter(self._is_inside, postorder(roots, self._is_inside))
        self.slow = following(SLOW, steps) if self.is_cpu else set()
        self.branches = costly_branches(roots, self._is_inside) if self.is_cpu else {}

    def _is_inside(self, node: Node) -> bool:
        return not isinstance(node, Tensor) and node not in self.stored

    def _folds(self, sinks: Iterable[Sink]) -> list[Reduce | Scan]:
        nodes = postorder(self._roots(sinks), self._is_inside)
        inline = [n for n in nodes if isinstance(n, Reduce | Scan) and self._is_inside(n)]
        return [fold for fold in inline if fold is not self.chain]

    def _nest(self, fold: Reduce | Scan) -> Nest:
        return self._order(fold.over, fold.children) if isinstance(fold, Reduce) else (fold.index,)

    def _order(self, indices: Iterable[Index], body: Sequence[Node]) -> Nest:
        nodes = list(surface(*body, stops=self.stored))
        nested = list(filter(self._is_nested, nodes))
        return self.memory.nest(frozenset(indices), nested, self.memory.sliding(nodes))

    def _is_nested(self, node: Node) -> bool:
        return isinstance(node, Reduce) and self._is_inside(node) and not node.free <= self.rows

    def _has_lanes_across_rows(self) -> bool:
        inner = [i for sink in self.sinks for i in sink.nest]
        inner += [i for fold in self._folds(self.sinks) for i in self._nest(fold)]
        if not self.outer or self.memory.has_lanes(inner):
            return False
        if not inner:
            return True
        nodes = postorder(self._roots(self.sinks), self._is_inside)
        return self.memory.is_read_across(self.outer[-1], frozenset(inner), nodes)

    def kernel(self, condition: Node = TRUE) -> ir.Kernel:
        """The kernel, which does nothing unless `condition` holds."""
        self.is_across = self._has_lanes_across_rows()
        top = Scope(None, {})
        wanted = None if condition is TRUE else self.value(condition, top)
        scope = start = Scope(top, {})
        for place, index in enumerate(self.outer):
            is_lanes = self.is_across and index is self.outer[-1]
            counter = ir.Counter(self._name(index), index.size, is_lanes, place)
            is_back = bool(self.chain and self.chain.reverse and index is self.chain.index)
            scope = self._enter(scope, index, counter, is_back)
            self._narrow(scope, index, self.sinks)
        # A sum that the innermost loop adds to stays in a register until that loop ends.
        held = {
            sink.cell: self._var("total", sink.value, scope.parent or scope)
            for sink in self.sinks
            if self.outer and not sink.nest and sink.buffer.role == "partial"
            if not any(self.outer[-1] in key.free for key in sink.keys)
        }
        self._rows(scope, held)
        if self.is_cpu and self.is_across and not self.chain:
            self._probe(scope)
        counters = tuple(scope.counters.values())
        for inner in reversed(scope.chain()[2:]):
            assert inner.parent
            assert inner.loop
            inner.parent.body.append(inner.loop)
            for cell, total in held.items() if inner is scope else ():
                self._write(cell, total, inner.parent)
        body = [ir.Branch(wanted, start.body, [])] if wanted else start.body
        return ir.Kernel(self.name, counters, [*top.body, *body])

    def _probe(self, row: Scope) -> None:
        assert row.loop
        computed = set(postorder(self._roots(self.sinks), self._is_inside))
        if (wanted := wanted_rows(self.sinks, self.rows, computed)) is not TRUE:
            scope = Scope(row.parent, row.counters)
            self.earlier = {}
            row.loop.probe = ir.Probe(scope.body, self.value(wanted, scope))

    def _rows(self, row: Scope, held: dict[Cell, ir.Var]) -> None:
        values = [sink.value for sink in self.sinks]
        is_plain = not self._folds([replace(s, value=TRUE) for s in self.sinks])
        can_skip = self.outer and not (self.is_across or self.chain) and is_plain
        shortcut = row_shortcut(values, self.rows, self._is_inside) if can_skip else None
        if shortcut is None:
            self._row(row, self.sinks, held)
            return
        condition = self.value(shortcut[0], row)
        sides = []
        for values in shortcut[1:]:
            sinks = [replace(s, value=value) for s, value in zip(self.sinks, values, strict=True)]
            sinks = [sink for sink in sinks if not sink.is_idle]
            self._find_demands(sinks)
            sides.append(Scope(row.parent, row.counters, values=dict(row.values)))
            self.earlier, self.kept = {}, {}
            self._row(sides[-1], sinks, held)
        row.body.append(ir.Branch(condition, sides[0].body, sides[1].body))

    def _row(self, row: Scope, sinks: list[Sink], held: dict[Cell, ir.Var]) -> None:
        ready: dict[Node, int] = {}  # the first pass in which a node can be computed
        passes: dict[int, dict[Nest, list[Work]]] = defaultdict(dict)
        for node in postorder(self._roots(sinks), self._is_inside):
            children = node.children if self._is_inside(node) else ()
            ready[node] = max((ready[child] for child in children), default=0)
            is_nested = self._is_nested(node)
            if (
                children
                and isinstance(node, Reduce | Scan)
                and not (is_nested or node is self.chain)
            ):
                ready[node] += isinstance(node, Scan) and ready[node] % 2 != node.reverse
                passes[ready[node]].setdefault(self._nest(node), []).append(node)
                ready[node] += isinstance(node, Reduce)
        looped = [sink for sink in sinks if sink.nest]
        last = max([*passes, *(ready[root] for root in self._roots(looped))], default=0)
        # Results come last of all, since one may overwrite an input.
        for sink in sorted(looped, key=lambda sink: sink.buffer.role == "argument"):
            passes[last][sink.nest] = [*passes[last].pop(sink.nest, []), sink]
        single_reads = [n for n in ready if isinstance(n, Load) and n.free <= self.rows]
        for number in sorted(passes):
            for node in single_reads:
                if ready[node] <= number:
                    self.value(node, row)
            for nest, work in passes[number].items():
                for part in self._by_span(row, nest, work):
                    self._pass(row, nest, part, reverse=number % 2 == 1)
        values = {sink: self.value(sink.value, row) for sink in sinks if not sink.nest}
        for sink, value in values.items():
            if sink.cell in held:
                self._fold(held[sink.cell], sink.buffer.op, sink.value, row)
            else:
                self._write(sink.cell, value, row)

    def _pass(self, row: Scope, nest: Nest, work: list[Work], reverse: bool) -> None:
        """Appends loops to `row`, or for a nested fold to the loop within it that binds its indices."""
        assert row.counters.keys().isdisjoint(nest), "a loop would hide one around it"
        scope = row
        for index in nest:
            key = index, index is nest[-1] and not any(c.is_lanes for c in scope.counters.values())
            if key not in self.inner_counters:
                self.inner_counters[key] = ir.Counter(self._name(index), index.size, key[1])
            scope = self._enter(scope, index, self.inner_counters[key], reverse)
            self._narrow(scope, index, work)
        loops = [inner.loop for inner in scope.chain()[len(row.chain()) :] if inner.loop]
        self.folded += [(item, loops) for item in work if not isinstance(item, Sink)]
        keys_of_bins = [item.key for item in work if isinstance(item, Bins)]
        self._values([*map(term_of, work), *keys_of_bins], scope)
        accesses = {
            item: self._access(item.buffer, item.keys, scope)
            for item in work
            if isinstance(item, Sink)
        }
        totals: dict[Reduce, ir.Var] = {}
        cuts = [item for item in work if isinstance(item, Kth)]
        keys = {key: self._leave_keys(key, scope) for key in dict.fromkeys(c.body for c in cuts)}
        for item in work:
            if isinstance(item, Sink):
                scope.body.append(ir.Write(accesses[item], self.value(item.value, scope)))
            elif isinstance(item, Bins):
                self._fill(item, scope, row)
            elif isinstance(item, Reduce) and item not in cuts:
                totals[item] = self._var(item.op, item, row)
                self._fold(totals[item], item.op, item.body, scope)
        if len(scope.counters) == len(self.outer) + 1:
            self.earlier |= {node: scope for node in scope.values if node not in self.earlier}
        needs = [
            Demand() if isinstance(i, Sink | Bins) else self.demand.get(i, Demand()) for i in work
        ]
        when = self._when(frozenset.intersection(*needs), row)
        while scope is not row:
            assert scope.parent
            assert scope.loop
            scope.loop.when = when
            scope.parent.body.append(scope.loop)
            scope = scope.parent
            for fold, part in totals.items() if scope is not row else ():
                totals[fold] = self._var(fold.op, fold, row)
                scope.body.append(ir.Fold(totals[fold], fold.op, part))
        row.values.update(totals.items())
        for cut in cuts:
            self._select(cut, keys[cut.body], frozenset.intersection(*needs), row)

    def _fill(self, bins: Bins, scope: Scope, row: Scope) -> None:
        lanes = [index.size for index in self.outer[-1:] if self.is_across]
        buffer = self.bins[bins] = self.storage.bins(bins.table, bins.axis, lanes)
        row.body += [ir.Clear(buffer)] * buffer.is_folded
        value = self.value(bins.body, scope)
        scope.body.append(ir.Write(self._bin(bins, bins.key, scope), value))

    def _bin(self, bins: Bins, place: Node, scope: Scope) -> ir.Access:
        return self._access(self.bins[bins], (place, *self.outer[-1:] * self.is_across), scope)

    def _leave_keys(self, key: Node, scope: Scope) -> ir.Buffer:
        assert scope.loop
        assert scope.loop.counter.is_lanes
        access = ir.Access(
            self.storage.keys(scope.loop.counter.size), (ir.Place(scope.loop.counter),)
        )
        scope.body.append(ir.Write(access, self.value(key, scope)))
        return access.buffer

    def _select(self, cut: Kth, keys: ir.Buffer, demand: Demand, row: Scope) -> None:
        """Gives both the key and its position. Where the pass has not run, it asks for neither."""
        if cut not in row.values:
            k = self.value(select(all_in_order(demand), cut.k, const(0)), row)
            key, position = (self._var("kth", each, row) for each in cut.twins)
            row.body.append(ir.Selection(key, position, keys, cut.over[0].size, k))
            row.values.update(zip(cut.twins, (key, position), strict=True))

    def _enter(self, scope: Scope, index: Index, counter: ir.Counter, reverse: bool) -> Scope:
        inner = Scope(scope, scope.counters | {index: counter})
        inner.loop = ir.Loop(counter, inner.body, reverse)
        return inner

    def _by_span(self, row: Scope, nest: Nest, work: list[Work]) -> list[list[Work]]:
        """Parts folds whose spans have no limit in common, as a triangle's and its gradient's."""
        around, parts = frozenset([*row.counters, *nest[:-1]]), defaultdict(list)
        for item in work:
            if len(work) == 1 or not is_plain_fold(item):
                return [work]
            if not (
                found := self.spans.limits(nest[-1], around, [with_identity(item)], self._is_inside)
            ):
                return [work]
            parts[found].append(item)
        return [work] if frozenset.intersection(*parts) else list(parts.values())

    def _narrow(self, scope: Scope, index: Index, work: Sequence[Work]) -> None:
        """Gives the scope's loop a span, if all of its work has one."""
        assert scope.parent
        assert scope.loop
        if not all(map(is_plain_fold, work)):
            return
        terms = list(map(with_identity, work))
        around = {i: counter.is_lanes for i, counter in scope.parent.counters.items()}
        # A GPU's threads could not take different steps and still add to cells together.
        is_together = not self.is_cpu and any(isinstance(item, Sink) for item in work)
        known = frozenset(i for i, is_lanes in around.items() if not (is_lanes and is_together))
        if found := self.spans.for_jobs(self.jobs, index, known, terms, self._is_inside):
            low, high = (self.value(end, scope.parent) for end in span_of(found, index))
            scope.loop.span = low, high

    def _fold(self, total: ir.Var, op: str, term: Node, scope: Scope) -> None:
        when = None
        match term:
            case Apply(op="select", kind="int", args=(condition, _, other)) if op != "sum":
                when = self.value(condition, scope) if other is identity(op, "int") else None
        scope.body.append(ir.Fold(total, op, self.value(term, scope), when))

    def _write(self, cell: Cell, value: ir.Var, scope: Scope) -> None:
        access = self._access(*cell, scope)
        scope.body.append(ir.Write(access, value))

    def _when(self, demand: Demand, scope: Scope) -> ir.Var | None:
        return self.value(all_in_order(demand), scope) if demand else None

    def _name(self, node: Node, stem: str = "") -> str:
        if isinstance(node, Index):
            stem = node.size.name.lower() if isinstance(node.size, Symbol) else "i"
        return f"{identifier(self.storage.names.get(node, stem))}_{next(self.numbers)}"

    def _var(self, stem: str, node: Node, scope: Scope) -> ir.Var:
        is_varying = any(scope.counters[i].is_lanes for i in node.free if i in scope.counters)
        return ir.Var(self._name(node, stem), node.kind, is_varying)

    def value(self, root: Node, scope: Scope) -> ir.Var:
        self._values([root], scope)
        found = scope.find(root)
        assert found
        return found

    def _values(self, roots: list[Node], scope: Scope) -> None:
        """Together, so that their nested folds can share loops."""

        def needs_operands(node: Node) -> bool:
            is_computed = isinstance(node, Apply | Scan) and self._is_inside(node)
            if not is_computed or scope.find(node) or node in self.storage.from_host:
                return False
            return not (self._is_worth_keeping(node, scope) or self._is_repeated(node, scope))

        wanted = list(postorder(roots, needs_operands))
        for node in wanted:
            if scope.find(node):
                continue
            home = scope.home(node)
            if self._is_nested(node) and not self._is_worth_keeping(node, home):
                self._nested_pass(node, wanted, home)
            else:
                home.values[node] = self._compute(node, home)

    def _nested_pass(self, first: Node, wanted: list[Node], scope: Scope) -> None:
        """Computes a nested fold, and in the same loops those that need not wait for another."""

        def is_missing(node: Node) -> bool:
            is_alike = (
                isinstance(node, Reduce) and node.free == first.free and self._is_inside(node)
            )
            return is_alike and not (scope.find(node) or self._is_worth_keeping(node, scope))

        assert isinstance(first, Reduce)
        for node in postorder(first.children, self._is_inside):
            if is_missing(node):
                self.value(node, scope)
        others = [
            fold
            for fold in filter(is_missing, wanted)
            if isinstance(fold, Reduce) and self._nest(fold) == self._nest(first)
            if not any(map(is_missing, postorder(fold.children, self._is_inside)))
        ]
        self._pass(scope, self._nest(first), [*others], reverse=False)
        self.costly.update(others)

    def _is_worth_keeping(self, node: Node, scope: Scope) -> bool:
        """True if a pass should read what an earlier one computed, rather than compute it again."""
        if node not in self.earlier or scope.home(node).counters != self.earlier[node].counters:
            return False
        if not self.earlier[node].covers(scope.home(node)):
            return False
        if self.is_cpu:
            return node in self.costly or node in self.gathered
        return isinstance(node, Scan) and self._is_inside(node)

    def _is_repeated(self, node: Node, scope: Scope) -> bool:
        """True for a costly value at one index of a pair, which the other's loop would repeat."""
        if node not in self.slow or len(node.free.difference(self.outer)) != 1:
            return False
        home = scope.home(node)
        is_alike = self.is_across or bool(home.loop and home.loop.counter.is_lanes)
        return is_alike and len(home.counters) > len(self.outer) + 1

    def _pass_for(self, node: Node, scope: Scope) -> None:
        """Computes a repeated value for the whole row, before the loops that need it."""
        (index,) = node.free.difference(self.outer)
        row = scope.chain()[len(self.outer) + 1]
        own = self._enter(row, index, scope.counters[index], reverse=False)
        self.value(node, own)
        self.earlier = dict.fromkeys(own.values, own) | self.earlier | {node: own}
        self.kept.pop(node, None)
        assert own.loop
        row.body.append(own.loop)

    def _compute(self, node: Node, scope: Scope) -> ir.Var:
        statement: ir.Statement
        is_repeated = self._is_repeated(node, scope)
        if is_repeated and not (node in self.earlier and self.earlier[node].covers(scope)):
            self._pass_for(node, scope)
        if is_repeated or self._is_worth_keeping(node, scope):
            statement = ir.Read(self._var("kept", node, scope), self._keep(node, scope))
        elif node in self.stored or isinstance(node, Load):
            table = self.stored.get(node)
            tensor, subscripts = (
                (table, table.keys) if table else (node.children[0], node.children[1:])
            )
            assert isinstance(tensor, Tensor)
            buffer = self.storage.buffer(tensor)
            access = self._access(buffer, self.storage.arrange(buffer, subscripts), scope)
            statement = ir.Read(self._var(buffer.name, node, scope), access)
        elif isinstance(node, Bin):
            access = self._bin(node.bins, node.place, scope)
            statement = ir.Read(self._var(access.buffer.name, node, scope), access)
        elif isinstance(node, Const | Symbol | Index) or node in self.storage.from_host:
            source = scope.counters[node] if isinstance(node, Index) else node
            stem = node.name if isinstance(node, Symbol) else "k"
            statement = ir.Given(self._var(stem, node, scope), source)
        else:
            statement = self._operation(node, scope)
        if isinstance(statement, ir.Read) and statement.access.is_gather:
            self.gathered.add(node)
        scope.body.append(statement)
        return statement.var

    def _operation(self, node: Node, scope: Scope) -> ir.Let | ir.ScanStep:
        args = tuple(self.value(child, scope) for child in node.children)
        is_costly = not isinstance(node, Apply) or PRIMITIVES[node.op].is_costly
        if is_costly or any(c in self.costly and c.free == node.free for c in node.children):
            self.costly.add(node)
        if isinstance(node, Apply):
            demand = self.demand.get(node, Demand()) if is_costly else Demand()
            when = self._when(demand | self.branches.get(node, Demand()), scope)
            is_last_fixed = not node.args[-1].free
            return ir.Let(self._var(node.op, node, scope), node.op, args, when, is_last_fixed)
        assert isinstance(node, Scan)
        carry = None
        if node is self.chain:
            buffer = self.storage.carry(node, self.outer)
            carry = ir.Access(buffer, tuple(ir.Place(scope.counters[i]) for i in self.outer[:-1]))
        return ir.ScanStep(self._var("running", node, scope), node.op, args, node.exclusive, carry)

    def _keep(self, node: Node, scope: Scope) -> ir.Access:
        source = self.earlier[node]
        assert source.loop
        assert source.covers(scope)
        if node not in self.kept:
            counter = source.loop.counter
            buffer = self.storage.row(node.kind, counter.size)
            self.kept[node] = ir.Access(buffer, (ir.Place(counter),))
            source.body.append(ir.Write(self.kept[node], source.values[node]))
            source.loop.when = None
        return self.kept[node]

    def _access(self, buffer: ir.Buffer, subscripts: Sequence[Node], scope: Scope) -> ir.Access:
        pairs = zip(subscripts, buffer.dims, strict=True)
        return ir.Access(buffer, tuple(self._place(place, dim, scope) for place, dim in pairs))

    def _place(self, subscript: Node, dim: Node, scope: Scope) -> ir.Place:
        if isinstance(subscript, Index) and subscript.size is dim:
            return ir.Place(scope.counters[subscript])
        is_checked = in_range(subscript, dim) is not TRUE
        for index in subscript.free:
            if scope.counters[index].is_lanes and not is_group(dim):
                solved = isolate(linear(subscript), index)
                if solved and solved[0] == 1:
                    shift = apply("neg", solved[1])
                    offset = None if shift is Const("int", 0) else self.value(shift, scope)
                    return ir.Place(scope.counters[index], offset, is_checked)
        return ir.Place(None, self.value(subscript, scope), is_checked)
