"""The C kernel, the CUDA kernel, the interpreter and finite differences agree on random specs."""

import dataclasses
import itertools
import math
import os

import numpy as np
import pytest
from literal import Literal
from random_blocks import BlockGenerator
from random_chains import ChainGenerator
from random_exponentials import exponential_case
from random_indices import IndexGenerator
from random_products import batch_case, product_case
from random_specs import Generator
from random_textbook import TextbookGenerator
from random_windows import window_case

import lossc
from lossc.ir.primitives import PRIMITIVES
from lossc.passes import assemble
from lossc.runtime import binding, pairings, sized, teams
from lossc.runtime.budget import Budget
from lossc.runtime.variant import Layout
from lossc.tools.reference import Reference


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("--specs")
        slow = {
            test_random_spec_over_blocks: 2,
            test_random_spec_in_a_chain: 8,
            test_random_spec_of_index_arithmetic: 2,
            test_random_spec_over_a_product: 4,
            test_random_spec_over_a_pairing: 2,
            test_random_spelling_of_a_product: 2,
            test_random_spec_over_a_batch_of_products: 2,
        }
        metafunc.parametrize("seed", range(count // slow.get(metafunc.function, 1)))


def check(generator, backends, monkeypatch):
    text, arguments = generator.spec(), generator.arguments()
    # Every schedule must be right for all arrays, so small ones can stand in for large ones.
    layout = generator.layout(arguments)
    print(text, layout, {name: getattr(x, "shape", x) for name, x in arguments.items()})
    monkeypatch.setattr(binding, "choose_layout", lambda *_: layout)
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLC_TASK_WORK=16.0")
    f = lossc.compile(text).f
    reference = Reference.of(f)
    value = reference(**{k: v for k, v in arguments.items() if k not in ("wrt", "outputs")})
    arguments["cotangent"] = np.asarray(generator.random.normal(size=np.shape(value)))
    wanted = reference.value_and_grad(**arguments)
    for name, gradient in zip(arguments["wrt"], wanted[1], strict=True):
        estimate, error = reference.last.finite_differences(name, most=6)
        is_near = np.abs(gradient - estimate) <= error + 1e-6 * np.abs(gradient)
        assert (is_near | np.isnan(estimate)).all(), f"finite differences disagree for {name}"
    for backend, tiny_work in itertools.product(backends, [0, math.inf]):
        monkeypatch.setattr(teams, "_TINY_WORK", tiny_work)
        f._calls, f._forms = {}, {}
        found = backend(f.value_and_grad, **arguments)
        pairs = zip(*([r[0], *r[1], *r[2].values()] for r in (found, wanted)), strict=True)
        for ours, theirs in pairs:
            assert np.shape(ours) == np.shape(theirs)
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.optimised
def test_random_spec(seed, cpu, cuda, monkeypatch):
    check(Generator(seed), [cpu, cuda], monkeypatch)


def test_random_spec_over_blocks(seed, cpu, monkeypatch):
    check(BlockGenerator(seed), [cpu], monkeypatch)


def test_random_spec_in_a_chain(seed, cpu, monkeypatch):
    check(ChainGenerator(seed), [cpu], monkeypatch)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    monkeypatch.setattr(pairings, "_BLOCK", 30)


def test_random_spec_over_a_product(seed):
    text, arrays, budget = product_case(seed)
    print(text)
    f, wrt = lossc.compile(text).f, ("x", "y")
    try:
        value, gradients = f.value_and_grad(*arrays, wrt=wrt, memory_budget=budget)
    except lossc.InputError:  # it holds a table of the product's size
        value, gradients = f.value_and_grad(*arrays, wrt=wrt)
    wanted = Reference.of(f).value_and_grad(*arrays, wrt=wrt)
    for ours, theirs in zip((value, *gradients), (wanted[0], *wanted[1]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


def test_random_spec_over_a_pairing(seed, cpu, monkeypatch, any_size):
    text, arrays, _ = product_case(seed, is_pairing=True)
    print(text)
    monkeypatch.setattr(Budget, "rows", lambda *_: [20, 1000][seed % 2])
    cpu.agrees(lossc.compile(text).f, *arrays, wrt=("x", "y"))


def test_random_spelling_of_a_product(seed, cpu, monkeypatch, any_size):
    text, arrays, _ = product_case(seed, is_respelled=True)
    print(text)
    monkeypatch.setattr(Budget, "rows", lambda *_: [20, 1000][seed % 2])
    cpu.agrees(lossc.compile(text).f, *arrays, wrt=("x", "y"))


def test_random_spec_over_a_batch_of_products(seed, backend, monkeypatch, any_size):
    is_pairing = seed // 8 % 2
    text, arrays = batch_case(seed, is_pairing)
    print(text)
    f, wrt = lossc.compile(text).f, ("x", "y", "w")
    most = [1, 7, 40, 1000][seed % 4]
    monkeypatch.setattr(Budget, "rows", lambda *_: most)
    backend.agrees(f, *arrays, wrt=wrt)
    assert next(iter(f._calls.values())).built.stages


def test_random_spec_means_what_it_says(seed):
    check_literally(IndexGenerator(seed), seed)


def test_random_textbook_spelling_means_what_it_says(seed):
    for each in range(8 * seed, 8 * seed + 8):  # they are quick
        check_literally(TextbookGenerator(each), each)


def check_literally(generator, seed):
    wrt = ("x", "y", "u")
    text, arguments = generator.spec(), generator.arguments()
    print(text, arguments)
    f, reduction = Reference.of(lossc.compile(text).f), generator.pick(["sum", "mean"])
    try:
        value, gradients, hessians = Literal(text, arguments, wrt).run(reduction)
    except IndexError:
        with pytest.raises(lossc.InputError, match="out of range"):
            f(**arguments, reduction=reduction)
        return
    found, slopes = f.value_and_grad(**arguments, wrt=wrt, reduction=reduction)
    _, curve = f.grad_and_hessian(**arguments, wrt=wrt[seed % 3], reduction=reduction)
    pairs = zip([found, *slopes, curve], [value, *gradients, hessians[seed % 3]], strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(np.ravel(ours), theirs, rtol=1e-9, atol=1e-10)


def test_random_spec_of_index_arithmetic(seed, cpu, monkeypatch):
    generator = IndexGenerator(seed)
    text, arguments = generator.spec(), generator.arguments() | {"wrt": ("x", "y", "u")}
    layout = Layout(("x", generator.pick([0, 1])), generator.pick([(), (), (0,), (1,)]))
    print(text, layout, arguments)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: layout)
    f = lossc.compile(text).f
    try:
        wanted = Reference.of(f).value_and_grad(**arguments)
    except lossc.InputError:
        with pytest.raises(lossc.InputError, match="out of range"):
            f.value_and_grad(**arguments)
        return
    found = f.value_and_grad(**arguments)
    for ours, theirs in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.in_turns
def test_random_spec_over_windows(seed, backend, monkeypatch):
    text, arguments = window_case(seed)
    arguments["wrt"] = "x", "y", "g", "s"
    print(text, {name: getattr(x, "shape", x) for name, x in arguments.items()})
    with monkeypatch.context() as patch:
        patch.setattr(assemble, "with_shared_overlaps", lambda program: program)
        wanted = Reference.of(lossc.compile(text).f).value_and_grad(**arguments)
    lanes = [2, 2, 1][seed % 3]
    monkeypatch.setattr(binding, "choose_layout", lambda _, lead, *rest: Layout((lead, lanes)))
    found = backend(lossc.compile(text).f.value_and_grad, **arguments)
    for ours, theirs in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


def test_a_row_condition_that_would_turn_a_fold_into_a_table(cpu, monkeypatch):
    test_random_spec_of_index_arithmetic(414, cpu, monkeypatch)


def test_random_spec_keeps_its_meaning_when_stabilised(seed):
    for case in range(8 * seed, 8 * seed + 8):
        (text, arguments), wrt = exponential_case(case), ("x", "w", "u")
        value, gradients, _ = Literal(text, arguments, wrt).run("sum")
        f = Reference.of(lossc.compile(text).f)
        found, slopes = f.value_and_grad(**arguments, wrt=wrt, reduction="sum")
        assert np.isfinite(found) == np.isfinite(value), text
        for ours, theirs in zip([found, *slopes], [value, *gradients], strict=True):
            if np.isfinite(value):
                np.testing.assert_allclose(np.ravel(ours), theirs, 1e-8, 1e-9, err_msg=text)


@pytest.mark.gpu
def test_random_spec_on_a_device(seed, gpu, monkeypatch):
    check(Generator(seed), [gpu], monkeypatch)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "logaddexp"])
def test_a_wrong_derivative_rule_is_caught(name, monkeypatch):
    right = PRIMITIVES[name]

    def wrong(m, *args):
        partials = right.partials(m, *args)
        return (partials[0] * 1.01, partials[1]) if right.arity == 2 else partials * 1.01

    monkeypatch.setitem(PRIMITIVES, name, dataclasses.replace(right, partials=wrong))
    with pytest.raises(AssertionError, match="finite differences"):
        for seed in range(40):
            check(Generator(seed), [], monkeypatch)
