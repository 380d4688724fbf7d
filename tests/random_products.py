"""Generates specs that fold a matrix product, or a batch of them, along any of its sides."""

import numpy as np

HEADER = """\
loss f(x: float[N, D], y: float[N, D], t: int[N]):
    z[n, m] = sum(x[n, k] * y[m, k] for k)
    s[n] = mean(cos(x[n, k]) for k)
"""
ENTRIES = 3 * ["z[n, m]", "z[m, n]"] + ["z[t[n], m]", "z[m, (n + 1) % N]", "z[t[m], n]"]
OTHERS = [
    "z[n, n]", "z[n, t[n]]", "z[t[n], n]", "z[m, m]", "s[n]", "s[m]", "0.1", "z[0, m]", "z[n, 0]",
]  # fmt: skip
TERMS = ["tanh({} - {})", "relu(0.13 + {} - {})", "({} * sin({}))", "({} - 0.9 * {})"]
ROWS = ["{}", "{} + {}", "relu({} - {} + 0.3)", "max({}, 0.7 * {})"]
RESULTS = [
    "e[n]", "e[n]", "e[n] where t[n] > 5", "max(e[n] for n)", "e[n] / (1 + abs(min(e[j] for j)))",
]  # fmt: skip


PAIRINGS = [
    "sum((x[n, k] - y[m, k]) ** 2 for k)",
    "sqrt(sum((x[n, k] - x[m, k]) ** 2 for k))",
    "mean(abs(x[n, k] - 2 * y[m, k]) for k)",
    "sum(log(1 + (y[m, k] * x[n, k]) ** 2) / (2 + y[0, 0] ** 2) for k)",
    "sum(min(x[n, k], tanh(y[m, k])) for k) / 4",
    "mean(((x[n, k] - y[m, k]) / (1 + y[m, k] ** 2)) ** 2 - y[m, k] for k)",
    "mean(sigmoid(x[n, k]) * (x[n, k] - x[m, k]) for k if y[m, k] < 0.2)",
    "mean(abs(x[n, k] - y[m, k]) * y[0, k] / exp(y[n, 1]) + (x[n, k] - x[m, k]) ** 3 for k)",
]


LEFT = 3 * ["x[n, k]"] + ["y[n, k]", "y[t[n], k]", "x[n, (k + 1) % D]", "log(sigmoid(x[n, k]))"]
RIGHT = 3 * ["y[m, k]"] + ["x[m, k]", "x[t[m], k]", "y[m, D - 1 - k]", "cos(y[m, k])"]
ADDENDS = 2 * ["{} * {}"] + ["-{} * {} / 3", "x[0, k] * {} * {}", "({} - {}) ** 2 / 9"]
JOINS = [
    "{}", "{} + {}", "{} - {} + y[m, k] ** 2", "x[n, 0] * ({} - {}) / (2 + y[m, k] ** 2)",
    "({} if k % 3 == 0 else {})", "({} if x[n, k] > 0 else {})", "(y[m, k] if x[n, k] > 0 else {})",
]  # fmt: skip
FILTERS = 3 * [""] + [" if k > 1", " if x[n, k] < 0.1", " if y[m, k] < 0.2 and x[n, k] > -0.2"]


def _contraction(pick):
    if pick([True] + 7 * [False]):
        return f"sum(x[n, a] * y[a % N, k] * {pick(RIGHT)} for {pick(['a, k', 'k, a'])})"
    term = pick(JOINS).format(*(pick(ADDENDS).format(pick(LEFT), pick(RIGHT)) for _ in "ab"))
    return f"{pick(['sum', 'mean'])}({term} for k{pick(FILTERS)})"


def product_case(seed, is_pairing=False, is_respelled=False):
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
    if is_pairing:
        text = text.replace("sum(x[n, k] * y[m, k] for k)", pick(PAIRINGS))
    if is_respelled:
        text = text.replace("sum(x[n, k] * y[m, k] for k)", _contraction(pick))
    shape = pick([(67, 130), (131, 40)])
    arrays = *random.normal(size=(2, *shape)) / 4, random.integers(shape[0], size=shape[0])
    return text, arrays, pick([130_000, 170_000, 250_000])


BATCH_HEADER = """\
loss f(
    x: float[*B, N, D, E], y: float[*B, M, D, E], w: float[M, D], t: int[*B, N], m: bool[*B, M],
    on: bool[*B, D],
):
"""
CONTRACTIONS = [
    "sum(x[b, n, d, 0] * y[b, j, d, 0] for d)",
    "mean(x[b, n, d, e] * y[b, j, d, e] for d, e)",
    "sum(tanh(y[b, j, d, e]) * x[b, n, d, e] / 3 for e, d)",
    "mean(x[b, n, d, e] * y[b, j, d, e] for d, e if on[b, d])",
    "mean(x[b, n, d, 0] * w[j, d] for d)",
    "sum(sigmoid(x[b, n, d, e]) * exp(-y[b, j, d, e] ** 2) for d, e)",
    "sum(x[b, n, d, 0] * w[j, d] for d) * sum(x[b, n, d, e] * y[b, j, d, e] for d, e)",
]
BATCH_PAIRINGS = [
    "sqrt(sum((x[b, n, d, 0] - y[b, j, d, 0]) ** 2 for d))",
    "mean(relu(y[b, j, d, e] - x[b, n, d, e]) ** 2 for d, e)",
    "sum(abs(x[b, n, d, 0] - w[j, d]) * 0.5 for d)",
    "sum(cos(w[j, d] - x[b, n, d, 0]) for d) * sum(x[b, n, d, e] * y[b, j, d, e] for d, e)",
    "sum(x[b, n, d, 0] + y[b, j, d, 0] for d if x[b, n, d, 0] > y[b, j, d, 0])",
    "sum(abs(x[b, n, d, e] - y[b, j, d, e]) * w[j, d] for d, e if on[b, d])",
    "mean((x[b, n, d, 0] - w[j, d]) ** 2 / exp(y[b, j, d, 0]) for d)",
]
BATCH_RESULTS = [
    "logsumexp(z[b, n, j] for j) - z[b, n, t[b, n]] where t[b, n] > 0",
    "logsumexp(z[b, n, j] for j if m[b, j] or j == 0)",
    "logsumexp(z[b, n, j] for n) where m[b, j]",
    "sin(z[b, n, j]) where m[b, j] and t[b, n] != 1",
    "sum(max(z[b, n, j] for j) for n) ** 2",
    "z[b, n, j] - logsumexp(z[b, i, j] for i) * logsumexp(z[b, n, k] for k)",
    "sin(sum(sigmoid(z[b, n, j]) * y[b, j, d, 0] for j))",
    "sin(z[b, n + 1, j]) + x[b, n, 0, 0] if n + 1 < N else 2",
]


def batch_case(seed, is_pairing=False):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def strided(*shape):
        order = random.permutation(len(shape)) if random.random() < 0.5 else np.arange(len(shape))
        return random.normal(size=np.array(shape)[order]).transpose(np.argsort(order))

    result = BATCH_RESULTS[seed % len(BATCH_RESULTS)]
    entry = pick(BATCH_PAIRINGS if is_pairing else CONTRACTIONS)
    text = f"{BATCH_HEADER}    z[b, n, j] = {entry}\n    return {result}\n"
    batch, n, m, d, e = pick([(), (3,), (2, 3)]), pick([5, 37]), pick([4, 33]), 6, pick([1, 3])
    floats = strided(*batch, n, d, e), strided(*batch, m, d, e), strided(m, d)
    masks = (random.random((*batch, size)) < 0.7 for size in (m, d))
    arrays = *floats, random.integers(m, size=(*batch, n)), *masks
    return text, arrays
