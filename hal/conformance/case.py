"""How a case is declared, and the list of all of them.

    @case()
    @each("name", CACHED)
    @each("past, new", [(0, 6), (7, 1)])
    def what_holds(rig: Rig, past: int, new: int) -> None: ...

A function gets what it names: its axes, `trial`, `driver`, `dtype`, or `rig`, which is open on the
catalogue's layer `name`. It runs in each dtype if it takes `trial`, `rig` or `dtype`.
"""

import functools
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from hal.conformance import cases

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
F = TypeVar("F", bound=Callable[..., None])


class Declined(Exception):
    """The case does not apply to this driver, or the driver does not serve its layers."""


@dataclass(frozen=True)
class Traits:
    on_device: bool = False
    """It needs a real accelerator."""
    every_dtype: bool = False
    """It runs in all dtypes even where a run is narrowed to some."""
    one_dtype: bool = False
    """The dtype makes no difference to it, so it runs once, in float32."""
    slow: bool = False
    """A quick run leaves it out."""
    fresh: bool = False
    """It needs a process in which nothing has run."""
    role: str | None = None
    """The role of the kernel that it is about, if that is not the mixer's own."""


@dataclass(frozen=True)
class Case:
    id: str
    function: Callable[..., None]
    arguments: Mapping[str, Any]
    dtype: str | None
    traits: Traits


_DECLARED: dict[Callable[..., None], Traits] = {}
_AXES: dict[Callable[..., None], list[list[dict[str, Any]]]] = {}


def case(**traits: Any) -> Callable[[F], F]:
    """Declare a case. The keywords are the fields of `Traits`."""

    def declare(function: F) -> F:
        _DECLARED[function] = Traits(**traits)
        return function

    return declare


def each(names: str, values: Iterable[Any]) -> Callable[[F], F]:
    """Repeat a case for each value. With several names, a value is a tuple."""
    keys = names.split(", ")
    axis = [dict(zip(keys, value if len(keys) > 1 else [value], strict=True)) for value in values]

    def add(function: F) -> F:
        _AXES.setdefault(function, []).insert(0, axis)
        return function

    return add


def _label(value: Any) -> str:
    """Text that needs no quotes in a shell, and means nothing to a pattern."""
    if isinstance(value, Mapping):
        return "_".join(f"{_label(key)}={_label(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_label, value)) or "none"
    if isinstance(value, torch.Tensor):
        return "tensor"
    return re.sub(r"[^\w.=-]+", "_", str(value).replace("torch.", "")).strip("_")


def _expand(function: Callable[..., None], traits: Traits) -> Iterator[Case]:
    stem = [function.__module__.rpartition(".")[2], function.__name__]
    typed = {"trial", "rig", "dtype"} & inspect.signature(function).parameters.keys()
    for dtype in DTYPES if typed and not traits.one_dtype else [None]:
        for choice in itertools.product(*_AXES.get(function, ())):
            labels = [_label(list(values.values())) for values in choice]
            arguments = {key: value for values in choice for key, value in values.items()}
            name = "/".join([*stem, *labels, *([dtype] if dtype else [])])
            yield Case(name, function, arguments, dtype, traits)


@functools.cache
def all_cases() -> Mapping[str, Case]:
    """Every case by id, file by file."""
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    found: dict[str, Case] = {}
    for function in sorted(_DECLARED, key=lambda declared: declared.__module__):
        for one in _expand(function, _DECLARED[function]):
            if found.setdefault(one.id, one) is not one:
                raise ValueError(f"two cases have the id {one.id}")
    return found
