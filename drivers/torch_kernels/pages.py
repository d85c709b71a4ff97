"""Writing tokens into pages, and reading them back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import (
    QUANTISED,
    Array,
    Cache,
    Gather,
    Kernel,
    Rows,
    Scale,
    Write,
    as_bits,
    spans,
    to_device,
)

Cells = tuple[Tensor, ...]  # page and offset


def locate(rows: Rows, which: Array, positions: Array, kernel: Kernel[Any]) -> Cells:
    entries, offsets = np.divmod(positions, kernel.setup.page_size)
    return tuple(to_device(x, kernel.device) for x in (rows.pages(which, entries), offsets))


def read(part: Tensor, cells: Cells, scale: Scale = None) -> Tensor:
    return restored(as_bits(part)[cells].view(part.dtype), scale)


def restored(values: Tensor, scale: Scale) -> Tensor:
    return values.float() if scale is None else values.float() * _number(scale)


def _number(scale: float | Tensor) -> float | Tensor:
    return scale.reshape(()).float() if isinstance(scale, Tensor) else scale


def stored(values: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    if dtype in QUANTISED:
        values = values.float() if scale is None else values.float() / _number(scale)
        if dtype.is_floating_point:
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        else:
            values = values.round().clamp(-127, 127)
    return as_bits(values.to(dtype))


def store(cache: Cache, bits: Cache, where: Tensor, *, dense: bool) -> None:
    """Put `bits[part][i]` in the cache's row `where[i]`. Unless `dense`, that may lie outside."""
    if not len(where):
        return
    pages, size = next(iter(cache.values())).shape[:2]
    if not dense:
        # Dropping entries would wait for the device, so they repeat a valid write instead.
        valid = (where >= 0) & (where < pages * size)
        own = torch.arange(len(where), device=where.device)
        source = torch.where(valid, own, valid.int().argmax())
        where = torch.where(valid, where, 0)[source]
    cells = where // size, where % size
    for name, values in bits.items():
        part = as_bits(cache[name])
        part[cells] = values if dense else torch.where(valid.any(), values[source], part[cells])


class TorchWrite(Kernel[hal.Spec]):
    name = "torch-write"
    specs = (hal.Attention, hal.LatentAttention)
    roles = ("write",)

    def run(self, plan: None, call: Write, cache: Cache, workspace: Tensor) -> None:
        tokens = min(len(call.locations), *map(len, call.values.values()))
        bits = {
            name: stored(values[:tokens], cache[name].dtype, call.scales[name])
            for name, values in call.values.items()
        }
        store(cache, bits, call.locations[:tokens].long(), dense=call.dense)


class TorchGather(Kernel[hal.LatentAttention]):
    name = "torch-gather"
    specs = (hal.LatentAttention,)
    roles = ("gather",)

    def plan(self, rows: Rows) -> tuple[Tensor, Cells]:
        which = np.repeat(np.arange(len(rows.new)), rows.new)
        cells = locate(rows, which, spans(rows.past, rows.new), self)
        return to_device(spans(rows.start, rows.new), self.device), cells

    def run(self, plan: Any, call: Gather, cache: Cache, workspace: Tensor) -> None:
        tokens, cells = plan
        for name, target in call.targets.items():
            target[tokens] = read(cache[name], cells, call.scales[name]).to(target.dtype)
