"""Device functions that all the kernels use, and their repairs for Triton's interpreter."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

from hal.plugins import Column

from . import program

Args: TypeAlias = tl.tuple  # a tuple, mostly with the fields of a class in `arguments`

INTERPRETED = tl.constexpr(program.INTERPRETED)
ABSENT = tl.constexpr(program.ABSENT)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
COLUMNS = tl.constexpr(len(Column))
START, NEW, PAST, PACKED, DRAFTS, SLOT, SOURCE, KEYS = (tl.constexpr(int(c)) for c in Column)


def _interpreted_steps(*bounds: Any, **_for_the_compiler: Any) -> range:
    """Triton 3.6 cannot take a loaded value as a loop's bound under NumPy 2.4 or newer."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else int(b) for b in bounds))


steps: Callable[..., Any] = _interpreted_steps if program.INTERPRETED else tl.range


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a device function. The interpreter would patch all of `tl` on each call."""
    jitted = triton.jit(function)
    return jitted.rewrite() if program.INTERPRETED else jitted


@inline
def rounded(x: tl.tensor, dropped: tl.constexpr) -> tl.tensor:
    """The nearest float32 whose last `dropped` bits are 0; of two, the even one."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + ((1 << dropped) // 2 - 1) + ((bits >> dropped) & 1)) & -(1 << dropped)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@inline
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype)`. The interpreter truncates to bfloat16, so round first."""
    if INTERPRETED and x.dtype != dtype:
        x = x.to(tl.float32)
        if dtype == tl.bfloat16:
            x = rounded(x, 16)
    return x.to(dtype)


@inline
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """total + a·b in float32. The interpreter's bfloat16 arithmetic is garbage."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=precision)


@inline
def when(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`flag & mask`, for a scalar flag. The interpreter broadcasts one as an integer."""
    mask &= flag
    return mask != 0 if INTERPRETED else mask


@inline
def silu(x: tl.tensor, nvidia: tl.constexpr) -> tl.tensor:
    if INTERPRETED or not nvidia:
        y = x / (1 + tl.exp2(x * -LOG2E))
    else:  # the portable form spends half its instructions on subnormal numbers
        y = x * tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [x * -LOG2E], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    return y


@inline
def prefetch(lines: tl.tensor) -> None:
    """Bring them into the L2 cache of an NVIDIA GPU."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, is_pure=False,
            pack=1,
        )  # fmt: skip


@inline
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))  # log1p


@inline
def load_floats(floats: Args, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, whichever type the code in `floats` names; 0 if masked or absent."""
    base, code = floats[:2]
    wide = tl.load(base.to(tl.pointer_type(tl.float32)) + offsets, when(code == 0, mask), 0.0)
    half = (code == 1) | (code == 2)
    bits = tl.load(base.to(tl.pointer_type(tl.int16)) + offsets, when(half, mask), 0)
    brain = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(half, tl.where(code == 1, brain, bits.to(tl.float16, bitcast=True)), wide)


@inline
def store_floats(floats: Args, offsets: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    base, code = floats[:2]
    if code == 0:
        tl.store(base.to(tl.pointer_type(tl.float32)) + offsets, x, mask)
    elif code == 1:
        tl.store(base.to(tl.pointer_type(tl.bfloat16)) + offsets, narrow(x, tl.bfloat16), mask)
    else:
        tl.store(base.to(tl.pointer_type(tl.float16)) + offsets, x.to(tl.float16), mask)


@inline
def load_scale(scale: Args) -> tl.tensor:
    return tl.where(
        scale.code == ABSENT, scale.constant, load_floats(scale, 0, scale.code != ABSENT)
    )


@inline
def at_token(x: Args, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of one head of a token of an activation."""
    return x.base + token * x.token_stride + head * x.head_stride


@inline
def entry_of(rows: Args, row: tl.tensor) -> tl.tensor:
    """The address of a row's entry, to which a column is added."""
    return rows.base + rows.offset + row * COLUMNS


@inline
def load_entry(entry: tl.tensor) -> tuple[tl.tensor, ...]:
    """new, past, drafts, start, slot and source"""
    new, past, drafts = tl.load(entry + NEW), tl.load(entry + PAST), tl.load(entry + DRAFTS)
    slot, source = tl.load(entry + SLOT).to(tl.int64), tl.load(entry + SOURCE).to(tl.int64)
    return new, past, drafts, tl.load(entry + START).to(tl.int64), slot, source


@inline
def find_row(
    rows: Args, tile: tl.tensor, per_token: tl.constexpr, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The entry of the row that owns a tile, and the tile's number within that row.

    Tiles hold `size` items, and a token has `per_token`. Row r's tiles start at
    PACKED * per_token // size + r, which leaves each row enough and needs no table of tiles.
    A tile may lie past its row's end.
    """
    found = tl.zeros([128], tl.int32)
    begins = tl.zeros([128], tl.int32)
    for low in steps(0, rows.length, 128):
        row = low + tl.arange(0, 128)
        packed = tl.load(entry_of(rows, row) + PACKED, row < rows.length, 0)
        first = (packed.to(tl.int64) * per_token // size).to(tl.int32) + row
        reached = (row < rows.length) & (first <= tile)
        found = tl.where(reached, row, found)
        begins = tl.where(reached, first, begins)
    return entry_of(rows, tl.max(found, 0)), tile - tl.max(begins, 0)
