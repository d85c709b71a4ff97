"""The loader: the warpgroup that gathers a token's entries, a block at a time, as bfloat16.

An entry's address takes two loads, of its index and of its page's number, so those are made blocks
ahead. Vectors in bfloat16 are copied asynchronously. Records pass through registers, and meanwhile
the next block's are prefetched into the L2.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ...common.hopper import announce, async_gather, await_earlier, of_batch, reinterpret
from ...common.language import Args
from ..language import cells_of, entries_at
from .buffers import HALF, KEYS, STAGES, TAIL, by_vector

LINE = gl.constexpr(128)  # bytes, of the L2
TILE_CHANNELS = gl.constexpr(64)  # one line of the swizzle
TILE_WORDS = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32))
# Four 8-bit floats as two pairs of bfloat16, times a pair of scales. With its sign spread and its
# bits in place, each is 2^120 too small. The chip's own conversion goes through two other types.
WIDEN = gl.constexpr("""{
    .reg .b32 low, high, rebias;
    mov.b32 rebias, 0x7b807b80;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, 4;
    shl.b32 high, high, 4;
    and.b32 low, low, 0x87f087f0;
    and.b32 high, high, 0x87f087f0;
    mul.rn.bf16x2 low, low, rebias;
    mul.rn.bf16x2 high, high, rebias;
    mul.rn.bf16x2 low, low, $3;
    mul.rn.bf16x2 high, high, $3;
    mov.b32 $0, low;
    mov.b32 $1, high;
}""")


@gluon.constexpr_function
def _layout(quantised: bool) -> Any:
    """With four lanes to a record, the stores of what they widen meet in no bank."""
    return by_vector(4, 4) if quantised else by_vector(8, 8)


@gluon.jit
def start_copying(
    vectors: gl.tensor, held: gl.tensor, target: Args, stage: gl.tensor, S: gl.constexpr
) -> None:
    """Of bfloat16 vectors at these addresses, or of zeros."""
    columns: gl.constexpr = gl.SliceLayout(0, vectors.type.layout.parent)
    for half in gl.static_range(2):
        source = vectors[:, None] + (half * HALF + gl.arange(0, HALF, columns))[None, :]
        async_gather(target.halves.index(2 * stage + half), source, held[:, None])
    if S.has_tail:
        source = vectors[:, None] + (2 * HALF + gl.arange(0, TAIL, columns))[None, :]
        async_gather(target.tails.index(stage), source, held[:, None])
    async_copy.commit_group()


@gluon.jit
def _words(records: gl.tensor, held: gl.tensor, at: gl.constexpr, count: gl.constexpr) -> gl.tensor:
    """[keys, count] from byte `at` on. Single bytes would take a register each."""
    word = gl.arange(0, count, gl.SliceLayout(0, records.type.layout.parent))[None, :]
    return gl.load((records + at).to(gl.pointer_type(gl.int32))[:, None] + word, held[:, None], 0)


@gluon.jit
def _fetch(records: gl.tensor, held: gl.tensor, S: gl.constexpr) -> Args:
    """The records' scales, their tiles of 8-bit channels, and their other tile if they have one."""
    scales, narrow, plain = (), (), ()
    floats = (records + S.record.scales_at).to(gl.pointer_type(gl.float32))
    for block in gl.static_range(S.record.channels // S.record.block):
        scales += (gl.load(floats + block, held, 0.0),)
    for tile in gl.static_range(S.record.channels // TILE_CHANNELS):
        narrow += (_words(records, held, tile * TILE_CHANNELS, TILE_CHANNELS // 4),)
    if S.tail.count > 0:
        plain += (_words(records, held, S.record.plain_at, TILE_CHANNELS // 2),)
    return scales, narrow, plain


@gluon.jit
def _store_tile(keys: Args, stage: gl.tensor, tile: gl.constexpr, words: gl.tensor) -> None:
    in_halves: gl.constexpr = 2 * HALF // TILE_CHANNELS
    if tile < in_halves:
        tiles = reinterpret(keys.halves, gl.int32, [STAGES * in_halves, KEYS, 32], TILE_WORDS)
        tiles.index(stage * in_halves + tile).store(words)
    else:
        reinterpret(keys.tails, gl.int32, [STAGES, KEYS, 32], TILE_WORDS).index(stage).store(words)


@gluon.jit
def _store_widened(fetched: Args, keys: Args, stage: gl.tensor, S: gl.constexpr) -> None:
    scales, narrow, plain = fetched
    for tile in gl.static_range(len(narrow)):
        scale = scales[tile * TILE_CHANNELS // S.record.block]
        pair = gl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [scale], gl.int32, is_pure=True, pack=1
        )
        low, high = gl.inline_asm_elementwise(
            WIDEN, "=r,=r,r,r", [narrow[tile], pair[:, None]], (gl.int32, gl.int32), True, pack=1
        )
        _store_tile(keys, stage, tile, gl.join(low, high).reshape([KEYS, 32]))
    if len(plain) > 0:
        _store_tile(keys, stage, len(narrow), plain[0])


@gluon.constexpr_function
def _lines(size: int) -> int:
    """The most that so many bytes touch, as a power of two."""
    return 1 << int(size // LINE.value + 1).bit_length()


@gluon.jit
def _prefetch(cells: gl.tensor, S: gl.constexpr) -> None:
    """An entry that is not read lies in page 0, and does no harm."""
    layout: gl.constexpr = by_vector(1, 4)
    lines: gl.constexpr = _lines(S.record_bytes)
    first = gl.convert_layout(cells.to(gl.int64), gl.SliceLayout(1, layout), assert_trivial=True)
    byte = gl.minimum(gl.arange(0, lines, gl.SliceLayout(0, layout)) * LINE, S.record_bytes - 1)
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [first[:, None] + byte[None, :]],
        gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _located(k: Args, token: Args, entries: Args, S: gl.constexpr) -> Args:
    """The addresses of some entries, and which are read."""
    entry, held = entries
    page, row = cells_of(token, entry, held, S)
    return k.base + (page * k.page_stride + row * k.token_stride), held


@gluon.jit
def load(
    k: Args, token: Args, reads: Args, low: gl.tensor, high: gl.tensor, blocks: gl.tensor,
    buffers: Args, S: gl.constexpr,
) -> None:  # fmt: skip
    place = low + gl.arange(0, KEYS, gl.SliceLayout(1, _layout(S.quantised)))
    first, second = entries_at(reads, place, high, S), entries_at(reads, place + KEYS, high, S)
    later = entries_at(reads, place + 2 * KEYS, high, S)
    current, following = _located(k, token, first, S), _located(k, token, second, S)
    for block in range(blocks):
        cells, held = current
        if S.quantised:
            fetched = _fetch(cells, held, S)
            _prefetch(following[0], S)
        current, following = following, _located(k, token, later, S)
        later = entries_at(reads, place + (block + 3) * KEYS, high, S)
        await_earlier(buffers.freed, block, STAGES)
        if S.quantised:
            _store_widened(fetched, buffers.keys, block % STAGES, S)
        else:
            start_copying(cells, held, buffers.keys, block % STAGES, S)
        of_batch(buffers.masks, block).store(gl.where(held, 0.0, float("-inf")))
        if not S.quantised:
            async_copy.wait_group(0)
        fence_async_shared()
        announce(buffers.filled, block)
