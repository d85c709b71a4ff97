"""Recognising tensors that are like those of the call before, in one call to torch's C++."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

Guard: TypeAlias = Callable[[tuple[Any, ...]], bool]

# Not a public name of torch. Where it is gone, every call reads its tensors from Python.
_GUARDS: Any = getattr(getattr(getattr(torch._C, "_dynamo", 0), "guards", 0), "TensorGuards", None)


def never(tensors: tuple[Any, ...]) -> bool:
    return False


def guard_for(tensors: tuple[Tensor | None, ...], addressed: Sequence[bool], align: int) -> Guard:
    """A quick yes for tensors of these shapes, strides, dtypes and devices, with None in the same
    places. Those that are `addressed` must start on a multiple of `align`, here and there.

    A no means nothing: torch also says it for one tensor given twice.
    """
    if _GUARDS is None:
        return never
    given = [at for at, tensor in enumerate(tensors) if tensor is not None]
    absent = [at for at, tensor in enumerate(tensors) if tensor is None]
    placed = [at for at in given if addressed[at]]
    pick = itemgetter(*given) if len(given) > 1 else itemgetter(slice(given[0], given[0] + 1))
    check = _GUARDS(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def guard(others: tuple[Any, ...]) -> bool:
        if not check(*pick(others)):
            return False
        for at in absent:
            if others[at] is not None:
                return False
        for at in placed:  # noqa: SIM110 (a generator takes twice the time)
            if others[at].data_ptr() % align:
                return False
        return True

    return guard if guard(tensors) else never
