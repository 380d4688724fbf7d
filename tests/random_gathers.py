"""Generates specs that read a few places of a larger input, by labels."""

import numpy as np

from lossc.runtime.variant import Layout

HEADER = "loss f(x: float[N, V], e: float[V, D], z: float[N, V, D], w: float[N, K], a: int[N, K], b: int[K]):"
LABELS = ["a[n, k]"] * 3 + ["b[k]", "(a[n, k] + b[k]) % V", "a[n, 0]", "int(abs(w[n, k])) % V"]
READS = [
    "x[n, {}]", "x[n, {}]", "p[n, {}]", "x[{} % N, {}]", "sum(e[{}, d] * e[{}, d] for d)",
    "sum(z[n, {}, d] ** 2 for d)", "max(z[n, {}, d] * e[0, d] for d)", "z[n, {}, 0]", "e[{}, {} % D]",
    "sum(x[m, {}] for m)", "c[n, {}]",
]  # fmt: skip
FOLDS = [
    "sum(w[n, k] * {} for k in K{})", "log(1 + sum(exp({}) for k in K{}))", "clamp(max({} for k in K{}), -9, 9)",
    "mean(tanh({} - w[n, k]) for k in K{})",
]  # fmt: skip
DENSE = [
    "0", "logsumexp(x[n, v] for v)", "max(x[n, v] for v)", "sum(p[n, v] * x[n, v] for v)",
    "mean(e[v, d] ** 2 for v, d)", "sum(c[n, v] ** 2 for v)", "sum(sin(z[n, v, d]) for v, d)",
]  # fmt: skip


def gather_case(seed):
    """A spec, its arguments, and a layout that takes every gradient as sparse."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    is_padded = random.random() < 0.4

    def fold():
        read = pick(READS).format(pick(LABELS), pick(LABELS))
        return pick(FOLDS).format(read, " if a[n, k] >= 0 and a[n, 0] >= 0" * is_padded)

    lines = [
        "p[n, v] = exp(x[n, v] - logsumexp(x[n, u] for u))",
        "c[n, v in V] = sum(x[n, u] for u if u <= v)",
        f"r[n in N] = {fold()} {pick('+-*')} {fold()} {pick('++*')} (1 + {pick(DENSE)})",
        f"return r[n]{pick(['', '', ' where w[n, 0] > -0.5'])}",
    ]
    n, v, d, k = pick([1, 5, 70]), pick([2, 9, 41]), pick([1, 3, 35]), pick([1, 4, 11])
    k = min(k, 2) if n * d > 200 else k  # a patch is quadratic in the picks
    shapes = {"x": (n, v), "e": (v, d), "z": (n, v, d), "w": (n, k)}
    arguments = {name: random.normal(size=shape) for name, shape in shapes.items()}
    arguments |= {"a": random.integers(-int(is_padded), v, (n, k)), "b": random.integers(v, size=k)}
    modes = {name: pick(["patched", "patched", "slotted"]) for name in "xez"}
    layout = Layout(
        ("z", pick([0, 1, 1, 2])),
        pick([(), (), (0,), (1,)]),
        **{mode: tuple(x for x in modes if modes[x] == mode) for mode in ("patched", "slotted")},
        picking_dims=pick([(), ("K",)]),
        binned=pick([(), (), ("x",)]),
    )
    return "\n    ".join([HEADER, *lines]), arguments, layout
