"""Two real processes over gloo, with uneven shares, against the one-process result."""

import contextlib
import datetime
import fcntl
import functools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import lossc
from lossc import losses
from lossc.runtime import cache, toolchain
from lossc.torch import Shard

DOT = """
op f(a: float[C], b: float[C], least: int = 0):
    require least <= C
    return sum(a[c] * b[c] for c)
"""
FIRST_STEPS = """
op f(x: float[T], g: float[]):
    y[t in range(5)] = sum(exp(-g * (t - k)) * x[k] for k if k <= t)
    return y[t]
"""
RIVALS = """
op f(x: float[N, C]):
    return x[n, c] - logsumexp(x[n, k] for k if k != c) + mean(x[n, k] for k if k != c)
"""
SPARSE_CODES = """
loss f(query: float[B, H], text: float[B, H], w: float[V, H]):
    a[b, v] = relu(sum(query[b, h] * w[v, h] for h))
    d[b, v] = relu(sum(text[b, h] * w[v, h] for h))
    score[b, c] = sum(a[b, v] * d[c, v] for v)
    return logsumexp(score[b, c] for c) - score[b, b]
"""


def check(f, dim, axes, inputs, result_axis=None, cut=3, **options):
    """`axes` gives the split axis of each input that has one. Process 0 holds `cut` elements."""

    def share(x, axis):
        return x if axis is None else x.tensor_split([cut], axis)[dist.get_rank()]

    floats = [i for i, x in enumerate(inputs) if x.is_floating_point()]
    whole = [x.clone().requires_grad_(i in floats) for i, x in enumerate(inputs)]
    own = [share(x, axes.get(i)).clone().requires_grad_(i in floats) for i, x in enumerate(inputs)]
    wanted, found = f(*whole, **options), f(*own, shard=Shard(dim), **options)
    torch.testing.assert_close(found, share(wanted, result_axis))
    upstream = torch.randn_like(wanted)
    wanted.backward(upstream)
    found.backward(share(upstream, result_axis))
    for i in floats:
        torch.testing.assert_close(own[i].grad, share(whole[i].grad, axes.get(i)))


@contextlib.contextmanager
def built_once(lock, *arguments, built=cache.built):
    """The later process then finds the other's kernel in the cache."""
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with built(*arguments) as found:
            yield found


def worker(rank, store, device, flags):
    os.environ["LOSSC_CHECK"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    lossc.set_num_threads(1)
    toolchain.C_FLAGS, cache.built = flags, functools.partial(built_once, f"{store}.lock")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device(device)
    x, w, hidden, head = torch.randn(8, 10), torch.rand(10), torch.randn(8, 4), torch.randn(10, 4)
    y = torch.tensor([-100, 9, 0, 2, 3, -100, 7, 1])
    f, fused = losses.cross_entropy, losses.linear_cross_entropy
    check(f, "N", {0: 0, 1: 0}, [x, y, w])
    check(f, "N", {0: 0, 1: 0}, [x, y], reduction="batchmean")
    check(f, "C", {0: 1, 2: 0}, [x, y, w], label_smoothing=0.1, z_loss=0.01)
    check(f, "C", {0: 1}, [x, y], reduction="none")
    check(fused, "N", {0: 0, 2: 0}, [hidden, head, y], 0, reduction="none")
    for cut in (3, 0):
        check(fused, "V", {1: 0}, [hidden, head, y], cut=cut)
    check(fused, "V", {1: 0}, [hidden, head[:1].expand(10, 4), y])  # every class ties
    check(fused, "N", {0: 0, 2: 0}, [hidden, head, y])
    value = fused(hidden.clone().requires_grad_(), head, y, shard=Shard("N"))
    with mock.patch.object(Shard, "exchange", side_effect=AssertionError("it computes again")):
        (3 * rank * value).backward()  # one process's 0 must not send it its own way
    with torch.set_grad_enabled(bool(rank)), pytest.raises(lossc.InputError, match="only some"):
        fused(hidden.clone().requires_grad_(), head, y, shard=Shard("N"))
    check(fused, "H", {0: 1, 1: 1}, [hidden, head, y], cut=1)
    check(lossc.compile(SPARSE_CODES).f, "V", {2: 0}, [hidden, hidden.cos(), head])
    check(torch.compile(lambda *a, **k: f(*a, **k), backend="eager"), "N", {0: 0, 1: 0}, [x, y])
    pending = collectives.all_reduce(x, "sum", dist.group.WORLD)
    assert isinstance(pending, collectives.AsyncCollectiveTensor)
    torch.testing.assert_close(f(pending, y), f(2 * x, y))
    worst = lossc.compile("loss f(x: float[N, C]):\n return max(sum(sin(x[n, c]) for c) for n)").f
    check(worst, "N", {0: 0}, [torch.randn(300, 80).T])
    bce = losses.binary_cross_entropy_with_logits
    check(bce, "N", {0: 0, 1: 0}, [x, x.sigmoid(), w])
    check(bce, "N", {0: 0, 1: 0}, [x, x.sigmoid(), w[None]], cut=1)
    check(bce, "N", {0: 0, 1: 0, 2: 0}, [x, x.sigmoid(), x.exp()], cut=1)
    check(lossc.compile(FIRST_STEPS).f, "T", {0: 0}, [x[0], w[0]])
    check(lossc.compile(RIVALS).f, "C", {0: 1}, [x], 1)
    dot = lossc.compile(DOT).f
    check(dot, "C", {0: 0, 1: 0}, [x[0], x[1]], least=5)
    a, b = x[0].clone(), x[1].clone()
    dot.value_and_grad(a, b, wrt=("a", "b"), out=(a, b), shard=Shard("C"))
    torch.testing.assert_close((a, b), (x[1], x[0]))
    own = x.tensor_split([3], 1)[rank]
    accuracy = f(own, y, outputs="accuracy", shard=Shard("C"))[1]["accuracy"]
    assert torch.equal(accuracy, (x.argmax(1) == y).double())

    for call, message in [
        (lambda: losses.listmle_loss(own, shard=Shard("K")), "cannot split the dimension K"),
        (
            lambda: losses.clip_loss(hidden, hidden, shard=Shard("N")),
            "cannot split the dimension N",
        ),
        (lambda: dot(own[0], own[1], least=11, shard=Shard("C")), "C = 10"),
        (lambda: f(own, y, shard=Shard("Q")), "the dimensions are C, N"),
        (lambda: f(own, y, shard=Shard("N")), "the processes have C"),
        (lambda: f(own, y.clamp(0) + 1, shard=Shard("C")), "target"),
        (
            lambda: f(x, y.clamp(0) + rank, shard=Shard("N")),
            r"target\[1\] is 10" if rank else "process 1",
        ),
    ]:
        with pytest.raises(lossc.InputError, match=message):
            call()
    first = dist.new_group([0])
    if rank:
        with pytest.raises(lossc.InputError, match="not in the group"):
            f(x, y, shard=Shard("N", first))
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", "cpu", toolchain.C_FLAGS), nprocs=2)


@pytest.mark.gpu
def test_two_processes_on_one_device(gpu, tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", "cuda", toolchain.C_FLAGS), nprocs=2)


@pytest.mark.gpu
def test_nccl_takes_the_collectives(gpu, tmp_path, monkeypatch):
    """NCCL wants a device for each process, so the group has one."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    x, y = torch.randn(8, 10, device="cuda"), torch.arange(8, device="cuda")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        found = losses.cross_entropy.value_and_grad(x, y, shard=Shard("C"))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, losses.cross_entropy.value_and_grad(x, y))
