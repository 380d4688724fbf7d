"""Chooses how a call is computed: in loops or in stages, and how its products are cut."""

from __future__ import annotations

import contextlib
import functools
import warnings
from dataclasses import replace

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.binding import Binding
from lossc.runtime.budget import Budget, table_bytes
from lossc.runtime.fans import fan_to_try, is_better
from lossc.runtime.gathers import few_entries
from lossc.runtime.kernel import Built, Provider
from lossc.runtime.sized import are_slight, are_thin
from lossc.runtime.variant import Variant

MOST_BYTES_UNASKED = 2**30  # of whole arrays, in a way that was chosen only as the faster one
_MOST_PADDING = 1.5  # of a product that has rows which nothing reads


def choose(
    call: Binding,
    provider: Provider,
    wanted: Variant,
    has_matmul: bool,
    sized: tuple[str, ...],
    is_second_try: bool,
) -> Built:
    choose_for = functools.partial(_choose, call, provider, has_matmul, sized, is_second_try)
    if names.BUDGET not in call.values:
        built = choose_for(wanted)
        # Strides speak for a whole table only where the library computes it.
        entries = (
            () if built.stages or call.shard else few_entries(call.signature, call.values, True)
        )
        if len(entries) > len(wanted.layout.entries):
            return choose_for(replace(wanted, layout=replace(wanted.layout, entries=entries)))
        return built
    if not wanted.layout.entries:
        return choose_for(wanted)
    # Single entries' gradients need tables, which the whole product in chunks does not.
    whole = replace(wanted, layout=replace(wanted.layout, entries=(), slotted=(), patched=()))
    for each in (wanted, whole):
        with contextlib.suppress(InputError):
            built = choose_for(each)
            if not built.stages or Budget(call, built, call.values).fewest_rows >= 1:
                return built
    return choose_for(wanted)


def _choose(
    call: Binding,
    provider: Provider,
    has_matmul: bool,
    sized: tuple[str, ...],
    is_second_try: bool,
    wanted: Variant,
) -> Built:
    request = call.request
    may_chunk = not (request.has_hessian or (call.shard and len(request.pullbacks) > 1))
    if call.signature.has_products and has_matmul and may_chunk:
        wanted = replace(wanted, chunks="rows")
    large = _with_sized(call, provider, wanted, sized) if sized and may_chunk else None
    if large and _leaves_it_to_loops(call, large, is_second_try):
        large = None
    budget = large and Budget(call, large, call.values)
    fewer = call.signature.fewer_products(sized) if may_chunk else ()
    if large and budget and not budget.is_asked and _stores_too_much(call, sized, budget):
        other = _choose(call, provider, has_matmul, fewer, is_second_try, wanted)
        return other if stored_bytes(call, other) < budget.fixed else large
    # Any other way through a chain takes many times the multiplications.
    is_a_chain = any(each.rivals for each in call.signature.sized_products if each.name in sized)
    has_room = budget and (budget.fewest_rows >= 1 if is_a_chain else not budget.is_cramped)
    if large and budget and (has_room or not budget.is_asked):
        return large
    if fewer:
        return _choose(call, provider, has_matmul, fewer, is_second_try, wanted)
    built = _built(call, provider, wanted)
    loops = replace(wanted, chunks="")
    if _leaves_it_to_loops(call, built, is_second_try) or _is_a_mix(call, built, provider, loops):
        wanted, built = loops, provider.built(loops, call.device)
    if built.stages:
        is_roomier = budget and budget.fewest_rows > Budget(call, built, call.values).fewest_rows
        return large if large and is_roomier else built
    if refusal := _refusal_of_the_budget(call, built):
        only_warns = _has_only_bulky_ways(call, built)
        if large and budget and (budget.fewest_rows >= 1 or not only_warns):
            return large
        if not only_warns:
            raise InputError(refusal)
        warnings.warn(refusal, RuntimeWarning, stacklevel=2)
    if call.has_out and call.device is None and not built.kernels[0].plan.checks_first:
        return provider.built(replace(wanted, checks_first=True), call.device)
    return built


def _leaves_it_to_loops(call: Binding, built: Built, is_second_try: bool) -> bool:
    if not (built.stages and built.stages.replaces_loops):
        return bool(is_second_try and built.stages and built.stages.has_second_try)
    budget = Budget(call, built, call.values)
    is_unfit = _is_too_large(budget) or are_slight(call, budget)
    return is_second_try or (is_unfit and not budget.is_asked)


def _is_a_mix(call: Binding, built: Built, provider: Provider, loops: Variant) -> bool:
    """True for products that only mix a few channels, if loops can be had within the default budget."""
    if not built.stages or call.shard or call.device is not None or provider.is_a_package:
        return False
    budget = Budget(call, built, call.values)
    if budget.is_asked or not are_thin(budget):
        return False
    return table_bytes(provider.built(loops, None).kernels[0].plan, call.values) <= budget.total


def _stores_too_much(call: Binding, sized: tuple[str, ...], budget: Budget) -> bool:
    """A product that is stored for the sake of the next may be far larger than any input."""
    taken = [each for each in call.signature.sized_products if each.name in sized]
    if any(each.follows_a_product for each in taken):
        return budget.fixed > budget.total
    return any(each.has_exponentials for each in taken) and _is_too_large(budget)


def stored_bytes(call: Binding, built: Built) -> int:
    if built.stages:
        return Budget(call, built, call.values).fixed
    return table_bytes(built.kernels[0].plan, call.values)


def _is_too_large(budget: Budget) -> bool:
    return budget.fixed > max(budget.total, MOST_BYTES_UNASKED)


def _built(call: Binding, provider: Provider, wanted: Variant) -> Built:
    built = provider.built(wanted, call.device)
    if built.stages and not (call.shard or provider.is_a_package):
        built = _with_a_fan(call, provider, built)
        wanted = replace(wanted, fan=built.variant.fan)
    if built.stages and call.request.pullbacks:
        built = _within_budget(call, provider, wanted, built)
    if built.stages and not (call.shard or provider.is_a_package or wanted.has_bare_operands):
        built = _without_copies(call, provider, wanted, built)
    layout = wanted.layout
    leaner = (
        replace(layout, sorted_dims=())
        if layout.spares_ranks
        else replace(layout, spares_ranks=True)
    )
    if leaner == layout or not _has_no_room_for_ranks(call, built):
        return built
    return _built(call, provider, replace(wanted, layout=leaner))


def _with_a_fan(call: Binding, provider: Provider, plain: Built) -> Built:
    budget = Budget(call, plain, call.values)
    if (fan := fan_to_try(budget)) is None:
        return plain
    fanned = provider.built(replace(plain.variant, fan=fan), call.device)
    is_taken = fanned.stages and is_better(Budget(call, fanned, call.values), budget)
    return fanned if is_taken else plain


def _without_copies(call: Binding, provider: Provider, wanted: Variant, plain: Built) -> Built:
    """A normalised or shortened copy of an operand is as quick, while it leaves room for chunks."""
    budget = Budget(call, plain, call.values)
    if not (budget.is_cramped and budget.stores_an_operand):
        return plain
    other = _built(call, provider, replace(wanted, has_bare_operands=True))
    cells = Budget(call, other, call.values).most_cells if other.stages else 0
    return _roomier(call, other, plain) if cells <= _MOST_PADDING * budget.most_cells else plain


def _roomier(call: Binding, other: Built, usual: Built) -> Built:
    rows = [Budget(call, x, call.values).fewest_rows for x in (other, usual) if x.stages]
    return other if other.stages and rows[0] > rows[1] else usual


def _has_no_room_for_ranks(call: Binding, built: Built) -> bool:
    tables = (table for kernel in built.kernels for table in kernel.plan.temporaries)
    if not (built.stages and any(table.is_sorted or table.cut_row for table in tables)):
        return False
    budget = Budget(call, built, call.values)
    return budget.fewest_rows < 1 if budget.is_asked else _is_too_large(budget)


def _with_sized(
    call: Binding, provider: Provider, wanted: Variant, sized: tuple[str, ...]
) -> Built | None:
    """None where no sweep fits them."""
    wanted = replace(wanted, products=sized, layout=replace(wanted.layout, sizes=()))
    built = _built(call, provider, wanted)
    return built if built.stages and built.variant.products else None


def _has_only_bulky_ways(call: Binding, loops: Built) -> bool:
    """Those are there for speed. That they cannot keep a budget either is no reason to refuse it."""
    has_product = call.signature.has_products and not loops.kernels[0].plan.needs_no_product
    has_others = has_product or loops.variant.layout.entries
    return not has_others and all(each.is_bulky for each in call.signature.sized_products)


def _refusal_of_the_budget(call: Binding, loops: Built) -> str | None:
    budget, plan = call.values.get(names.BUDGET), loops.kernels[0].plan
    if budget is None:
        return None
    if call.signature.has_products and not plan.needs_no_product:
        return (
            "'memory_budget' cannot be kept: this call computes its matrix product in plain loops "
            "(as for a Hessian), and not in chunks"
        )
    if (needed := table_bytes(plan, call.values)) > budget:
        return f"'memory_budget' is {budget:,} bytes, but this call needs {needed:,}"
    return None


def _within_budget(call: Binding, provider: Provider, wanted: Variant, by_rows: Built) -> Built:
    """A 16-bit operand's gradient needs a wide copy to add chunks into, or a fourth product.

    So does one with further terms, if the caller gets it in another order.
    """
    budget = Budget(call, by_rows, call.values)
    is_narrow = any(call.views[n].dtype != wanted.real for n in call.request.pullbacks[0].wrt)
    is_copied = budget.is_asked and 2 * budget.gradient_copies > budget.total
    if not (budget.is_cramped and (is_narrow or is_copied)):
        return by_rows
    return _roomier(call, provider.built(replace(wanted, chunks="crosswise"), call.device), by_rows)
