"""How time and memory grow, and losses from outside the library: python -m benchmarks.scaling"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import lossc
from benchmarks import report
from lossc import losses
from lossc.tools import timing

OWN = lossc.load(Path(__file__).with_name("outside.loss"))
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def flags(count: int) -> np.ndarray:
    return RANDOM.integers(2, size=count)


def labelled(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    return normal(rows, classes), RANDOM.integers(classes, size=rows)


def growth() -> str:
    cases = {
        "`cumsum`": (losses.cumsum.value_and_grad, lambda n: [normal(n)]),
        "`auc`": (losses.auc, lambda n: [RANDOM.random(n, np.float32), flags(n)]),
        "`cox`": (OWN.cox.value_and_grad, lambda n: [normal(n), flags(n) > 0]),
        "`cross_entropy`, C = 1000": (
            losses.cross_entropy.value_and_grad,
            lambda n: labelled(n // 1000, 1000),
        ),
        "`sigmoid_focal_loss`": (
            losses.sigmoid_focal_loss.value_and_grad,
            lambda n: [normal(n), flags(n).astype("f")],
        ),
    }
    rows = []
    for name, (call, make) in cases.items():
        runs = {str(power): functools.partial(call, *make(10**power)) for power in (6, 7, 8)}
        small, large, huge = timing.seconds(runs, rounds=5).values()
        results = runs["7"]()
        kept = sum(
            np.asarray(x).nbytes for x in (results if isinstance(results, tuple) else [results])
        )
        del results
        extra = max((timing.cpu_peak_bytes(runs["7"]) or 0) - kept, 0) / 2**20
        times = map(report.milliseconds, (small, large, huge))
        rows.append([name, *times, f"{large / small:.1f}, {huge / large:.1f}", f"{extra:.0f}"])
    header = [
        "Loss",
        "10^6, ms",
        "10^7, ms",
        "10^8, ms",
        "Ratios",
        "MiB beyond the results at 10^7",
    ]
    return report.table(header, rows)


def twins() -> str:
    rows, pairs, hard = (
        labelled(16384, 1000),
        (normal(2**24), normal(2**24)),
        flags(2**24).astype("f"),
    )
    wide = normal(512, 32768), normal(512, 32768)
    tokens = labelled(512, 32768)
    # Those that do not take their twin's inputs.
    own_inputs = {
        "next_token": (rows[0].reshape(16, 1024, -1), rows[1].reshape(16, -1)),
        "top_k_distillation": (tokens[0], RANDOM.integers(32768, size=(512, 64)), normal(512, 64)),
    }
    cases = [
        ("poly_loss", "cross_entropy", rows),
        ("margin_softmax", "cross_entropy", rows),
        ("arcface", "cross_entropy", rows),
        ("adjusted_logits", "cross_entropy", rows),
        ("spherical_score", "cross_entropy", rows),
        ("dual_focal", "cross_entropy", rows),
        ("next_token", "cross_entropy", rows),
        ("top_k_distillation", "cross_entropy", tokens),
        ("textbook_logistic", "binary_cross_entropy_with_logits", (pairs[0], hard)),
        ("charbonnier", "huber_loss", pairs),
        ("reverse_kl", "distillation_loss", wide),
        ("textbook_jsd", "jsd_loss", wide),
    ]
    lines = []
    for name, twin, inputs in cases:
        runs = {
            name: functools.partial(
                getattr(OWN, name).value_and_grad, *own_inputs.get(name, inputs)
            ),
            twin: functools.partial(getattr(losses, twin).value_and_grad, *inputs),
        }
        own, library = timing.seconds(runs, budget=2, rounds=8).values()
        lines.append(
            [
                f"`{name}`",
                f"`{twin}`",
                *map(report.milliseconds, (own, library)),
                f"{own / library:.2f}",
            ]
        )
    return report.table(["Loss", "Library twin", "Own, ms", "Twin, ms", "Ratio"], lines)


HEADS = {
    "`poly_head`, 16,384 rows, 50,000 classes, H = 128": (
        "own.poly_head.value_and_grad(normal(16384), normal(50000), np.arange(16384), "
        "wrt=('hidden', 'weight'))"
    ),
    "`clip_loss`, 32,768 pairs, D = 128": (
        "lossc.losses.clip_loss.value_and_grad(normal(32768), normal(32768), wrt=('image', 'text'))"
    ),
}


def peaks() -> str:
    program = (
        "import re, numpy as np, lossc\n"
        f"own = lossc.load({str(Path(__file__).with_name('outside.loss'))!r})\n"
        "normal = lambda n: np.random.default_rng(n).standard_normal((n, 128), 'f') / 11\n"
        "assert np.isfinite({}[0])\n"
        r"print(int(re.findall(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[0]) // 1024)"
    )
    rows = (
        [name, int(subprocess.check_output([sys.executable, "-c", program.format(call)]))]
        for name, call in HEADS.items()
    )
    return report.table(
        ["Value and both gradients, float32", "Peak of the whole process, MiB"], rows
    )


def start_up() -> str:
    program = (
        "import time, numpy as np; x, y = np.ones((64, 1000), 'f'), np.arange(64)\n"
        "start = time.perf_counter(); import lossc; imported = time.perf_counter()\n"
        "lossc.losses.cross_entropy.value_and_grad(x, y)\n"
        "print(imported - start, time.perf_counter() - imported)"
    )
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            run = functools.partial(
                subprocess.check_output,
                env=os.environ | {"LOSSC_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""},
            )
            runs.append([run([sys.executable, "-c", program]).split() for _ in range(2)])
    (_, cold), (imported, warm) = np.median(np.array(runs, float), axis=0)
    steps = {
        "`import lossc`, after NumPy": imported,
        "Load `cross_entropy` and call it, with an empty cache": cold,
        "The same in the next process": warm,
    }
    return report.table(
        ["Median of five new processes", "Seconds"], ([k, f"{v:.2f}"] for k, v in steps.items())
    )


if __name__ == "__main__":
    for section in (growth, twins, peaks, start_up):
        print(text := section(), end="\n\n", flush=True)
        report.publish(section.__name__, text)
