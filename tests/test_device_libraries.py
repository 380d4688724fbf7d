"""What each array library needs on a GPU, with stand-ins for the device."""

import contextlib
import ctypes
from types import SimpleNamespace

import emulation
import jax
import numpy as np
import pytest
import torch

import lossc
from lossc import losses
from lossc.runtime import driver
from lossc.runtime.algebra import Algebra
from lossc.runtime.arrays import Library, View, library_of
from lossc.runtime.device_arrays import CuPy
from lossc.runtime.variant import value_and_gradients

HEAD = np.ones((8, 4), np.float32), np.ones((5, 4), np.float32), np.arange(8) % 5


@pytest.mark.parametrize(("capability", "is_native"), [((7, 5), False), ((8, 0), True)])
def test_pytorch_widens_bfloat16_products_only_where_it_can(capability, is_native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    half = SimpleNamespace(is_cuda=True, device=0, dtype=torch.bfloat16, element_size=lambda: 2)
    wide = torch.zeros(1)
    assert library_of(wide).algebra().is_native(half, half, wide, True) is is_native


def test_jax_multiplies_float32_in_full_unless_told_otherwise():
    def traced():
        return str(jax.make_jaxpr(lambda *head: losses.linear_cross_entropy(*head))(*HEAD))

    assert "HIGHEST" in traced()
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGHEST" not in traced()


def test_cupy_multiplies_on_its_arrays_device(emulated, monkeypatch):
    current, seen = [], []

    @contextlib.contextmanager
    def device(_):
        current.append("theirs")
        yield
        current.pop()

    class StandIn(emulation.Emulated, CuPy):
        address, algebra = Library.address, Library.algebra

    multiply = Algebra.multiply
    monkeypatch.setattr(Algebra, "multiply", lambda *a: seen.append([*current]) or multiply(*a))
    monkeypatch.setattr(emulation.Array, "device", property(device))
    f, request = losses.linear_log_prob, value_and_gradients("none", (), ())
    arrays = dict(zip(["hidden", "weight", "target"], map(emulation.Array.of, HEAD), strict=True))
    StandIn().evaluate(f, request, arrays, {"temperature": 1.0}, {})
    StandIn().evaluator(f, request, arrays, {"temperature": 1.0})(tuple(arrays.values()))
    assert seen == [["theirs"], ["theirs"]]


def test_a_new_context_with_an_old_handle_loads_its_kernels(emulated, emulated_driver, monkeypatch):
    def view(_, array):
        return View(array.dtype.name, array.shape, array.strides, driver.CURRENT_CONTEXT)

    calls, call = [], driver.Driver.call
    monkeypatch.setattr(emulation.Emulated, "view", view)
    monkeypatch.setattr(driver.Driver, "call", lambda *a: calls.append(a[1]) or call(*a))
    f = lossc.compile("op f(x: float[N]):\n    return sum(x[n] for n)").f
    with emulated_driver[0].context(0):
        for number in (1, 1, 2):
            ctypes.c_int.in_dll(emulated_driver[1], "context_id").value = number
            assert emulated(f, np.ones(3)) == 3
    assert calls.count("cuModuleLoadData") == 2
