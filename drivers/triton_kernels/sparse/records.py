"""Device functions for vectors in 8-bit floats with block scales, as `hal.plugins.Record` has them.

Rounding is done on the bits, so that every chip, and the interpreter, stores the same ones.
"""

from dataclasses import dataclass
from math import frexp, gcd

import torch
import triton.language as tl

from hal.plugins import Record

from ..common.language import inline, narrow
from ..common.program import padded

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


@dataclass(frozen=True)
class Packing:
    """What a kernel that reads records needs of their `Record`."""

    channels: int
    width: int  # `channels`, padded
    block: int
    run: int  # the most channels, in a power of two, that always share a scale
    rebias: float  # the worth of an 8-bit float over that of a float16 with its bits
    scales_at: int
    plain_at: int
    aligned: bool  # every record starts on a multiple of 4 bytes

    @staticmethod
    def of(record: Record, aligned: bool = True) -> "Packing":
        width = padded(record.channels)
        return Packing(
            channels=record.channels,
            width=width,
            block=record.block,
            run=gcd(record.block, width),
            rebias=2.0 ** (15 - Fp8.of(record.dtype).bias),
            scales_at=record.scales_at,
            plain_at=record.plain_at,
            aligned=aligned,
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


@inline
def load_bytes(
    source: tl.tensor, index: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    """The floats at `index` from addresses of bytes, or 0. `aligned` is for their size."""
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    if aligned:
        x = tl.load(source.to(tl.pointer_type(dtype)) + index, mask, 0.0)
    else:
        bits = tl.load(source + size * index, mask, 0).to(tl.int32)
        for i in tl.static_range(1, size):
            bits |= tl.load(source + size * index + i, mask, 0).to(tl.int32) << 8 * i
        x = bits.to(tl.int32 if size == 4 else tl.int16).to(dtype, bitcast=True)
    return x


@inline
def load_narrow(
    records: tl.tensor, held: tl.tensor, dtype: tl.constexpr, R: tl.constexpr
) -> tl.tensor:
    """The 8-bit channels of the records at these addresses [n], scaled: [n, R.width], or 0."""
    column, run = tl.arange(0, R.width)[None, :], tl.arange(0, R.width // R.run)[None, :] * R.run
    values = tl.load(records[:, None] + column, held[:, None] & (column < R.channels), 0)
    scaled = held[:, None] & (run < R.channels)
    scales = load_bytes(
        records[:, None] + R.scales_at, run // R.block, scaled, tl.float32, R.aligned
    )
    # The same bits in a float16, but for the sign's place, have another bias. That needs no unit
    # for 8-bit floats. Their NaN becomes a number, and its block's scale is NaN.
    halves = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    x = halves.to(tl.float16, bitcast=True).to(tl.float32)
    x = x.reshape([x.shape[0], R.width // R.run, R.run]) * (scales * R.rebias)[:, :, None]
    if dtype == tl.float16:  # its largest values round to 2^16
        x = tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return narrow(x.reshape([x.shape[0], R.width]), dtype)
