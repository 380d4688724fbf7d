"""Times value plus gradient for lossc and its peers: python -m benchmarks.run [WORKLOAD ...]

A full run rewrites the table in docs/performance.md and the chart beside it.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable

import jax
import numpy as np
import torch

import lossc
from benchmarks import report
from benchmarks.workloads import WORKLOADS, Workload
from lossc.tools import timing

Run = Callable[[], tuple]


def through_autograd(function: Callable, inputs: list[torch.Tensor], count: int) -> Run:
    leaves = [x.detach().requires_grad_() for x in inputs[:count]]

    def run() -> tuple:
        value = function(*leaves, *inputs[count:])
        return value.detach(), *torch.autograd.grad(value, leaves)

    return run


def through_jax(function: Callable, inputs: list[torch.Tensor], count: int) -> Run:
    arrays = [
        jax.dlpack.from_dlpack(x.clone() if x.is_floating_point() else x.int()) for x in inputs
    ]
    compiled = jax.jit(jax.value_and_grad(function, tuple(range(count))))

    def run() -> tuple:
        value, gradients = jax.block_until_ready(compiled(*arrays))
        return value, *gradients

    return run


def contenders(workload: Workload, inputs: list[torch.Tensor]) -> dict[str, Run]:
    loss, options, count = (
        getattr(lossc.losses, workload.loss),
        workload.options,
        workload.gradients,
    )
    is_cuda = inputs[0].is_cuda
    arrays = inputs if is_cuda else [x.numpy() for x in inputs]
    wrt = {"wrt": tuple(p.name for p in loss.signature.tensors[:count])}

    def direct(**more: int) -> Run:
        def run() -> tuple:
            value, gradients = loss.value_and_grad(*arrays, **wrt, **options, **more)
            return value, *gradients

        return run

    torch.compiler.reset()
    runs = {
        "eager": through_autograd(workload.in_torch, inputs, count),
        "lossc": direct(),
        "lossc, autograd": through_autograd(lambda *x: loss(*x, **options), inputs, count),
        "compiled": through_autograd(
            torch.compile(workload.in_torch, dynamic=False), inputs, count
        ),
    }
    if not is_cuda or jax.default_backend() == "gpu":
        runs["JAX"] = through_jax(workload.in_jax, inputs, count)
    if is_cuda and workload.small_budget:
        runs["lossc, small budget"] = direct(memory_budget=workload.small_budget)
    for name, peer in workload.more_peers.items():
        if (is_cuda or not peer.needs_gpu) and importlib.util.find_spec(peer.package):
            # Liger overwrites its input with the gradient, so it gets inputs of its own.
            runs[name] = through_autograd(peer.build(), [x.clone() for x in inputs], count)
        elif is_cuda:
            print(f"  {name} is left out: {peer.package} is not installed", file=sys.stderr)
    return runs


def check(runs: dict[str, Run], tolerance: float) -> None:
    """Every contender must compute what PyTorch eager does."""

    def tensors(run: Run) -> list[torch.Tensor]:
        results = (np.asarray(x) if isinstance(x, np.generic) else x for x in run())
        return [torch.from_dlpack(x) for x in results]

    wanted = tensors(runs["eager"])
    for name, run in runs.items():
        for found, reference in zip(tensors(run), wanted, strict=True):
            error = float((found - reference).abs().max() / reference.abs().max())
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from PyTorch eager by {error:.1e}")


def waited_for(run: Run) -> Run:
    return lambda: (run(), torch.cuda.synchronize())


def gpu_peak_bytes(run: Run) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


def gpu_bandwidth() -> float:
    source = torch.ones(2**32, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / timing.seconds({"copy": waited_for(source.clone)})["copy"]


def measure(name: str, device: str, bandwidth: float, budget: float) -> report.Row:
    workload, is_cuda = WORKLOADS[name], device == "cuda"
    case = workload.gpu if is_cuda else workload.cpu
    torch.manual_seed(0)
    with torch.device(device):
        inputs = [
            x.to(case.dtype) if x.is_floating_point() else x for x in workload.make(case.shape)
        ]
    runs = contenders(workload, inputs)
    check(runs, 2e-4 if case.dtype == torch.float32 else 5e-2)
    results = sum(x.nbytes for x in inputs[: workload.gradients])
    peak = gpu_peak_bytes if is_cuda else timing.cpu_peak_bytes
    peaks = {who: peak(run) for who, run in runs.items() if not (is_cuda and who == "JAX")}
    if workload.floor:
        runs["floor"] = workload.floor(*inputs)
    times = timing.seconds({k: waited_for(r) for k, r in runs.items()} if is_cuda else runs, budget)
    floor = times.pop("floor", (sum(x.nbytes for x in inputs) + results) / bandwidth)
    return report.Row(name, case.shape, case.goal, floor, times, peaks, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=2, help="timing for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    is_cuda, names = arguments.device == "cuda", arguments.workloads or list(WORKLOADS)
    bandwidth = gpu_bandwidth() if is_cuda else timing.cpu_bandwidth()
    rows = []
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        rows.append(measure(name, arguments.device, bandwidth, arguments.seconds))
    text = report.tables(rows, bandwidth, is_cuda)
    print(text)
    if not arguments.workloads:
        report.publish(arguments.device, text)
        report.chart(rows, arguments.device)


if __name__ == "__main__":
    main()
