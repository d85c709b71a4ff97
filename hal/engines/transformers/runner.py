"""A model with its runtime and its pool: it turns rows of sequences into logits."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.engines.transformers.graphs import Graphs
from hal.engines.transformers.model import PackedModel

# Of the free memory. The rest is left to activations and logits.
CACHE_SHARE = 0.7


class Row(NamedTuple):
    """One sequence's share of a step, as `Pool.plan` takes it."""

    sequence: hal.Sequence
    tokens: list[int]
    drafts: int = 0


class Piece(NamedTuple):
    """The tokens `start` to `stop` of one row."""

    row: int
    start: int
    stop: int


def pieces(lengths: Sequence[int], begin: int, end: int) -> Iterator[Piece]:
    """What the packed tokens `begin` to `end` hold, of rows of these lengths."""
    for row, (first, last) in enumerate(pairwise(accumulate(lengths, initial=0))):
        if first < end and last > begin:
            yield Piece(row, start=max(begin, first) - first, stop=min(end, last) - first)


def free_memory(driver: hal.Driver) -> int:
    """With the blocks that torch has kept from earlier tensors, which it gives up when it must."""
    free, device = driver.free_memory(), driver.device
    if device.type == "cpu":
        return free
    module = torch.get_device_module(device)
    return int(free + module.memory_reserved(device) - module.memory_allocated(device))


def return_memory(device: torch.device) -> None:
    """Give the caches of a dropped runner back to the device, so that they count as free."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()


class Runner:
    """`budget` gives the pool's bytes, once there is a runtime to measure sequences with."""

    def __init__(
        self,
        model: PackedModel,
        driver: hal.Driver,
        limits: hal.Limits,
        *,
        budget: Callable[[hal.Runtime], int | str],
        eager: bool,
    ) -> None:
        self.model = model
        self.runtime = driver.open(model.layers, limits, dtype=model.dtype, shared=model.shared)
        self.pool = hal.Pool(self.runtime, budget(self.runtime))
        self.memory = self.pool.stats.memory
        # It searches among layouts, which takes milliseconds.
        self._memory_for = lru_cache(16)(partial(hal.Pool.memory_for, self.runtime))
        self._graphs = None if eager or limits.lanes > 1 else Graphs(model, self.runtime)

    def serves(self, limits: hal.Limits, lengths: list[int]) -> bool:
        """Whether it takes every step within these limits, with all these sequences at once."""
        own = self.runtime.limits
        return (
            own.rows >= limits.rows
            and own.tokens >= limits.tokens
            and own.context >= limits.context
            and own.drafts == limits.drafts
            and self._memory_for(tuple(lengths)) <= self.memory
        )

    def logits(self, rows: list[Row], *, inputs: Tensor, keep: Sequence[int]) -> Tensor:
        """Run a step, replayed or in micro-batches. The result lasts until the next step.

        Args:
            inputs: The packed tokens and their positions, [2, T].
            keep: The packed tokens whose logits are wanted, in order.
        """
        lengths, count = [len(row.tokens) for row in rows], inputs.shape[1]
        if self._graphs and (bucket := self._graphs.bucket(tokens=count, max_new=max(lengths))):
            every = self._graphs.replay(self.pool.plan(rows, bucket=bucket), bucket, inputs)
            return every if len(keep) == count else every[list(keep)]

        inputs = inputs.to(self.runtime.driver.device)
        parts = min(self.runtime.limits.lanes, count)
        marks = [part * count // parts for part in range(parts + 1)]
        logits, step = [], None
        for lane, (begin, end) in enumerate(pairwise(marks)):
            own = [_part_of(rows[piece.row], piece) for piece in pieces(lengths, begin, end)]
            step = self.pool.plan(own, lane=lane, after=step)
            ids, positions = inputs[:, None, begin:end]
            kept = [index - begin for index in keep if begin <= index < end]
            logits.append(self.run(step, keep=kept, input_ids=ids, position_ids=positions))
        return logits[0] if parts == 1 else torch.cat(logits)

    def run(self, step: hal.Step, *, keep: list[int], **inputs: Any) -> Tensor:
        """Run a planned step eagerly, on any of the model's own inputs."""
        kept = torch.tensor(keep, dtype=torch.long).to(
            self.runtime.driver.device, non_blocking=True
        )
        with torch.inference_mode():  # which makes every small operator cheaper
            return self.model.logits(step, runtime=self.runtime, keep=kept, **inputs)


def _part_of(row: Row, piece: Piece) -> Row:
    later = len(row.tokens) - piece.stop
    return Row(row.sequence, row.tokens[piece.start : piece.stop], max(0, row.drafts - later))
