"""A state kernel's rows as tensors, read from the step's table on the device.

With a bucket their shapes are the bucket's, so a graph serves any batch. Padding rows then compute
on slot 0 and token 0, and store nothing.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, Call, Column, Kernel, Rows, Setup, store_where

S = TypeVar("S", bound=hal.Spec)


class Chunk(NamedTuple):
    """n tokens of each row that reaches so far. A shorter row repeats its last."""

    tokens: Tensor  # [rows, n]
    positions: Tensor
    real: Tensor
    padded: bool  # whether any may not be real

    def store(self, out: Tensor, y: Tensor) -> None:
        """y is [rows, n, ...]."""
        if self.padded:
            values = y.flatten(0, 1).to(out.dtype)
            store_where(out, self.tokens.flatten(), values, self.real.flatten())
        else:
            out[self.tokens] = y.to(out.dtype)


class Group:
    """Rows that run side by side. Those with more than one chunk come longest first."""

    def __init__(self, table: Tensor, new: Array, chunk: int, bucketed: bool) -> None:
        """`new` is the rows' on the host, or with a bucket the most that each may have."""
        columns = table.T.long()
        self.live = columns[Column.SLOT] >= 0 if bucketed else None
        self.slots = columns[Column.SLOT].clamp(min=0)
        self.sources, self.start = columns[Column.SOURCE], columns[Column.START]
        self.past, self.new = columns[Column.PAST], columns[Column.NEW]
        self.end = self.past + self.new
        self.keep = self.end - columns[Column.DRAFTS]  # the length that cannot be withdrawn
        self.chunks = [self._chunk(at, new, chunk) for at in range(0, int(new.max()), chunk)]

    def _chunk(self, first: int, new: Array, size: int) -> Chunk:
        rows, last = np.count_nonzero(new > first), min(first + size, int(new.max()))
        index = torch.arange(first, last, device=self.new.device)
        count = self.new[:rows, None]
        return Chunk(
            tokens=self.start[:rows, None] + torch.minimum(index, count - 1).clamp(min=0),
            positions=self.past[:rows, None] + index,
            real=index < count,
            padded=self.live is not None or bool((new[:rows] < last).any()),
        )

    def store(self, part: Tensor, values: Tensor) -> None:
        """Into the rows' slots."""
        if self.live is None:
            part[self.slots] = values.to(part.dtype)
        else:
            store_where(part, self.slots, values.to(part.dtype), self.live)

    def ring_after(self, ring: Tensor, new: Tensor) -> Tensor:
        """The rings [rows, cells, ...], with the rows' new entries [rows, n, ...] put in."""
        cells, rows = ring.shape[1], torch.arange(len(ring), device=ring.device)[:, None]
        index = (torch.arange(cells, device=ring.device) - self.past[:, None]) % cells
        written = (index < self.new[:, None]).view(*index.shape, *[1] * (ring.dim() - 2))
        return torch.where(
            written, new[rows, index.clamp(max=new.shape[1] - 1)].to(ring.dtype), ring
        )


class Groups:
    """A plan: the rows in groups of at most `size`."""

    def __init__(self, rows: Rows, size: int, chunk: int, fixed: bool) -> None:
        """`fixed` is whether a bucket is to fix the shapes."""
        self._bucketed = fixed and rows.bucket is not None
        self._new = np.full(rows.count, rows.max_new) if self._bucketed else rows.new
        buffer, at, _ = rows.table
        self._table = buffer[at : at + len(self._new) * len(Column)].view(-1, len(Column))
        self._size, self._chunk, self._bucket = size, chunk, rows.bucket
        # A bucket's later steps may have drafts, whatever this one has.
        self.may_draft = self._bucketed or bool(rows.drafts.any())

    def of(self, call: Call) -> Iterator[Group]:
        """A graph must hold the launches that derive them. Otherwise all layers share them."""
        if not len(call.out):  # a bucket's padding, without even a token 0
            return iter(())
        return self._derive() if self._bucket else iter(self._shared)

    @cached_property
    def _shared(self) -> list[Group]:
        return list(self._derive())

    def _derive(self) -> Iterator[Group]:
        for at in range(0, len(self._new), self._size):
            some = slice(at, at + self._size)
            yield Group(self._table[some], self._new[some], self._chunk, self._bucketed)


class StateKernel(Kernel[S]):
    roles = ("long", "short")

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self.capturable = setup.role == "short"
        # A CPU has nothing to wait for, and can then refuse a wrong `past` at once.
        self.host_lengths = setup.driver.device_type == "cpu"
