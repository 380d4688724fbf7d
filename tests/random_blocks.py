"""Generates specs whose samples are small blocks, with folds inside folds over any of their sides."""

import itertools

from random_specs import Generator

from lossc.runtime.variant import Layout

HEADER = """\
loss f(
    x: float[*N, P, D], y: float[*N, Q, D], t: int[*N], m: bool[*N, P], u: float[P, D],
    v: float[Q], a: float = 0.5,
):
"""
ONLY = {
    "": ["0.7", "a"],
    "n": ["x[n, 0, 0]", "x[n, t[n], D - 1]"],
    "p": ["u[p, 0]", "sin(p)"],
    "q": ["v[q]"],
    "d": ["u[0, d]", "cos(d)"],
    "np": ["x[n, p, 0]", "(p == t[n])"],
    "nq": ["y[n, q, D - 1]"],
    "nd": ["x[n, t[n], d]", "y[n, 0, d]"],
    "pd": ["u[p, d]"],
    "npd": [
        *["x[n, p, d]"] * 4,
        "(x[n, p + 1, d] if p + 1 < P else 0.2)",
        "(x[n, p, d - 1] if d > 0 else 0.1)",
        "x[n, P - 1 - p, d]",
    ],
    "nqd": ["y[n, q, d]"],
    "npqd": ["(x[n, p, d] - y[n, q, d])"],
    "npq": ["(x[n, p, 0] * y[n, q, 0])"],
}
SIDES = ["".join(some) for count in range(5) for some in itertools.combinations("npqd", count)]


class BlockGenerator(Generator):
    given = dict.fromkeys(SIDES, ("0.3",)) | ONLY
    conditions = {  # noqa: RUF012
        "": ["a > 0.4"],
        "n": ["t[n] != 1"],
        "np": ["m[n, p]", "p != t[n]"],
        "pq": ["p <= q"],
        "npd": ["x[n, p, d] > 0"],
    }

    def loops(self, indices):
        return ", ".join(f"{index} in {index.upper()}" for index in indices)

    def define(self, indices, text):
        name = f"d{len(self.lines)}"
        read = f"{name}[{', '.join(indices)}]" if indices else name
        self.lines.append(
            f"{name}[{self.loops(indices)}] = {text}" if indices else f"{name} = {text}"
        )
        self.reads[indices] += [read] * 3
        self.names.append(name)
        return read

    def folded(self, whole, term):
        """Folds one or two of the indices away, and gives those that are left."""
        sides = [index for index in whole if index != "n" or self.random.random() < 0.25]
        over = {self.pick(sides) for _ in range(self.pick([1, 1, 2]))}
        function = self.pick(["sum", "sum", "mean", "max", "min", "logsumexp"])
        test = f" if {self.condition(whole)}" if self.random.random() < 0.25 else ""
        term = f"{self.expression(whole, 1)} + tanh({term})"
        left = "".join(index for index in whole if index not in over)
        fold = f"{function}({term} for {self.loops(sorted(over))}{test})"
        return left, self.define(left, f"clamp({fold}, -9, 9)")

    def chain(self, kept):
        whole = self.pick(["npd", "npd", "npqd", "npq"])
        term = self.pick(self.reads[whole])
        while not set(whole) <= set(kept):
            left, folded = self.folded(whole, term)
            if self.random.random() < 0.25:  # as a softmax does, bring it back to its terms
                term = self.define(whole, f"sin({term} - {folded})")
            else:
                whole, term = left, folded
        return term

    def spec(self):
        kept = self.pick(["n", "n", "np", "npd"])
        anchor = {"n": "x[n, 0, 0]", "np": "x[n, p, 0]", "npd": "x[n, p, d]"}[kept]
        terms = [self.chain(kept[:2]) for _ in range(self.pick([1, 1, 2]))]
        result = " + ".join([f"{self.expression(kept, 1)} * tanh({anchor})", *terms])
        result += f" where {self.condition(kept)}" * (self.random.random() < 0.3)
        lines = (
            [*self.lines, f"output {self.names[-1]}", f"return {result}"]
            if self.names
            else [f"return {result}"]
        )
        return HEADER + "".join(f"    {line}\n" for line in lines)

    def arguments(self):
        random = self.random
        batch = self.pick([(), (5,), (37,), (64,), (200,), (3, 70), (0,)])
        p, q, d = (self.pick([1, 2, 3, 3, 5, 9]) for _ in range(3))
        p = 37 if self.seed % 7 == 0 else p
        arrays = {
            "x": random.normal(size=(*batch, p, d)),
            "y": random.normal(size=(*batch, q, d)),
            "t": random.integers(p, size=batch)[...],
            "m": random.random((*batch, p)) < 0.7,
            "u": random.normal(size=(p, d)),
            "v": random.normal(size=q),
        }
        return {name: self.strided(array) for name, array in arrays.items()} | {
            "reduction": self.pick(["none", "sum", "mean"]),
            "wrt": ("x", *(name for name in "yuv" if random.random() < 0.3)),
            "outputs": tuple(self.names[-1:]) if random.random() < 0.3 else (),
        }

    def layout(self, arguments):
        lanes, inner = self.pick(
            [(0, (1, 2))] * 4 + [(0, ()), (0, (2,)), (1, ()), (1, (2,)), (2, ())]
        )
        split = self.pick([()] * 4 + [(0,), (1,)])
        return Layout(("x", lanes), tuple(set(split) - set(inner)), inner=inner)
