"""Losses over a matrix product, against unfused PyTorch."""

import copy
import math
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc
from lossc import compiler, losses
from lossc.runtime import choice, recycle
from lossc.runtime.cpu import CpuKernel
from lossc.tools import explain, variants

OWN = lossc.compile("""
loss shifted(hidden: float[B, T, H], weight: float[H, V], token: int[B, T]):
    z[b, t, v] = sum(weight[h, v] * hidden[b, t, h] for h)
    row[b, t in range(T - 1)] = logsumexp(z[b, t, v] for v) - z[b, t, token[b, t + 1]]
    return row[b, t]

loss cosine(x: float[N, H], centre: float[V, H], y: int[N]):
    unit[v, h] = centre[v, h] / sqrt(sum(centre[v, k] ** 2 for k))
    z[v, n] = 3 * sum(unit[v, h] * x[n, h] for h) / sqrt(sum(x[n, h] ** 2 for h))
    return logsumexp(z[v, n] for v) - z[y[n], n]

loss arcface(x: float[N, H], centre: float[V, H], y: int[N]):
    lengths[n, v] = sqrt(sum(x[n, h] ** 2 for h)) * sqrt(sum(centre[v, h] ** 2 for h))
    cosine[n, v] = sum(x[n, h] * centre[v, h] for h) / lengths[n, v]
    z[n, v] = 3 * (cos(acos(cosine[n, v]) + 0.5) if v == y[n] else cosine[n, v])
    return logsumexp(z[n, v] for v) - z[n, y[n]]

loss paired(a: float[N, H], b: float[N, H], w: float[V, H]):
    y[n, v] = sum(a[n, h] * w[v, h] for h)
    z[n, v] = sum(b[n, h] * w[v, h] for h)
    return sum(sin(y[n, v]) * z[n, v] ** 2 for v)

loss gram(x: float[N, H]):
    g[i, j] = sum(x[i, h] * x[j, h] for h)
    return (g[i, j] - (i == j)) ** 2

loss crossed(x: float[N, H], y: float[N, H]):
    g[i, j] = sum(x[i, h] * y[j, h] for h)
    return (g[i, j] - g[j, i]) ** 2
""")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def tokens(*shape, ignored=False):
    found = torch.randint(40, shape)
    found.view(-1)[1::3] = -100 if ignored else 0
    return found


def arcface(x, centre, y):
    cosine = F.normalize(x) @ F.normalize(centre).T
    z = torch.where(F.one_hot(y, 40) > 0, (cosine.acos() + 0.5).cos(), cosine)
    return F.cross_entropy(3 * z, y, reduction="none")


def picked(hidden, weight, target):
    return (hidden @ weight.T).log_softmax(-1).gather(-1, target.clamp(0)[..., None])[..., 0]


def jsd(s, sw, t, tw):
    p, q = (t @ tw.T).softmax(-1), (s @ sw.T).softmax(-1)
    return (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(-1) / 2


def dpo(hidden, weight, target, reference):
    margin = (picked(hidden, weight, target) * (target >= 0)).sum(-1) - reference
    return -F.logsigmoid(0.1 * (margin[:, 0] - margin[:, 1]))


def grpo(hidden, weight, target, advantage, old, reference):
    own, advantage = picked(hidden, weight, target), advantage[:, None]
    ratio = (own - old).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return 0.1 * ((reference - own).exp() - 1 - (reference - own)) - gain


def clip(image, text, scale):
    z, same = scale * image @ text.T, torch.arange(len(image))
    return sum(F.cross_entropy(each, same, reduction="none") for each in (z, z.T)) / 2


CASES = {
    "linear_cross_entropy": (
        lambda: (normal(3, 7, 6), normal(40, 6), tokens(3, 7), normal(40)),
        {"label_smoothing": 0.1},
        lambda h, w, t, b: F.cross_entropy(
            F.linear(h, w, b).mT, t, reduction="none", label_smoothing=0.1
        ),
    ),
    "linear_log_prob": (lambda: (normal(21, 6), normal(40, 6), tokens(21)), {}, picked),
    "linear_jsd_loss": (
        lambda: (normal(21, 6), normal(40, 6), normal(21, 3), normal(40, 3)),
        {},
        jsd,
    ),
    "dpo_loss": (
        lambda: (normal(3, 2, 4, 6), normal(40, 6), tokens(3, 2, 4, ignored=True), normal(3, 2)),
        {},
        dpo,
    ),
    "grpo_loss": (
        lambda: (
            normal(3, 7, 6) / 9,
            normal(40, 6),
            tokens(3, 7),
            normal(3),
            normal(3, 7) / 4 - 3.7,
            normal(3, 7) - 4,
        ),
        {"beta": 0.1},
        grpo,
    ),
    "clip_loss": (lambda: (normal(40, 6), normal(40, 6), normal()), {}, clip),
    "siglip_loss": (
        lambda: (normal(40, 6), normal(40, 6), normal(), normal()),
        {},
        lambda x, y, s, b: -F.logsigmoid((2 * torch.eye(40) - 1) * (s * x @ y.T + b)).sum(1),
    ),
    "shifted": (
        lambda: (normal(3, 7, 6), normal(6, 40), tokens(3, 7)),
        {},
        lambda h, w, t: -picked(h[:, :-1], w.T, t[:, 1:]),
    ),
    "cosine": (
        lambda: (normal(21, 6), normal(40, 6), tokens(21)),
        {},
        lambda x, c, y: -picked(3 * F.normalize(x), F.normalize(c), y),
    ),
    "arcface": (lambda: (normal(21, 6), normal(40, 6), tokens(21)), {}, arcface),
    "paired": (
        lambda: (normal(21, 6), normal(21, 6), normal(40, 6)),
        {},
        lambda a, b, w: ((a @ w.T).sin() * (b @ w.T) ** 2).sum(1),
    ),
    "gram": (lambda: (normal(21, 6),), {}, lambda x: (x @ x.T - torch.eye(21)) ** 2),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_values_and_all_gradients(name, backend, products):
    torch.manual_seed(0)
    make, options, unfused = CASES[name]
    f, inputs = getattr(OWN, name, None) or getattr(losses, name), make()
    floats = {
        p.name: x.requires_grad_()
        for p, x in zip(f.signature.tensors, inputs, strict=False)
        if x.is_floating_point()
    }
    arrays, wanted = [x.detach().numpy() for x in inputs], unfused(*inputs)
    if f.signature.is_loss:
        is_per_row = name in ("linear_cross_entropy", "dpo_loss", "clip_loss", "shifted", "gram")
        options = options | {"reduction": "none" if is_per_row else "mean"}
        wanted = wanted if is_per_row else wanted.mean()
    upstream = normal(*wanted.shape)
    gradients = tuple(g.numpy() for g in torch.autograd.grad(wanted, [*floats.values()], upstream))
    budget = {"gram": 6000, "dpo_loss": 5000}.get(name, 9000)
    found = backend(
        f.value_and_grad,
        *arrays,
        wrt=tuple(floats),
        cotangent=upstream.numpy(),
        memory_budget=budget,
        **options,
    )
    assert_close(found, (wanted.detach().numpy(), gradients))
    assert len(products) > 5 or torch.cuda.is_available()


def test_norms_after_a_product_cost_no_product_and_no_pass_down_the_tile():
    f = OWN.arcface
    variant = variants.variant(f.signature, variants.Wish(wrt=("x", "centre")))
    schedules, stages = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum(len(step.tiles) + len(step.pulls) for step in stages.steps) == 3
    reads = (explain.summarise(kernel).reads for each in schedules for kernel in each.kernels)
    assert sum(any(name.startswith("$tile") for name in names) for names in reads) == 1


def head(dtype=np.float32, rows=300, width=16, classes=500):
    random = np.random.default_rng(0)
    hidden, weight = (random.normal(size=(n, width)).astype(dtype) for n in (rows, classes))
    return hidden, weight / np.array(4, dtype), random.integers(classes, size=rows)


@pytest.mark.parametrize(
    ("name", "shard", "count"),
    [("linear_cross_entropy", "N", 3), ("linear_cross_entropy", "V", 4), ("clip_loss", "", 4)],
)
def test_how_many_products_a_split_call_or_a_softmax_down_columns_takes(name, shard, count):
    f = getattr(losses, name)
    wish = variants.Wish(wrt=tuple(p.name for p in f.signature.tensors[:2]))
    variant = replace(variants.variant(f.signature, wish), shard=shard)
    _, stages = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum(len(step.tiles) + len(step.pulls) for step in stages.steps) == count


def test_a_softmax_down_columns_keeps_its_digits_across_chunks(backend):
    image = np.eye(40) * 6
    image[:, 0] += np.arange(40) // 12 / 8  # peaks tie, and rise from chunk to chunk
    z = image @ image.T
    wanted = np.log1p((np.exp(z - z.diagonal()) * (1 - np.eye(40))).sum(0))
    found = backend(losses.clip_loss, image, image, reduction="none", memory_budget=5000)
    np.testing.assert_allclose(found, wanted, 1e-12)
    assert 0 < wanted.min() < 1e-13


def test_how_many_products_a_call_takes(products):
    f, (hidden, weight, target) = losses.linear_cross_entropy, head()

    def count(call, *args, **kwargs):
        products.clear()
        call(*args, **kwargs)
        return sum(products) / (300 * 16 * 500)

    assert count(f, hidden, weight, target) == 1
    assert count(f.value_and_grad, hidden, weight, target) == 2
    assert count(f.value_and_grad, hidden, weight, target, wrt=("hidden", "weight")) == 3
    target[::2] = -100
    assert count(f.value_and_grad, hidden, weight, target, wrt=("hidden", "weight")) == 1.5
    target[::2] = 0
    tensors = [torch.tensor(x, requires_grad=x is not target) for x in (hidden, weight, target)]
    assert count(lambda: f(*tensors).backward()) == 3
    assert count(lambda: (f(*tensors) / 7 + 0.3 * f(*tensors)).backward()) == 6
    assert count(lambda: f(*tensors, reduction="none").square().sum().backward()) == 4


@pytest.mark.parametrize("scale", [0.3, -2, 0])
def test_a_heads_gradients_follow_the_upstream_one(scale):
    f, (hidden, weight, target) = losses.linear_cross_entropy, head()
    wanted = f.value_and_grad(hidden, weight, target, wrt=("hidden", "weight"))[1]
    leaves = [torch.tensor(x, requires_grad=True) for x in (hidden, weight)]
    found = torch.autograd.grad(scale * f(*leaves, torch.tensor(target)), leaves)
    assert_close(found, tuple(scale * gradient for gradient in wanted))


@pytest.mark.parametrize(("long_seconds", "wanted"), [(math.inf, [1, 1, 1]), (-1, [1, 1, 2])])
def test_only_a_long_kernel_takes_threads_from_numpys_products(long_seconds, wanted, monkeypatch):
    monkeypatch.setattr("lossc.runtime.cpu._LONG_SECONDS", long_seconds)
    monkeypatch.setattr("lossc.runtime.cpu.THREADS.count", 2)
    threads, bind = [], CpuKernel.bind

    def spied(kernel, *args):
        spy = copy.copy(kernel)
        spy._run = lambda *given: threads.append(given[3]) or kernel._run(*given)
        return bind(spy, *args)

    monkeypatch.setattr(CpuKernel, "bind", spied)
    f = lossc.load("linear_cross_entropy").linear_cross_entropy
    for count in wanted:
        threads.clear()
        f(*head())
        assert set(threads) == {count}


@pytest.mark.parametrize("name", ["clip_loss", "dpo_loss"])
def test_a_single_chunk_is_kept_for_the_next_sweep(name, backend, products):
    f, arrays = getattr(losses, name), [x.numpy() for x in CASES[name][0]()]
    wrt, work = tuple(p.name for p in f.signature.tensors[:2]), []
    for budget in (None, {"clip_loss": 5000, "dpo_loss": 3500}[name]):
        products.clear()
        backend.agrees(f, *arrays, wrt=wrt, memory_budget=budget)
        work.append(sum(products))
    assert 4 * work[0] == 3 * work[1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_weight_gradient_is_rounded_once_at_any_budget(dtype, backend, products):
    hidden, weight, target = head(dtype, 100, 64, 800)
    target[::7], hidden[::7] = -100, np.nan
    call, wrt = losses.linear_cross_entropy.value_and_grad, ("hidden", "weight")
    wanted = call(hidden.astype(float), weight.astype(float), target, wrt=wrt, cotangent=3000)
    counts = []
    for budget in (500_000, 150_000):  # with and without room for the weight's gradient in float32
        products.clear()
        found = backend(call, hidden, weight, target, wrt=wrt, cotangent=3000, memory_budget=budget)
        counts.append(round(sum(products) / (100 * 64 * 800), 1))
        if dtype is np.float16 or backend.array_type == ():
            assert_close(found, wanted)
            assert (found[1][1] != wanted[1][1].astype(dtype)).mean() < 0.01
        else:  # on a device the products of bfloat16 are rounded too
            np.testing.assert_allclose(
                found[1][1].astype(float), wanted[1][1], 0.05, 0.02 * np.abs(wanted[1][1]).max()
            )
    assert counts in ([3, 4], [2.5, 3.9], [2.6, 3.9], [0, 0])  # the CPU skips ignored rows


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_jsd_loss", "shifted"])
def test_a_sweep_across_the_classes_turns_its_tiles_on_a_device(name, cuda, monkeypatch):
    chosen = []

    def crosswise(call, provider, wanted, _):
        chosen.append(provider.built(replace(wanted, chunks="crosswise"), call.device))
        return chosen[-1]

    monkeypatch.setattr(choice, "_within_budget", crosswise)
    f = copy.copy(getattr(OWN, name, None) or getattr(losses, name))  # with no calls kept
    torch.manual_seed(0)
    make, options, unfused = CASES[name]
    inputs = make()
    floats = [x.requires_grad_() for x in inputs[:2]]
    value = unfused(*inputs).sum()
    wanted = value.item(), tuple(g.numpy() for g in torch.autograd.grad(value, floats))
    wrt = tuple(p.name for p in f.signature.tensors[:2])
    arrays = [x.detach().numpy() for x in inputs]
    found = cuda(f.value_and_grad, *arrays, wrt=wrt, reduction="sum", memory_budget=9000, **options)
    assert_close(found, wanted)
    assert any(step.is_turned for step in chosen[0].stages.steps)


def test_a_sweep_borrows_the_room_of_a_later_sweeps_result(emulated, products):
    hidden, weight, target = head(np.float16, 40, 256, 800)
    call = losses.linear_cross_entropy.value_and_grad
    emulated(call, hidden, weight, target, wrt=("hidden", "weight"), memory_budget=2**15)
    assert 2**15 < products[0] // 256 * 4 <= 2**15 + weight.nbytes  # the first chunk's logits


@pytest.mark.parametrize("case", ["usual", "crosswise", "transposed", "sliced"])
def test_the_budget_bounds_the_working_memory(case, monkeypatch):
    monkeypatch.setattr(recycle, "SMALLEST_BYTES", 2**60)  # tracemalloc then sees every array
    f = copy.copy(losses.linear_cross_entropy)
    hidden, weight, target = head(np.float16 if case == "crosswise" else np.float32, 640, 512, 260)
    if case == "transposed":
        hidden, weight = np.asfortranarray(hidden), np.asfortranarray(weight)
    if case == "sliced":
        f, weight = OWN.shifted, weight.T
        hidden, target = hidden.reshape(4, 160, -1)[:, :-1], target.reshape(4, 160)[:, :-1]
    for _ in range(2):
        tracemalloc.start()
        f.value_and_grad(hidden, weight, target, wrt=("hidden", "weight"), memory_budget=2**19)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - hidden.nbytes - weight.nbytes <= 2**19


@pytest.mark.parametrize("send", [np.asarray, torch.from_numpy])
def test_chunks_whose_rows_are_whole_pages(send):
    arrays = head(np.float64, rows=70, classes=1024)
    call = losses.linear_cross_entropy.value_and_grad
    found = call(*map(send, arrays), wrt=("hidden", "weight"), memory_budget=300_000)
    hidden, weight = (torch.tensor(x, requires_grad=True) for x in arrays[:2])
    wanted = F.cross_entropy(hidden @ weight.T, torch.tensor(arrays[2]))
    assert_close(found, (wanted.detach(), torch.autograd.grad(wanted, (hidden, weight))))


def test_a_budget_too_small_for_one_row():
    with pytest.raises(lossc.InputError, match="even one row at a time needs") as caught:
        losses.linear_cross_entropy(*head(), memory_budget=100)
    needed = int(str(caught.value).split()[-1].replace(",", ""))
    assert_close(
        losses.linear_cross_entropy(*head(), memory_budget=needed),
        losses.linear_cross_entropy(*head()),
    )


def test_bad_labels_no_rows_and_a_hessian_that_cannot_be_chunked(backend):
    hidden, weight, target = head(np.float64, 9)
    backend.agrees(
        losses.linear_cross_entropy, hidden[:0], weight, target[:0], wrt=("hidden", "weight")
    )
    with pytest.raises(lossc.InputError, match="'memory_budget' cannot be kept"):
        backend(OWN.crossed.grad_and_hessian, hidden, hidden, memory_budget=10**6)
    target[4] = 500
    with pytest.raises(lossc.InputError, match=r"target\[4\] is 500"):
        backend(losses.linear_cross_entropy, hidden, weight, target)


def test_log_prob_and_entropy_through_autograd_and_the_drop_in():
    torch.manual_seed(0)
    hidden, weight, target = (
        normal(9, 6).requires_grad_(),
        normal(40, 6).requires_grad_(),
        tokens(9),
    )
    log_prob, outputs = losses.linear_log_prob(hidden, weight, target, outputs=("entropy",))
    entropy = torch.distributions.Categorical(logits=hidden @ weight.T).entropy()
    pairs = [
        (log_prob.exp() @ outputs["entropy"], picked(hidden, weight, target).exp() @ entropy),
        [
            m.linear_cross_entropy(hidden, weight, target, linear_bias=weight[:, 0], ignore_index=0)
            for m in (lossc.torch.functional, F)
        ],
    ]
    for values in pairs:
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(v, (hidden, weight)) for v in values))
