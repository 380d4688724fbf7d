"""Generates specs whose folds keep a group's elements, a segment's or a triangle's."""

import numpy as np

from lossc.runtime.variant import Layout

HEADER = """\
loss f(x: float[B, K], y: float[B, G], u: float[B, K], g: int[B, K], h: int[B, G], q: int[K],
       start: int[B, G], end: int[B, G], cuts: int[G + 1], first: int[B, K], m: bool[B, K]):"""
ALIKE = [
    "g[b, j] == g[b, i]", "g[b, i] == g[b, j] and j != i", "q[j] == q[i] and j < i",
    "u[b, j] == u[b, i] and m[b, j]", "j // 5 == i // 5", "first[b, i] <= j <= i", "j <= i",
    "q[j] == q[i] and g[b, j] != g[b, i]", "q[j] == q[i] or j == i + 1", "g[b, j] == q[i]",
    "first[b, j] < i and i - 1 < j", "g[b, j] == g[b, i] and x[b, j] > x[b, i]", "j > i + 2",
    "abs(j - first[b, i]) < 4", "first[b, i] <= j < first[b, i] + g[b, i]",
]  # fmt: skip
MEMBERS = [
    "start[b, s] <= j < end[b, s]", "cuts[s] <= j < cuts[s + 1]", "h[b, s] == g[b, j]",
    "cuts[s] < j <= cuts[s + 1] and m[b, j]", "start[b, s] <= j < start[b, s] + h[b, s]",
    "q[j] == h[b, s]", "j < end[b, s]", "j >= cuts[s] and j < end[b, s] and j != start[b, s]",
    "j * G // K == s and x[b, j] < y[b, s]", "s <= first[b, j] and h[b, s] == q[j]",
]  # fmt: skip
TERMS = [
    "(x[b, j] - OWN) ** 2", "softplus(x[b, j] - OWN)", "x[b, j]", "tanh(x[b, j]) * OWN",
    "sin(exp(x[b, j] / 4) + OWN)", "x[b, j] > OWN", "p[b, j] * OWN",
]  # fmt: skip
FOLDS = [
    "sum(TERM for j if TEST)", "mean(TERM for j if TEST)", "sum((TERM) * (TEST) for j)",
    "clamp(max(TERM for j if TEST), -9, 9)", "clamp(min(TERM for j if TEST), -9, 9)",
    "log(0.5 + exp(logsumexp(TERM for j if TEST)))", "log(1 + sum(exp(TERM) for j if TEST))",
    "sum((TERM) if TEST else 0 for j)", "sum((TERM) if TEST else 0.1 for j)",
    "OWN * argmax(TERM for j if TEST) / K",
    "sum(exp(TERM) * x[b, j] for j if TEST) / (1 + sum(exp(TERM) for j if TEST))",
    "sum(((TERM) - CENTRE) ** 2 for j if TEST)",
]  # fmt: skip


def span_case(seed):
    """A spec, its arguments and a layout."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    is_square = pick([True, False])
    index, own, tests = (
        ("i in K", "x[b, i]", ALIKE) if is_square else ("s in G", "y[b, s]", MEMBERS)
    )
    test, at = pick(tests), f"b, {index[0]}"

    def fold():
        text = pick(FOLDS).replace("TEST", pick([test, test, test, pick(tests)]))
        text = text.replace("CENTRE", f"mean(x[b, j] for j if {test})".replace("j", "k"))
        return text.replace("TERM", pick(TERMS)).replace("OWN", own)

    both = f"sin(a[{at}]) + c[{at}] * {own}"
    again = f"sum(a[{at}] * x[b, j] for {index} if {test}) ** 2"
    lines = [
        "p[b, j] = exp(x[b, j]) / sum(exp(x[b, k]) for k)",
        f"a[b in B, {index}] = {fold()}",
        f"c[b in B, {index}] = {pick([fold(), '1'])}",
        "return "
        + pick([both, both, f"sum({both} for {index[0]})", f"{both} where {own} > -1", again]),
    ]
    b, k, count = pick([1, 3, 20]), pick([1, 9, 70, 150]), pick([1, 4, 37])
    far = [-3, k + 5, *pick([[], [], [-(2**39), 2**39]])]

    def scrambled(orderly, strays):
        mixed = np.where(random.random(orderly.shape) < 0.1, pick(strays), orderly)
        return pick([orderly, orderly, mixed, random.permuted(orderly, axis=-1)])

    def rising(high, *shape):
        return scrambled(np.sort(random.integers(high, size=shape)), far)

    arguments = {
        "x": random.normal(size=(b, k)),
        "y": random.normal(size=(b, count)),
        "u": scrambled(np.sort(random.integers(9, size=(b, k))) / 2, [np.nan, -0.0, np.inf]),
        "g": rising(12, b, k),
        "h": rising(12, b, count),
        "q": rising(12, k),
        "start": (start := rising(k, b, count)),
        "end": start + random.integers(-1, 9, start.shape),
        "cuts": rising(k + 1, count + 1),
        "first": scrambled(np.arange(k) - random.integers(6, size=(b, k)), far),
        "m": random.random((b, k)) < 0.8,
    }
    layout = Layout(("x", pick([0, 1, 1, 1])), pick([(), (), (), (1,)]))
    return "\n    ".join([HEADER, *lines]), arguments, layout
