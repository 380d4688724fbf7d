"""Generates logarithms and quotients of weighted exponentials, as the stabiliser meets them."""

import numpy as np

HEADER = "loss f(x: float[N, C], w: float[N, C], u: float[C], g: int[C], m: bool[N, C]):\n"
# In these, P is a positive term, Q one that may be zero, S one of either sign, and k a new index.
RULES = {
    "X": ["x[n, {c}]", "x[n, {c}]", "(-x[n, {c}])", "(x[n, {c}] * u[{c}])", "u[{c}]", "x[n, 0]"],
    "P": [
        "exp(X)", "exp(X)", "sigmoid(X)", "(exp(X) / (1 + u[{c}] ** 2))", "(P * P)", "(P / P)",
        "(P + Q)", "(Q + P)", "(Q + 0.5)", "(P ** 1.5)", "(P ** -1)", "sqrt(P)", "(1 / P)", "[sum P]",
        "[mean P]", "(P if m[n, {c}] else P)", "(sigmoid(u[{c}] ** 2 + 3) - sigmoid(sin(X)))",
        "(1 - tanh(X) ** 2)", "(stop_gradient(P))", "([sum Q] + P)", "(exp(1 + X ** 2) - 1)",
    ],
    "Q": [
        "(w[n, {c}] * P)", "(P * w[n, {c}])", "(w[n, {c}] * P)", "w[n, {c}]", "(Q + Q)", "(Q / P)",
        "(m[n, {c}] * P)", "[sum Q]", "[sum Q]", "[mean Q]", "[some Q]", "[some Q]", "[some P]", "P",
        "(Q * Q)", "(stop_gradient(Q))",
    ],
    "S": [
        "(u[{c}] * Q)", "(Q - Q)", "(-S)", "[sum S]", "[some S]", "(S / P)", "(S + X)", "Q",
        "(exp(X) - 1)", "(sigmoid(X) - sigmoid(X))", "(stop_gradient(S))",
    ],
    "E": ["log(P)", "log(Q)", "log(1 + Q)", "(S / P)", "(S / Q)", "log(Q / Q)", "(S * (1 / P))"],
}  # fmt: skip
FILTERS = ["{k} <= {c}", "{k} > {c}", "{k} >= {c}", "{k} < {c}", "g[{k}] == {c}", "m[n, {k}]"]
DEEPEST = 4


def exponential_case(seed):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def term(kind, index, depth):
        rule = pick(RULES[kind][: None if depth < DEEPEST else 1 if kind == "S" else 3])
        text, rest = "", rule.format(c=index)
        while rest:
            if rest.startswith(("[sum ", "[mean ", "[some ")):
                fold, _, rest = rest[1:].partition(" ")
                inner, k, rest = rest[0], f"k{depth}", rest[2:]
                condition = f" if {pick(FILTERS).format(k=k, c=index)}" if fold == "some" else ""
                body = term(inner, k, depth + 1)
                text += f"{fold.replace('some', 'sum')}({body} for {k} in C{condition})"
            else:
                text += term(rest[0], index, depth + 1) if rest[0] in RULES else rest[0]
                rest = rest[1:]
        return text

    text = (
        f"{HEADER}    e[n in N, c in C] = {term('E', 'c', 0)}\n    return e[n, c] where m[n, c]\n"
    )
    shape = 2, 4
    return text, {
        "x": random.normal(size=shape),
        "w": random.uniform(0.2, 2, shape) * (random.random(shape) < 0.8),
        "u": random.normal(size=shape[1]),
        "g": random.integers(shape[1], size=shape[1]),
        "m": random.random(shape) < 0.7,
    }
