"""Generates valid specs, and arrays of random shapes and strides for them."""

import dataclasses

import numpy as np

from lossc.runtime.variant import Layout

HEADER = """\
loss f(
    x: float[*N, C], y: float[*N, C], t: int[*N], m: bool[*N, C], u: float[C], s: float[],
    w: float[C] = 1, a: float = 0.5, axis: axis[C] = -1,
):
"""
# Each keeps its result moderate and smooth almost everywhere, whatever its arguments are.
UNARY = [
    "tanh({})", "sigmoid({})", "softplus({})", "log_sigmoid({})", "abs({})", "relu({} - 0.1)",
    "sin({})", "cos({})", "atan({})", "erf({})", "erfc({})", "exp(tanh({}))", "expm1(sin({}))",
    "log(2 + sin({}))", "log1p(sigmoid({}))", "sqrt(2 + cos({}))", "rsqrt(2 + sin({}))", "(-{})",
    "lgamma(2 + tanh({}))", "digamma(2 + tanh({}))", "asin(tanh({}) / 2)", "acos(sin({}) / 2)",
    "tan(tanh({}))", "sinh(sin({}))", "cosh(cos({}))", "sin({}) ** 2", "sigmoid({}) ** 1.7",
    "clamp({}, -0.61, 0.83)", "1 / (1 + exp(-tanh({})))", "log(1 + exp({}))", "(1 - sigmoid({}))",
    "(2 + sin({})) ** a", "stop_gradient({})", "(a * {})",
]  # fmt: skip
BINARY = [
    "({} + {})", "({} - {})", "({} * tanh({}))", "({} / (2 + sin({})))", "max({}, {} + 0.07)",
    "min({}, {} - 0.03)", "logaddexp({}, {})", "atan2({}, 2 + cos({}))", "({} + 0.3 * {})",
]  # fmt: skip
READS = {
    "": ["s", "0.7", "a", "(1 / (1 + C))"],
    "c": ["u[c]", "w[c]", "sin(c)", "(u[c + 1] if c + 1 < C else 0.2)", "u[C - 1 - c]"],
    "n": ["x[n, t[n]]", "u[t[n]]", "w[t[n]]", "x[n, 0]", "cos(n)", "y[n, (t[n] + 1) % C]"],
    "nc": ["x[n, c]", "x[n, c]", "y[n, c]", "(x[n, c - 1] if c > 0 else y[n, c])", "(c == t[n])"],
}
CONDITIONS = {
    "": ["a > 0.4", "C > 2"],
    "c": ["u[c] > 0", "c % 2 == 0"],
    "n": ["t[n] != 1", "x[n, 0] < 0.3"],
    "nc": ["m[n, c]", "y[n, c] > 0", "c != t[n]", "c <= t[n]"],
}
RANGES = {"n": "n in N", "c": "c in C"}


class Generator:
    given, conditions = READS, CONDITIONS

    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.reads = {indices: list(reads) for indices, reads in self.given.items()}
        self.lines, self.names = [], []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def within(self, table, indices):
        return self.pick([k for k in table if set(k) <= set(indices)])

    def condition(self, indices):
        return self.pick(self.conditions[self.within(self.conditions, indices)])

    def expression(self, indices, depth):
        draw = self.random.random()
        if depth == 0:
            own = indices if draw < 0.7 else self.within(self.given, indices)
            return self.pick(self.reads[own])
        parts = [self.expression(indices, self.random.integers(depth)) for _ in range(2)]
        if draw < 0.15:
            return f"({parts[0]} if {self.condition(indices)} else {parts[1]})"
        return self.pick(UNARY if draw < 0.5 else BINARY).format(*parts)

    def define(self, indices, text):
        name = f"d{len(self.lines)}"
        binders = ", ".join(RANGES[index] for index in indices)
        self.lines.append(f"{name}[{binders}] = {text}" if indices else f"{name} = {text}")
        self.reads[indices] += [f"{name}[{', '.join(indices)}]" if indices else name] * 4
        if "c" in indices:
            self.reads["n"] += [f"{name}[{indices[:-1] + ', ' * (len(indices) - 1)}t[n]]"]
        self.names.append(name)
        return name

    def fold(self):
        """Defines one of: a plain reduction, a scan, a histogram, a softmax or a pairwise sum."""
        function = self.pick(["sum", "sum", "mean", "max", "min", "logsumexp", "logsumexp"])
        kind = self.pick(
            ["plain", "plain", "plain", "scan", "histogram", "softmax", "pairs", "arg"]
        )
        finite = "{}" if function in ("sum", "mean") else "clamp({}, -9, 9)"
        if kind == "plain":
            whole = self.pick(["nc", "nc", "nc", "n", "c"])
            over = self.pick([k for k in ("c", "c", "n", "nc") if set(k) <= set(whole)])
            test = f" if {self.condition(whole)}" if self.random.random() < 0.4 else ""
            loops = ", ".join(RANGES[index] for index in over)
            text = f"{function}({self.expression(whole, 2)} for {loops}{test})"
            self.define("".join(i for i in whole if i not in over), finite.format(text))
            return
        whole = "n" if kind == "histogram" else self.pick(["nc", "nc", "c", "n"])
        term, last = self.define(whole, f"1.0 * {self.expression(whole, 1)}"), whole[-1]
        read = f"{term}[{'n, ' * (whole == 'nc')}k]"
        own = f"{term}[{', '.join(whole)}]"
        if kind == "scan":
            test = f"k {self.pick(['<', '<=', '>', '>='])} {last}{self.pick(['', '', '', ' + 1'])}"
            self.define(whole, finite.format(f"{function}({read} for k if {test})"))
        elif kind == "histogram":
            self.define("c", finite.format(f"{function}({read} for k if t[k] == c)"))
        elif kind == "softmax":
            self.define(whole, f"exp({own}) / sum(exp({read}) for k)")
        elif kind == "pairs":
            self.define(whole, f"mean(tanh({own} - 2 * {read}) for k)")
        else:
            best = f"{self.pick(['argmax', 'argmin'])}(x[n, k] for k)"
            self.define("n", f"y[n, {best}]")

    def spec(self):
        for _ in range(self.random.integers(1, 4)):
            self.fold()
        indices = self.pick(["n", "n", "nc"])
        anchor = "x[n, c]" if indices == "nc" else "x[n, t[n]]"
        latest = [r[-1] for k, r in self.reads.items() if set(k) <= set(indices) and r != READS[k]]
        result = " + ".join([f"{self.expression(indices, 2)} * tanh({anchor})", *latest])
        result += " per 1 + w[t[n]] ** 2" * (self.random.random() < 0.3)
        result += f" where {self.condition(indices)}" * (self.random.random() < 0.5)
        lines = [*self.lines, f"output {self.names[-1]}", f"return {result}"]
        return HEADER + "".join(f"    {line}\n" for line in lines)

    def strided(self, array):
        """The same values with their axes in another order, with gaps, or backwards."""
        if self.random.random() < 0.5 or not array.ndim:
            return array
        order = self.random.permutation(array.ndim)
        steps = [self.pick([1, 1, 2, -1]) for _ in order]
        room = np.zeros(
            [array.shape[i] * abs(s) for i, s in zip(order, steps, strict=True)], array.dtype
        )
        view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
        view[...] = array
        return view

    def arguments(self):
        random = self.random
        batch = self.pick([(), (1,), (5,), (37,), (70,), (2, 3), (3, 1, 12), (0,), (2, 19)])
        classes = self.pick([1, 2, 3, 7, 16, 33, 67])
        axis = int(random.integers(len(batch) + 1))
        shape = (*batch[:axis], classes, *batch[axis:])
        arrays = {
            "x": random.normal(size=shape),
            "y": random.normal(size=shape),
            "t": np.asarray(
                random.integers(classes, size=batch), self.pick(["int64", "int32", "uint8"])
            ),
            "m": random.random(shape) < 0.7,
            "u": random.normal(size=classes),
            "s": np.asarray(random.normal()),
        }
        if random.random() < 0.5:
            arrays["w"] = random.normal(size=self.pick([classes, classes, 1]))
        floats = [name for name in ("y", "u", "s", "w") if name in arrays and random.random() < 0.4]
        return {name: self.strided(array) for name, array in arrays.items()} | {
            "a": self.pick([0.5, 0, 1.3]),
            "axis": axis,
            "reduction": self.pick(["none", "sum", "mean", "mean", "batchmean"]),
            "wrt": ("x", *floats),
            "outputs": (self.names[-1],) if random.random() < 0.4 else (),
        }

    def layout(self, arguments):
        layout = Layout(("x", self.pick([0, 1, 1])), self.pick([(), (), (0,), (1,), (0, 1)]))
        if layout.lanes[1] == 0 and self.seed % 3 and (classes := len(arguments["u"])) < 64:
            layout = dataclasses.replace(layout, sizes=((1, classes),))
        if layout.lanes[1] == 0 and self.seed % 2:
            layout = dataclasses.replace(layout, inner=(1,))
        return dataclasses.replace(layout, has_long_lanes=self.seed % 5 < 2)
