"""What the processes of a split call must learn from each other about their shares."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lossc.errors import InputError
from lossc.runtime import variant as names
from lossc.runtime.binding import Binding
from lossc.runtime.variant import Variant


def agreed_variant(binding: Binding, own: Variant, like: Any) -> Variant:
    """Collectives pair up only between the same stages, so all take the ways of the largest share."""
    signature, shard = binding.signature, binding.shard
    ways = [
        ([each.name for each in signature.sized_products], own.products),
        ([each.name for each in signature.entries], own.layout.entries),
        ([dim.text for dim in signature.sorted_if_long], own.layout.sorted_dims),
        (
            ["rows", "crosswise"] if signature.has_products or signature.sized_products else [],
            (own.chunks,),
        ),
    ]
    votes = [name in taken for offered, taken in ways for name in offered]
    if not (shard and votes):
        return own
    ballots = shard.exchange([len(own.request.pullbacks), binding.values[shard.dim], *votes], like)
    if min(ballots)[0] != max(ballots)[0]:
        raise InputError(
            "only some processes of 'shard' need gradients, but all must make one call"
        )
    chosen = max(ballots)[2:]
    if chosen == votes:
        return own
    is_taken = iter(chosen)
    products, entries, sorts, chunks = (
        tuple(n for n in offered if next(is_taken)) for offered, _ in ways
    )
    layout = replace(own.layout, entries=entries, sorted_dims=sorts)
    return replace(own, products=products, chunks="".join(chunks), layout=layout)


def holds_for_all(binding: Binding, condition: bool, like: Any) -> bool:
    shard = binding.shard
    return all(each for (each,) in shard.exchange([condition], like)) if shard else condition


def whole_sizes(binding: Binding, like: Any) -> dict[str, Any]:
    """Learns every process's share, and that they agree on the other sizes and on the inputs."""
    shard = binding.shard
    if shard is None:
        return {}
    sizes = [name for name in binding.sizes.names if name != shard.dim]
    optional = [p.name for p in binding.signature.tensors if p.default is not None]
    own = [binding.values[name] for name in (shard.dim, names.DIVISOR, *sizes)]
    own += [name in binding.views for name in optional]
    shares, divisors, *others = zip(*shard.exchange(own, like), strict=True)
    for name, is_given in zip(optional, others[len(sizes) :], strict=True):
        if any(is_given) != all(is_given):
            raise InputError(f"only some processes of 'shard' pass '{name}', but all must or none")
    for name, found in zip(sizes, others, strict=False):
        if len(set(found)) > 1:
            raise InputError(f"only {shard.dim} is split, but the processes have {name} = {found}")
    values = {shard.dim: sum(shares), names.SHARD_OFFSET: sum(shares[: shard.rank])}
    binding.sizes.test_requirements(binding.values | values)
    dims = binding.signature.value.dims
    batch = [
        dim.text for dim, axes in zip(dims, binding.sizes.axes(dims), strict=True) if 0 in axes
    ]
    if binding.request.reduction == "batchmean" and batch == [shard.dim]:
        values[names.DIVISOR] = sum(divisors)
    return values


def partial_gradients(binding: Binding, like: Any) -> list[str]:
    """Those of whole inputs that broadcast along the split dimension. Each process has a part.

    A process with a share of one element cannot tell such an input from a share by itself.
    """
    shard = binding.shard
    if shard is None:
        return []
    votes: dict[
        str, int
    ] = {}  # 1 if the input is a share, -1 if it broadcasts, 0 if it may be either
    for name in binding.request.results:
        parameter = binding.signature.by_name.get(name.partition(":")[2])
        if not (name.startswith("$grad") and parameter) or parameter.default is None:
            continue
        placed, given = binding.placed[parameter.name], binding.views[parameter.name].shape
        for dim, axes in zip(placed.dims, placed.axes, strict=True):
            if dim.text == shard.dim and axes:
                axis = axes[0] - len(placed.view.shape)
                is_full = -axis <= len(given) and given[axis] == placed.view.shape[axis]
                votes[name] = int(given[axis] != 1) if is_full else -1
    if not votes:
        return []
    ballots = zip(*shard.exchange(list(votes.values()), like), strict=True)
    return [name for name, cast in zip(votes, ballots, strict=True) if -1 in cast and 1 not in cast]
