"""The exceptions, and the checks of single values."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

INT32_MAX = 2**31 - 1


class HalError(Exception):
    """A refusal. It comes before anything is written, and names the value and the limit."""


class OutOfCache(HalError):
    """A pool has no room, even after evicting. No sequence has changed."""


def require_int(name: str, value: object, least: int = 1, most: int = INT32_MAX) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise HalError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise HalError(f"{name} is {value}, and must be {bound}")
    return int(value)


def use_python_numbers(frozen: object) -> None:
    """Replace a frozen dataclass's NumPy numbers, whose arithmetic would overflow."""
    for name, value in list(vars(frozen).items()):
        if isinstance(value, np.generic):
            object.__setattr__(frozen, name, value.item())


def require_names(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Collection) or not all(isinstance(x, str) for x in value):
        raise HalError(f"{name} must be a list of names, not {value!r:.80}")
    return list(value)


def require_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise HalError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def require_multiple(name: str, value: int, of_name: str, of: int) -> None:
    if value % of:
        raise HalError(f"{name} is {value}, and must be a multiple of {of_name}, which is {of}")
