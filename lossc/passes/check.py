"""Checks one loss or op, and gives its IR."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lossc.errors import SpecError
from lossc.grammar import syntax as s
from lossc.ir.nodes import Index, Input, Node, postorder
from lossc.passes.blocks import Checker, Required
from lossc.passes.expressions import Frame
from lossc.passes.formulas import to_dim, to_formula
from lossc.passes.grids import Flattener, find_grid
from lossc.passes.modules import Entry
from lossc.passes.parameters import Knowns, bind_parameters, read_whole
from lossc.passes.products import ProductFinder
from lossc.passes.scope import Definition, Instance, Meaning, Value
from lossc.passes.sections import Sections, section_of
from lossc.passes.witnesses import Faults
from lossc.runtime.signature import Parameter, SizedProduct


@dataclass(frozen=True)
class CheckedBlock:
    parameters: tuple[Parameter, ...]
    inputs: dict[str, Meaning]
    instance: Instance
    required: list[Required]
    names: dict[Node, str]
    ordered_groups: set[Node]
    sized_products: tuple[SizedProduct, ...]
    size_faults: dict[Node, Faults]
    sections: Sections  # all that were met

    @property
    def results(self) -> list[Definition]:
        return [self.instance.elements, *self.instance.outputs.values()]

    @property
    def roots(self) -> list[Node]:
        """All that a kernel may have to compute, witnesses included."""
        values = [self.instance.weight, Value(self.instance.where)]
        values += [result.value for result in self.results]
        roots = [node for value in values for node in (value.node, *value.faults.values())]
        tested = (each for each in self.required if not is_static(each))
        return roots + [witness for each in tested for witness in each.faults.values()]

    @property
    def shapes(self) -> list[tuple[Node, ...]]:
        """Of the inputs, the results and the checks on data."""
        tensors = [meaning for meaning in self.inputs.values() if isinstance(meaning, Definition)]
        tested = (each for each in self.required if not is_static(each))
        bound = [*(each.indices for each in tensors + self.results), *(e.indices for e in tested)]
        return [tuple(index.size for index in indices) for indices in bound]

    @property
    def grid(self) -> tuple[Node, ...]:
        if any(parameter.kind == "axis" for parameter in self.parameters):
            return ()
        roots = [self.instance.weight.node, *(result.value.node for result in self.results)]
        return find_grid(self.shapes, roots)

    @property
    def tensors(self) -> dict[str, Input]:
        nodes = (each.value.node for each in self.inputs.values() if isinstance(each, Definition))
        return {node.name: node for node in postorder(nodes) if isinstance(node, Input)}


def check_block(entry: Entry, knowns: Knowns) -> CheckedBlock:
    assert isinstance(entry.item, s.Block)
    checker = Checker(
        ProductFinder(knowns.has_matmul, knowns.products), knowns.may_store, knowns.packing
    )
    with checker.reporting(entry.item.name.at):
        names, parameters = bind_parameters(entry.item, Frame(checker, entry.module), knowns)
        instance = checker.block(entry, entry.item, dict(names))
    if checker.errors:
        raise SpecError(*checker.errors)
    checked = CheckedBlock(
        parameters,
        names,
        instance,
        checker.required,
        checker.names,
        checker.ordered_groups,
        tuple(checker.products.sized.values()),
        checker.size_faults,
        checker.unpacker.sections,
    )
    if knowns.grid:
        return _with_a_flat_grid(checked, Flattener(knowns.grid))
    return _with_sections(checked, knowns.packing.sections)


def is_static(required: Required) -> bool:
    """True if the runtime can test a `require` before any kernel runs."""
    return (
        not required.indices
        and len(required.faults) <= 1
        and (to_formula(required.holds) is not None)
    )


def _with_sections(block: CheckedBlock, sections: Sections) -> CheckedBlock:
    """Each packed input gives way to its sections, among the inputs and the parameters."""
    inputs, parameters = dict(block.inputs), list[Parameter]()
    for parameter in block.parameters:
        own = {name: slices for name, (of, slices) in sections.items() if of == parameter.name}
        parameters += [] if own else [parameter]
        for name, slices in own.items():
            section = section_of(block.tensors[parameter.name], slices, name)
            inputs.pop(parameter.name, None)
            inputs[section.name] = read_whole(section)
            dims = tuple(map(to_dim, section.dims))
            parameters.append(replace(parameter, name=section.name, dims=dims))
    return replace(block, inputs=inputs, parameters=tuple(parameters))


def _with_a_flat_grid(block: CheckedBlock, grid: Flattener) -> CheckedBlock:
    def flat(indices: tuple[Index, ...], value: Value) -> Definition:
        indices, (node, *witnesses) = grid.bound(indices, [value.node, *value.faults.values()])
        faults = dict(zip(value.faults, witnesses, strict=True))
        return Definition(Value(node, faults), tuple((i.size,) for i in indices), indices)

    def flat_requirement(each: Required) -> Required:
        found = flat(each.indices, Value(each.holds, each.faults))
        return Required(found.indices, found.value.node, each.message, found.value.faults)

    tensors = {n: own for n, own in block.inputs.items() if isinstance(own, Definition)}
    tensors = {name: flat(own.indices, own.value) for name, own in tensors.items()}
    instance, indices = block.instance, block.instance.elements.indices
    return replace(
        block,
        parameters=tuple(
            replace(p, dims=tuple(to_dim(i.size) for i in tensors[p.name].indices))
            if p.is_tensor
            else p
            for p in block.parameters
        ),
        inputs=block.inputs | tensors,
        instance=Instance(
            instance.is_loss,
            flat(indices, instance.elements.value),
            flat(indices, instance.weight).value,
            {name: flat(own.indices, own.value) for name, own in instance.outputs.items()},
            flat(indices, Value(instance.where)).value.node,
        ),
        required=list(map(flat_requirement, block.required)),
    )
