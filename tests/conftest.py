import collections
import math
import os
import shutil

import emulation
import pytest
from backends import Backend, RealDevice, has_gpu

from lossc.runtime import teams
from lossc.runtime.algebra import Algebra


def pytest_collection_modifyitems(config, items):
    """Nearly all of a test's time goes to compilers, and a second back end doubles it."""
    seen = collections.Counter()

    def is_its_turn(item):
        if config.getoption("--thorough") or not item.get_closest_marker("in_turns"):
            return True
        backend = item.callspec.params["backend"]
        seen[item.function, backend] += 1
        return backend != ("cpu", "emulated")[seen[item.function, backend] % 2]

    items[:] = filter(is_its_turn, items)


@pytest.fixture(scope="session")
def emulated_driver(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("the CUDA emulation needs a C++ compiler")
    return emulation.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def emulated(emulated_driver, monkeypatch):
    emulation.install(monkeypatch, emulated_driver[0])
    monkeypatch.setattr(teams, "_TINY_WORK", 0)  # small arrays then stand in for large ones
    return Backend(emulation.Array.of, emulation.Array)


@pytest.fixture
def gpu():
    if not has_gpu():
        pytest.skip("there is no CUDA device")
    return RealDevice()


@pytest.fixture
def cpu():
    return Backend(lambda array: array, ())


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    monkeypatch.setenv("LOSSC_CHECK", "1")
    return request.getfixturevalue(request.param)


@pytest.fixture
def fresh_environment(tmp_path):
    """For a child process with an empty cache."""
    return os.environ | {"LOSSC_CACHE_DIR": str(tmp_path / "cache")}


@pytest.fixture
def products(monkeypatch):
    """The multiply-adds of each matrix product that NumPy is asked for."""
    sizes, multiply, depth = [], Algebra.multiply, []

    def counting(self, a, b, *rest):
        sizes.extend([] if depth else [math.prod(a.shape) * b.shape[-1]])
        depth.append(1)
        try:
            return multiply(self, a, b, *rest)
        finally:
            depth.pop()

    monkeypatch.setattr(Algebra, "multiply", counting)
    return sizes
