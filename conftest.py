import functools
import gc
import os
import shutil
from pathlib import Path

import pytest

from lossc.runtime import toolchain

pytest_plugins = ["lossc.tools.pytest_plugin"]
# Workers run side by side, so an idle thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("LOSSC_CACHE_DIR", str(Path(__file__).parent / "build" / "test-cache"))
QUICK_FLAGS = ["-O0", "-pipe", "-fno-asynchronous-unwind-tables", "-Dalways_inline=unused"]
QUICK_FLAGS += ["-fuse-ld=gold"] if shutil.which("ld.gold") else []


def pytest_addoption(parser):
    parser.addoption("--accept", action="store_true", help="rewrite tests/snapshots")
    parser.addoption("--specs", type=int, default=8, help="how many random specs to try")
    parser.addoption("--thorough", action="store_true", help="spare no compiler's time")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of PyTorch and JAX


@functools.cache
def compile_once(source, command, compile_c=toolchain.compile_c):
    """Specs that differ often share a stage."""
    return compile_c(source, list(command))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On small arrays, most of a test's time would go to the C optimiser."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("optimised") or item.config.getoption("--thorough")):
            patch.setattr(toolchain, "C_FLAGS", [*toolchain.C_FLAGS, *QUICK_FLAGS])
            patch.setattr(toolchain, "compile_c", lambda text, words: compile_once(text, (*words,)))
        return (yield)
