"""Dataclasses as JSON, for the heartbeats and votes that workers exchange. Their annotations say how to decode them."""

import dataclasses
import enum
import functools
import json
import types
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")


def encode(record: object) -> bytes:
    return json.dumps(_plain(record)).encode()


def decode(kind: type[T], data: bytes) -> T:
    return _decoder(kind)(json.loads(data))  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    """A dataclass becomes the list of its fields, and a dict whose keys JSON cannot hold a list of pairs."""
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
        value = list(value.items())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin = get_origin(kind)
    is_record = dataclasses.is_dataclass(kind)
    annotations: Any = [field.type for field in dataclasses.fields(kind)] if is_record else get_args(kind)
    parts = [_decoder(each) for each in annotations]
    if is_record:
        return lambda values: kind(*(part(value) for part, value in zip(parts, values, strict=True)))
    if origin is types.UnionType:  # only `X | None` is supported
        return lambda value: None if value is None else parts[0](value)
    if origin is dict:
        return lambda pairs: {
            parts[0](key): parts[1](item)
            for key, item in (pairs.items() if isinstance(pairs, dict) else pairs)
        }
    if origin is tuple and ... not in get_args(kind):
        return lambda values: tuple(part(value) for part, value in zip(parts, values, strict=True))
    if origin in (list, tuple):
        return lambda values: origin(map(parts[0], values))
    return kind if isinstance(kind, enum.EnumType) else lambda value: value
