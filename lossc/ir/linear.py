"""Integer expressions as linear forms, and what can be proved from them."""

from __future__ import annotations

from lossc.ir.nodes import Apply, Const, Index, Node, Symbol

# A coefficient for each atom; the key None holds the constant term.
Linear = dict[Node | None, int]


def combine(*parts: tuple[int, Linear]) -> Linear:
    total: Linear = {}
    for scale, form in parts:
        for atom, coefficient in form.items():
            total[atom] = total.get(atom, 0) + scale * coefficient
    wrapped = {atom: (value + 2**63) % 2**64 - 2**63 for atom, value in total.items()}
    return {atom: value for atom, value in wrapped.items() if value}


def linear(node: Node) -> Linear:
    parts: list[tuple[int, Linear]] = []
    pending = [(1, node)]
    while pending:
        scale, part = pending.pop()
        match part:
            case Const():
                parts.append((scale, {None: int(part.value)}))
            case Apply(op="add" | "sub", args=(a, b)):
                pending += [(scale, a), (scale if part.op == "add" else -scale, b)]
            case Apply(op="neg", args=(a,)):
                pending.append((-scale, a))
            case Apply(op="mul", args=(Const(value=factor), a)):
                pending.append((scale * int(factor), a))
            case _:
                parts.append((scale, {part: 1}))
    return combine(*parts)


def difference(a: Node, b: Node, offset: int = 0) -> Linear:
    """a - b + offset."""
    return combine((1, linear(a)), (-1, linear(b)), (offset, {None: 1}))


def from_linear(form: Linear) -> Node:
    """The one spelling of a linear form: added terms, subtracted terms, the constant."""
    for atom, count in form.items():
        match atom:
            case Apply(op="quotient", args=(whole, Const(value=divisor))) if count % divisor == 0:
                times = count // int(divisor)
                return from_linear(combine((1, form), (-count, {atom: 1}), (times, linear(whole))))
    atoms = sorted((a for a in form if a is not None), key=lambda a: (form[a] < 0, a.digest))
    constant = form.get(None, 0)
    terms = [(form[atom], atom) for atom in atoms]
    total: Node | None = None
    for coefficient, atom in terms:
        term: Node = atom
        if abs(coefficient) != 1:
            scale = coefficient if coefficient == -(2**63) else abs(coefficient)
            term = Apply("int", "mul", (Const("int", scale), atom))
        if total is None:
            total = term if coefficient > 0 else Apply("int", "neg", (term,))
        else:
            total = Apply("int", "add" if coefficient > 0 else "sub", (total, term))
    if total is None:
        return Const("int", constant)
    if -(2**63) < constant < 0:
        return Apply("int", "sub", (total, Const("int", -constant)))
    return Apply("int", "add", (total, Const("int", constant))) if constant else total


def is_nonnegative(form: Linear) -> bool:
    """True if the form is at least 0 for all sizes and all indices in range."""
    lowest = form
    for atom, coefficient in form.items():
        if isinstance(atom, Index):
            last = combine((1, linear(atom.size)), (-1, {None: 1})) if coefficient < 0 else {}
            lowest = combine((1, lowest), (-coefficient, {atom: 1}), (coefficient, last))
    return all(
        0 < coefficient < 2**31
        and (atom is None or (isinstance(atom, Symbol) and atom.role != "option"))
        for atom, coefficient in lowest.items()
    )


def is_small(term: tuple[Node | None, int]) -> bool:
    """Then no sum of them wraps around."""
    atom, coefficient = term
    is_size = isinstance(atom, Symbol) and atom.role != "option"
    if isinstance(atom, Apply) and atom.op == "min" and not atom.free:  # as a window's reach is
        is_size = any(all(map(is_small, linear(arg).items())) for arg in atom.args)
    return (atom is None or isinstance(atom, Index) or is_size) and abs(coefficient) < 2**16


def isolate(form: Linear, index: Index) -> tuple[int, Node] | None:
    """(sign, rest) such that the form is sign * (index - rest), with no index in rest."""
    sign = form.get(index, 0)
    if abs(sign) != 1:
        return None
    rest = from_linear(combine((-sign, form), (1, {index: 1})))
    return None if index in rest.free else (sign, rest)


def circular_shifts(place: Node) -> dict[Index, Node]:
    """Each index, with a shift, such that the place is (index - shift) % the index's size."""
    if not (isinstance(place, Apply) and place.op == "mod" and place.kind == "int"):
        return {}
    form, size = linear(place.args[0]), place.args[1]
    indices = (atom for atom in form if isinstance(atom, Index) and atom.size is size)
    return {i: solved[1] for i in indices if (solved := isolate(form, i)) and solved[0] == 1}


def solve(place: Node) -> Index | None:
    """The index, if a subscript is that plus something fixed."""
    terms = {atom: n for atom, n in linear(place).items() if atom is not None and atom.free}
    index = next(iter(terms), None)
    return index if isinstance(index, Index) and terms == {index: 1} else None
