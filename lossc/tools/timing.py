"""Measures time, the memory floor and peak memory. Shared by `lossc bench` and the benchmarks."""

from __future__ import annotations

import ctypes
import functools
import math
import re
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lossc.runtime.cpu import get_num_threads
from lossc.runtime.recycle import release_memory

Run = Callable[[], object]
_COPY_BYTES = 2**28
_QUEUED_SECONDS = 0.05


def seconds(runs: Mapping[str, Run], budget: float = 1.0, rounds: int = 3) -> dict[str, float]:
    """Each run's median time. They take turns, so that a slow spell of the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.05)  # lets the last one's worker threads stop spinning
            run()
            deadline, count = time.perf_counter() + budget / rounds, 0
            while count < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
                count += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def cpu_bandwidth() -> float:
    """Bytes read plus bytes written a second, by all threads copying into a fresh array."""
    source, threads = np.ones(_COPY_BYTES, np.uint8), get_num_threads()
    with ThreadPoolExecutor(threads) as pool:

        def copy() -> None:
            parts = (np.array_split(x, threads) for x in (np.empty_like(source), source))
            list(pool.map(np.copyto, *parts))

        return 2 * _COPY_BYTES / seconds({"copy": copy})["copy"]


def cpu_peak_bytes(run: Run) -> int | None:
    """How far one run raises the resident memory, results included. None where Linux cannot say."""

    def read(field: str) -> int:
        found = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(found[0])

    try:
        release_memory()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = read("VmRSS")
        run()
        return max(read("VmHWM") - before, 0)
    except (OSError, AttributeError, IndexError):
        return None


def gpu_seconds(
    runs: Mapping[str, Run], most_queued: int = 16, budget: float = 1.0
) -> dict[str, float]:
    """Like `seconds`, for calls on a CUDA device, of which several are awaited together."""
    import torch

    def several(run: Run, count: int) -> None:
        for _ in range(count - 1):
            run()
        last = run()
        # JAX has a stream of its own, and launches from another thread.
        first = last[0] if isinstance(last, tuple) else last
        getattr(first, "block_until_ready", torch.cuda.synchronize)()

    counts = {}
    for name, run in runs.items():
        several(run, 1)
        alone = timeit.timeit(functools.partial(several, run, 1), number=1)
        counts[name] = min(math.ceil(_QUEUED_SECONDS / alone), most_queued)
    batches = {name: functools.partial(several, runs[name], n) for name, n in counts.items()}
    return {name: each / counts[name] for name, each in seconds(batches, budget).items()}


def gpu_bandwidth() -> float:
    import torch

    source = torch.randn(_COPY_BYTES * 2, device="cuda")
    return 2 * source.nbytes / gpu_seconds({"copy": source.clone})["copy"]


def gpu_peak_bytes(run: Run) -> int:
    """How far one run raises the memory that PyTorch has handed out, results included."""
    import torch

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before
