"""Generates specs over pairs, of which masks leave out elements on either side."""

import numpy as np

from lossc.runtime.variant import Layout

HEADER = "loss f(x: float[B, K], z: float[B, G], m: bool[B, K], n: bool[B, G], t: float[B, K], y: int[K]):"
MASKS = [
    "m[b, @]", "m[b, @]", "not m[b, @]", "y[@] == 1", "x[b, @] > 0 and m[b, @]", "y[@] < b",
    "m[b, @] or y[@] > 1", "sum(x[b, k] > x[b, @] for k) < 4", "x[b, @] > mean(x[b, k] for k)",
    "m[b, K - 1 - @]", "true",
]  # fmt: skip
FLAGS = ["1", "1", "1", "t[b, @]", "(1 - t[b, @])", "m[b, @]", "(1 - m[b, @])", "y[@]"]
TERMS = [
    "softplus(x[b, j] - OWN)", "relu(1 + x[b, j] - OWN) ** 2", "tanh(p[b, j] * 9 - OWN)",
    "exp(-((x[b, j] - OWN) / 2) ** 2) * x[b, j]", "sin(j * OWN)", "x[b, j] > OWN",
    "sigmoid(x[b, (j + 1) % K] - OWN) if m[b, j] else cos(OWN)",
]  # fmt: skip
FOLDS = [
    "sum(TERM for j if TEST)", "mean(TERM for j if TEST)", "sum((TERM) * (TEST) for j)",
    "clamp(max(TERM for j if TEST), -9, 9)", "log(0.5 + exp(logsumexp(TERM for j if TEST)))",
    "sum((TERM) if TEST else 0.1 for j)", "OWN * argmin(TERM for j if TEST) / K",
]  # fmt: skip
RESULTS = [
    "FLAG * a[b, i] where KEPT", "FLAG * a[b, i] where KEPT", "sqrt(1 + sum(FLAG * a[b, i] for i if KEPT) ** 2)",
    "a[b, i] if KEPT else -2 * c[b, i]", "(a[b, i] if KEPT else 0) + c[b, i]",
    "a[b, i] - c[b, i] * a[b, 0] where KEPT", "a[b, i] where KEPT and c[b, i] > 0.3",
    "sum(FLAG * (TERM) for i, j if TEST and KEPT)", "FLAG * (TERM) where TEST and KEPT",
    "log(1 + sum(exp(TERM) for i, j if TEST and KEPT))",
    "clamp(max(TERM for i, j if TEST and KEPT), -9, 9)",
]  # fmt: skip


def sides_case(seed):
    """A spec, its arguments and a layout."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    is_square = pick([True, True, False])
    size, own = ("K", "x[b, i]") if is_square else ("G", "z[b, i]")

    orders = [" and t[b, j] < t[b, i]", " and y[j] > y[i]"] if is_square else [""]

    def filled(text):
        test = pick(MASKS).replace("@", "j") + pick(["", " and x[b, j] < OWN + 1", *orders])
        test += pick(["", "", " and j != i"])
        term = f"{pick(FLAGS).replace('@', 'j')} * ({pick(TERMS)})"
        kept, flag = (pick(MASKS), pick(FLAGS)) if is_square else ("n[b, i]", "1")
        text = (
            text.replace("for j", "for j in K")
            .replace("TEST", f"({test})")
            .replace("TERM", term)
            .replace("OWN", own)
        )
        return text.replace("KEPT", f"({kept})").replace("FLAG", flag).replace("@", "i")

    lines = [
        "p[b, j] = exp(x[b, j]) / sum(exp(x[b, k]) for k)",
        *(f"{name}[b in B, i in {size}] = {filled(pick(FOLDS))}" for name in "ac"),
        f"return {filled(pick(RESULTS))}",
    ]
    b, k, g, share = pick([1, 3, 20]), pick([1, 9, 70, 150]), pick([1, 37]), pick([0, 0.1, 0.6, 1])
    arguments = {
        "x": random.normal(size=(b, k)),
        "z": random.normal(size=(b, g)),
        "m": random.random((b, k)) < share,
        "n": random.random((b, g)) < 0.5,
        "t": random.choice([0, 0, 1, 0.3], (b, k)),
        "y": random.integers(3, size=k),
    }
    layout = Layout(("x", pick([0, 1, 1, 1])), pick([(), (), (), (1,)]))
    return "\n    ".join([HEADER, *lines]), arguments, layout
