"""Checks the statements of a `loss`, `op` or `def`, and inlines the calls between them."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lossc.errors import Diagnostic, SpecError, suggest
from lossc.grammar import syntax as s
from lossc.ir.build import TRUE, apply, const, convert, mask
from lossc.ir.indexing import substitute
from lossc.ir.nodes import Index, Node
from lossc.passes.arguments import bind_block, match_arguments
from lossc.passes.expressions import CONSTANTS, Frame, fault_unless, reads, show_axis
from lossc.passes.modules import Entry, check_name
from lossc.passes.products import ProductFinder
from lossc.passes.scope import (
    AlreadyReportedError,
    Axis,
    BoundIndex,
    Broken,
    Definition,
    Instance,
    Meaning,
    Value,
)
from lossc.passes.sections import Packing, Unpacker
from lossc.passes.stencils import with_stored_stencils
from lossc.passes.witnesses import Faults, merge, only_if

MAX_OPERATIONS = 50_000
MAX_CALL_DEPTH = 32
TOO_LARGE = f"the block has more than {MAX_OPERATIONS:,} operations with its calls inlined"


@dataclass(frozen=True)
class Required:
    """A `require`, over the free indices that it binds."""

    indices: tuple[Index, ...]
    holds: Node
    message: str
    faults: Faults


class Checker:
    """Checks one block, with all that it calls."""

    def __init__(
        self,
        products: ProductFinder | None = None,
        may_store: bool = False,
        packing: Packing | None = None,
    ) -> None:
        self.products, self.may_store = products or ProductFinder(), may_store
        self.unpacker = Unpacker(packing or Packing())
        self.errors: list[Diagnostic] = []
        self.required: list[Required] = []
        self.names: dict[Node, str] = {}
        self.ordered_groups: set[Node] = set()
        self.size_faults: dict[Node, Faults] = {}
        self._operations = 0
        self._callers: list[Entry] = []
        self._helper_results: dict[tuple[object, ...], Value] = {}

    def spend(self, at: s.Position) -> None:
        self._operations += 1
        if self._operations == MAX_OPERATIONS + 1:
            raise at.error(TOO_LARGE, "name repeated parts in definitions")
        if self._operations > MAX_OPERATIONS:
            raise AlreadyReportedError

    @contextlib.contextmanager
    def reporting(self, at: s.Position) -> Iterator[None]:
        """Notes an error and goes on, so that one run reports many."""
        try:
            yield
        except SpecError as error:
            self.errors += error.diagnostics
        except AlreadyReportedError:
            pass
        except RecursionError:
            too_deep = at.error("calls and reductions nest too deeply", "split the computation")
            self.errors += too_deep.diagnostics

    def call(self, entry: Entry, call: s.Call, caller: Frame) -> Value | Instance:
        if entry in self._callers:
            raise call.at.error(f"'{call.function.name}' calls itself", "there is no recursion")
        if len(self._callers) >= MAX_CALL_DEPTH:
            raise call.at.error(f"calls nest more than {MAX_CALL_DEPTH} deep", "merge helpers")
        if isinstance(entry.item, s.Block):
            names, parts = bind_block(entry.item, call, caller, Frame(self, entry.module))
            return _regroup(self.block(entry, entry.item, names), parts)
        defaults = {name.name: default for name, default in entry.item.parameters}
        arguments: dict[str, Value] = {}
        for name, given in match_arguments(call, defaults).items():
            frame = Frame(self, entry.module) if given is defaults[name] else caller
            arguments[name] = frame.value(given)
        key = (entry, *((a.node, *a.faults.items()) for a in arguments.values()))
        if key not in self._helper_results:
            self._helper_results[key] = self.helper(entry, entry.item, arguments, caller.indices)
        return self._helper_results[key]

    def helper(
        self, entry: Entry, helper: s.Helper, arguments: dict[str, Value], taken: tuple[Index, ...]
    ) -> Value:
        for statement in helper.body:
            is_scalar = isinstance(statement, s.Definition) and not statement.binders
            is_plain = isinstance(statement, s.Return) and not (statement.per or statement.where)
            if not (is_scalar or is_plain):
                raise statement.at.error(
                    "a def holds scalar definitions and a plain 'return', and nothing else",
                    "for tensors, write an op",
                )
        names: dict[str, Meaning] = {name: Definition(value) for name, value in arguments.items()}
        with self._inside(entry, names, taken) as (frame, result, _):
            return frame.value(result.value)

    def block(self, entry: Entry, block: s.Block, names: dict[str, Meaning]) -> Instance:
        with self._inside(entry, names, ()) as (frame, result, outputs):
            return replace(self._result(frame, result, block.is_loss), outputs=outputs)

    @contextlib.contextmanager
    def _inside(
        self, entry: Entry, names: dict[str, Meaning], taken: tuple[Index, ...]
    ) -> Iterator[tuple[Frame, s.Return, dict[str, Definition]]]:
        """Runs the statements before the `return`, and yields the frame that it is checked in."""
        *statements, last = body = entry.item.body
        defined = frozenset(line.name.name for line in body if isinstance(line, s.Definition))
        frame = Frame(self, entry.module, ChainMap(names), defined, taken)
        self._callers.append(entry)
        try:
            for statement in statements:
                with self.reporting(statement.at):
                    self._statement(frame, statement)
            outputs: dict[str, Definition] = {}
            for name in (
                n for line in statements if isinstance(line, s.Output) for n in line.names
            ):
                with self.reporting(name.at):
                    if name.name not in defined:
                        hint = suggest(name.name, defined, "define it first: name[n] = ...")
                        raise name.at.error(f"the output '{name.name}' is not a definition", hint)
                    outputs[name.name] = frame.tensor(name)
            if not isinstance(last, s.Return):
                if any(isinstance(statement, s.Return) for statement in statements):
                    raise AlreadyReportedError
                raise last.at.error("the block does not end with 'return'", "add its result last")
            yield frame, last, outputs
        finally:
            self._callers.pop()

    def _statement(self, frame: Frame, statement: s.Statement) -> None:
        match statement:
            case s.Return():
                raise statement.at.error(
                    "'return' must be last in its block", "choose with: a if condition else b"
                )
            case s.Require():
                inner = _bind_free(frame, [statement.condition])
                condition = inner.value(statement.condition)
                holds = convert(condition.node, "bool")
                line = statement.at.source.lines[statement.at.line - 1].partition("#")[0].strip()
                message = statement.message or f"'{line}' does not hold"
                faults = merge(fault_unless(holds, message, holds), condition.faults)
                self.required.append(Required(inner.indices, holds, message, faults))
            case s.Definition(name=name):
                check_name(name)
                if name.name in frame.names:
                    raise name.at.error(
                        f"'{name.name}' is already defined",
                        "a name is a formula, defined once: choose a new one",
                    )
                meaning: Meaning = Broken()
                try:
                    meaning = self._define(frame, statement)
                finally:
                    frame.names[name.name] = meaning

    def _frame_for(self, frame: Frame, exprs: Sequence[s.Expr]) -> Frame:
        return with_stored_stencils(frame, exprs) if self.may_store else frame

    def _define(self, frame: Frame, statement: s.Definition) -> Meaning:
        if not statement.binders and (instance := _whole_instance(frame, statement.value)):
            return instance
        frame = replace(self._frame_for(frame, [statement.value]), defining=statement.name.name)
        inner = frame.bind(statement.binders, [statement.value])
        value = inner.value(statement.value)
        self.names.setdefault(value.node, statement.name.name)
        return _definition(frame, inner, value)

    def _result(self, frame: Frame, result: s.Return, is_loss: bool) -> Instance:
        if result.per and not is_loss:
            raise result.per.at.error("an op has no 'per'", "make it a loss, or divide yourself")
        whole = _whole_instance(frame, result.value)
        if whole is None or result.per or result.where:
            exprs = [e for e in (result.value, result.per, result.where) if e]
            inner = _bind_free(self._frame_for(frame, exprs), exprs)
            whole = _elements(frame, inner, result.value, whole)
            value = whole.elements.value
            weight = inner.value(result.per) if result.per else whole.weight
            where = inner.value(result.where) if result.where else Value(TRUE)
            own = convert(where.node, "bool")
            value = Value(mask(own, value.node), merge(where.faults, only_if(own, value.faults)))
            kept = apply("and", own, whole.where)
            weight = Value(weight.node, only_if(kept, weight.faults))
            whole = Instance(is_loss, replace(whole.elements, value=value), weight, {}, kept)
        value = whole.elements.value
        if is_loss:
            value = Value(convert(value.node, "float"), value.faults)
        return replace(whole, is_loss=is_loss, elements=replace(whole.elements, value=value))


def _elements(outer: Frame, inner: Frame, expr: s.Expr, called: Instance | None) -> Instance:
    """A result before its own `per` and `where`, over the indices that those have."""
    own = _definition(outer, inner, Value(TRUE))
    if not (called and called.elements.axes):
        return Instance(False, replace(own, value=inner.value(expr)), Value(const(1.0)), {})
    if not own.axes:
        return called
    if own.axes != called.elements.axes:
        shapes = (", ".join(map(show_axis, each.axes)) for each in (called.elements, own))
        raise expr.at.error(
            "this call has elements [{}], but its 'per' and 'where' are over [{}]".format(*shapes),
            "give its result a name first, and subscript that",
        )
    places = dict(zip(called.elements.indices, own.indices, strict=True))
    elements = replace(own, value=called.elements.value.at(places))
    return Instance(False, elements, called.weight.at(places), {}, substitute(called.where, places))


def _definition(outer: Frame, inner: Frame, value: Value) -> Definition:
    bound = inner.names.maps[0].values()
    axes = tuple(index.axis for index in bound if isinstance(index, BoundIndex))
    return Definition(value, axes, inner.indices[len(outer.indices) :])


def _whole_instance(frame: Frame, expr: s.Expr) -> Instance | None:
    """The called block, if the expression is nothing but such a call or a name for one."""
    found: object = None
    if isinstance(expr, s.Name) and expr.member is None:
        found = frame.names.get(expr.name)
    elif isinstance(expr, s.Call) and expr.function.name in frame.module.names:
        is_block = isinstance(frame.module.names[expr.function.name].item, s.Block)
        found = frame.call(expr) if is_block else None
    return found if isinstance(found, Instance) else None


def _bind_free(frame: Frame, exprs: Sequence[s.Expr]) -> Frame:
    """Binds free indices, in the order of the first read that has all, else as they appear."""
    held = []
    for read, hidden in (found for expr in exprs for found in reads(expr)):
        inner = {b.index.name for e in read.walk() if isinstance(e, s.Reduction) for b in e.binders}
        known = hidden | inner | frame.defined | CONSTANTS.keys()
        names = [e for e in read.walk() if isinstance(e, s.Name) and e.member is None]
        held.append([e for e in names if e.name not in known and e.name not in frame.names])
    everything = [name for names in held for name in names]
    count = len({name.name for name in everything})
    ordered = next((names for names in held if len({e.name for e in names}) == count), everything)
    first: dict[str, s.Name] = {}
    for name in ordered:
        first.setdefault(name.name, name)
    return frame.bind([s.Binder(name, None) for name in first.values()], exprs)


def _regroup(instance: Instance, parts: dict[Axis, tuple[Axis, ...]]) -> Instance:
    """Shows a callee's tensors with the caller's dimensions, which its groups stood for."""

    def split(definition: Definition) -> Definition:
        axes = tuple(part for axis in definition.axes for part in parts.get(axis, (axis,)))
        return replace(definition, axes=axes)

    outputs = {name: split(output) for name, output in instance.outputs.items()}
    return replace(instance, elements=split(instance.elements), outputs=outputs)
