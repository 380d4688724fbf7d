"""Binds the arguments of a call from one block to another, and unifies their shapes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

from lossc.errors import suggest
from lossc.grammar import syntax as s
from lossc.ir.build import convert
from lossc.ir.indexing import fresh_indices
from lossc.ir.linear import difference, from_linear
from lossc.ir.nodes import Const, Kind, Symbol, is_group
from lossc.passes.expressions import Frame, show_axis
from lossc.passes.scope import Axis, Definition, Instance, Meaning, Size, Value

KINDS: dict[str, Kind] = {"float": "float", "int": "int", "bool": "bool"}


def match_arguments(call: s.Call, defaults: Mapping[str, s.Expr | None]) -> dict[str, s.Expr]:
    """The expression for each parameter, by Python's rules."""
    names, function = list(defaults), call.function.name
    usage = f"it is called as {function}({', '.join(names)})"
    given: dict[str, s.Expr] = {}
    for place, (keyword, value) in enumerate(call.arguments):
        if keyword is None and (place >= len(names) or list(given) != names[:place]):
            raise value.at.error(f"'{function}' has no parameter for this argument", usage)
        name = keyword.name if keyword else names[place]
        if name not in names:
            raise value.at.error(f"'{function}' has no '{name}'", suggest(name, names, usage))
        if name in given:
            raise value.at.error(f"'{name}' is given twice", usage)
        given[name] = value
    matched = {}
    for name, default in defaults.items():
        if (expr := given.get(name, default)) is None:
            raise call.at.error(f"'{function}' needs '{name}'", usage)
        matched[name] = expr
    return matched


def bind_block(
    block: s.Block, call: s.Call, caller: Frame, callee: Frame
) -> tuple[dict[str, Meaning], dict[Axis, tuple[Axis, ...]]]:
    """The callee's names, and which of the caller's dimensions each of its groups stands for."""
    exprs = match_arguments(call, {p.name.name: p.default for p in block.parameters})
    binding = _Binding(block, callee)
    for parameter in block.parameters:
        expr = exprs[parameter.name.name]
        frame = callee if expr is parameter.default else caller
        binding.take(parameter, expr, _argument(frame, expr))
    binding.unify()
    return binding.names, binding.parts


def _argument(frame: Frame, expr: s.Expr) -> Definition:
    meaning = frame.lookup(expr) if isinstance(expr, s.Name) else None
    if isinstance(expr, s.Name) and isinstance(meaning, Definition | Instance):
        return frame.tensor(expr)
    value = frame.value(expr)
    if value.node.free:
        raise expr.at.error(
            "a loss or an op takes whole tensors, not elements",
            "define the tensor first, and pass its name",
        )
    return Definition(value)


class _Binding:
    def __init__(self, block: s.Block, callee: Frame) -> None:
        self.function = block.name.name
        self.names: dict[str, Meaning] = {}
        self.frame = replace(callee, names=ChainMap(self.names))
        self.parts: dict[Axis, tuple[Axis, ...]] = {}
        self.tensors: list[tuple[s.Parameter, s.Expr, Definition]] = []
        self.moved: tuple[str, int] | None = None

    def take(self, parameter: s.Parameter, expr: s.Expr, given: Definition) -> None:
        name, type_, node = parameter.name.name, parameter.type.name, given.value.node
        if type_ == "axis":
            if not (isinstance(node, Const) and node.kind == "int"):
                raise expr.at.error(
                    "an axis here must be a literal integer",
                    "leave it out: inside a spec, tensors already have their declared order",
                )
            match parameter.shape:
                case (s.Name(name=dimension),):
                    self.moved = dimension, int(node.value)
            return
        if node.kind == "float" and type_ in ("int", "bool"):
            raise expr.at.error(f"'{name}' takes {type_}s, not floats", "convert it with int()")
        kind = KINDS.get(type_, "float" if node.kind == "float" else "int")
        given = replace(given, value=Value(convert(node, kind), given.value.faults))
        self.names[name] = given
        if parameter.shape is not None:
            self.tensors.append((parameter, expr, given))
        elif given.axes:
            raise expr.at.error(f"'{name}' is an option, not a tensor", "pass a scalar")

    def unify(self) -> None:
        """Names the callee's sizes after the caller's, then checks what is computed from them."""
        shaped = [t for t in self.tensors if t[2].axes or t[0].default is None]
        matched = {p.name.name: self._match(p, expr, given) for p, expr, given in shaped}
        for parameter, expr, given in self.tensors:
            declared = tuple(self._axis(dim, expr) for dim in parameter.shape or ())
            if parameter.name.name not in matched:  # a scalar fills an optional tensor
                indices = fresh_indices(size for axis in declared for size in axis)
                self.names[parameter.name.name] = Definition(given.value, declared, indices)
                continue
            found = matched[parameter.name.name]
            if found.axes != declared:
                shapes = [", ".join(map(show_axis, axes)) for axes in (declared, given.axes)]
                raise expr.at.error(
                    f"'{parameter.name.name}' of '{self.function}' must have the shape "
                    f"[{shapes[0]}] here, not [{shapes[1]}]",
                    "dimensions are the same when their size expressions are",
                )
            self.names[parameter.name.name] = found

    def _axis(self, dim: s.Expr | s.Group, argument: s.Expr) -> Axis:
        expr = dim.name if isinstance(dim, s.Group) else dim
        for name in expr.walk():
            if isinstance(name, s.Name) and name.name not in self.names:
                raise argument.at.error(
                    f"no argument shows the size {name.name} of '{self.function}'",
                    "pass a tensor that has this dimension",
                )
        meaning = self.names.get(expr.name) if isinstance(expr, s.Name) else None
        return meaning.axis if isinstance(meaning, Size) else (self.frame.size(expr),)

    def _match(self, parameter: s.Parameter, expr: s.Expr, given: Definition) -> Definition:
        """The argument with one axis for each declared dimension."""
        dims, places = parameter.shape or (), list(range(len(given.axes)))
        has_group = any(isinstance(dim, s.Group) for dim in dims)
        spare = len(places) - len(dims) + has_group
        if spare < 0 or (spare and not has_group):
            raise expr.at.error(
                f"'{parameter.name.name}' of '{self.function}' cannot take {len(places)} "
                "dimension(s)",
                f"it is declared with {len(dims)}",
            )
        moved = self._moved_place(dims, given, expr) if has_group else {}
        places = [place for place in places if place not in moved.values()]
        starts = [sum(map(len, given.axes[:place])) for place in range(len(given.axes) + 1)]
        axes, indices = [], []
        for number, dim in enumerate(dims):
            count = spare if isinstance(dim, s.Group) else 1
            taken = [moved[number]] if number in moved else [places.pop(0) for _ in range(count)]
            axis = tuple(size for place in taken for size in given.axes[place])
            axes.append(axis)
            indices += [
                i for place in taken for i in given.indices[starts[place] : starts[place + 1]]
            ]
            if isinstance(dim, s.Group):
                self.parts[axis] = tuple(given.axes[place] for place in taken)
            elif any(map(is_group, axis)) and len(dims) > 1 and has_group:
                raise expr.at.error(
                    f"a group stands where '{self.function}' takes a single dimension",
                    "say with axis= where that dimension lies",
                )
            self._learn(dim.name if isinstance(dim, s.Group) else dim, axis)
        return Definition(given.value, tuple(axes), tuple(indices))

    def _moved_place(
        self, dims: tuple[s.Expr | s.Group, ...], given: Definition, expr: s.Expr
    ) -> dict[int, int]:
        name, axis = self.moved or ("", 0)
        numbers = [i for i, dim in enumerate(dims) if isinstance(dim, s.Name) and dim.name == name]
        if not numbers:
            return {}
        skipped = given.axes[:axis] if axis >= 0 else given.axes[axis:]
        is_unknown = any(is_group(size) for passed in skipped for size in passed)
        if is_unknown or not -len(given.axes) <= axis < len(given.axes):
            raise expr.at.error(
                f"axis={axis} names no single dimension of this tensor",
                "count from the end that has no group in the way",
            )
        return {numbers[-1]: axis % len(given.axes)}

    def _learn(self, dim: s.Expr, axis: Axis) -> None:
        """Solves a dimension such as `C` or `bins + 1` for its one unknown size."""
        unknown = {e.name for e in dim.walk() if isinstance(e, s.Name)} - self.names.keys()
        if len(unknown) == 1 and isinstance(dim, s.Name):
            self.names[dim.name] = Size(axis)
        elif len(unknown) == 1 and len(axis) == 1:
            name, probe = unknown.pop(), Symbol("int", "$unknown", "size")
            trial = replace(self.frame, names=self.frame.names.new_child({name: Size((probe,))}))
            rest = difference(axis[0], trial.size(dim))
            if rest.pop(probe, 0) == -1:
                self.names[name] = Size((from_linear(rest),))
