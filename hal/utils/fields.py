"""Reading an engine's lists, arrays and CPU tensors as checked integers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hal.errors import HalError

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = Sequence[int] | Array | torch.Tensor
Table: TypeAlias = Sequence[Ints] | Array | torch.Tensor
ByGroup: TypeAlias = T | Mapping[str, T]
INT64, UINT64 = np.dtype(np.int64), np.dtype(np.uint64)  # NumPy is slower given a type


def on_host(name: str, values: Any) -> Any:
    """A sequence or an array with at least one axis."""
    if type(values) is np.ndarray and values.ndim:
        return values
    if isinstance(values, torch.Tensor):
        if values.device.type != "cpu":
            raise HalError(
                f"{name} is on {values.device}, and must be on the CPU: only past, pages, slots "
                "and sources may be on the runtime's device, after open(device_lengths=True)"
            )
        if values.is_floating_point():
            raise HalError(f"{name} must hold integers, not {values.dtype}")
        values = values.numpy()
    if isinstance(values, np.ndarray):
        if values.ndim:
            return values
    elif isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return values if isinstance(values, list | tuple | range) else list(values)
    raise HalError(f"{name} must be a list, an array or a CPU tensor, not {values!r:.80}")


def as_ints(name: str, values: Any, axes: int = 1) -> Array:
    if type(values) is np.ndarray and values.ndim == axes == 1 and values.dtype.kind in "iu":
        return values.astype(INT64)
    values = on_host(name, values)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HalError(f"{name} must hold integers on the CPU: {error}") from None
    if not len(array):
        return np.zeros((0,) * axes, np.int64)
    if array.ndim != axes:
        raise HalError(f"{name} has shape {list(array.shape)}, and must have {axes} axes")
    if array.dtype.kind not in "iu":
        raise HalError(f"{name} must hold integers of at most 64 bits, not {values!r:.80}")
    return array.astype(np.int64)  # a copy: the engine may reuse its buffer


def pick(name: str, values: Any, rows: Array, count: int) -> Any:
    """The entries of some rows, from a field that must have `count`. The others are not read."""
    values = on_host(name, values)
    if len(values) != count:
        raise HalError(f"{name} has {len(values)} entries, and the batch has {count} rows")
    if len(rows) == count:
        return values
    return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]


def largest(values: Array) -> int:
    """Of integers, or 0 of none. A negative one counts as larger than all others."""
    unsigned = values.view(UINT64) if values.itemsize == 8 else values.astype(UINT64)
    return int(unsigned.item(unsigned.argmax())) if len(values) else 0  # faster than max


def require_range(name: str, values: Array, most: int, limit: str, rows: Array | None) -> None:
    """Refuse the first value outside 0..most. `rows` gives the row of each, for the message."""
    if largest(values) > most:
        at = int(np.argmax((values < 0) | (values > most)))
        where = "" if rows is None else f"row {rows[at]}: "
        raise HalError(f"{where}{name} is {values[at]}, and must be from 0 to {most} ({limit})")


def first_repeat(values: Array) -> Array:
    """The indices of the smallest value that occurs more than once; empty if none does."""
    ordered = values.copy()
    ordered.sort()
    (repeats,) = (ordered[1:] == ordered[:-1]).nonzero()
    return np.flatnonzero(values == ordered[repeats[0]]) if len(repeats) else repeats


def for_group(name: str, value: Any, group: str, groups: Mapping[str, object]) -> Any:
    """A value given for all cache groups, or this group's entry in a dict; None if it has none."""
    if value is None or type(value) is np.ndarray or not isinstance(value, Mapping):
        return value
    for key in value:
        if key not in groups:
            raise HalError(f"{name} names the cache group {key!r}; the groups are {list(groups)}")
    return value.get(group)


def each_group(value: Any, change: Callable[[Any, str | None], Any]) -> Any:
    """A field, changed as a whole or group by group."""
    if isinstance(value, Mapping):
        return {group: change(entry, group) for group, entry in value.items()}
    return None if value is None else change(value, None)


def starts(counts: Array) -> Array:
    """Where each of several packed runs begins."""
    return np.asarray(np.add.accumulate(counts) - counts)


def spans(first: Array, counts: Array) -> Array:
    """The ranges first[i] .. first[i] + counts[i], joined."""
    return np.asarray(np.repeat(first - starts(counts), counts) + np.arange(counts.sum()))
