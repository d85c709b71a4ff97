"""The shared memory through which a program's warpgroups work together, and its layouts.

Tokens move in batches of two chunks. Keys and queries are cut into tiles of 64 channels, one line
of the swizzle wide, so that each matrix instruction and each copy takes a whole tile.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...common.hopper import Shared, accumulator, announce, async_load, of_batch, plain, reinterpret
from ...common.language import Args
from ..prefill_language import PrefillShape

Descriptor: TypeAlias = tma.tensor_descriptor

HALF = gl.constexpr(64)  # of a head's keys, or of its values
BLOCK = gl.constexpr(16)  # tokens whose system a solver inverts
NARROW_TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16))
# Two floats as bfloat16, and what is left of each. The compiler would convert them one by one, on
# a slower unit.
ROUND_PAIR = gl.constexpr("""{
    .reg .b32 pair, low, high;
    cvt.rn.bf16x2.f32 pair, $4, $3;
    shl.b32 low, pair, 16;
    and.b32 high, pair, 0xffff0000;
    sub.f32 low, $3, low;
    sub.f32 high, $4, high;
    mov.b32 $0, pair;
    mov.b32 $1, low;
    mov.b32 $2, high;
}""")


@dataclass(frozen=True)
class Constants(PrefillShape):
    solvers: int  # warpgroups, which take the batches in turn
    slots: int  # batches that are solved, or being solved
    tiles: int  # in the mover's ring
    state_turns: int  # at that ring, for one state; 0 if the carrier must load and store it itself
    solver_registers: int
    other_registers: int  # of the single warps; the carrier has what is left


class Buffers(NamedTuple):
    """What solvers hand to the carrier: rings of batches, of which `of_batch` picks one."""

    tokens: Any  # k above q, by [half of the keys, chunk]; per channel, their pieces and the writes
    solved: Any  # the first two pieces of the updates and the mixes
    residues: Any  # their third piece
    scales: Any  # what makes k·S and q·S whole
    carries: Any  # d_last of each channel, or d_i of each token
    overshoots: Any  # whether any β of the batch is above 1
    filled: Any  # barriers: the batch is solved
    freed: Any  # the carrier is done with it


class Work(NamedTuple):
    """The same tokens of some consecutive heads, which a program takes one after another."""

    start: Any
    tokens: Any
    head: Any  # the first
    heads: Any
    batches: Any  # of one head


class Values(NamedTuple):
    """What the carrier shares with the mover: rings of turns."""

    tiles: Any  # v, and then y in its place; or some of a checkpoint, and then of a state
    kept: Any  # whether that state goes to its slot
    arrived: Any  # barriers
    finished: Any


@gluon.constexpr_function
def threads(warps: int, columns: int = 0) -> Any:
    """[chunk, thread], for one warp or four. With `columns`, each thread holds that many."""
    lanes, split = ([2, 16], [1, 1]) if warps == 1 else ([1, 32], [2, 2])
    if columns:
        return gl.BlockedLayout([1, 1, columns], [*lanes, 1], [*split, 1], [2, 1, 0])
    return gl.BlockedLayout([1, 1], lanes, split, [1, 0])


@gluon.constexpr_function
def with_head(layout: Any) -> Any:
    """A tile's layout, for [1, tokens, channels]."""
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, element_bitwidth=16, rank=3)


@gluon.constexpr_function
def cell_layout(dtype: Any, rank: int) -> Any:
    """Of a tile that holds some of a checkpoint."""
    return gl.NVMMASharedLayout(128, element_bitwidth=dtype.primitive_bitwidth, rank=rank)


@gluon.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1


@gluon.jit
def vectors(count: gl.constexpr, size: gl.constexpr) -> Shared:
    """`count` times [chunk, size] floats."""
    return gl.allocate_shared_memory(gl.float32, [count, 2, size], plain(2))


@gluon.jit
def of_chunk(vector: Shared, chunk: gl.tensor) -> Shared:
    return reinterpret(vector, gl.float32, vector.shape, plain(1)).index(chunk)


@gluon.jit
def unstack(x: gl.tensor) -> Args:
    """The columns of [chunk, n, columns], which only renames registers."""
    x = gl.convert_layout(x, threads(gl.num_warps(), x.shape[2]), assert_trivial=True)
    parts = (x,)
    for _ in gl.static_range(log2(x.shape[2])):
        halves = [part.reshape([2, x.shape[1], part.shape[2] // 2, 2]).split() for part in parts]
        parts = [half[0] for half in halves] + [half[1] for half in halves]
    return [
        gl.convert_layout(part.reshape([2, x.shape[1]]), threads(gl.num_warps()), True)
        for part in parts
    ]


@gluon.jit
def stack(columns: Args) -> gl.tensor:
    """The inverse of `unstack`."""
    rows: gl.constexpr = columns[0].shape[1]
    parts = [column.reshape([2, rows, 1]) for column in columns]
    for level in gl.static_range(log2(len(columns))):
        joined = ()
        for i in gl.static_range(len(parts) // 2):
            joined += (
                gl.join(parts[i], parts[i + len(parts) // 2]).reshape([2, rows, 2 << level]),
            )
        parts = joined
    return gl.convert_layout(parts[0], threads(gl.num_warps(), len(columns)), assert_trivial=True)


@gluon.jit
def broadcast_four(floats: Shared, first: gl.constexpr) -> Args:
    """Four of each chunk's floats, in all the threads of that chunk."""
    floats = reinterpret(floats, gl.float32, [2, 1, floats.numel // 2], plain(3))
    return unstack(floats.slice(first, 4, dim=2).load(threads(gl.num_warps(), 4)))


@gluon.jit
def broadcast(floats: Shared, first: gl.constexpr, count: gl.constexpr) -> Args:
    found = ()
    for low in gl.static_range(first, first + count, 4):
        found += broadcast_four(floats, low)
    return found


@gluon.jit
def halves(x: gl.tensor) -> Args:
    """The left and the right columns of an accumulator."""
    width: gl.constexpr = x.shape[1] // 2
    left, right = x.reshape([x.shape[0], 2, width]).permute(0, 2, 1).split()
    layout: gl.constexpr = accumulator(width, gl.num_warps())
    return gl.convert_layout(left, layout, True), gl.convert_layout(right, layout, True)


@gluon.jit
def beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """The inverse of `halves`."""
    both = gl.join(left, right).permute(0, 2, 1).reshape([left.shape[0], 2 * left.shape[1]])
    return gl.convert_layout(both, accumulator(both.shape[1], gl.num_warps()), assert_trivial=True)


@gluon.jit
def logarithm(x: gl.tensor) -> gl.tensor:
    """To base 2, in one instruction."""
    return gl.inline_asm_elementwise(
        "lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def quotient(step: gl.tensor, square: gl.tensor) -> gl.tensor:
    """β over a key's squared length, to the last bit: at β = 2 an error grows by the token."""
    inverse = 1 / square
    near = step * inverse
    return gl.fma(gl.fma(-near, square, step), inverse, near)


@gluon.jit
def rounded(x: gl.tensor) -> Args:
    """x as bfloat16, and what that leaves of it."""
    return gl.inline_asm_elementwise(
        ROUND_PAIR, "=r,=r,=r,r,r", [x], (gl.bfloat16, gl.float32), is_pure=True, pack=2
    )


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """bfloat16 as float32. In assembly, so that the compiler keeps a narrowing that follows."""
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [x], gl.float32,
        is_pure=False, pack=2,
    )  # fmt: skip


@gluon.jit
def packed(x: gl.tensor) -> gl.tensor:
    """Pairs of bfloat16, in every other element. A loop would give each one a register."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [x], gl.int32, is_pure=True, pack=2
    )


@gluon.jit
def unpacked(pairs: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [pairs], gl.bfloat16, is_pure=True, pack=2
    )


@gluon.jit
def pieces(x: gl.tensor, count: gl.constexpr) -> Args:
    """One or two bfloat16 tensors that add up to x, the larger first."""
    found = ()
    if count == 2:
        piece, x = rounded(x)
        found += (piece,)
    return found + (x.to(gl.bfloat16),)  # noqa: RUF005 (Triton has no starred items)


@gluon.jit
def described(
    x: Args, work: Args, heads: gl.constexpr, width: gl.tensor, block: gl.constexpr,
    layout: gl.constexpr,
) -> Descriptor:  # fmt: skip
    """[heads, the work's tokens, width] for the copy engine, which loads zeros past the end of an
    axis and stores nothing there."""
    return tma.make_tensor_descriptor(
        x.base + work.start * x.token_stride,
        shape=[heads, gl.maximum(work.tokens, 1), width],
        strides=[x.head_stride, x.token_stride, 1],
        block_shape=[1, block[0], block[1]],
        layout=with_head(layout),
    )


@gluon.jit
def as_block(tile: Shared, described: Descriptor) -> Shared:
    return reinterpret(tile, described.dtype, described.block_shape, described.layout)


@gluon.jit
def fetch(
    source: Descriptor, head: gl.tensor, token: gl.tensor, channel: gl.tensor, tile: Shared,
    arrived: Shared,
) -> None:  # fmt: skip
    corner = [head.to(gl.int32), token, channel]
    async_load(source, corner, arrived, as_block(tile, source))


@gluon.jit
def keep_order() -> None:
    """The assembler moves no load of shared memory past this. It would put each off until its use,
    where a warp that has its scheduler almost to itself must wait for it."""
    gl.inline_asm_elementwise(
        "bar.warp.sync 0xffffffff; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def flags(count: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.int32, [count, 1], plain(1))


@gluon.jit
def set_flag(flag: Shared, value: gl.tensor) -> None:
    one: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    flag.store(gl.full([1], value.to(gl.int32), gl.int32, one))


@gluon.jit
def is_set(flag: Shared) -> gl.tensor:
    return gl.max(flag.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0) != 0


@gluon.jit
def note_overshoot(flag: Shared, step: gl.tensor) -> None:
    """Whether any of a batch's β is above 1."""
    set_flag(flag, gl.max(gl.max((step > 1).to(gl.int32), 0), 0))


@gluon.jit
def overshoots(buffers: Args, batch: gl.tensor) -> gl.tensor:
    return is_set(of_batch(buffers.overshoots, batch))


@gluon.constexpr_function
def _tile_layout(width: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=2 * width, element_bitwidth=16)


@gluon.jit
def tile_of(held: Shared, number: gl.tensor, rows: gl.constexpr, width: gl.constexpr) -> Shared:
    """Where `held` is cut into tiles of this shape."""
    shape: gl.constexpr = [held.numel // (rows * width), rows, width]
    return reinterpret(held, gl.bfloat16, shape, _tile_layout(width)).index(number)


@gluon.jit
def hand_over(solved: gl.tensor, buffers: Args, batch: gl.tensor, overshoot: gl.tensor) -> None:
    """Give the carrier a batch's updates and mixes, one piece above the other."""
    rows: gl.constexpr = solved.shape[0]
    width: gl.constexpr = solved.shape[1]
    first, rest = rounded(solved)
    second, rest = rounded(rest)
    both = gl.join(first, second).permute(2, 0, 1).reshape([2 * rows, width])
    tile_of(of_batch(buffers.solved, batch), 0, 2 * rows, width).store(both)
    if overshoot:
        tile_of(of_batch(buffers.residues, batch), 0, rows, width).store(rest.to(gl.bfloat16))
    fence_async_shared()
    announce(buffers.filled, batch)
