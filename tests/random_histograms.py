"""Generates specs with histograms and picks within each row."""

import numpy as np

from lossc.runtime.variant import Layout

HEADER = """\
loss f(x: float[N, C], t: float[N, G], a: int[N, C], g: int[C], y: int[N], i: int[N, K]):
    p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
    u[n, c in C] = sum(x[n, k] for k if k <= c)"""
KEYS = ["a[n, c]", "a[n, c]", "g[c]", "g[c]", "int(abs(x[n, c]) * 3)", "(c + y[n]) % G"]
TERMS = ["x[n, c]", "p[n, c]", "sin(x[n, c]) * t[n, 0]", "u[n, c] / 9", "1", "x[n, c] > 0"]
CELLS = [
    "sum({})", "mean({})", "clamp(max({}), -9, 9)", "clamp(min({}), -9, 9)",
    "log(0.5 + exp(logsumexp({})))",
]  # fmt: skip
READERS = [
    "sum(t[n, j] * tanh(h[n, j]) for j)",
    "sum(h[n, j] * q[n, j] for j)",
    "max(h[n, j] + t[n, j] for j)",
    "sin(h[n, y[n]])",
    "h[n, 0] * h[n, G - 1]",
    "sum(x[n, c] * exp(-(h[n, KEY] - t[n, KEY]) ** 2) for c if 0 <= KEY < G)",
    "sum((x[n, c] - h[n, KEY]) / sqrt(1 + q[n, KEY] ** 2) for c if 0 <= KEY < G)",
    "sum(cos(h[n, j] - mean(h[m, j] for m)) for j)",
    "sum(h[n, j] * h[(n + 1) % N, j] for j)",
    "logsumexp(x[n, i[n, k]] for k)",
    "sum(sin(u[n, i[n, k]]) * p[n, i[n, k]] for k)",
    "u[n, i[n, 0]] ** 2",
]


def histogram_case(seed):
    """A spec, its arguments and a layout."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def cell():
        return pick(CELLS).format(f"{pick(TERMS)} for c in C if {key} == j")

    key = pick(KEYS)
    lines = [
        f"h[n in N, j in G] = {cell()}",
        f"q[n in N, j in G] = {cell()}",
        f"r[n in N] = {pick(READERS)} {pick('+-*')} {pick(READERS)}".replace("KEY", key),
        f"return r[n]{pick(['', '', ' where y[n] > 0', ' per 1 + h[n, 0] ** 2'])}",
    ]
    n, c, g, k = pick([1, 5, 70]), pick([1, 9, 41, 150]), pick([1, 3, 37]), pick([1, 4, 40])
    edge = pick([0, 0, 1])  # some keys then name no cell
    keys = random.integers(-edge, g + edge, (n, c))
    arguments = {
        "x": random.normal(size=(n, c)),
        "t": random.normal(size=(n, g)),
        "a": pick([keys, np.sort(keys), keys[:1].repeat(n, 0)]),
        "g": pick([keys[0], np.sort(keys[0])]),
        "y": random.integers(g, size=n),
        "i": random.integers(c, size=(n, k)),
    }
    layout = Layout(("x", pick([0, 1, 1])), pick([(), (), (), (1,)]))
    return "\n    ".join([HEADER, *lines]), arguments, layout
