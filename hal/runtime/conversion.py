"""Reaching a cache in a driver's own layout, through that driver's `gather` and `write` kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hal.ops.base import Cache, Part, SlotCopy, Spec
from hal.ops.entries import EntrySpec
from hal.ops.paged import Gather, Write
from hal.ops.span import SPAN
from hal.plugins.kernel import Kernel
from hal.plugins.rows import COLUMNS, Rows
from hal.plugins.tables import TABLE_ALIGN, Tables
from hal.utils.fields import Array
from hal.utils.tensors import aligned, as_bits, to_device


class Converter:
    """The `Access` of a layout that is not the standard one.

    Tokens travel unscaled in the activations' dtype, which holds whatever a cache stores of them.
    """

    def __init__(
        self, gather: Kernel[Spec], write: Kernel[Spec], standard: dict[str, Part]
    ) -> None:
        self.gather, self.write = gather, write
        self.standard = {name: part for name, part in standard.items() if name != SPAN}
        self._setup, self._device = gather.setup, gather.device
        self._packed = gather.spec if isinstance(gather.spec, EntrySpec) else None

    def empty(self, count: int) -> dict[str, Tensor]:
        """Room for so many pages or slots in the standard layout."""
        with torch.inference_mode(False):
            return {
                name: torch.zeros(count, *part.shape, dtype=part.dtype, device=self._device)
                for name, part in self.standard.items()
            }

    def plan_read(self, lane: int, pages: Array, first: int, count: int) -> tuple[Tables, Any]:
        """Tables to upload before `run_read`, and the plan to give it."""
        size = COLUMNS + TABLE_ALIGN + self.gather.metadata
        tables = Tables(self._device, lane, tables=size, lists=len(pages))
        rows = Rows(
            tables,
            start=np.array([0]),
            new=np.array([count]),
            past=np.array([first]),
            keys=np.array([tables.add_list(pages)]),
        )
        return tables, self.gather.plan(rows)

    def run_read(self, plan: Any, cache: Cache, targets: Cache) -> None:
        """Fill `targets`, which are tokens in the stored dtypes."""
        dtype = self._setup.dtype
        if self._packed:
            some = next(iter(targets.values()))
            read = {
                name: some.new_empty(len(some), *shape, dtype=dtype)
                for name, shape in self._packed.vectors().items()
            }
        else:
            read = {
                name: target if target.dtype == dtype else torch.empty_like(target, dtype=dtype)
                for name, target in targets.items()
            }
        self._run(self.gather, plan, Gather(read, dict.fromkeys(read)), cache)
        if self._packed:
            read = self._packed.encode(read)
        for name, target in targets.items():
            if target is not read[name]:
                as_bits(target).copy_(as_bits(read[name].to(target.dtype)))

    def read_tokens(self, cache: Cache, pages: Array, first: int, count: int) -> Cache:
        tokens = {
            name: torch.empty(count, *part.shape[1:], dtype=part.dtype, device=self._device)
            for name, part in self.standard.items()
        }
        if count:
            tables, plan = self.plan_read(0, pages, first, count)
            tables.upload()
            self.run_read(plan, cache, tokens)
        return tokens

    def write_tokens(self, cache: Cache, pages: Array, first: int, tokens: Cache) -> None:
        size, count = self._setup.page_size, len(next(iter(tokens.values())))
        if not count:
            return
        ratio = 1
        if self._packed:
            ratio = self._packed.tokens_per_entry
            tokens = self._packed.decode(tokens, self._setup.dtype)
        positions = np.arange(first + 1, first + count + 1) * ratio - 1
        entries, offsets = np.divmod(positions, size)
        locations = to_device((pages[entries] * size + offsets).astype(np.int32), self._device)
        values = {
            name: aligned(given.to(self._setup.dtype), self.write.alignment)
            for name, given in tokens.items()
        }
        write = Write(values, dict.fromkeys(values), locations, dense=True)
        self._run(self.write, None, write, cache)

    def read_slots(self, cache: Cache, copy: SlotCopy) -> None:
        self._run(self.gather, None, copy, cache)

    def write_slots(self, cache: Cache, copy: SlotCopy) -> None:
        self._run(self.write, None, copy, cache)

    def read_slot(self, cache: Cache, slot: int) -> Cache:
        parts = self.empty(1)
        self.read_slots(cache, SlotCopy(to_device(np.array([slot]), self._device), parts))
        return {name: part[0] for name, part in parts.items()}

    def write_slot(self, cache: Cache, slot: int, parts: Cache) -> None:
        one = {name: part[None] for name, part in parts.items()}
        self.write_slots(cache, SlotCopy(to_device(np.array([slot]), self._device), one))

    def _run(self, kernel: Kernel[Spec], plan: Any, call: Any, cache: Cache) -> None:
        workspace = torch.empty(kernel.workspace, dtype=torch.uint8, device=self._device)
        kernel.run(plan, call, cache, workspace)
