"""Generates the spellings that lossc rewrites, from so few parts that they recur inside and outside folds."""

from random_indices import HEADER, IndexGenerator

READS = {
    "": ["0.7"],
    "n": ["x[n, 0]", "x[n, t[n] % C]"],
    "c": ["u[c]"],
    "nc": ["x[n, c]", "x[n, c]", "(x[n, c] - u[c])"],
}
TESTS = {
    "": ["(j > 0)"],
    "n": ["(t[n] > 0)", "(x[n, 0] > 0)"],
    "c": ["(g[c] == 0)"],
    "nc": ["m[n, c]", "(c == t[n])"],
}
# Each of these lies between 0 and 1, of any x and chances p and q.
CHANCES = [
    "sigmoid({x})", "(1 / (1 + exp(-{x})))", "(1 - {p})", "({p} * {q})", "({p} if {test} else {q})",
    "({p} if {test} else 1 - {p})", "clamp({p}, 0.231, 0.817)", "max({p}, 0.313)", "min({p}, 0.691)",
    "({p} / ({p} + {q} + 0.01))", "exp(-0.1 - sin({x}) ** 2)", "({p} ** 1.5)", "(0.8 * {test} + 0.1)",
    "({p} + (1 - {p}) * {q})", "(0.5 + 0.5 * tanh({x}))", "(0.3 * {p} + 0.7 * {q})",
]  # fmt: skip
NUMBERS = [
    "log({p})", "log(1 - {p})", "log({p} + 1e-3)", "log(1 - {p} + 1e-7)", "log({p} / {q})",
    "({p} * log({p}))", "sqrt(1 - {p})", "exp({p})", "(1 / log(1.02 + {p}))", "({test} * {x})",
    "(sqrt(1 + {x} ** 2) - 1)", "((1 + {x} ** 2) ** 0.3 - 1)", "({p} * {x})", "({x} - {y})",
    "log(exp({x}) + exp({y}))", "(exp({p}) - 1)", "({x} if {test} else {y})",
    "(exp({p} - {q}) - {p} + {y} + {q} - 1)", "(1 + log({p}) - {y} - {p})", "({p} - log(1 + {p}))",
    "(1 - (1 - {p}) ** 3)", "(1 - 1 / sqrt(1 + {x} ** 2))", "log(1 - (1 + exp({p})) ** -0.4)",
]  # fmt: skip
POOLS = [
    "0.1 + 0.8 * mean({test} {loop})", "0.1 + 0.8 * mean({p} {loop} if {test})", "mean({p} {loop})",
    "max({p} {loop})", "sum({p} * {q} {loop}) / sum({q} {loop})",
]  # fmt: skip


class TextbookGenerator(IndexGenerator):
    def __init__(self, seed):
        super().__init__(seed)
        self.is_exact, self.lines = False, []
        self.tests = {indices: [self.pick(tests)] for indices, tests in TESTS.items()}
        self.chances = {indices: [] for indices in READS}

    def among(self, table, indices):
        narrower = [item for own in table if set(own) <= set(indices) for item in table[own]]
        return self.pick(table[indices] if table[indices] and self.chance(0.5) else narrower)

    def filled(self, forms, indices, depth, **parts):
        parts |= {name: self.number(indices, self.random.integers(depth)) for name in "xy"}
        parts |= {name: self.probability(indices, self.random.integers(depth)) for name in "pq"}
        return self.pick(forms).format(test=self.among(self.tests, indices), **parts)

    def number(self, indices, depth):
        return self.filled(NUMBERS, indices, depth) if depth else self.among(READS, indices)

    def probability(self, indices, depth):
        if depth:
            return self.filled(CHANCES, indices, depth)
        if any(self.chances[own] for own in ("", *indices, indices)) and self.chance(0.7):
            return self.among(self.chances, indices)
        return f"sigmoid({self.number(indices, 0)})"

    def define(self, indices, text):
        name, loops = f"d{len(self.lines)}", self.loops({index: index.upper() for index in indices})
        self.lines.append(f"{name}{f'[{loops}]' * bool(indices)} = {text}")
        return name + f"[{', '.join(indices)}]" * bool(indices)

    def statistic(self, whole):
        over = self.pick([*whole, whole])
        loop = f"for {self.loops({index: index.upper() for index in over})}"
        kept = whole.replace(over, "")
        if self.chance(0.3):
            logit = self.define(whole, self.number(whole, self.pick([0, 1])))
            norm = self.define(kept, f"sum(exp({logit}) {loop})")
            self.chances[whole].append(self.define(whole, f"exp({logit}) / {norm}"))
        else:
            self.chances[kept].append(self.define(kept, self.filled(POOLS, whole, 2, loop=loop)))

    def spec(self):
        whole = self.pick(["n", "nc", "nc"])
        for _ in range(self.pick([1, 2, 3])):
            self.statistic(whole)
        terms = [f"{self.number(whole, depth)} * {self.number(whole, 0)}" for depth in (2, 2, 3)]
        result = self.define(whole, " + ".join(terms))
        keep = self.define(whole, self.among(self.tests, whole) if self.chance(0.3) else 1)
        lines = [*self.lines, f"return {result} per 1 where {keep}"]
        return HEADER + "".join(f"    {line}\n" for line in lines)

    def arguments(self):
        """A softmax over one element would be exactly 1."""
        while min((found := super().arguments())["x"].shape) < 2:
            pass
        return found
