"""Writes the benchmarks' tables and chart into the manual."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import lossc
from lossc.runtime.toolchain import instruction_sets

DOCS = Path(__file__).parents[1] / "docs"
SMALL_BUDGET_GOAL = 1.45


@dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, ...]
    goal: float | None
    floor: float
    times: dict[str, float]
    peaks: dict[str, int | None]
    result_bytes: int

    def lead(self, of: str) -> float:
        return min(t for who, t in self.times.items() if "lossc" not in who) / self.times[of]

    def verdict(self, is_cuda: bool) -> str:
        direct, autograd = self.lead("lossc"), self.lead("lossc, autograd")
        if is_cuda and self.goal:
            is_ahead = min(direct, autograd) > 1 or self.name == "linear_ce"
            goals = {"lossc": self.goal, "lossc, small budget": SMALL_BUDGET_GOAL}
            return "; ".join(
                f"{ratio:.2f} x floor, of {goal:g}{'' if is_ahead else ', behind a peer'}: "
                + ("met" if ratio <= goal and is_ahead else "**missed**")
                for who, goal in goals.items()
                if (ratio := self.times.get(who, 0) / self.floor)
            )
        goal = self.goal or 2
        beats_eager = self.times["lossc, autograd"] <= self.times["eager"]
        met = (direct >= goal, autograd >= goal * 2 / 3 and beats_eager)
        return f"{goal:g}x: {' / '.join('met' if is_met else '**missed**' for is_met in met)}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def machine(is_cuda: bool = False) -> str:
    if is_cuda:
        import torch

        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = model[0] if model else platform.machine()
    return f"{name}, {lossc.get_num_threads()} threads, {instruction_sets()[0].upper()}"


def tables(rows: list[Row], bandwidth: float, is_cuda: bool) -> str:
    who = sorted({name: 0 for row in rows for name in row.times}, key=lambda n: "lossc" not in n)
    times = table(
        ["Workload", "Shape", "Floor", *who, "Lead: direct / autograd", "Goal"],
        (
            [
                f"`{row.name}`",
                " x ".join(map(str, row.shape)),
                "-" if row.floor < 1e-5 else milliseconds(row.floor),
                *(milliseconds(row.times.get(name)) for name in who),
                f"{row.lead('lossc'):.2f} / {row.lead('lossc, autograd'):.2f}",
                row.verdict(is_cuda),
            ]
            for row in rows
        ),
    )

    def mebibytes(size: int | None) -> str:
        return "-" if size is None else f"{size / 2**20:.0f}"

    memory = table(
        ["Workload", "Gradients", *who],
        (
            [f"`{r.name}`", mebibytes(r.result_bytes), *(mebibytes(r.peaks.get(n)) for n in who)]
            for r in rows
        ),
    )
    return (
        f"{machine(is_cuda)}; copies at {bandwidth / 1e9:.1f} GB/s; PyTorch {version('torch')}, "
        f"JAX {version('jax')}. Milliseconds:\n\n{times}\n\n"
        f"Peak memory beyond the inputs, in MiB:\n\n{memory}"
    )


def publish(section: str, text: str, page: str = "performance.md") -> None:
    """Replaces what stands between a section's two markers."""
    path, start, end = DOCS / page, f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, rest = path.read_text().partition(start)
    path.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")


def chart(rows: list[Row], device: str) -> None:
    from matplotlib.figure import Figure

    colours = {"lossc": "#1558b0", "lossc, autograd": "#7fb0ee", "eager": "#d9822b"}
    colours |= {"compiled": "#8a8a8a", "JAX": "#4a9e6b", "Liger": "#a060c0"}
    labels = {
        "eager": "PyTorch eager",
        "compiled": "torch.compile",
        "lossc, autograd": "lossc through autograd",
    }
    who = [name for name in colours if any(name in row.times for row in rows)]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(who)
    for number, name in enumerate(who):
        leads = [row.lead(name) if name in row.times else 0 for row in rows]
        places = [i + (number + 0.5) * width - 0.4 for i in range(len(rows))]
        bars = axes.bar(places, leads, width, color=colours[name], label=labels.get(name, name))
        if name == "lossc":
            axes.bar_label(bars, fmt="%.1fx", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(rows)), [row.name for row in rows])
    axes.set_ylabel("speed / fastest peer's")
    axes.set_title(f"Value and gradient: {machine(device == 'cuda')}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left", fontsize=9)
    figure.savefig(DOCS / f"speed-{device}.png", dpi=110)
