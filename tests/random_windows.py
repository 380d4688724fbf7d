"""Generates folds over windows of images, with each kind of stride, edge, weight and term."""

import numpy as np

HEADER = "loss f(x: float[B, H, W], y: float[B, H, W], g: float[K], s: float[], r: int):\n"
# Each gives the output's range, the window's, the position, and a filter.
AXES = [
    ("range({n} - K + 1)", "K", "{i} + {u}", ""),
    ("range({n} - 4)", "range(5)", "{i} + 4 - {u}", ""),
    ("range({n} - r + 1)", "range(r)", "{n} - 1 - {i} - {u}", ""),
    ("range({n} - 2)", "range(3)", "{i} + {u}", ""),
    ("{n}", "K", "{i} + {u} - K // 2", "0 <= {i} + {u} - K // 2 < {n}"),
    ("{n}", "K", "clamp({i} - {u} + 2, 0, {n} - 1)", ""),
    ("{n}", "range(4)", "({i} + {u}) % {n}", ""),
    ("{n}", "{n}", "{u}", "abs({u} - {i}) <= r"),
    ("range({n} // 2)", "range(2)", "2 * {i} + {u}", ""),
    ("range(({n} - 8) // 2 + 1)", "range(8)", "2 * {i} + {u}", ""),
    ("range({n} // 3)", "range(3)", "{n} - 1 - 3 * {i} - {u}", ""),
]
WEIGHTS = [
    "1", "g[u % K] * g[v % K]", "-g[u % K] * (v + 1) / s", "exp(-((u - 2) ** 2 + (v - 2) ** 2) / (9 * s ** 2))",
    "exp(s - u / 9 - v / 7) / (1 + s)", "sin(u * v + s)", "(u + v < 6)", "(v != 1) * y[b, 0, 0]", "tanh(u + i)",
]  # fmt: skip
TERMS = [
    "x[{}]", "x[{0}] * y[{0}]", "sigmoid(x[{}])", "(x[{}] - s) ** 2", "log(1 + exp(x[{0}] - y[{0}]))",
    "tanh(x[{}] - y[b, 0, j])", "exp(x[{0}]) / sum(exp(x[b, 0, k]) for k in W)", "(x[{}] > 0)",
]  # fmt: skip


def window_case(seed):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    names = {"n": "H", "i": "i", "u": "u"}, {"n": "W", "i": "j", "u": "v"}
    axes = ([part.format(**own) for part in pick(AXES)] for own in names)
    cells, extents, places, filters = zip(*axes, strict=True)
    loops = [f"{index} in {extent}" for index, extent in zip("uv", extents, strict=True)]
    kept = " and ".join(filter(None, filters))
    term = f"{pick(WEIGHTS)} * 1.0 * {pick(TERMS).format(', '.join(['b', *places]))}"
    fold = pick(["sum", "sum", "sum", "mean", "max", "logsumexp"])
    text = f"""{HEADER}
    m[b, i in {cells[0]}, j in {cells[1]}] = {fold}({term} for {", ".join(loops[:: pick([1, -1])])}
        {f"if {kept}" if kept else ""})
    return sin(m[b, i, j])
"""
    width = pick([3, 9, 33, 70, 140])
    taps = pick([1, 4, 7, 37] if width > 37 else [1, 3, 4])
    shape = 2, pick([3, 10, 10, taps + 2]), width
    x, y = random.normal(size=shape), random.normal(size=shape[::-1]).T
    return text, {"x": x, "y": y, "g": random.normal(size=taps) / taps, "s": 1.3, "r": pick([1, 5])}
