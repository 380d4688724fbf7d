"""Shows what the compiler does with a spec."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from lossc import compiler
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.printer import show, show_change, show_program
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.stages import Stage
from lossc.runtime.variant import Variant
from lossc.schedule import loops as ir

IR_STAGES = ("checked", "stabilised", "differentiated", "expanded")
STAGES = ("rewrites", "gradient", "kernels", *IR_STAGES, "loops", "c", "cuda")


@dataclass(frozen=True)
class KernelSummary:
    """A kernel is one pass over the arrays that it reads and writes."""

    over: list[str]
    reads: list[str]
    writes: list[str]
    row_passes: int  # over a row that is in the cache
    costly: Counter[str]  # functions for each element of its innermost loops
    is_conditional: bool


def summarise(kernel: ir.Kernel) -> KernelSummary:
    everything = list(ir.walk(kernel.body))
    # Rows that are left out take the other side of a branch.
    skipped = {s for b in everything if isinstance(b, ir.Branch) for s in ir.walk(b.otherwise)}
    passes = [loop for loop in kernel.inner_loops if loop not in skipped]
    innermost = [s for loop in passes for s in loop.body] if passes else everything

    def moved(kind: type[ir.Read | ir.Write]) -> list[str]:
        buffers = [
            s.access.buffer
            for s in everything
            if isinstance(s, ir.Read | ir.Write) and isinstance(s, kind)
        ]
        return list(dict.fromkeys(b.name for b in buffers if b.role not in ("row", "bins")))

    return KernelSummary(
        [show(counter.size) for counter in kernel.outer],
        moved(ir.Read),
        moved(ir.Write),
        len(passes),
        Counter(s.op for s in innermost if isinstance(s, ir.Let) and PRIMITIVES[s.op].is_costly),
        any(isinstance(statement, ir.Branch) for statement in kernel.body),
    )


def _describe(kernel: ir.Kernel) -> str:
    if kernel.clears:
        return f"{kernel.name}, once: fills {kernel.clears.name} with zeros"
    summary = summarise(kernel)
    over = f"over {', '.join(summary.over)}" if summary.over else "once"
    lines = [
        f"{kernel.name}, {over}{', only if its scale was guessed wrong' * summary.is_conditional}: "
        f"one pass over memory; reads {', '.join(summary.reads) or 'nothing'}; "
        f"writes {', '.join(summary.writes)}"
    ]
    if summary.row_passes:
        lines.append(f"    {summary.row_passes} pass(es) over each row, from the cache")
    if summary.costly:
        lines.append(
            f"    for each element: {', '.join(f'{n} {op}' for op, n in summary.costly.items())}"
        )
    return "\n".join(lines)


def _describe_stage(step: Stage) -> str:
    if step.size is None:
        return "whole arrays:"
    products = [
        f"{tile.name} = {tile.own} @ {tile.other}.T"
        if tile.kernel is None
        else f"{tile.name} from {tile.own} and {tile.other} by pairing {tile.kernel}"
        for tile in step.tiles
    ]
    products += [f"{pull.name} from {pull.gradient} and {pull.operand}" for pull in step.pulls]
    way = (
        "in chunks (those of the stage before, if whole samples fit)"
        if step.can_follow
        else "in chunks"
    )
    return f"{way}, with {len(products)} matrix product(s) ({'; '.join(products)}):"


def _loops(body: list[ir.Statement], depth: int) -> list[str]:
    def place(access: ir.Access) -> str:
        parts = (" + ".join(x.name for x in (p.counter, p.offset) if x) for p in access.places)
        return f"{access.buffer.name}[{', '.join(parts)}]"

    lines = []
    for s in body:
        inner: list[str] = []
        match s:
            case ir.Let() | ir.ScanStep():
                op = "running_" * isinstance(s, ir.ScanStep) + s.op
                text = f"{s.var.name} = {op}({', '.join(arg.name for arg in s.args)})"
            case ir.Given():
                text = f"{s.var.name} = {s.source.name if isinstance(s.source, ir.Counter) else show(s.source)}"
            case ir.Read():
                text = f"{s.var.name} = {place(s.access)}"
            case ir.Write():
                op = s.access.buffer.op
                text = f"{place(s.access)} {op * (op not in ('set', 'keys'))}= {s.value.name}"
            case ir.Fold():
                text = f"{s.var.name} {s.op}= {s.value.name}"
            case ir.Clear():
                text = f"empty {s.buffer.name}"
            case ir.Selection():
                found = f"{s.var.name}, {s.position.name}"
                text = f"{found} = largest({s.keys.name}, number {s.k.name}) and its place"
            case ir.Loop():
                span = f", from {s.span[0].name} until {s.span[1].name}" if s.span else ""
                way = span + ", in lanes" * s.counter.is_lanes
                text = f"for {s.counter.name} in {show(s.counter.size)}{way}:"
                inner = _loops(s.body, depth + 1)
            case ir.Branch():
                text, inner = f"if {s.condition.name}:", _loops(s.body, depth + 1)
                inner += (
                    ["    " * depth + "else:", *_loops(s.otherwise, depth + 1)]
                    if s.otherwise
                    else []
                )
            case ir.Retry():
                text = (
                    f"again with zero winning, if NaN: {', '.join(var.name for var in s.suspects)}"
                )
        lines += ["    " * depth + text, *inner]
    return lines


def explain(spec: Spec, signature: Signature, variant: Variant, stage: str) -> str:
    if stage in ("c", "cuda"):
        return "\n".join(source for source, _ in compiler.generate(spec, signature, variant)[0])
    if stage in ("kernels", "loops"):
        schedules, stages = compiler.lower(spec, signature, variant)
        lines = []
        for number, schedule in enumerate(schedules):
            if stages and number < len(stages.steps):
                lines.append(_describe_stage(stages.steps[number]))
            elif stages:
                lines.append(f"pairing {number - len(stages.steps)}, in place of a matrix product:")
            for kernel in schedule.kernels:
                lines += (
                    [_describe(kernel)]
                    if stage == "kernels"
                    else [f"{kernel.name}:", *_loops(kernel.body, 1)]
                )
        return "\n".join(lines)
    assembly = compiler.assemble(spec, signature, variant)
    if stage == "rewrites":
        rewrites = (f"{r.rule}:\n{show_change(r.before, r.after)}" for r in assembly.rewrites)
        return "\n".join(rewrites) or "none are needed"
    return show_program(assembly.stages["differentiated" if stage == "gradient" else stage])
