"""Seeded random inputs, so that every run and every column sees the same distributions."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor


class Draw:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self.generator)

    def ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def starts(self, lengths: Iterable[int]) -> Tensor:
        return self.ints(accumulate(lengths, initial=0))

    def shuffled(self, count: int) -> Tensor:
        """Pages or slots 1 to `count` in random order: vLLM reserves index 0."""
        order = torch.randperm(count, device=self.device, generator=self.generator)
        return order.to(torch.int32) + 1
