"""Vectors in 8-bit floats, with a scale for each block of channels.

A block's scale is the least power of two, from 2^-126 up, at which its largest value fits. Scaling
is then exact, so every device stores the same bits. A block that is not all finite gets NaN.
"""

from dataclasses import dataclass
from math import frexp

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.ops.base import require_dtype

BLOCK_SCALED = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LEAST_EXPONENT = -126
FIELD_ALIGN = 16  # bytes


def check_block_scaled(dtype: torch.dtype | None) -> None:
    if dtype is not None:
        require_dtype("cache_dtype", dtype, BLOCK_SCALED)


def quantise(blocks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[..., block] -> the values in `dtype`, and their float32 scales [...]."""
    blocks = blocks.float()
    largest = blocks.abs().amax(-1)
    # Adding this to a float's bits carries into its exponent if its mantissa is above the type's.
    mantissa, exponent = frexp(torch.finfo(dtype).max)
    carry = (1 << 23) - 1 - int((2 * mantissa - 1) * (1 << 23))
    biased = (((largest.view(torch.int32) + carry) >> 23) - (exponent - 1)).clamp(min=1)
    scales = torch.where(largest.isfinite(), (biased << 23).view(torch.float32), torch.nan)
    return (blocks / scales[..., None]).to(dtype), scales


def rounded(values: Tensor, dtype: torch.dtype, block: int) -> Tensor:
    """What a cache gives back for these values, in float64. It is for the references."""
    blocks: Tensor = values.double().unflatten(-1, (-1, block))
    needed = blocks.abs().amax(-1, keepdim=True) / torch.finfo(dtype).max
    scales = needed.log2().ceil().clamp(min=LEAST_EXPONENT).exp2()
    return ((blocks / scales).float().to(dtype).double() * scales).flatten(-2)


@dataclass(frozen=True)
class Record:
    """A vector's bytes: its 8-bit channels, their float32 scales, and its other channels.

    Each of the three is padded with zeros to a multiple of 16 bytes.
    """

    channels: int  # of 8 bits
    block: int
    plain: int  # channels after those, in `plain_dtype`
    dtype: torch.dtype
    plain_dtype: torch.dtype

    @property
    def blocks(self) -> int:
        return self.channels // self.block

    @property
    def scales_at(self) -> int:
        return _padded(self.channels)

    @property
    def plain_at(self) -> int:
        return self.scales_at + _padded(4 * self.blocks)

    @property
    def bytes(self) -> int:
        return self.plain_at + _padded(self.plain * self.plain_dtype.itemsize)

    def pack(self, vectors: Tensor) -> Tensor:
        """[..., channels + plain] -> uint8 [..., bytes]"""
        narrow, plain = vectors.split([self.channels, self.plain], -1)
        values, scales = quantise(narrow.unflatten(-1, (self.blocks, self.block)), self.dtype)
        fields = [values.flatten(-2), scales]
        if self.plain:
            fields.append(plain.to(self.plain_dtype))
        each = (_as_bytes(field) for field in fields)
        return torch.cat([pad(field, (0, -field.shape[-1] % FIELD_ALIGN)) for field in each], -1)

    def unpack(self, records: Tensor) -> Tensor:
        """The reverse, in float32, and within the range of `plain_dtype`."""
        records = records.flatten().view(records.shape)  # with the strides that `view` needs
        values = records[..., : self.channels].view(self.dtype).float()
        scales = records[..., self.scales_at :].view(torch.float32)[..., : self.blocks, None]
        narrow: Tensor = (values.unflatten(-1, (self.blocks, self.block)) * scales).flatten(-2)
        largest = torch.finfo(self.plain_dtype).max  # which 8 bits round up to a power of two
        narrow.clamp_(-largest, largest)
        if not self.plain:
            return narrow
        plain = records[..., self.plain_at :].view(self.plain_dtype)[..., : self.plain]
        return torch.cat([narrow, plain.float()], -1)


def _padded(size: int) -> int:
    return size + -size % FIELD_ALIGN


def _as_bytes(field: Tensor) -> Tensor:
    return (
        field[..., None].clone(memory_format=torch.contiguous_format).view(torch.uint8).flatten(-2)
    )
