"""Generates specs that fold a square matrix product along both of its sides."""

import numpy as np

HEADER = """\
loss f(x: float[N, D], y: float[N, D], t: int[N]):
    z[n, m] = sum(x[n, k] * y[m, k] for k)
    s[n] = mean(cos(x[n, k]) for k)
"""
ENTRIES = ["z[n, m]", "z[m, n]"]
OTHERS = [
    "z[n, n]", "z[n, t[n]]", "z[t[n], n]", "z[m, m]", "s[n]", "s[m]", "0.1", "z[0, m]", "z[n, 0]",
]  # fmt: skip
TERMS = ["tanh({} - {})", "relu(0.13 + {} - {})", "({} * sin({}))", "({} - 0.9 * {})"]
ROWS = ["{}", "{} + {}", "relu({} - {} + 0.3)", "max({}, 0.7 * {})"]
RESULTS = [
    "e[n]", "e[n]", "e[n] where t[n] > 5", "max(e[n] for n)", "e[n] / (1 + abs(min(e[j] for j)))",
]  # fmt: skip


def product_case(seed):
    """A spec, its arrays, and a budget that takes several chunks."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def term():
        entry, other = pick(ENTRIES), pick(OTHERS)
        return pick(TERMS).format(entry, other)

    def fold():
        body = term() if random.random() < 0.6 else f"{term()} {pick('+-')} {term()}"
        function = pick(["sum", "mean", "max", "min", "logsumexp"])
        return f"{function}({body} for m{pick(['', ' if m != n', ' if t[m] != t[n]'])})"

    text = f"{HEADER}    e[n] = {pick(ROWS).format(fold(), fold())}\n    return {pick(RESULTS)}\n"
    shape = pick([(67, 130), (131, 40)])
    arrays = *random.normal(size=(2, *shape)) / 4, random.integers(shape[0], size=shape[0])
    return text, arrays, pick([130_000, 170_000, 250_000])
