"""Device functions for vectors in 8-bit floats with block scales, as `hal.plugins.Record` has them.

Rounding is done on the bits, so that every chip, and the interpreter, stores the same ones.
"""

from dataclasses import dataclass
from math import frexp

import torch
import triton.language as tl

from ..common.language import inline

MAGNITUDE, INFINITY, NAN = (tl.constexpr(x) for x in (0x7FFFFFFF, 0x7F800000, 0x7FC00000))
DROPPED = tl.constexpr(20)  # bits of a float32's mantissa
UNDER_HALF = tl.constexpr((1 << 19) - 1)  # of the last bit that is kept


@dataclass(frozen=True)
class Fp8:
    """A float with four bits of exponent and three of mantissa."""

    bias: int
    largest: int  # the bits of the largest finite one, as a float32
    unsigned_zero: bool  # and the bits of -0 mean NaN

    @staticmethod
    def of(dtype: torch.dtype) -> "Fp8":
        info = torch.finfo(dtype)
        return Fp8(
            bias=2 - frexp(info.smallest_normal)[1],
            largest=int(
                torch.tensor(info.max, dtype=torch.float32, device="cpu").view(torch.int32)
            ),
            unsigned_zero=dtype == torch.float8_e4m3fnuz,
        )


@inline
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@inline
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@inline
def _nearest(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The byte of the 8-bit float nearest to x, which is in its range; of two, the even one."""
    size = _bits(x) & MAGNITUDE
    normal = size - ((127 - F.bias) << 23) + UNDER_HALF + ((size >> DROPPED) & 1)
    # The last bit of this float32 is worth the least subnormal, so adding it rounds.
    anchor = tl.full([], (127 - F.bias + 1 + DROPPED) << 23, tl.int32)
    subnormal = _bits(_float(size) + _float(anchor)) - anchor
    byte = tl.where(size < ((128 - F.bias) << 23), subnormal, normal >> DROPPED)
    sign = (_bits(x) >> 24) & 0x80
    if F.unsigned_zero:
        sign = tl.where(byte == 0, 0, sign)
    return byte | sign


@inline
def scaled(blocks: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[n, block] -> the values in the range of F, an `Fp8`, and their scales [n], in float32."""
    if blocks.dtype == tl.bfloat16:  # the interpreter would convert its subnormals wrongly
        blocks = _float(blocks.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    blocks = blocks.to(tl.float32)
    largest = tl.max(_bits(blocks) & MAGNITUDE, 1)
    # The ratio of two floats is at most 2^n if their bits differ by at most n in the exponent.
    exponent = tl.maximum((largest - F.largest + (1 << 23) - 1) >> 23, -126)
    scales = _float(tl.where(largest < INFINITY, (127 + exponent) << 23, NAN))
    return blocks * _float((127 - exponent) << 23)[:, None], scales


@inline
def quantise(blocks: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same with the values rounded, as bytes."""
    values, scales = scaled(blocks, F)
    finite = (scales == scales)[:, None]
    values = tl.where(finite, _nearest(values, F), 0x80 if F.unsigned_zero else 0x7F)
    return values.to(tl.uint8), scales


@inline
def store_bytes(target: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store floats at addresses of bytes, however those are aligned."""
    size: tl.constexpr = x.dtype.primitive_bitwidth // 8
    bits = x.to(tl.int32 if size == 4 else tl.int16, bitcast=True)
    for i in tl.static_range(size):
        tl.store(target + i, (bits >> 8 * i).to(tl.uint8), mask)
