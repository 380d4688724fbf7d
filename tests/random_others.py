"""Generates specs whose folds leave out their reader's own element."""

import numpy as np

from lossc.runtime.variant import Layout

HEADER = "loss f(x: float[B, K], y: float[B, K], m: bool[B, K], label: int[B]):"
TESTS = [
    "j != i", "j != i", "i != j and m[b, j]", "j != i and m[b, i] and m[b, j]", "not j == i",
    "j != i and j != label[b]", "j != i and i != label[b]", "j != i and y[b, j] > 0",
]  # fmt: skip
TERMS = [
    "x[b, j]", "x[b, j]", "tanh(x[b, j]) * y[b, j]", "p[b, j]", "log(p[b, j])", "x[b, j] > 0",
    "x[b, j] * y[b, i]", "x[b, j] - y[b, i]", "x[b, j] - (j == label[b])", "2",
    "mean(x[c, j] * y[b, j] for c)",
]  # fmt: skip
FOLDS = [
    "sum(TERM for j if TEST)", "mean(TERM for j if TEST)", "sum((TERM) * (TEST) for j)",
    "clamp(max(TERM for j if TEST), -9, 9)", "clamp(min(TERM for j if TEST), -9, 9)",
    "softplus(logsumexp(TERM for j if TEST))", "log(1 + sum(exp(TERM) for j if TEST))",
    "logsumexp(y[b, i] if j == i else (TERM) for j)", "max(y[b, j] if j == i else (TERM) for j)",
    "sum(0 if i == j else (TERM) for j)", "y[b, i] * argmax(TERM for j if TEST) / K",
    "sum(exp(TERM) * y[b, j] for j if TEST) / (1 + sum(exp(TERM) for j if TEST))",
    "log(0.5 + sum(exp(TERM) * y[b, j] ** 2 for j if TEST))",
]  # fmt: skip
RESULTS = [
    "sin(a[b, i]) + e[b, i] * x[b, i]", "sum(sin(a[b, i]) * e[b, i] for i)",
    "a[b, i] * e[b, i] where m[b, i]", "logsumexp(a[b, i] + e[b, i] + x[b, i] for i)",
    "sum(a[b, j] * e[b, i] for i, j if i != j)", "e[b, i] * mean(a[b, j] for j if j != i)",
    "a[b, label[b]] * e[b, i]", "max(a[b, i] * y[b, i] for i)",
]  # fmt: skip


def others_case(seed):
    """A spec, its arguments and a layout."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def fold():
        text = pick(FOLDS).replace("for j", "for j in K")
        return text.replace("TEST", pick(TESTS)).replace("TERM", pick(TERMS))

    lines = [
        "p[b, j] = exp(x[b, j]) / sum(exp(x[b, k]) for k)",
        f"a[b in B, i in K] = {fold()}",
        f"e[b in B, i in K] = {pick([fold(), '1'])}",
        f"return {pick(RESULTS)}",
    ]
    b, k = pick([1, 3, 20]), pick([1, 2, 9, 70])
    x = random.normal(size=(b, k))
    arguments = {
        "x": pick([x, x, x.round()]),
        "y": random.normal(size=(b, k)),
        "m": random.random((b, k)) < 0.7,
        "label": random.integers(k, size=b),
    }
    layout = Layout(("x", pick([0, 1, 1])), pick([(), (), (), (1,)]))
    return "\n    ".join([HEADER, *lines]), arguments, layout
