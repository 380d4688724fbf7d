"""Checks a whole spec file, and tells the runtime what it needs to know of each block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lossc.errors import Diagnostic, SpecError
from lossc.grammar import syntax as s
from lossc.ir.build import product
from lossc.ir.indexing import has_product
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    elementwise,
    is_group,
    postorder,
)
from lossc.ir.printer import show
from lossc.passes.alike import find_alike
from lossc.passes.blocks import TOO_LARGE, Checker
from lossc.passes.check import CheckedBlock, check_block, is_static
from lossc.passes.choices import Choices, without_histograms
from lossc.passes.cuts import ranked_dims
from lossc.passes.expressions import Frame
from lossc.passes.folds import mean_parts
from lossc.passes.formulas import to_dim, to_formula
from lossc.passes.gathers import (
    find_gathers,
    find_histograms,
    find_masked_sides,
    find_own_picks,
    find_picked_rows,
    find_spans,
    scattered_dims,
)
from lossc.passes.modules import Entry, Module, check_name
from lossc.passes.orders import compared_dims
from lossc.passes.packing import as_section, find_packing
from lossc.passes.parameters import Knowns
from lossc.passes.scans import as_scan
from lossc.passes.scope import Value
from lossc.passes.slides import find_slides
from lossc.passes.spreads import distant_dims
from lossc.runtime.signature import Grid, Output, Parameter, Requirement, Signature

_BAKED_EXPONENTS = (0.5, 1, 2, 3, 4, math.inf)


def check_module(module: Module) -> tuple[Signature, ...]:
    """The signature of each loss and op, or an error that lists every fault in the file."""
    signatures: list[Signature] = []
    errors: dict[Diagnostic, None] = {}
    imported = [entry for entry in module.names.values() if entry.module is not module]
    for entry in [*imported, *module.own]:
        try:
            if isinstance(entry.item, s.Helper):
                _check_helper(entry, entry.item)
            elif entry.module is module:
                signatures.append(_with_unpacked(entry, entry.item))
            else:
                check_block(entry, Knowns())
        except SpecError as error:
            errors |= dict.fromkeys(error.diagnostics)
            if any(diagnostic.message == TOO_LARGE for diagnostic in errors):
                break  # whatever calls it would take as long to fail
    if errors:
        raise SpecError(*sorted(errors, key=lambda error: (error.file, error.line, error.column)))
    return tuple(signatures)


def _check_helper(entry: Entry, helper: s.Helper) -> None:
    checker = Checker()
    with checker.reporting(helper.name.at):
        arguments: dict[str, Value] = {}
        for name, default in helper.parameters:
            check_name(name)
            if name.name in arguments:
                raise name.at.error(f"the parameter '{name.name}' is declared twice", "rename one")
            if default:
                Frame(checker, entry.module).value(default)
            arguments[name.name] = Value(Symbol("int", name.name, "option"))
        checker.helper(entry, helper, arguments, ())
    if checker.errors:
        raise SpecError(*checker.errors)


def _with_unpacked(entry: Entry, block: s.Block) -> Signature:
    checked = check_block(entry, Knowns())
    signature = _signature(entry, block, Knowns(), checked)
    # Stages take whole arrays apart themselves.
    if signature.has_products or signature.entries:
        return signature
    knowns = Knowns(packing=find_packing(entry, checked))
    sections = [as_section(name, *own) for name, own in knowns.packing.sections.items()]
    knowns = knowns if sections else Knowns(grid=checked.grid)
    if not (sections or knowns.grid):
        return signature
    own = _signature(entry, block, knowns, check_block(entry, knowns))
    in_loops = replace(own, has_products=False, sized_products=(), entries=())
    grid = _as_grid(knowns.grid, own) if knowns.grid else None
    return replace(signature, unpacked=replace(in_loops, sections=tuple(sections), grid=grid))


def _as_grid(sizes: tuple[Node, ...], signature: Signature) -> Grid:
    dims = tuple(map(to_dim, sizes))
    sides = (p.name for p in signature.tensors if p.dims in [(dim,) for dim in dims])
    whole = to_dim(product(sizes))
    return Grid(dims, whole, tuple(sides), whole.text in signature.folded_dims)


def _signature(entry: Entry, block: s.Block, knowns: Knowns, checked: CheckedBlock) -> Signature:
    numbers = frozenset(p.name.name for p in block.parameters if p.type.name == "number")
    if not any(parameter.is_tensor for parameter in checked.parameters):
        raise block.name.at.error(
            f"'{block.name.name}' has no tensor parameter", "give an input its shape: x: float[N]"
        )
    whole = check_block(entry, Knowns(integers=numbers)) if numbers else checked
    mixed = {
        name: check_block(entry, Knowns(integers=numbers - {name})) for name in sorted(numbers)
    }
    value, *outputs = (
        Output(
            tuple(to_dim(index.size) for index in result.indices),
            kind := result.value.node.kind,
            tuple(name for name in mixed if mixed[name].results[i].value.node.kind != kind),
            _has_gradient(checked.results[i].value.node),
        )
        for i, result in enumerate(whole.results)
    )
    nodes = list(postorder(_roots(checked)))
    exponents, switches = _options_in(nodes, "pow", 1), _options_in(nodes, "select", 0)
    scans = [
        node
        for node in postorder(as_scan(n, may_vary=True) for n in nodes)
        if isinstance(node, Scan)
    ]
    scanned = [scan.index.size for scan in scans]
    reached = postorder([*nodes, *without_histograms(_roots(checked))])
    folds = [node for node in reached if isinstance(node, Reduce) and node.free]
    nests = [fold.over for fold in folds]
    folded = [index.size for nest in nests for index in nest]
    narrowed = [part for part in postorder(folded + scanned) if isinstance(part, Symbol)]
    plain, *with_sized = _with_more_products(entry, knowns, checked)
    met = Choices(checked.sized_products)
    single = list(postorder(met.with_single_entries(_roots(checked))))
    for each in (*with_sized, plain):
        met.add_followers(each.sized_products)
        met.add_picks(_roots(each))
    has_products = any(map(has_product, _roots(plain)))
    totals = mean_parts(checked.instance) if block.is_loss else ()
    sortable = [
        *compared_dims(nodes),
        *(() if has_products else (*compared_dims(totals), *distant_dims([*nodes, *totals]))),
    ]
    return Signature(
        block.name.name,
        block.is_loss,
        block.doc,
        tuple(
            replace(p, baked=_baked(p, p.name in exponents), is_switch=p.name in switches)
            for p in checked.parameters
        ),
        value,
        dict(zip(checked.instance.outputs, outputs, strict=True)),
        tuple(
            Requirement(to_formula(r.holds), r.message) for r in checked.required if is_static(r)
        ),
        tuple(sorted(show(size) for size in checked.ordered_groups if is_group(size))),
        tuple(sorted(set(map(show, folded + scanned + narrowed)))),
        has_products,
        () if has_products else find_alike(checked.shapes, checked.roots),
        tuple(sorted(set(map(show, scanned + _shifted_dims(nodes))))),
        tuple(met.finder.sized.values()),
        tuple(sorted({pair for scan in scans for pair in _crossings(scan)})),
        tuple(
            find_gathers(single if met.entries or not has_products else postorder(_roots(plain)))
        ),
        tuple(sorted({*find_picked_rows(nodes), *find_picked_rows(single)})),
        tuple(map(to_dim, dict.fromkeys(sortable))),
        tuple(sorted({_names(nest) for nest in nests + [(scan.index,) for scan in scans]})),
        tuple(met.entries.values()),
        tuple(map(to_dim, dict.fromkeys(ranked_dims(nodes)))),
        tuple(sorted(set(map(show, scattered_dims(nodes))))),
        tuple(find_histograms(nodes)),
        tuple({(s.mover.text, s.offset.text, s.step): s for s in find_slides(nodes)}.values()),
        (*find_spans(nodes), *find_masked_sides(_roots(checked))),
        marginals=tuple(sorted({pair for fold in folds for pair in _marginals(fold)})),
        own_picks=tuple(find_own_picks(nodes)),
    )


def _has_gradient(root: Node) -> bool:
    def passes_it(node: Node) -> bool:
        return node.kind == "float" and getattr(node, "op", "") != "stop_gradient"

    return any(isinstance(n, Input) and n.kind == "float" for n in postorder([root], passes_it))


def _with_more_products(
    entry: Entry, knowns: Knowns, in_loops: CheckedBlock
) -> Iterator[CheckedBlock]:
    """With the plain products, and then the sized ones in rounds: one may be another's operand."""
    taken: set[str] = set()
    met = {each.name for each in in_loops.sized_products}
    while True:
        yield (block := check_block(entry, replace(knowns, has_matmul=True, products=tuple(taken))))
        met |= {each.name for each in block.sized_products}
        if met == taken:
            return
        taken |= met


def _names(indices: Iterable[Index]) -> tuple[str, ...]:
    """Of each one's dimension, or of those that its range is narrowed from."""
    return tuple(show(n) for i in indices for n in postorder([i.size]) if not isinstance(n, Apply))


def _crossings(scan: Scan) -> list[tuple[str, str]]:
    return list(itertools.product(_names([scan.index]), _names(scan.free - {scan.index})))


def _marginals(fold: Reduce) -> Iterator[tuple[str, str]]:
    """The mean of many rows' softmaxes is one along the rows, and across the classes."""
    for inner in elementwise(fold.body):
        if isinstance(inner, Reduce | Scan):
            along = inner.over if isinstance(inner, Reduce) else [inner.index]
            across = set(_names(fold.free)).intersection(_names(along))
            yield from itertools.product(_names(inner.free.intersection(fold.over)), across)


def _shifted_dims(nodes: list[Node]) -> list[Node]:
    return [
        dim
        for read in nodes
        if isinstance(read, Load)
        for place, dim in zip(read.subscripts, read.tensor.dims, strict=True)
        if isinstance(place, Apply) and place.op in ("add", "sub") and place.free
    ]


def _options_in(nodes: list[Node], op: str, place: int) -> set[str]:
    """The names in those arguments of a primitive that are the same for all elements."""
    args = [n.args[place] for n in nodes if isinstance(n, Apply) and n.op == op]
    symbols = postorder(arg for arg in args if not arg.free)
    return {symbol.name for symbol in symbols if isinstance(symbol, Symbol)}


def _roots(checked: CheckedBlock) -> list[Node]:
    return [result.value.node for result in checked.results]


def _baked(parameter: Parameter, is_exponent: bool) -> tuple[float, ...]:
    """The few values of an option that simplify its kernel. All others share one kernel."""
    if parameter.dims is not None:
        return ()
    if parameter.kind == "bool":
        return False, True
    values = [parameter.default, 0 if parameter.kind == "float" else None]
    values += _BAKED_EXPONENTS if is_exponent else ()
    return tuple(dict.fromkeys(value for value in values if value is not None))
