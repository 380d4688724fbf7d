"""Tells whether a sweep can follow another a few samples at a time, and so reuse its tiles.

A *sample* is one place along the first of the swept dimensions, such as a pair of sequences.
"""

from __future__ import annotations

from lossc.ir.nodes import Index, Input, Load, Node, Product, Reduce, Scan, Table, postorder
from lossc.runtime.stages import Stage
from lossc.schedule.units import Unit, Units

Axes = dict[str, int | None]  # where each array has its samples; None if a cell mixes several


def can_follow(cut: Units, first: list[Unit], second: list[Unit], stage: Stage) -> bool:
    """True if each row of the second sweep needs only what the first ones found for its own sample."""
    if any(unit.pulls for unit in first) or first[0].side != second[0].side:
        return False
    axes: Axes = {
        name: _sample_axis(unit.table, _sample(unit))
        for unit in first
        for name in (unit.name, *unit.sums)
    }
    axes |= {view: None for view in cut.aliases if _source(cut, view) in axes}
    if any(name in axes for _, name, _ in stage.operands()):
        return False
    return all(_samples_read(unit, axes) <= {_sample(unit)} - {None} for unit in second)


def _sample(unit: Unit) -> Index | None:
    return unit.places[0] if unit.places and isinstance(unit.places[0], Index) else None


def _source(cut: Units, name: str) -> str:
    return _source(cut, cut.aliases[name][0]) if name in cut.aliases else name


def _sample_axis(table: Table, sample: Node | None) -> int | None:
    return table.keys.index(sample) if isinstance(sample, Index) and sample in table.keys else None


def _samples_read(unit: Unit, axes: Axes) -> set[Node | None]:
    """The samples whose results a unit needs, with None for any that no one subscript names."""
    found: dict[Node, set[Node | None]] = {}
    tensors: dict[Node, int | None] = {}
    for node in postorder(unit.table.children, lambda node: not isinstance(node, Product)):
        own = set[Node | None]().union(*(found.get(child, ()) for child in node.children))
        match node:
            case Input() if node.name in axes:
                tensors[node] = axes[node.name]
            case Table() if own:
                tensors[node] = _sample_axis(node, own.pop() if len(own) == 1 else None)
                own.clear()
            case Load() if node.tensor in tensors:
                axis = tensors[node.tensor]
                own.add(None if axis is None else node.subscripts[axis])
            case Reduce() if not own.isdisjoint(node.over):
                own.add(None)
            case Scan() if node.index in own:
                own.add(None)
        found[node] = own
    return set[Node | None]().union(*(found[child] for child in unit.table.children))
