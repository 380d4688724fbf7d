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
        value, gradients = compiled(*arrays)
        return (
            (value, *gradients) if inputs[0].is_cuda else jax.block_until_ready((value, *gradients))
        )

    return run


def directly(workload: Workload, inputs: list[torch.Tensor], **more: int) -> Run:
    loss = getattr(lossc.losses, workload.loss)
    arrays = inputs if inputs[0].is_cuda else [x.numpy() for x in inputs]
    wrt = tuple(p.name for p in loss.signature.tensors[: workload.gradients])
    options = {"wrt": wrt, **workload.options, **more}

    def run() -> tuple:
        value, gradients = loss.value_and_grad(*arrays, **options)
        return value, *gradients

    return run


def contenders(workload: Workload, inputs: list[torch.Tensor]) -> dict[str, Run]:
    loss, options = getattr(lossc.losses, workload.loss), workload.options
    count, is_cuda = workload.gradients, inputs[0].is_cuda
    torch.compiler.reset()
    runs = {
        "eager": through_autograd(workload.in_torch, inputs, count),
        "lossc": directly(workload, inputs),
        "lossc, autograd": through_autograd(lambda *x: loss(*x, **options), inputs, count),
        "compiled": through_autograd(
            torch.compile(workload.in_torch, dynamic=False), inputs, count
        ),
    }
    if not is_cuda:
        runs["JAX"] = through_jax(workload.in_jax, inputs, count)
    if is_cuda and workload.small_budget:
        runs["lossc, small budget"] = directly(
            workload, inputs, memory_budget=workload.small_budget
        )
    for name, peer in workload.more_peers.items():
        if (is_cuda or not peer.needs_gpu) and importlib.util.find_spec(peer.package):
            # Liger overwrites its input with the gradient, so it gets inputs of its own.
            runs[name] = through_autograd(peer.build(), [x.clone() for x in inputs], count)
        elif is_cuda:
            print(f"  {name} is left out: {peer.package} is not installed", file=sys.stderr)
    return runs


def check(runs: dict[str, Run], reference: Run, dtype: torch.dtype) -> None:
    def tensors(run: Run) -> list[torch.Tensor]:
        results = jax.block_until_ready(run())
        return [
            torch.from_dlpack(np.asarray(x) if isinstance(x, np.generic) else x) for x in results
        ]

    wanted, tolerance = tensors(reference), 2e-4 if dtype == torch.float32 else 5e-2
    for name, run in runs.items():
        for found, expected in zip(tensors(run), wanted, strict=True):
            error = float((found - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from the reference by {error:.1e}")


def gpu_seconds(
    runs: dict[str, Run], inputs: list[torch.Tensor], budget: float
) -> dict[str, float]:
    """Large calls queue up, so that the host's time hides as in training. A tiny one is awaited."""
    queued = 16 if inputs[0].nbytes > 2**20 else 1
    return timing.gpu_seconds(runs, queued, budget)


def make_inputs(workload: Workload, device: str) -> list[torch.Tensor]:
    case = workload.gpu if device == "cuda" else workload.cpu
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device(device):
        return [x.to(case.dtype) if x.is_floating_point() else x for x in workload.make(case.shape)]


def measure(name: str, device: str, bandwidth: float, budget: float) -> report.Row:
    workload, is_cuda = WORKLOADS[name], device == "cuda"
    case, inputs = workload.gpu if is_cuda else workload.cpu, make_inputs(workload, device)
    runs = contenders(workload, inputs)
    check(runs, runs["eager"], case.dtype)
    results = sum(x.nbytes for x in inputs[: workload.gradients])
    peak = timing.gpu_peak_bytes if is_cuda else timing.cpu_peak_bytes
    peaks = {who: peak(run) for who, run in runs.items()}
    if workload.floor:
        runs["floor"] = workload.floor(*inputs)
    # A tiny call can afford short turns, which spread the machine's slow spells more evenly.
    rounds = 3 if inputs[0].nbytes > 2**20 else 30
    times = gpu_seconds(runs, inputs, budget) if is_cuda else timing.seconds(runs, budget, rounds)
    floor = times.pop("floor", (sum(x.nbytes for x in inputs) + results) / bandwidth)
    return report.Row(name, case.shape, case.goal, floor, times, peaks, results)


def measure_jax_on_the_gpu(name: str, budget: float) -> float:
    workload = WORKLOADS[name]
    inputs = make_inputs(workload, "cuda")
    run = through_jax(workload.in_jax, inputs, workload.gradients)
    check({"JAX": run}, directly(workload, inputs), workload.gpu.dtype)
    return gpu_seconds({"JAX": run}, inputs, budget)["JAX"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=2, help="timing for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    is_cuda, names = arguments.device == "cuda", arguments.workloads or list(WORKLOADS)
    bandwidth = timing.gpu_bandwidth() if is_cuda else timing.cpu_bandwidth()
    rows = []
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        rows.append(measure(name, arguments.device, bandwidth, arguments.seconds))
    # JAX never hands device memory back, so it goes last.
    for row in rows if is_cuda and jax.default_backend() == "gpu" else ():
        print(f"JAX: {row.name}", file=sys.stderr, flush=True)
        row.times["JAX"] = measure_jax_on_the_gpu(row.name, arguments.seconds)
    text = report.tables(rows, bandwidth, is_cuda)
    print(text)
    if not arguments.workloads:
        report.publish(arguments.device, text)
        report.chart(rows, arguments.device)


if __name__ == "__main__":
    main()
