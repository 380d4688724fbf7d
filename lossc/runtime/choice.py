"""Chooses how a call is computed: in loops or in stages, and how its products are cut."""

from __future__ import annotations

from dataclasses import replace

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.binding import Binding
from lossc.runtime.budget import Budget, table_bytes
from lossc.runtime.kernel import Built, Provider
from lossc.runtime.variant import Variant


def choose(
    call: Binding, provider: Provider, wanted: Variant, has_matmul: bool, sized: tuple[str, ...]
) -> Built:
    request = call.request
    is_first_order = len(request.pullbacks) < 2 and not request.has_hessian
    if call.signature.has_products and has_matmul and is_first_order:
        wanted = replace(wanted, chunks="rows")
    if sized and is_first_order and (staged := _with_sized(call, provider, wanted, sized)):
        return staged
    built = provider.built(wanted, call.device)
    if built.stages and request.pullbacks:
        return _within_budget(call, provider, wanted, built)
    if (
        call.has_out
        and call.device is None
        and not built.stages
        and not built.kernels[0].plan.checks_first
    ):
        return provider.built(replace(wanted, checks_first=True), call.device)
    is_chunked = built.stages or built.kernels[0].plan.needs_no_product
    if names.BUDGET in call.values and call.signature.has_products and not is_chunked:
        raise InputError(
            "'memory_budget' cannot be kept: this call needs a matrix product whole (it takes a "
            "second derivative, or reads the product across its rows)"
        )
    if names.BUDGET in call.values and call.signature.sized_products and not built.stages:
        _check_tables(call, built)
    return built


def _check_tables(call: Binding, built: Built) -> None:
    budget, needed = call.values[names.BUDGET], table_bytes(built.kernels[0].plan, call.values)
    if needed > budget:
        raise InputError(f"'memory_budget' is {budget:,} bytes, but this call needs {needed:,}")


def _with_sized(
    call: Binding, provider: Provider, wanted: Variant, sized: tuple[str, ...]
) -> Built | None:
    """None where no sweep fits them, or the budget has no room for their operands."""
    wanted = replace(wanted, products=sized, layout=replace(wanted.layout, sizes=()))
    built = provider.built(wanted, call.device)
    if built.stages and call.request.pullbacks:
        built = _within_budget(call, provider, wanted, built)
    if not (built.stages and built.variant.products):
        return None
    budget = Budget(call, built, call.values)
    return None if budget.is_asked and budget.is_cramped else built


def _within_budget(call: Binding, provider: Provider, wanted: Variant, by_rows: Built) -> Built:
    """A 16-bit operand's gradient needs a wide copy to add chunks into, or a fourth product."""
    is_narrow = any(call.views[n].dtype != wanted.real for n in call.request.pullbacks[0].wrt)
    if call.shard or not is_narrow or not (rows := Budget(call, by_rows, call.values)).is_cramped:
        return by_rows
    other = provider.built(replace(wanted, chunks="crosswise"), call.device)
    is_roomier = other.stages and Budget(call, other, call.values).fewest_rows > rows.fewest_rows
    return other if is_roomier else by_rows
