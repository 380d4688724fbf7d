"""Reads frozen dataclasses back from the JSON form that `dataclasses.asdict` gives them."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
_field_types = functools.cache(typing.get_type_hints)


class UnknownFieldError(KeyError):
    """A later release wrote the record."""


def restore(cls: type[T], data: Any) -> T:
    return typing.cast(T, _restore(cls, data))


def _restore(annotation: Any, data: Any) -> Any:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _restore(args[0], data)
    if origin is tuple:
        item_types = [args[0]] * len(data) if args[-1] is ... else args
        return tuple(_restore(*pair) for pair in zip(item_types, data, strict=True))
    if origin is dict:
        return {key: _restore(args[1], value) for key, value in data.items()}
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        fields = _field_types(annotation)
        if unknown := data.keys() - fields.keys():
            raise UnknownFieldError(min(unknown))
        return annotation(**{key: _restore(fields[key], value) for key, value in data.items()})
    if isinstance(annotation, type) and issubclass(annotation, tuple):  # a named tuple
        return annotation(*map(_restore, _field_types(annotation).values(), data))
    return data
