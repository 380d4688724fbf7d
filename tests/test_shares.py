"""Split calls against whole ones, with threads in the processes' place."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

import lossc
from lossc.runtime.algebra import FOLDS, Algebra
from lossc.runtime.variant import LOCAL_SIZE

TEXT = """
loss masks(query: float[B, Q, D], pixel: float[B, S, D], known: bool[B, S]):
    z[b, q, s] = sum(query[b, q, d] * pixel[b, s, d] for d)
    return logsumexp(z[b, q, s] for s if known[b, s])

loss clusters(x: float[N, D], centre: float[K, D]):
    return -logsumexp(-sum((x[n, d] - centre[k, d]) ** 2 for d) / 99 for k)

loss sampled(hidden: float[N, H], weight: float[V, H], negative: int[N, S]):
    z[n, v] = sum(hidden[n, h] * weight[v, h] for h)
    return sum(softplus(z[n, negative[n, s]]) for s)

loss ranked(score: float[N, K], grade: int[N, K]):
    return sum(logsumexp(score[n, j] for j if grade[n, j] <= grade[n, k]) - score[n, k] for k)
"""
random = np.random.default_rng(0)


@dataclass(eq=False)
class Group:
    size: int
    posted: dict = field(default_factory=dict)

    def __post_init__(self):
        self.barrier = threading.Barrier(self.size, timeout=120)

    def gather(self, rank, own):
        self.posted[rank] = own
        self.barrier.wait()
        every = [self.posted[each] for each in range(self.size)]
        self.barrier.wait()
        assert len({(type(each), np.shape(each)) for each in every}) == 1, "unlike collectives"
        return every


@dataclass(frozen=True)
class Share:
    dim: str
    rank: int
    group: Group

    def exchange(self, numbers, like):
        return self.group.gather(self.rank, [int(number) for number in numbers])

    def merge(self, array, op):
        every = self.group.gather(self.rank, np.array(array))
        return np.asarray(functools.reduce(getattr(np, FOLDS[op]), every))


def check_split(f, arrays, dim, cuts, **options):
    """Gives the calls that the shares chose by themselves."""
    names = [parameter.name for parameter in f.signature.tensors]
    wrt = tuple(name for name, x in zip(names, arrays, strict=True) if x.dtype.kind == "f")
    group = Group(len(cuts) + 1)

    def share(name, x, rank):
        dims = [each.text for each in f.signature.by_name[name].dims]
        return np.split(x, cuts, dims.index(dim))[rank] if dim in dims else x

    def run(rank):
        own = (share(name, x, rank) for name, x in zip(names, arrays, strict=True))
        try:
            return f.value_and_grad(*own, wrt=wrt, shard=Share(dim, rank, group), **options)
        except Exception:
            group.barrier.abort()
            raise

    with ThreadPoolExecutor(group.size) as pool:
        found = [pool.submit(run, rank) for rank in range(group.size)]
    found.sort(key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
    value, gradients = f.value_and_grad(*arrays, wrt=wrt, **options)
    for rank, (own_value, own_gradients) in enumerate([each.result() for each in found]):
        np.testing.assert_allclose(own_value, value, rtol=1e-9, atol=1e-12)
        for name, own, whole in zip(wrt, own_gradients, gradients, strict=True):
            np.testing.assert_allclose(own, share(name, whole, rank), rtol=1e-8, atol=1e-11)
    calls = (call for call in f._calls.values() if call.shard)
    return sorted(calls, key=lambda call: call.values[LOCAL_SIZE])


def masks():
    floats = (random.normal(size=(3, rows, 64)) for rows in (32, 700))
    return *floats, random.random((3, 700)) < 0.9


@pytest.mark.parametrize(("dim", "cuts"), [("B", [1]), ("S", [0, 5])])
def test_all_shares_take_the_products_of_the_largest(dim, cuts, monkeypatch):
    threads, multiply = set(), Algebra.multiply
    monkeypatch.setattr(
        Algebra, "multiply", lambda *a: threads.add(threading.get_ident()) or multiply(*a)
    )
    calls = check_split(lossc.compile(TEXT).masks, masks(), dim, cuts)
    assert not calls[0].built.variant.products
    assert len(threads - {threading.get_ident()}) == len(calls)


def test_nan_in_one_shares_padding_leaves_no_trace_in_any():
    query, pixel, known = masks()
    pixel[2][~known[2]] = np.nan
    f = lossc.compile(TEXT).masks
    assert np.isfinite(f.value_and_grad(query, pixel, known)[1]).all()
    check_split(f, (query, pixel, known), "B", [1])


def test_a_split_pairing_has_its_kernels():
    arrays = random.normal(size=(300, 128)), random.normal(size=(64, 128))
    assert check_split(lossc.compile(TEXT).clusters, arrays, "N", [7])[-1].built.stages.pair_forms


@pytest.mark.parametrize(("dim", "are_single"), [("N", True), ("V", False)])
def test_entries_are_single_where_their_operands_are_at_hand(dim, are_single, products):
    floats = (random.normal(size=(rows, 8)) for rows in (20, 400))
    check_split(
        lossc.compile(TEXT).sampled, (*floats, random.integers(400, size=(20, 3))), dim, [7]
    )
    assert bool(products) != are_single


def refusals(dim, call):
    """The message that each of two processes gets from call(rank, shard)."""
    group = Group(2)

    def run(rank):
        with pytest.raises(lossc.InputError) as caught:
            call(rank, Share(dim, rank, group))
        return str(caught.value)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_a_budget_that_is_too_small_for_one_share_is_refused_for_all():
    f, weights = lossc.losses.linear_cross_entropy, np.split(np.ones((5000, 8)), [10])
    small, large = refusals(
        "V",
        lambda n, shard: f(np.ones((4, 8)), weights[n], [0] * 4, shard=shard, memory_budget=9000),
    )
    assert "even one row" in large
    assert small == large


@pytest.mark.parametrize("count", [0, 4])
def test_only_its_owner_names_a_bad_label_within_a_split_fold(count):
    f = lossc.compile("loss f(x: float[N, V], y: int[N]):\n return sum(x[i, y[i]] for i) ** 2").f
    labels = np.ones(count, int), np.array([1, 1, 99, 1])
    healthy, owner = refusals(
        "N", lambda n, shard: f(np.zeros((len(labels[n]), 3)), labels[n], shard=shard)
    )
    assert "process 1 of the group found bad data" in healthy
    assert "y[2] is 99" in owner


def test_an_optional_input_on_one_process_alone_is_refused():
    f, x = lossc.losses.cross_entropy, np.zeros((2, 3))
    found = refusals("N", lambda n, shard: f(x, [0, 1], *[np.ones(3)] * n, shard=shard))
    assert all("only some processes of 'shard' pass 'weight'" in message for message in found)


def test_a_share_sorts_its_rows():
    arrays = random.normal(size=(4, 600)), random.integers(99, size=(4, 600))
    for call in check_split(lossc.compile(TEXT).ranked, arrays, "N", [1]):
        assert any(table.is_sorted for k in call.built.kernels for table in k.plan.temporaries)
