"""The table of elementwise primitives: one record says all that lossc knows of a function.

Rules are lambdas over `m`, the namespace of primitives, and terms with Python's operators.
A primitive runs by its `expansion` into others, or as the scalar math library's function `libm`,
or else as `lc_<name>`, which each target's math header defines.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lossc.ir import special

Rule = Callable[..., Any]


@dataclass(frozen=True)
class Primitive:
    name: str
    arity: int
    reference: Rule  # on NumPy arrays
    # The partial derivative for each argument; None where there is no gradient at all.
    partials: Rule | None = None
    # "numeric" keeps integers; "compare" is numeric and gives a boolean; "test" takes a float,
    # and "number" turns one into an integer.
    typing: Literal["float", "numeric", "compare", "test", "number", "logic", "special"] = "float"
    expansion: Rule | None = None
    libm: str | None = None
    is_costly: bool = False  # worth keeping rather than computing twice
    keeps_nan: bool = True  # a NaN argument always gives NaN
    is_public: bool = True  # a spec may call it by name


def _operator(name: str, arity: int, reference: Rule, partials: Rule | None = None) -> Primitive:
    return Primitive(name, arity, reference, partials, "numeric", is_public=False)


def _comparison(name: str, reference: Rule) -> Primitive:
    return Primitive(name, 2, reference, typing="compare", keeps_nan=False, is_public=False)


def _logic(name: str, arity: int, reference: Rule) -> Primitive:
    return Primitive(name, arity, reference, typing="logic", is_public=False)


def _costly(name: str, reference: Rule, partials: Rule | None, **more: Any) -> Primitive:
    return Primitive(name, 1, reference, partials, is_costly=True, **more)


def _library(name: str, reference: Rule, partials: Rule) -> Primitive:
    return _costly(name, reference, partials, libm=name)


def _tail(m: Any, x: Any) -> Any:
    """exp(-|x|), which sigmoid and softplus of x and of -x all share."""
    return m.exp_nonpositive(-m.abs(x))


def _tanh_tail(m: Any, x: Any) -> Any:
    """sigmoid(-2 |x|), from which tanh and its slope both follow."""
    return m.times(_tail(m, 2 * x), m.inverse_unit(1 + _tail(m, 2 * x)))


def _asinh(m: Any, x: Any) -> Any:
    size = m.abs(x)
    near = size + m.times(size, size / (1 + m.sqrt(1 + m.times(size, size))))
    return _with_sign(m, x, _log_of_twice(m, size, near))


def _acosh(m: Any, x: Any) -> Any:
    return _log_of_twice(m, x, (x - 1) + m.times(m.sqrt(x - 1), m.sqrt(x + 1)))


def _atanh(m: Any, x: Any) -> Any:
    return _with_sign(m, x, 0.5 * m.log1p(2 * m.abs(x) / (1 - m.abs(x))))


def _log_of_twice(m: Any, x: Any, near: Any) -> Any:
    """log1p(near), which far out is log(2 x). There `near` may have overflowed."""
    return m.log1p(m.select(x > _FAR, x, near)) + m.select(x > _FAR, math.log(2), 0.0)


def _with_sign(m: Any, x: Any, size: Any) -> Any:
    return m.pick_by_sign(x, size, -size)


def _share(m: Any, loses: Any, ties: Any) -> Any:
    return m.select(m.not_(loses), m.select(ties, 0.5, 1.0), 0.0)


def _max_partials(m: Any, a: Any, b: Any) -> Any:
    return _share(m, a < b, m.eq(a, b)), _share(m, b < a, m.eq(a, b))


def _clamp_partials(m: Any, x: Any, low: Any, high: Any) -> Any:
    above = m.or_(high < x, high < low)
    below = m.and_(x < low, m.not_(above))
    return m.float(m.not_(m.or_(x < low, above))), m.float(below), m.float(above)


def _atan2_partials(m: Any, y: Any, x: Any) -> Any:
    return m.ratio(x, x * x + y * y), -m.ratio(y, x * x + y * y)


def _no_derivative(m: Any, x: Any) -> Any:
    raise NotImplementedError("lossc differentiates lgamma three times at most")


_FAR = 2.0**56  # 1 is lost beside it, and float32 still holds its square
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

# fmt: off
_TABLE = [
    _operator("add", 2, np.add, lambda m, a, b: (1, 1)),
    _operator("sub", 2, np.subtract, lambda m, a, b: (1, -1)),
    _operator("neg", 1, np.negative, lambda m, x: -1),
    _operator("mul", 2, special.multiply, lambda m, a, b: (b, a)),
    _operator("floordiv", 2, np.floor_divide),
    # Of an integer that a constant divides wherever it matters, so that multiplying undoes it.
    _operator("quotient", 2, np.floor_divide),
    _operator("mod", 2, np.mod, lambda m, a, b: (1, -m.floordiv(a, b))),
    Primitive("div", 2, np.divide, lambda m, a, b: (1 / b, -m.ratio(a / b, b)), is_public=False),
    Primitive("pow", 2, np.power, lambda m, a, b: (b * a ** (b - 1), a**b * m.log(a)),
              is_costly=True, keeps_nan=False, is_public=False),
    # a ** (b - 1), which is the given a ** b over a unless that has left the range.
    Primitive("lower_power", 3, lambda a, b, _: np.power(a, b - 1), keeps_nan=False, is_public=False),
    # IEEE's product, for where zero need not win.
    Primitive("times", 2, np.multiply, lambda m, a, b: (b, a), is_public=False),
    Primitive("fma", 3, lambda a, b, c: a * b + c, is_public=False),
    # a * (1 / b) with zero winning, but without the overflow of 1 / b.
    Primitive("ratio", 2, special.ratio, lambda m, a, b: (1 / b, -m.ratio(m.ratio(a, b), b)),
              is_public=False),
    # A mean's quotient: 0 when the denominator is.
    Primitive("per", 2, lambda a, b: np.where(b == 0, 0.0, a / b),
              lambda m, a, b: (m.per(1, b), -m.per(m.per(a, b), b)),
              expansion=lambda m, a, b: m.select(m.eq(b, 0), 0.0, a / b), is_public=False),
    _comparison("lt", np.less),
    _comparison("le", np.less_equal),
    _comparison("eq", np.equal),
    _comparison("ne", np.not_equal),
    _logic("and", 2, np.logical_and),
    _logic("or", 2, np.logical_or),
    _logic("not", 1, np.logical_not),
    Primitive("select", 3, np.where, lambda m, c, a, b: (0, m.float(c), m.float(m.not_(c))),
              "special", is_public=False),
    Primitive("float", 1, lambda x: x.astype(np.float64), typing="special"),
    Primitive("int", 1, special.truncate, typing="special", keeps_nan=False),
    # Integers in the order of the floats.
    Primitive("ordinal", 1, special.ordinal, typing="number", keeps_nan=False, is_public=False),
    Primitive("isnan", 1, np.isnan, typing="test", expansion=lambda m, x: m.ne(x, x)),
    Primitive("isinf", 1, np.isinf, typing="test", expansion=lambda m, x: m.eq(m.abs(x), math.inf)),
    Primitive("stop_gradient", 1, lambda x: x, expansion=lambda m, x: x),
    # A value, with an operand that it depends on and its slope by that. Each has its best spelling.
    Primitive("sloped", 3, lambda value, x, slope: value, lambda m, value, x, slope: (0, slope, 0),
              expansion=lambda m, value, x, slope: value, is_public=False),
    Primitive("abs", 1, np.abs, lambda m, x: m.sign(x), "numeric"),
    Primitive("sign", 1, np.sign,
              expansion=lambda m, x: m.select(x > 0, 1.0, m.select(x < 0, -1.0, m.abs(x)))),
    Primitive("max", 2, np.maximum, _max_partials, "numeric"),
    Primitive("min", 2, np.minimum, lambda m, a, b: _max_partials(m, b, a), "numeric"),
    Primitive("clamp", 3, lambda x, low, high: np.minimum(np.maximum(x, low), high),
              _clamp_partials, "numeric", lambda m, x, low, high: m.min(m.max(x, low), high)),
    Primitive("relu", 1, lambda x: np.maximum(x, 0.0), lambda m, x: m.float(m.not_(x <= 0))),
    Primitive("floor", 1, np.floor),
    Primitive("ceil", 1, np.ceil, expansion=lambda m, x: -m.floor(-x)),
    Primitive("sqrt", 1, np.sqrt, lambda m, x: 0.5 / m.sqrt(x)),
    Primitive("rsqrt", 1, lambda x: 1 / np.sqrt(x), lambda m, x: -0.5 * m.rsqrt(x) / x,
              expansion=lambda m, x: 1 / m.sqrt(x)),
    _costly("exp", np.exp, lambda m, x: m.exp(x)),
    _costly("exp_nonpositive", np.exp, None, is_public=False),
    _costly("expm1", np.expm1, lambda m, x: m.exp(x)),
    _costly("log", np.log, lambda m, x: 1 / x),
    _costly("log1p", np.log1p, lambda m, x: 1 / (1 + x)),
    _costly("log1p_unit", np.log1p, None, is_public=False),  # on [0, 1]
    Primitive("inverse_unit", 1, np.reciprocal, is_public=False),  # on [1, 2^64]
    Primitive("sigmoid", 1, special.sigmoid, lambda m, x: m.sigmoid(x) * m.sigmoid(-x),
              expansion=lambda m, x: m.times(m.pick_by_sign(x, 1, _tail(m, x)),
                                             m.inverse_unit(1 + _tail(m, x)))),
    Primitive("softplus", 1, lambda x: np.logaddexp(0, x), lambda m, x: m.sigmoid(x),
              expansion=lambda m, x: m.relu(x) + m.log1p_unit(_tail(m, x))),
    Primitive("log_sigmoid", 1, lambda x: -np.logaddexp(0, -x), lambda m, x: m.sigmoid(-x),
              expansion=lambda m, x: -m.softplus(-x)),
    Primitive("logaddexp", 2, np.logaddexp,
              lambda m, a, b: (m.sigmoid(m.gap(a, b)), m.sigmoid(-m.gap(a, b))),
              expansion=lambda m, a, b: m.max(a, b) + m.log1p_unit(_tail(m, m.gap(a, b)))),
    # a - b, but 0 between equal infinities.
    Primitive("gap", 2, lambda a, b: np.where(a == b, 0.0, a - b), lambda m, a, b: (1, -1),
              is_public=False),
    # exp(a - b), for a monotone level at an earlier place of a scan and at a later one.
    Primitive("fade", 2, lambda a, b: np.exp(np.where(a == b, 0.0, a - b)),
              expansion=lambda m, a, b: m.exp(m.gap(a, b)), is_public=False),
    # A maximum that may skip NaN in its first operand, beside a term that passes that on.
    Primitive("larger", 2, np.maximum, is_public=False),
    # Reads the sign bit alone, so that x and -x need no comparison each.
    Primitive("pick_by_sign", 3, lambda x, a, b: np.where(np.signbit(x), b, a), is_public=False),
    _costly("tanh", np.tanh, lambda m, x: m.tanh_slope(x),
            expansion=lambda m, x: m.tanh_given(x, _tanh_tail(m, x))),
    Primitive("tanh_given", 2, lambda x, _: np.tanh(x), is_public=False),
    _costly("tanh_slope", lambda x: 4 * special.sigmoid(2 * x) * special.sigmoid(-2 * x),
            lambda m, x: -2 * (m.tanh(x) * m.tanh_slope(x)), is_public=False,
            expansion=lambda m, x: m.times(_tanh_tail(m, x), 4 - 4 * _tanh_tail(m, x))),
    _costly("sinh", np.sinh, lambda m, x: m.cosh(x)),
    _costly("cosh", np.cosh, lambda m, x: m.sinh(x)),
    _costly("asinh", np.arcsinh,
            lambda m, x: m.select(m.abs(x) > _FAR, 1 / m.abs(x), m.rsqrt(1 + x * x)), expansion=_asinh),
    _costly("acosh", np.arccosh, lambda m, x: m.rsqrt(x - 1) * m.rsqrt(x + 1), expansion=_acosh),
    _costly("atanh", np.arctanh, lambda m, x: 1 / ((1 - x) * (1 + x)), expansion=_atanh),
    _library("sin", np.sin, lambda m, x: m.cos(x)),
    _library("cos", np.cos, lambda m, x: -m.sin(x)),
    _library("tan", np.tan, lambda m, x: 1 + m.tan(x) ** 2),
    _library("asin", np.arcsin, lambda m, x: m.rsqrt((1 - x) * (1 + x))),
    _library("acos", np.arccos, lambda m, x: -m.rsqrt((1 - x) * (1 + x))),
    _library("atan", np.arctan, lambda m, x: 1 / (1 + x * x)),
    Primitive("atan2", 2, np.arctan2, _atan2_partials, libm="atan2", is_costly=True),
    _library("erf", special.erf, lambda m, x: _TWO_OVER_ROOT_PI * m.exp(-(x * x))),
    _library("erfc", special.erfc, lambda m, x: -_TWO_OVER_ROOT_PI * m.exp(-(x * x))),
    _costly("lgamma", special.lgamma, lambda m, x: m.digamma(x)),
    _costly("digamma", lambda x: special.polygamma(0, x), lambda m, x: m.trigamma(x)),
    _costly("trigamma", lambda x: special.polygamma(1, x), lambda m, x: m.tetragamma(x),
            is_public=False),
    _costly("tetragamma", lambda x: special.polygamma(2, x), _no_derivative, is_public=False),
]
# fmt: on

PRIMITIVES = {primitive.name: primitive for primitive in _TABLE}

SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}  # of each operand within a sum
