"""Checks a block's parameter list, and binds it to inputs and options."""

from __future__ import annotations

import keyword
import unicodedata
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lossc.errors import suggest
from lossc.grammar import syntax as s
from lossc.ir.build import const
from lossc.ir.indexing import fresh_indices, load
from lossc.ir.nodes import Const, Input, Kind, Node, Symbol
from lossc.passes.arguments import KINDS
from lossc.passes.expressions import CONSTANTS, Frame
from lossc.passes.formulas import to_dim
from lossc.passes.modules import check_name
from lossc.passes.scope import Definition, Meaning, Size, Value
from lossc.passes.sections import Packing
from lossc.runtime.signature import CALL_ARGUMENTS, MAX_RANK, Parameter

_TYPES = ("float", "int", "bool", "number", "axis")


@dataclass(frozen=True)
class Knowns:
    """What a variant fixes about the arguments. The default fixes nothing."""

    constants: Mapping[str, float] = field(default_factory=dict)  # options, and absent tensors
    integers: frozenset[str] = frozenset()  # the `number` inputs that hold integers
    has_matmul: bool = False  # the arrays' library can take matrix products over
    products: tuple[str, ...] = ()  # the sized ones that it takes
    may_store: bool = True  # a definition may become a table
    packing: Packing = field(default_factory=Packing)
    grid: tuple[Node, ...] = ()  # dimensions to take as one


def bind_parameters(
    block: s.Block, frame: Frame, knowns: Knowns
) -> tuple[dict[str, Meaning], tuple[Parameter, ...]]:
    names: dict[str, Meaning] = {}
    sizes = replace(frame, names=ChainMap(names))
    defaults = {p.name.name: _check(p, block, frame) for p in block.parameters}
    for parameter in block.parameters:
        name = parameter.name.name
        if parameter.shape is None:
            kind = KINDS[parameter.type.name]
            is_known = name in knowns.constants
            node = const(knowns.constants[name], kind) if is_known else Symbol(kind, name, "option")
            names[name] = Definition(Value(node))
    tensors = [p for p in block.parameters if p.shape is not None and p.type.name != "axis"]
    _declare_sizes(tensors, names, set(defaults))
    dims = {p.name.name: tuple(_size(dim, sizes) for dim in p.shape or ()) for p in tensors}
    for parameter in block.parameters:
        name = parameter.name.name
        if parameter.type.name == "axis":
            dims[name] = (_placed_dimension(parameter, names),)
        elif name in dims:
            names[name] = _tensor(parameter, dims[name], knowns)
    described = tuple(
        Parameter(
            name, p.type.name, tuple(map(to_dim, dims[name])) if name in dims else None, value
        )
        for p, (name, value) in zip(block.parameters, defaults.items(), strict=True)
    )
    return names, described


def _tensor(parameter: s.Parameter, dims: tuple[Node, ...], knowns: Knowns) -> Definition:
    name = parameter.name.name
    kind: Kind = KINDS.get(parameter.type.name, "int" if name in knowns.integers else "float")
    whole = read_whole(Input(kind, dims, name))
    is_absent = name in knowns.constants
    return replace(whole, value=Value(const(knowns.constants[name], kind))) if is_absent else whole


def read_whole(tensor: Input) -> Definition:
    indices = fresh_indices(tensor.dims)
    return Definition(Value(load(tensor, indices)), tuple((dim,) for dim in tensor.dims), indices)


def _check(parameter: s.Parameter, block: s.Block, frame: Frame) -> float | None:
    """Checks one parameter's name and type, and gives its default."""
    name, type_ = parameter.name, parameter.type
    check_name(name)
    if keyword.iskeyword(name.name) or name.name in CALL_ARGUMENTS or name.name == "__debug__":
        what = "an argument of every call" if name.name in CALL_ARGUMENTS else "a Python keyword"
        raise name.at.error(f"'{name.name}' is {what}", f"name the parameter '{name.name}_'")
    if (plain := unicodedata.normalize("NFKC", name.name)) != name.name:
        raise name.at.error(f"Python reads the name '{name.name}' as '{plain}'", f"write {plain}")
    earlier = block.parameters[: next(i for i, p in enumerate(block.parameters) if p is parameter)]
    if any(other.name.name == name.name for other in earlier):
        raise name.at.error(f"the parameter '{name.name}' is declared twice", "rename one")
    if type_.name not in _TYPES:
        hint = suggest(type_.name, _TYPES, f"the types are {', '.join(_TYPES)}")
        raise type_.at.error(f"unknown type '{type_.name}'", hint)
    if parameter.shape is None and type_.name not in KINDS:
        raise type_.at.error(f"'{type_.name}' needs dimensions", f"write {type_.name}[C]")
    if type_.name == "axis" and any(other.type.name == "axis" for other in earlier):
        raise type_.at.error("a block takes one axis at most", "declare the other order directly")
    if len(parameter.shape or ()) > MAX_RANK:
        raise name.at.error(f"a tensor has {MAX_RANK} dimensions at most", "use a group: *N")
    if parameter.default is None:
        return None
    default = frame.value(parameter.default).node
    if not isinstance(default, Const):
        raise parameter.default.at.error("a default must be a constant", "write a number")
    if default.kind == "float" and type_.name in ("int", "bool", "axis"):
        raise parameter.default.at.error(
            f"the default is not of the type {type_.name}", "/ and ** give floats: write int(...)"
        )
    return bool(default.value) if type_.name == "bool" else default.value + 0


def _declare_sizes(tensors: list[s.Parameter], names: dict[str, Meaning], taken: set[str]) -> None:
    groups: dict[str, Meaning] = {}
    for parameter in tensors:
        found = [dim.name for dim in parameter.shape or () if isinstance(dim, s.Group)]
        if len(found) > 1:
            raise found[1].at.error("a tensor has one group at most", "name the other dimensions")
        for name in found:
            check_name(name)
            if name.name in taken:
                raise name.at.error(f"'{name.name}' is also a parameter", "rename the group")
            groups[name.name] = Size((Symbol("int", name.name, "group"),))
    for dim in (dim for p in tensors for dim in p.shape or () if isinstance(dim, s.Expr)):
        for name in (e for e in dim.walk() if isinstance(e, s.Name)):
            check_name(name)
            if name is dim and name.name in groups:
                raise name.at.error(f"'{name.name}' is a group elsewhere", f"write *{name.name}")
            if name.name in taken and name.name not in names:
                raise name.at.error(f"'{name.name}' is not a size", "use a name or an int option")
            if name.name not in groups and name.name not in CONSTANTS:
                names.setdefault(name.name, Size((Symbol("int", name.name, "size"),)))
    names.update(groups)


def _size(dim: s.Expr | s.Group, frame: Frame) -> Node:
    if isinstance(dim, s.Group):
        return Symbol("int", dim.name.name, "group")
    size = frame.size(dim)
    if (
        isinstance(size, Const)
        and size.value < 0
        and all(not isinstance(e, s.Name) for e in dim.walk())
    ):
        raise dim.at.error("a size cannot be negative", "for a size that varies, write a name: N")
    return size


def _placed_dimension(parameter: s.Parameter, names: dict[str, Meaning]) -> Node:
    match parameter.shape:
        case (s.Name(name=name),) if names.get(name) == Size((Symbol("int", name, "size"),)):
            return Symbol("int", name, "size")
    raise parameter.type.at.error(
        "an axis places one named dimension of the inputs", "write axis[C], where an input has C"
    )
