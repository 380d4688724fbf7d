"""Runs a call with NumPy arguments on any back end, and compares it with the interpreter."""

import functools

import numpy as np

from lossc import compiler
from lossc.tools.reference import Reference


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def schedule_of(f):
    """Of the one call that it has had."""
    (call,) = f._calls.values()
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, call.built.variant)
    return schedule


class Backend:
    def __init__(self, send, array_type):
        self.send, self.array_type = send, array_type

    def fetch(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.fetch, result))
        if isinstance(result, dict):
            return {name: self.fetch(value) for name, value in result.items()}
        return self.to_host(result) if isinstance(result, self.array_type) else result

    def to_host(self, array):
        return array.get()

    def __call__(self, function, /, *args, **kwargs):
        def move(value):
            return self.send(value) if isinstance(value, np.ndarray) else value

        return self.fetch(function(*map(move, args), **{k: move(v) for k, v in kwargs.items()}))

    def agrees(self, loss, *args, method="value_and_grad", **kwargs):
        found = self(getattr(loss, method), *args, **kwargs)
        assert_close(found, getattr(Reference.of(loss), method)(*args, **kwargs))
        return found


class RealDevice(Backend):
    def __init__(self):
        import torch

        self.torch = torch
        super().__init__(self._send, torch.Tensor)

    def _send(self, array):
        if any(step < 0 for step in array.strides):  # PyTorch has no negative strides
            array = array.copy()
        is_brain = array.dtype.name == "bfloat16"
        host = self.torch.from_numpy(array.view(np.int16) if is_brain else array)
        reach = 1 + sum(
            (size - 1) * step for size, step in zip(host.shape, host.stride(), strict=True)
        )
        flat = host.as_strided([reach if host.numel() else 0], [1]).cuda()
        moved = flat.as_strided(host.shape, host.stride())
        return moved.view(self.torch.bfloat16) if is_brain else moved

    def to_host(self, array):
        if array.dtype == self.torch.bfloat16:
            return array.cpu().view(self.torch.int16).numpy().view("bfloat16")
        return array.cpu().numpy()


TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def assert_close(found, wanted):
    """Within the rounding of `found`'s own type, relative to the largest element."""
    if isinstance(wanted, dict):
        found, wanted = tuple(found.values()), tuple(wanted.values())
    if isinstance(wanted, tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
        return
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.shape == wanted.shape
    if found.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(found, wanted)
        return
    tolerance = TOLERANCES[found.dtype.name]
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(found.astype(np.float64), wanted, tolerance, tolerance * scale / 8)
