"""Runs a spec word for word, an element at a time, from its syntax tree.

lossc's interpreter takes IR that the constructors have simplified. This shares only the parser.
Every index needs a stated range, and the loss must return one element of a definition.
"""

import dataclasses
import functools
import itertools
import math
import operator

import numpy as np

from lossc.grammar import syntax as s
from lossc.grammar.parser import parse


def times(a, b):
    return np.where((a == 0) | (b == 0), 0.0, a * b)[()]


@dataclasses.dataclass
class Jet:
    """A float with its first and second derivatives by each input element."""

    value: float
    slope: np.ndarray | float = 0.0
    curve: np.ndarray | float = 0.0

    def through(self, value, first, second=0.0):
        curve = times(first, self.curve) + times(second, self.slope**2)
        return Jet(value, times(first, self.slope), curve)

    def __add__(self, other):
        return Jet(self.value + other.value, self.slope + other.slope, self.curve + other.curve)

    def __neg__(self):
        return self.through(-self.value, -1.0)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        left, right = self.through(0.0, other.value), other.through(0.0, self.value)
        mixed = Jet(times(self.value, other.value), 0.0, 2 * times(self.slope, other.slope))
        return left + right + mixed

    def __truediv__(self, other):
        v = other.value
        quotient = self * other.through(1 / v, -1 / v**2, 2 / v**3)
        return dataclasses.replace(quotient, value=self.value / v)


def jet(x):
    return x if isinstance(x, Jet) else Jet(np.float64(x))


def plain(x):
    return x.value if isinstance(x, Jet) else x


def total(terms):
    return sum(map(jet, terms), jet(0))


def mean(terms):
    return total(terms) / jet(len(terms)) if terms else jet(0)


def extreme(sign, terms):
    """An integer one is never taken over nothing."""
    if terms and not any(isinstance(term, Jet) for term in terms):
        return sign * max(sign * term for term in terms)
    terms = [*map(jet, terms)]
    best = sign * np.max([sign * term.value for term in terms], initial=-np.inf)
    return dataclasses.replace(mean([term for term in terms if term.value == best]), value=best)


def position(sign, terms):
    return int(np.argmax([sign * plain(term) for term in terms])) if terms else -1


def smooth(name, x):
    return jet(x).through(*SMOOTH[name](jet(x).value))


def logsumexp(terms):
    peak = jet(plain(extreme(1, terms)))
    if not np.isfinite(peak.value):
        return Jet(peak.value, *[math.nan if terms else 0.0] * 2)
    return peak + smooth("log", total(smooth("exp", jet(term) - peak) for term in terms))


def clamp(*operands):
    x, low, high = map(plain, operands)
    chosen = operands[1 if x < low else 2 if x > high else 0]
    return jet(chosen) if any(isinstance(each, Jet) for each in operands) else chosen


def power(x, p):
    v, p = jet(x).value, plain(p)
    return jet(x).through(v**p, p * v ** (p - 1), times(p * (p - 1), v ** (p - 2)))


def sigmoid(v):
    return 1 / (1 + np.exp(-v))


SMOOTH = {
    "exp": lambda v: (np.exp(v),) * 3,
    "log": lambda v: (np.log(v), 1 / v, -1 / v**2),
    "sqrt": lambda v: (np.sqrt(v), 0.5 / np.sqrt(v), -0.25 / v**1.5),
    "sin": lambda v: (np.sin(v), np.cos(v), -np.sin(v)),
    "tanh": lambda v: (np.tanh(v), np.cosh(v) ** -2, -2 * np.tanh(v) / np.cosh(v) ** 2),
    "sigmoid": lambda v: (sigmoid(v), (d := sigmoid(v) * sigmoid(-v)), -d * np.tanh(v / 2)),
    "relu": lambda v: (np.maximum(v, 0), float(v > 0)),
    "abs": lambda v: (abs(v), np.sign(v)),
    "stop_gradient": lambda v: (v, 0.0),
}
FOLDS = {
    "sum": total,
    "mean": mean,
    "max": functools.partial(extreme, 1),
    "min": functools.partial(extreme, -1),
    "logsumexp": logsumexp,
}
FUNCTIONS = {name: functools.partial(smooth, name) for name in SMOOTH} | {
    "abs": lambda x: smooth("abs", x) if isinstance(x, Jet) else abs(x),
    "max": lambda *pair: extreme(1, pair),
    "min": lambda *pair: extreme(-1, pair),
    "logaddexp": lambda *pair: logsumexp(pair),
    "clamp": clamp,
    "float": jet,
}
ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


class Literal:
    def __init__(self, text, arguments, wrt):
        (block,) = parse(text, "<literal>")
        self.names = dict(arguments) | {"inf": jet(math.inf)}
        for parameter in block.parameters:
            given = np.asarray(arguments[parameter.name.name])
            sizes = zip(parameter.shape or (), given.shape, strict=True)
            self.names |= {dim.name: size for dim, size in sizes}
        self.ends = np.cumsum([arguments[name].size for name in wrt])
        self.starts = dict(zip(wrt, [0, *self.ends], strict=False))
        *definitions, self.result = block.body
        self.definitions = {each.name.name: each for each in definitions}
        self.read = functools.cache(self.read)

    def run(self, reduction):
        """The value, the gradients and the Hessian's diagonals."""
        result, definition = self.result, self.definitions[self.result.value.tensor.name]
        with np.errstate(all="ignore"):
            kept = self.points(definition.binders, {}, result.where)
            loss = total(self.value(result.value, at) for at in kept)
            if reduction == "mean":
                count = total(self.value(result.per, at) for at in kept)
                loss = loss / count if count.value else jet(0)
        parts = (
            np.split(d + np.zeros(self.ends[-1]), self.ends[:-1]) for d in (loss.slope, loss.curve)
        )
        return loss.value, *parts

    def points(self, binders, at, condition):
        extents = (
            b.extent.children[0] if isinstance(b.extent, s.Call) else b.extent for b in binders
        )
        every = itertools.product(*(range(self.value(extent, at)) for extent in extents))
        points = (at | {b.index.name: i for b, i in zip(binders, p, strict=True)} for p in every)
        return [point for point in points if not condition or self.value(condition, point)]

    def read(self, name, places):
        if definition := self.definitions.get(name):
            at = {b.index.name: i for b, i in zip(definition.binders, places, strict=True)}
            if at not in self.points(definition.binders, {}, None):
                raise IndexError(name)
            return self.value(definition.value, at)
        array = self.names[name]
        if not all(0 <= i < size for i, size in zip(places, array.shape, strict=True)):
            raise IndexError(name)
        if array.dtype.kind != "f":
            return int(array[places])
        own = self.starts[name] + np.ravel_multi_index(places, array.shape)
        return Jet(np.float64(array[places]), 1.0 * (np.arange(self.ends[-1]) == own))

    def value(self, expr, at):
        match expr:
            case s.Number(value=number):
                return jet(number) if isinstance(number, float) else number
            case s.Name(name=name):
                return self.read(name, ()) if name in self.definitions else (self.names | at)[name]
            case s.Read():
                return self.read(expr.tensor.name, tuple(self.value(i, at) for i in expr.children))
            case s.Call():
                return FUNCTIONS[expr.function.name](*(self.value(x, at) for x in expr.children))
            case s.Reduction(function=s.Name(name=name)):
                points = self.points(expr.binders, at, expr.condition)
                terms = [self.value(expr.body, point) for point in points]
                if name in FOLDS:
                    return FOLDS[name](terms)
                best = position(1 if name == "argmax" else -1, terms)
                return points[best][expr.binders[0].index.name] if terms else -1
        return self.operation(
            expr.operator, *(functools.partial(self.value, x, at) for x in expr.children)
        )

    def operation(self, symbol, *lazy):
        match symbol, lazy:
            case "if", (then, condition, otherwise):
                return then() if condition() else otherwise()
            case "and" | "or", _:
                return int((all if symbol == "and" else any)(operand() for operand in lazy))
            case "not" | "-", (operand,):
                return -operand() if symbol == "-" else int(not operand())
        a, b = (operand() for operand in lazy)
        if symbol in COMPARISONS:
            return int(getattr(operator, COMPARISONS[symbol])(plain(a), plain(b)))
        if symbol == "**":
            return power(a, b)
        if symbol == "/" or isinstance(a, Jet) or isinstance(b, Jet):
            a, b = jet(a), jet(b)
        return getattr(operator, ARITHMETIC[symbol])(a, b)
