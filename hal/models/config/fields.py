"""Typed access to a configuration. A value that is missing or wrong is named."""

import math
import reprlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch

from hal.cache.describe import dtype_name
from hal.errors import INT32_MAX, HalError
from hal.ops.base import FLOATS

_SHORT_NAMES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def shown(value: object) -> str:
    """A value for a message: short, however long or deeply nested it is."""
    return f"{value!r:.80}" if isinstance(value, str) else f"{reprlib.repr(value):.80}"


def parse_dtype(name: str, value: object, allowed: Sequence[torch.dtype] = FLOATS) -> torch.dtype:
    known = {dtype_name(dtype): dtype for dtype in allowed}
    text = str(value) if isinstance(value, str | torch.dtype) else ""
    text = text.strip().lower().removeprefix("torch.")
    if (dtype := known.get(_SHORT_NAMES.get(text, text))) is None:
        raise HalError(f"{name} is {shown(value)}, and must be one of {', '.join(known)}")
    return dtype


@dataclass(frozen=True)
class Fields:
    """One JSON object. Where a method takes several keys, they are spellings of one field."""

    values: Mapping[str, Any]
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        """Whether the key is there, even as null."""
        return key in self.values

    def given(self, *keys: str) -> str | None:
        """The first of the keys that has a value."""
        return next((key for key in keys if self.values.get(key) is not None), None)

    def need(self, *keys: str) -> str:
        if (key := self.given(*keys)) is None:
            names = " or ".join(self.prefix + key for key in keys)
            raise HalError(f"the configuration lacks {names}")
        return key

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise HalError(f"{self.prefix}{key} is {shown(self.values[key])}, and must be {wanted}")

    def size(self, *keys: str, least: int = 1, most: int = INT32_MAX) -> int:
        key = self.need(*keys)
        value = self.values[key]
        whole = type(value) is int or (type(value) is float and value.is_integer())
        if not (whole and least <= value <= most):
            self.refuse(key, f"an integer from {least} to {most}")
        return int(value)

    def nullable_size(self, key: str) -> int | None:
        """Null is an answer. Absence is not: it stands for a default in the model's own code."""
        return None if key in self and not self.given(key) else self.size(key)

    def number(self, key: str, *, zero: bool = False) -> float:
        value = _as_float(self.values[self.need(key)])
        if not (0 < value < math.inf or (zero and value == 0)):
            self.refuse(key, f"a finite number {'from' if zero else 'above'} 0")
        return value

    def bounds(self, key: str) -> tuple[float, float]:
        pair = [_as_float(value) for value in self.entries(key)]
        if len(pair) != 2 or not (0 <= pair[0] <= pair[1] and pair[0] < math.inf):
            self.refuse(key, "[low, high] with 0 <= low <= high")
        return pair[0], pair[1] if pair[1] < torch.finfo(torch.float32).max else math.inf

    def flag(self, key: str) -> bool:
        if self.given(key) and not isinstance(self.values[key], bool):
            self.refuse(key, "true or false")
        return bool(self.values.get(key))

    def text(self, *keys: str) -> str:
        key = self.need(*keys)
        if not isinstance(self.values[key], str):
            self.refuse(key, "a string")
        return str(self.values[key])

    def dtype(self, *keys: str) -> torch.dtype | None:
        key = self.given(*keys)
        return None if key is None else parse_dtype(self.prefix + key, self.values[key])

    def entries(self, key: str) -> Sequence[Any]:
        value = self.values[self.need(key)]
        if not isinstance(value, list | tuple):
            self.refuse(key, "a list")
        return value

    def inner(self, *keys: str) -> "Fields":
        key = self.need(*keys)
        if not isinstance(self.values[key], Mapping):
            self.refuse(key, "an object")
        return Fields(self.values[key], f"{self.prefix}{key}.")

    def over(self, changes: Mapping[str, Any]) -> "Fields":
        """A view with some values changed. A copy for each layer of a huge file would be slow."""
        return Fields(ChainMap(dict(changes), cast(dict[str, Any], self.values)), self.prefix)


def _as_float(value: object) -> float:
    """NaN, which passes no comparison, for anything but a number."""
    if isinstance(value, Mapping) and value.get("__float__") == "Infinity":  # transformers 5
        return math.inf
    if isinstance(value, bool) or not isinstance(value, int | float):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
