"""Checks an expression's names, types and shapes, and turns it into IR."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from lossc.errors import suggest
from lossc.grammar import syntax as s
from lossc.ir.build import (
    TRUE,
    apply,
    const,
    convert,
    flat_position,
    in_range,
    product,
    select,
    unravel,
)
from lossc.ir.indexing import fresh_indices
from lossc.ir.nodes import Apply, Const, Index, Input, Load, Node, Symbol, is_group, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.printer import show
from lossc.ir.program import Fault
from lossc.ir.special import INT_MAX
from lossc.passes.folds import REDUCTIONS, fold, is_best_of_all, mean_parts
from lossc.passes.formulas import to_formula
from lossc.passes.masks import as_kept
from lossc.passes.modules import Entry, Module, check_name
from lossc.passes.products import ProductFinder
from lossc.passes.scope import (
    AlreadyReportedError,
    Axis,
    BoundIndex,
    Broken,
    Definition,
    Instance,
    Meaning,
    Size,
    Value,
)
from lossc.passes.sections import Unpacker
from lossc.passes.witnesses import NO_FAULT, Faults, anywhere, merge, of_ranges, only_if

CONSTANTS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, "pi": math.pi}
FUNCTIONS = [name for name, primitive in PRIMITIVES.items() if primitive.is_public]
_CLAMPS = "write clamp(x, low, high), or for one bound max(x, low) or min(x, high)"
# fmt: off
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow",
    "<": "lt", "<=": "le", ">": "lt", ">=": "le", "==": "eq", "!=": "ne",
}
_RECURRENCE = "write a recurrence as its sum, as in sum(gamma ** (k - t) * r[k] for k if k >= t)"
_VARIANCE = "write the variance as mean((x[i] - mean(x[j] for j)) ** 2 for i)"
_HABITS = {
    "True": "write true", "False": "write false", "where": "write a if condition else b",
    "maximum": "write max(a, b)", "minimum": "write min(a, b)", "clip": "write clamp(x, low, high)",
    "pow": "write a ** b", "square": "write x ** 2", "ln": "write log(x)",
    "log2": "write log(x) / log(2)", "log10": "write log(x) / log(10)", "exp2": "write 2 ** x",
    "prod": "write exp(sum(log(x[i]) for i)) for positive factors", "round": "write floor(x + 0.5)",
    "arcsinh": "write asinh(x)", "arccosh": "write acosh(x)", "arctanh": "write atanh(x)",
    "any": "write sum(test[i] for i) > 0", "all": "write sum(not test[i] for i) == 0",
    "var": _VARIANCE, "std": f"{_VARIANCE}, and take its sqrt",
    "erfinv": "there is none: pass its result as an input",
    "None": "an optional input's default is a number, such as 1",
    "e": "write exp(x) for e ** x; an index is bound on the left side or by 'for'",
    "len": "a dimension's name is its size", "detach": "write stop_gradient(x)",
    "softmax": "write exp(x[c] - logsumexp(x[k] for k))",
    "log_softmax": "write x[c] - logsumexp(x[k] for k)",
}
# fmt: on


class Calls(Protocol):
    """What an expression needs from the checker of whole blocks."""

    ordered_groups: set[Node]
    products: ProductFinder
    size_faults: dict[Node, Faults]
    unpacker: Unpacker

    def spend(self, at: s.Position) -> None: ...
    def call(self, entry: Entry, call: s.Call, caller: Frame) -> Value | Instance: ...


@dataclass(frozen=True)
class Frame:
    """The names that one expression can see."""

    checker: Calls
    module: Module
    names: ChainMap[str, Meaning] = field(default_factory=ChainMap)
    defined: frozenset[str] = frozenset()  # every definition of the block, later ones too
    indices: tuple[Index, ...] = ()
    defining: str = ""  # the name on the statement's left side

    def lookup(self, name: s.Name) -> Meaning:
        meaning = self.names.get(name.name)
        if isinstance(meaning, Broken):
            raise AlreadyReportedError
        if name.member is not None:
            if not isinstance(meaning, Instance):
                raise name.at.error(
                    f"'{name.name}' has no attribute '{name.member}'",
                    "there are no methods or modules: write sum(x[i] for i), log(x[i]) and so on",
                )
            if name.member not in meaning.outputs:
                hint = suggest(name.member, meaning.outputs, "only its outputs can be read")
                raise name.at.error(f"'{name.name}' has no output '{name.member}'", hint)
            return meaning.outputs[name.member]
        if meaning is not None:
            return meaning
        if name.name in CONSTANTS:
            return Definition(Value(const(CONSTANTS[name.name])))
        if name.name in self.defined:
            hint = (
                _RECURRENCE if name.name == self.defining else "move its definition above this line"
            )
            raise name.at.error(f"'{name.name}' is used before it is defined", hint)
        unbound = "an index is bound on the left side or by 'for'; nothing is summed implicitly"
        close = suggest(name.name, [*self.names, *CONSTANTS], unbound)
        hint = _HABITS.get(name.name) or (unbound if len(name.name) == 1 else close)
        raise name.at.error(f"unknown name '{name.name}'", hint)

    def tensor(self, name: s.Name) -> Definition:
        meaning = self.lookup(name)
        if isinstance(meaning, Instance):
            return meaning.elements
        if not isinstance(meaning, Definition):
            raise name.at.error(f"'{name.name}' is not a tensor", "only tensors take subscripts")
        return meaning

    def bind(self, binders: Sequence[s.Binder], uses: Sequence[s.Expr]) -> Frame:
        """This frame with more indices, each over its stated range or what it subscripts."""
        bound: dict[str, Meaning] = {}
        indices = self.indices
        for binder in binders:
            name = binder.index
            check_name(name)
            other = self.names.get(name.name)
            if name.name in self.defined or not isinstance(other, BoundIndex | None):
                raise name.at.error(
                    f"the index '{name.name}' has the name of a parameter, size or definition",
                    "rename the index",
                )
            if name.name in bound:
                raise name.at.error(f"the index '{name.name}' is bound twice", "rename one")
            axis = self._range(binder.extent) if binder.extent else self._infer(name, uses)
            new = fresh_indices(axis, indices)
            bound[name.name], indices = BoundIndex(new, binder.extent is not None), indices + new
        return replace(self, names=self.names.new_child(bound), indices=indices)

    def _infer(self, index: s.Name, uses: Sequence[s.Expr]) -> Axis:
        for use in uses:
            for read, hidden in reads(use):
                for place, subscript in enumerate(read.subscripts):
                    if is_bare(subscript, index.name) and index.name not in hidden:
                        return self._axes(read)[place]
        raise index.at.error(
            f"the range of the index '{index.name}' is not known",
            f"state it after 'for' or in a definition, as in y[{index.name} in range(T - 1)] = ...; "
            "to narrow a result, define it first",
        )

    def _range(self, extent: s.Expr) -> Axis:
        match extent:
            case s.Name() if isinstance(meaning := self.lookup(extent), Size):
                return meaning.axis
            case s.Call(function=s.Name(name="range"), arguments=((None, size),)):
                return (self.size(size),)
        raise extent.at.error(
            "a range is a dimension's name, or range(size) with one argument",
            "for a lower bound, add a filter: sum(x[k] for k if k >= 1)",
        )

    def size(self, expr: s.Expr) -> Node:
        size = self.value(expr)
        node = size.node
        if node.kind != "int" or to_formula(node) is None:
            raise expr.at.error(
                "a size is integer arithmetic on sizes and int options",
                "use + - * // %; for a length that depends on data, filter: 'for k if k < n[b]'",
            )
        self.checker.size_faults.setdefault(node, size.faults)
        # As many values as a group has, but one flat dimension.
        return Apply("int", "max", (node, const(0))) if is_group(node) else node

    def value(self, expr: s.Expr) -> Value:
        self.checker.spend(expr.at)
        match expr:
            case s.Number():
                return Value(const(expr.value))
            case s.Name():
                return self._scalar(self.lookup(expr), expr, expr.name)
            case s.Read():
                return self._read(expr)
            case s.Operation():
                return self._operation(expr, [self.value(operand) for operand in expr.operands])
            case s.Call():
                result = self.call(expr)
                if isinstance(result, Value):
                    return result
                return self._scalar(result, expr, expr.function.name)
            case s.Reduction():
                return self._reduction(expr)
        raise AssertionError(type(expr).__name__)

    def _scalar(self, meaning: Meaning, expr: s.Expr, name: str) -> Value:
        match meaning:
            case Size():
                return Value(product(meaning.axis))
            case BoundIndex():
                self.checker.ordered_groups.update(meaning.axis)
                return Value(flat_position(meaning.indices, meaning.axis))
            case Instance(is_loss=True, elements=elements):
                faults = merge(elements.value.faults, meaning.weight.faults)
                mean = apply("per", *mean_parts(meaning))
                return Value(mean, self._over(elements.indices, faults))
            case Instance(elements=Definition(axes=()) as scalar) | (Definition(axes=()) as scalar):
                return scalar.value
        raise expr.at.error(
            f"'{name}' is a tensor, and needs subscripts here",
            "give its result a name first, and subscript that"
            if isinstance(expr, s.Call)
            else f"name an index for each dimension, as in {name}[n]",
        )

    def _axes(self, read: s.Read) -> tuple[Axis, ...]:
        axes = self.tensor(read.tensor).axes
        if len(axes) != len(read.subscripts):
            raise read.at.error(
                f"'{read.tensor.name}' takes {len(axes)} subscript(s), not {len(read.subscripts)}",
                f"its shape is [{', '.join(map(show_axis, axes))}]; one index covers a whole group"
                if axes
                else "it is a scalar: read it by its bare name",
            )
        return axes

    def _read(self, read: s.Read) -> Value:
        places: list[Node] = []
        faults: list[Faults] = []
        for subscript, axis in zip(read.subscripts, self._axes(read), strict=True):
            index = self.names.get(subscript.name) if isinstance(subscript, s.Name) else None
            if isinstance(index, BoundIndex) and index.axis == axis:
                places += index.indices
                continue
            if isinstance(index, BoundIndex) and not index.has_stated_range:
                raise subscript.at.error(
                    f"this index runs over {show_axis(index.axis)}, "
                    f"but here it subscripts {show_axis(axis)}",
                    "give both dimensions one name, or state the index's range where it is bound",
                )
            position = self.value(subscript)
            self.checker.ordered_groups.update(axis)
            faults += [position.faults, _range_fault(position.node, axis, subscript, read)]
            places += unravel(convert(position.node, "int"), axis)
        tensor = self.tensor(read.tensor)
        found = tensor.value.at(dict(zip(tensor.indices, places, strict=True)))
        unpacked = self.checker.unpacker.unpacked
        own = {fault: unpacked(witness) for fault, witness in found.faults.items()}
        return Value(unpacked(found.node), merge(*faults, own))

    def _operation(self, expr: s.Operation, operands: list[Value]) -> Value:
        nodes = [operand.node for operand in operands]
        faults = [operand.faults for operand in operands]
        match expr.operator, len(operands):
            case "if", _:
                node = select(nodes[1], nodes[0], nodes[2])
                faults[0] = only_if(nodes[1], faults[0])
                faults[2] = only_if(apply("not", nodes[1]), faults[2])
            case "and" | "or", _:
                node = apply(expr.operator, *nodes)
                goes_on = nodes[0] if expr.operator == "and" else apply("not", nodes[0])
                faults[1] = only_if(goes_on, faults[1])
            case "not" | "-", 1:
                node = apply("not" if expr.operator == "not" else "neg", *nodes)
            case "+", 1:
                node = apply("add", 0, *nodes)
            case _:
                node = apply(
                    _OPERATORS[expr.operator], *nodes[:: -1 if ">" in expr.operator else 1]
                )
                if expr.operator in ("//", "%") and node.kind == "int":
                    message = f"integer division by zero at line {expr.at.line}"
                    faults.append(fault_unless(apply("ne", nodes[1], 0), message, nodes[1]))
        return Value(as_kept(node), merge(*faults))

    def call(self, call: s.Call) -> Value | Instance:
        name = call.function.name
        if call.function.member is not None:
            self.lookup(call.function)
        elif name in self.module.names:
            return self.checker.call(self.module.names[name], call, self)
        keywords = [keyword for keyword, _ in call.arguments if keyword]
        if name in REDUCTIONS and (keywords or name not in FUNCTIONS or len(call.arguments) < 2):
            raise call.at.error(
                f"'{name}' reduces over an index, not an axis",
                f"write {name}(x[n, c] for c), which reduces over c",
            )
        if name not in FUNCTIONS or call.function.member:
            known = [*FUNCTIONS, *self.module.names]
            fallback = "subscripts take square brackets; a helper is written with 'def'"
            hint = _HABITS.get(name) or suggest(name, known, fallback)
            raise call.at.error(f"unknown function '{name}'", hint)
        arity = PRIMITIVES[name].arity
        if keywords or len(call.arguments) != arity:
            usage = f"write {name}({', '.join('abc'[:arity])})"
            hint = _CLAMPS if name == "clamp" else usage
            raise call.at.error(f"'{name}' takes {arity} argument(s), by position", hint)
        arguments = [self.value(argument) for argument in call.children]
        nodes, faults = [a.node for a in arguments], [a.faults for a in arguments]
        if name == "int" and nodes[0].kind == "float":
            message = f"int() at line {call.at.line} met NaN, or a number beyond 64 bits"
            faults.append(fault_unless(apply("lt", apply("abs", *nodes), 2.0**63), message, *nodes))
        if name == "stop_gradient" and nodes[0].kind != "float":
            return arguments[0]
        return Value(apply(name, *nodes), merge(*faults))

    def _reduction(self, expr: s.Reduction) -> Value:
        function = expr.function.name
        if function not in REDUCTIONS or expr.function.member:
            hint = suggest(function, REDUCTIONS, f"the reductions are {', '.join(REDUCTIONS)}")
            raise expr.at.error(f"'{function}' is not a reduction", _HABITS.get(function, hint))
        inner = self.bind(expr.binders, [part for part in (expr.body, expr.condition) if part])
        over = inner.indices[len(self.indices) :]
        body = inner.value(expr.body)
        condition = inner.value(expr.condition) if expr.condition else Value(TRUE)
        if function.startswith("arg"):
            self.checker.ordered_groups.update(index.size for index in over)
        faults = merge(condition.faults, only_if(condition.node, body.faults))
        own, (term, kept) = self.checker.unpacker.split(
            over, [body.node, condition.node], inner.indices
        )
        node = self.checker.products.find(function, own, term, kept, self.indices)
        node = node or fold(function, own, term, kept)
        return Value(node, self._over(over, faults))

    def _over(self, indices: Sequence[Index], faults: Faults) -> Faults:
        return merge(anywhere(indices, faults), of_ranges(indices, self.checker.size_faults))


def reads(
    expr: s.Expr, hidden: frozenset[str] = frozenset()
) -> Iterator[tuple[s.Read, frozenset[str]]]:
    """Each read in source order, with the index names that reductions around it bind."""
    if isinstance(expr, s.Read):
        yield expr, hidden
    if isinstance(expr, s.Reduction):
        hidden |= {binder.index.name for binder in expr.binders}
    for child in expr.children:
        yield from reads(child, hidden)


def is_bare(expr: s.Expr, name: str) -> bool:
    return isinstance(expr, s.Name) and expr.name == name and expr.member is None


def show_axis(axis: Axis) -> str:
    return " x ".join("*" * is_group(size) + show(size) for size in axis) or "()"


def _culprit(suspect: Node) -> Load | None:
    """The input element that a bad value comes from, if there is just one."""
    parts = postorder([suspect], lambda node: isinstance(node, Apply))
    loads = [node for node in parts if not isinstance(node, Apply | Const | Symbol | Index)]
    first = loads[0] if len(loads) == 1 else None
    return first if isinstance(first, Load) and isinstance(first.tensor, Input) else None


def fault_unless(holds: Node, message: str, suspect: Node, size: Node | None = None) -> Faults:
    if holds is TRUE:
        return {}
    culprit = _culprit(suspect)
    if culprit and isinstance(culprit.tensor, Input):
        fault = Fault(message, culprit.tensor.name, size)
        witness = flat_position(culprit.subscripts, culprit.tensor.dims)
    else:
        fault = Fault(message, None, size)
        witness = apply("min", suspect, INT_MAX - 1) if size else const(0)
    return {fault: select(apply("not", holds), witness, NO_FAULT)}


def _range_fault(position: Node, axis: Axis, subscript: s.Expr, read: s.Read) -> Faults:
    if position.kind == "float":
        raise subscript.at.error(
            "a subscript must be an integer", "declare labels as int[...], or use int(x) or //"
        )
    size, position = product(axis), convert(position, "int")
    if is_best_of_all(position, size):  # checking it would take its folds once more
        position = select(apply("lt", 0, size), const(0), const(-1))
    holds = in_range(position, size)
    if isinstance(subscript, s.Number) and holds is const(False) and isinstance(size, Const):
        raise subscript.at.error(
            f"the subscript {subscript.value} is out of range for a dimension of size {size.value}",
            "subscripts count from 0",
        )
    is_label = isinstance(position, Load) and _culprit(position)
    what = "the label" if is_label else f"a subscript of '{read.tensor.name}' (line {read.at.line})"
    message = f"{what} is out of range for {show_axis(axis)}"
    if isinstance(position, Const) and position.value < 0:
        message += f" (to count from the end, write {show_axis(axis)} - {-position.value})"
    return fault_unless(holds, message, position, size)
