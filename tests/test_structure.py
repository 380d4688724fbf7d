"""Pins fusion without timing, and the generated text. `pytest --accept` rewrites the snapshots."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lossc
from lossc import compiler, losses
from lossc.runtime.arrays import dense_view
from lossc.runtime.binding import Binding
from lossc.runtime.variant import Layout, Pullback, Request
from lossc.schedule import loops as ir
from lossc.schedule.phases import phases
from lossc.schedule.reuse import deferred_writes, shared_rows
from lossc.tools import explain, variants
from lossc.tools.variants import Wish

ROOT = Path(__file__).parents[1]
OUTSIDE = lossc.load(ROOT / "benchmarks" / "outside.loss")


def lowered(name, wish=Wish(), **changes):  # noqa: B008
    f = getattr(OUTSIDE, name, None) or getattr(losses, name)
    variant = variants.variant(f.signature, wish)
    (schedule,), _ = compiler.lower(
        f.provider.spec, f.signature, type(variant)(**vars(variant) | changes)
    )
    return f.signature.tensors[0].name, schedule


@pytest.mark.parametrize("logit", ["x[n, c] + w[c]", "x[n, c] * exp(w[y[n]])"])
def test_a_parameters_gradient_shares_the_one_pass(logit):
    f = lossc.compile(f"""
        loss f(x: float[N, C], w: float[C], y: int[N]):
            z[n, c] = {logit}
            return logsumexp(z[n, c] for c) - z[n, y[n]]
    """).f
    variant = variants.variant(f.signature, Wish(wrt=("x", "w")))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum("x" in explain.summarise(kernel).reads for kernel in schedule.kernels) == 1


def test_only_the_labels_angle_is_taken():
    f = lossc.compile("""
        loss f(x: float[N, C], y: int[N]):
            z[n, c] = 30 * cos(acos(x[n, c]) + 0.5 * (c == y[n]))
            return logsumexp(z[n, c] for c) - z[n, y[n]]
    """).f
    (schedule,), _ = compiler.lower(
        f.provider.spec, f.signature, variants.variant(f.signature, Wish())
    )
    assert sum(explain.summarise(kernel).costly.total() for kernel in schedule.kernels) == 1


def deepest_nest(body):
    inner = [s for s in ir.walk(body, into_loops=False) if isinstance(s, ir.Loop)]
    return max((1 + deepest_nest(loop.body) for loop in inner), default=0)


@pytest.mark.parametrize(
    ("name", "kernels", "passes", "costly"),
    [
        ("cross_entropy", 3, 1, 1),
        ("soft_cross_entropy", 2, 1, 1),
        ("binary_cross_entropy_with_logits", 3, 1, 2),
        ("sigmoid_focal_loss", 2, 1, 2),
        ("kl_div", 2, 1, 1),
        ("mse_loss", 2, 1, 0),
        ("jsd_loss", 2, 1, 4),
        ("dice_loss", 4, 2, 2),
        ("listmle_loss", 2, 1, 3),
        ("giou_loss", 2, 1, 0),
        ("poly_loss", 3, 1, 1),
        ("textbook_logistic", 2, 1, 2),
        ("reverse_kl", 2, 1, 2),
        ("spherical_score", 3, 1, 1),
        ("dual_focal", 3, 1, 1),
    ],
)
def test_kernels_passes_and_transcendentals(name, kernels, passes, costly):
    lead, schedule = lowered(name)
    summaries = [explain.summarise(kernel) for kernel in schedule.kernels]
    heavy = [summary for summary in summaries if lead in summary.reads]
    assert (len(summaries), len(heavy), sum(s.costly.total() for s in heavy)) == (
        kernels,
        passes,
        costly,
    )
    tables = [table for kernel in schedule.kernels for table in kernel.written("table")]
    assert all(len(table.dims) < len(schedule.results[1].dims) for table in tables)


@pytest.mark.parametrize(
    "body",
    [
        "sum((1 - p[n, y[n]]) ** (i + 1) / (i + 1) for i in range(4))",
        "-log(p[n, y[n]]) * sum(p[n, k] > p[n, y[n]] for k)",
    ],
)
def test_a_series_or_a_rank_of_chances_takes_one_exponential(body):
    f = lossc.compile(f"""
        loss f(x: float[N, C], y: int[N]):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            return {body}
    """).f
    (schedule,), _ = compiler.lower(
        f.provider.spec, f.signature, variants.variant(f.signature, Wish())
    )
    assert sum(explain.summarise(kernel).costly.total() for kernel in schedule.kernels) == 1


@pytest.mark.parametrize(
    ("body", "costly"), [("(x[n] ** 2 + 1) ** 0.45", 1), ("x[n] ** 2.5", 0), ("log(cosh(x[n]))", 2)]
)
def test_a_slope_takes_no_costly_function_of_its_own(body, costly):
    f = lossc.compile(f"loss f(x: float[N]):\n return {body}").f
    variant = variants.variant(f.signature, Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum(explain.summarise(kernel).costly.total() for kernel in schedule.kernels) == costly


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("name", ["arcface", "adjusted_logits"])
def test_a_margin_or_a_prior_costs_nothing_for_each_element(name, target):
    def costly(name):
        lead, schedule = lowered(name, Wish(target))
        return [s.costly for s in map(explain.summarise, schedule.kernels) if lead in s.reads]

    assert costly(name) == costly("cross_entropy")


@pytest.mark.parametrize(
    ("body", "passes", "costly"),
    [
        ("logsumexp(sum(x[k, n, c] ** 2 for c) for k)", 2, 1),
        ("logsumexp(x[k, n, c] - mean(x[k, m, c] for m) for c)", 3, 2),
        ("sum(c * exp(x[k, n, c]) for c) / sum(exp(x[k, n, c]) for c)", 1, 1),
        ("log(1.5 + sum(sigmoid(x[k, n, c]) for c))", 1, 1),
    ],
)
def test_no_row_is_computed_again_for_a_fold_around_it(body, passes, costly):
    f = lossc.compile(f"loss f(x: float[K, N, C]):\n return {body}").f
    variant = variants.variant(f.signature, Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    heavy = [s for s in map(explain.summarise, schedule.kernels) if "x" in s.reads]
    assert (len(heavy), sum(s.costly.total() for s in heavy)) == (passes, costly)


def test_the_halves_of_a_batch_share_their_scores():
    f = lossc.compile("""
        loss f(x: float[B, T, V], y: int[B, T]):
            score[b] = sum(x[b, t, y[b, t]] - logsumexp(x[b, t, v] for v) for t)
            pair[b in range(B // 2)] = softplus(score[b + B // 2] - score[b])
            return pair[b]
    """).f
    (schedule,), _ = compiler.lower(
        f.provider.spec, f.signature, variants.variant(f.signature, Wish())
    )
    heavy = [s for s in map(explain.summarise, schedule.kernels) if "x" in s.reads]
    assert [s.costly.total() for s in heavy] == [1, 1]
    x = np.float32([[[0, 0]], [[0, 9]], [[9, 0]], [[0, 0]], [[np.nan, 0]]])
    value, gradient = f.value_and_grad(x, np.zeros((5, 1), int), reduction="none")
    sure = np.log1p(np.exp(-9))
    np.testing.assert_allclose(
        value, np.logaddexp(0, [np.log(2) - sure, 9 + sure - np.log(2)]), 1e-6
    )
    assert gradient[:4].all()
    assert not gradient[4].any()


def test_a_score_beyond_the_rows_is_not_taken_for_zero():
    f = lossc.compile("""
        op f(x: float[B, T]):
            score[b in B] = sum(exp(x[b + 1, t] if b + 1 < B else 0) for t in T)
            step[b in range(B - 1)] = score[b + 1] - score[b]
            return step[b]
    """).f
    np.testing.assert_array_equal(f(np.zeros((3, 2))), [0, 0])


NEXT_TOKEN = """
loss f(x: float[B, T, V], y: int[B, T], m: bool[B, T], w: float[B]):
    p[b, t, v] = x[b, t, v] - logsumexp(x[b, t, u] for u)
    shifted[b, t in range(T - 1)] = p[b, t, y[b, t + 1]]
    return {}
"""


@pytest.mark.parametrize(("target", "exponentials"), [("c", 1), ("cuda", 2)])
@pytest.mark.parametrize(
    "result",
    [
        "-shifted[b, t]",
        "-p[b, t - 1, y[b, t]] where t > 0 and m[b, t]",
        "-mean(shifted[b, t] for t)",
        "-w[b] * mean(p[b, t, y[b, t]] for t if m[b, t])",
        "logsumexp(x[b, t, v + 1] for v in range(V - 1)) - x[b, t, y[b, t]]",
    ],
)
def test_shifts_and_means_of_sequences_take_one_pass(result, target, exponentials):
    f = lossc.compile(NEXT_TOKEN.format(result)).f
    variant = variants.variant(f.signature, Wish(target))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    heavy = [s for s in map(explain.summarise, schedule.kernels) if "x" in s.reads]
    assert (len(heavy), sum(s.costly.total() for s in heavy)) == (1, exponentials)


def test_what_all_rows_share_is_divided_once():
    _, schedule = lowered("dice_loss", layout=Layout(("logits", 2), (2,)))
    (kernel,) = (k for k in schedule.kernels if schedule.results[1] in k.written("argument"))
    inside = [s for loop in kernel.inner_loops for s in loop.body if isinstance(s, ir.Let)]
    assert inside
    assert not {"div", "ratio"} & {let.op for let in inside}


def test_a_running_logsumexp_and_its_gradient_take_three_scans():
    _, schedule = lowered("listmle_loss")
    assert sum(isinstance(s, ir.ScanStep) for k in schedule.kernels for s in ir.walk(k.body)) == 3


@pytest.mark.parametrize("name", ["jsd_loss", "textbook_jsd"])
def test_the_entropy_of_a_mixture_needs_no_sigmoid(name):
    _, schedule = lowered(name)
    (pass_,) = (
        ops
        for loop in schedule.kernels[0].inner_loops
        if "log1p_unit" in (ops := [s.op for s in loop.body if isinstance(s, ir.Let)])
    )
    assert pass_.count("exp_nonpositive") == 1
    assert not {"inverse_unit", "div", "ratio"} & set(pass_)


def test_a_long_chain_runs_in_phases_and_a_wide_row_shares_its_buffers():
    kernel = lowered("jsd_loss")[1].kernels[0]
    assert [len(phases(loop)) for loop in kernel.inner_loops] == [1, 1, 2, 1]
    assert len(set(shared_rows(kernel).values())) == 2
    ((row, payer),) = deferred_writes(kernel, "float32").values()
    assert row in kernel.written("row")
    assert payer is kernel.inner_loops[1]


def test_a_result_that_finds_no_free_buffer_waits_in_its_own():
    kernel = lowered("cosine_embedding_loss")[1].kernels[-2]
    ((row, payer),) = deferred_writes(kernel, "float32").values()
    assert row not in kernel.written("row")
    assert payer is kernel.inner_loops[-1]


@pytest.mark.parametrize(
    ("z", "costly", "divisions"),
    [
        ("30 * tanh(x[n, c] / 30)", 2, 1),
        ("x[n, c] / sqrt(sum(x[n, k] ** 2 for k))", 1, 3),
    ],
)
def test_a_gradient_adds_no_slow_step_for_each_element(z, costly, divisions):
    body = f"z[n, c] = {z}\n return logsumexp(z[n, c] for c)"
    f = lossc.compile(f"loss f(x: float[N, C]):\n {body}").f
    variant = variants.variant(f.signature, Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    kernel = schedule.kernels[0]
    ops = [s.op for loop in kernel.inner_loops for s in loop.body if isinstance(s, ir.Let)]
    assert explain.summarise(kernel).costly.total() == costly
    assert ops.count("div") + ops.count("ratio") == divisions


def test_few_values_wait_while_an_exponential_runs():
    _, schedule = lowered("jsd_loss")
    _, exponentials, mixture, _ = schedule.kernels[0].inner_loops
    steps = [getattr(s, "op", type(s).__name__) for s in phases(exponentials)[-1].body]
    assert steps[:5] == ["Read", "sub", "exp_nonpositive", "Write", "eq"]
    assert len(phases(mixture)[-1].takes) == 2


def test_a_full_size_target_is_read_once():
    _, schedule = lowered("binary_cross_entropy_with_logits")
    assert sum("target" in explain.summarise(kernel).reads for kernel in schedule.kernels) == 1


def test_a_mask_is_counted_first_so_that_no_gradient_is_corrected():
    f = lossc.compile("loss f(x: float[N], m: bool[N]):\n return x[n] ** 2 where m[n]").f
    variant = variants.variant(f.signature, Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum(schedule.results[1] in k.written("argument") for k in schedule.kernels) == 1


@pytest.mark.parametrize(("target", "costly"), [("c", 1), ("cuda", 2)])
def test_a_head_in_a_small_budget_takes_each_logsumexp_once(target, costly):
    f = losses.linear_cross_entropy
    variant = variants.variant(f.signature, Wish(target, "bfloat16", ("hidden", "weight")))
    schedules, stages = compiler.lower(
        f.provider.spec, f.signature, replace(variant, chunks="crosswise")
    )
    (tile,), first = next(
        (s.tiles, k) for s, k in zip(stages.steps, schedules, strict=True) if s.tiles
    )
    (summary,) = (s for s in map(explain.summarise, first.kernels) if tile.name in s.reads)
    assert summary.costly.total() == costly


def test_a_gpus_chunks_repeat_no_count_and_no_columns_division():
    def sweeps(f, wrt, **changes):
        variant = variants.variant(f.signature, Wish("cuda", "bfloat16", wrt))
        schedules, stages = compiler.lower(
            f.provider.spec, f.signature, replace(variant, **changes)
        )
        return [each.kernels for each, s in zip(schedules, stages.steps, strict=True) if s.tiles]

    *_, of_classes = sweeps(losses.linear_cross_entropy, ("hidden", "weight"), chunks="crosswise")
    assert len(of_classes) == 1
    *_, of_rows = sweeps(losses.clip_loss, ("image", "text"))
    steps = (s for kernel in of_rows for loop in kernel.inner_loops for s in loop.body)
    assert {"div", "ratio"}.isdisjoint(s.op for s in steps if isinstance(s, ir.Let))


def test_ignored_rows_are_skipped_and_a_value_does_no_gradient_work():
    _, schedule = lowered("cross_entropy")
    (branch,) = (s for k in schedule.kernels for s in ir.walk(k.body) if isinstance(s, ir.Branch))
    assert not any(isinstance(s, ir.Read) for s in ir.walk(branch.otherwise))
    _, schedule = lowered("cross_entropy", Wish(wrt=()))
    assert max(explain.summarise(kernel).row_passes for kernel in schedule.kernels) == 2
    assert not any(kernel.written("row") for kernel in schedule.kernels)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_scans_histograms_and_hessians_have_linear_cost(target):
    hessian = Request(
        "sum", ("$grad1:logits", "$hessian:logits"), (Pullback(("$value",), ("logits",)),)
    )
    for name, changes, depth in [
        ("cox", {}, 1),
        ("auc", {}, 2),
        ("cumsum", {}, 2),
        ("cross_entropy", {"request": hessian}, 2),
    ]:
        _, schedule = lowered(name, Wish(target, wrt=() if name == "auc" else None), **changes)
        assert max(deepest_nest(kernel.body) for kernel in schedule.kernels) <= depth
    _, schedule = lowered("cox", Wish(target), layout=Layout(("risk", 0), (0,)))
    scanning = [
        k for k in schedule.kernels if any(isinstance(s, ir.ScanStep) for s in ir.walk(k.body))
    ]
    assert scanning
    assert all(kernel.written("carry") for kernel in scanning)


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("cross_entropy", "gradient"),
        ("textbook_logistic", "rewrites"),
        ("cox", "expanded"),
        ("mse_loss", "c"),
        ("cross_entropy", "cuda"),
    ],
)
def test_snapshot(name, stage, request):
    f = getattr(OUTSIDE, name, None) or getattr(losses, name)
    variant = variants.variant(f.signature, Wish("cuda" if stage == "cuda" else "c"))
    text = explain.explain(f.provider.spec, f.signature, variant, stage).rpartition("} block;\n")[2]
    path = Path(__file__).parent / "snapshots" / f"{name}.{stage}.expected"
    if request.config.getoption("--accept"):
        path.write_text(text)
    assert text == path.read_text(), "run pytest --accept if the change is meant"


# What each part of the package may import, besides itself and the errors.
COMPILER_DATA = {
    "runtime.signature",
    "runtime.formula",
    "runtime.variant",
    "runtime.plan",
    "runtime.runs",
    "runtime.stages",
    "runtime.sources",
}
ALLOWED = {
    "grammar": set(),
    "ir": set(),
    "passes": {"grammar", "ir", *COMPILER_DATA},
    "schedule": {"ir", "passes.formulas", *COMPILER_DATA},
    "codegen": {"ir", "schedule", "passes.formulas", *COMPILER_DATA},
    "runtime": {"torch.compiling"},  # only while torch.compile is tracing
    "torch": {"runtime", "losses"},
    "jax": {"runtime"},
}


@pytest.mark.parametrize("room", ALLOWED)
def test_imports_run_one_way(room):
    allowed = tuple(f"lossc.{name}." for name in (room, "errors", *ALLOWED[room]))
    for path in (ROOT / "lossc" / room).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lossc"):
                assert all(f"{node.module}.{n.name}.".startswith(allowed) for n in node.names), path


def test_folds_within_a_short_row_take_one_pass_over_memory():
    f = lossc.compile("""
        loss f(x: float[N, P, D], y: float[N, Q, D]):
            e[n, p, q] = sum((x[n, p, d] - y[n, q, d]) ** 2 for d)
            return mean(min(e[n, p, q] for q) for p)
    """).f
    views = {name: dense_view("float32", (500, 8, 3), range(3), None) for name in "xy"}
    layout = Binding(f.signature, Request("mean"), views, {}).variant().layout
    variant = variants.variant(f.signature, Wish(), layout=layout)
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum("x" in explain.summarise(kernel).reads for kernel in schedule.kernels) == 1
    tables = [table for kernel in schedule.kernels for table in kernel.written("table")]
    assert not any(table.dims for table in tables)
