"""Generates specs that sum each two elements' squared or absolute differences."""

import numpy as np
from random_others import HEADER

from lossc.runtime.variant import Layout

KEYS = ["x[b, @]", "x[b, @]", "p[b, @]", "log(p[b, @])", "x[b, @] * y[b, @]", "@ / K + x[b, 0]",
        "sum(x[b, k] for k if k <= @)", "mean(x[c, @] for c)", "y[0, @]"]  # fmt: skip
GAPS = ["I - J", "I - J", "J - I", "(I - J) - (y[b, i] - y[b, j])", "0.5 - I + J", "I - y[b, j]",
        "y[b, 0] * (I - J) / 3", "-(I + J)", "I - J + x[b, label[b]]"]  # fmt: skip
TERMS = ["(GAP) ** 2", "abs(GAP)", "(GAP) * (GAP)", "abs(GAP) ** 2 / K", "-abs(GAP) / (1 + K)"]
WEIGHTS = ["1", "1", "y[b, j]", "p[b, i] * p[b, j]", "m[b, i] * m[b, j]", "exp(y[b, j])", "j"]
TESTS = ["true", "true", "j != i", "i < j", "j <= i", "m[b, j]", "m[b, i] and m[b, j] and i > j",
         "m[b, i] and not m[b, j]", "j != label[b] and i != j", "j < label[b]"]  # fmt: skip
RESULTS = [
    "sum(TERM for i, j if TEST)", "mean(TERM for i, j if TEST)", "TERM where TEST",
    "sin(mean(TERM for j if TEST)) * x[b, i]", "log(2 + abs(sum(TERM for b, i, j if TEST)))",
    "sum(x[b, i] * sum(TERM for j if TEST) for i)", "logsumexp(mean(TERM for j if TEST) for i)",
    "sum(TERM for i, j if TEST) / sum(exp(x[b, k]) for k)",
]  # fmt: skip


def spreads_case(seed):
    """A spec, its arguments and a layout."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    key = pick(KEYS)
    gap = pick(GAPS).replace("I", f"({key.replace('@', 'i')})")
    term = pick(TERMS).replace("GAP", gap.replace("J", f"({key.replace('@', 'j')})"))
    lines = [
        "p[b, j] = exp(x[b, j]) / sum(exp(x[b, k]) for k)",
        f"t[b in B, i in K, j in K] = {pick(WEIGHTS)} * {term}",
        f"return {pick(RESULTS)}".replace("TERM", "t[b, i, j]").replace("TEST", pick(TESTS)),
    ]
    b, k = pick([1, 3, 20]), pick([1, 2, 9, 70])
    x = random.normal(size=(b, k))
    arguments = {
        "x": x.round() if key == KEYS[0] and "y" not in gap else x,
        "y": random.normal(size=(b, k)),
        "m": random.random((b, k)) < 0.7,
        "label": random.integers(k, size=b),
    }
    layout = Layout(("x", pick([0, 1, 1])), pick([(), (), (1,)]))
    return "\n    ".join([HEADER, *lines]), arguments, layout
