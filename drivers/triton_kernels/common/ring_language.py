"""Device functions of the mixers whose slot is a checkpoint and a ring.

A program holds its tile of the state as [values, keys], however the slot stores it. Decays are
base-2 logarithms inside the kernels, and natural ones in the ring.
"""

from dataclasses import dataclass

import triton.language as tl

from hal import plugins

from .checkpoint_language import load_cells, load_rounded, store_cells
from .language import (
    LOG2E,
    Args,
    dot,
    inline,
    load_entry,
    narrow,
    rounded,
    when,
)
from .span_language import admits_row, load_span, report, store_span

POSITION_TILE = tl.constexpr(plugins.POSITION_TILE)
# One token's decay is cut off here. Nothing survives it, and sums of decays stay precise.
LEAST_DECAY = tl.constexpr(-48.0)


@dataclass(frozen=True)
class RingShape:
    heads: int
    group: int  # heads that share q and k
    keys: int
    values: int
    key_block: int
    value_block: int
    slices: int  # of the values
    key_major: bool
    scale: float
    ring: int
    bare: bool  # the slot has only its state
    state_stride: int  # between its rows: a constant saves a register pair for every load
    plane_stride: int  # from the state's first plane to its second; 0 if it is stored whole
    # Operands that are computed, unlike those loaded, can pass float16's range. They are
    # bfloat16 in a bfloat16 model, and otherwise float32, at this precision.
    wide: bool
    precision: str
    exact: bool  # a float32 model, which uses no matrix unit
    nvidia: bool


@inline
def operand(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if not S.wide:
        x = narrow(x, tl.bfloat16)
    elif S.precision == "tf32" and x.dtype == tl.float32:  # the matrix unit would truncate
        x = rounded(x, 13)
    else:
        x = x.to(tl.float32)
    return x


@inline
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return dot(operand(a, S), operand(b, S), total, S.precision)


@inline
def in_base2(decay: tl.tensor) -> tl.tensor:
    return tl.where(decay * LOG2E < LEAST_DECAY, LEAST_DECAY, decay * LOG2E)


@inline
def summable(decay: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """In a type whose sums are precise enough to take differences of. After a burst of strong
    decay, float32 keeps only four digits of a weak one."""
    return decay.to(tl.float64) if S.exact else decay


@inline
def summed(decay: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Running sums over the tokens."""
    return tl.cumsum(summable(decay, S), 0)


@inline
def faded(logarithm: tl.tensor) -> tl.tensor:
    return tl.exp2(logarithm.to(tl.float32))


@inline
def inside(index: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """index < size, which costs nothing where blocks fill the size."""
    return tl.full(index.shape, 1, tl.int1) if size % block == 0 else index < size


@inline
def at_head(part: Args, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return part.base + slot * part.slot_stride + head * part.head_stride


@inline
def state_tile(
    state: Args, slot: tl.tensor, head: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its addresses, and which of them exist."""
    key = tl.arange(0, S.key_block)
    if S.key_major:
        offsets = value[:, None] + key[None, :].to(tl.int64) * S.state_stride
    else:
        offsets = value[:, None].to(tl.int64) * S.state_stride + key[None, :]
    exists = inside(value[:, None], S.values, S.value_block) & inside(key, S.keys, S.key_block)
    return at_head(state, slot, head) + offsets, exists


@inline
def load_state(
    state: Args, slot: tl.tensor, head: tl.tensor, value: tl.tensor, past: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile, exists = state_tile(state, slot, head, value, S)
    return load_cells(tile, when(past > 0, exists), S)


@inline
def load_rounded_state(
    state: Args, slot: tl.tensor, head: tl.tensor, value: tl.tensor, past: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What one step's output needs of it: the first plane, or all of a whole checkpoint."""
    tile, exists = state_tile(state, slot, head, value, S)
    if S.plane_stride > 0:
        x = load_rounded(tile, when(past > 0, exists), S)
    else:
        x = load_cells(tile, when(past > 0, exists), S)
    return x


@inline
def load_position(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, past: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tokens in the checkpoint of the tile whose first value is `first`."""
    position = past
    if not S.bare:
        position = tl.load(
            at_head(parts.position, slot, head) + first // POSITION_TILE, past > 0, 0
        )
    return position


@inline
def load_tile_span(
    parts: Args, source: tl.tensor, head: tl.tensor, first: tl.tensor, past: tl.tensor, checks: Args
) -> tl.tensor:
    """Of the tile whose first value is `first`."""
    cell = at_head(parts.span, source, head) + first // POSITION_TILE
    return load_span(cell, past != 0, checks)


@inline
def admits_tile(
    parts: Args, entry: tl.tensor, head: tl.tensor, first: tl.tensor, rows: Args, checks: Args
) -> tl.tensor:
    """Whether the row continues its source, by that tile. This waits for the span."""
    row = load_entry(entry)
    _, past, _, _, _, source = row
    span = load_tile_span(parts, source, head, first, past, checks)
    return admits_row(span, row, entry, rows, checks)


@inline
def conclude(
    parts: Args, entry: tl.tensor, slot: tl.tensor, head: tl.tensor, first: tl.tensor,
    length: tl.tensor, drafts: tl.tensor, admitted: tl.tensor, rows: Args, checks: Args,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Give the program's tile its new span, or report the row."""
    tl.debug_barrier()
    if admitted:
        cell = first // POSITION_TILE + tl.arange(0, S.value_block // POSITION_TILE)
        exists = inside(cell * POSITION_TILE, S.values, S.value_block)
        store_span(at_head(parts.span, slot, head) + cell, length, drafts, exists, checks)
    else:
        report(entry, admitted == 0, rows, checks)


@inline
def store_checkpoint(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, state: tl.tensor,
    position: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    tl.debug_barrier()  # every warp has read the old one
    tile, exists = state_tile(parts.state, slot, head, first + tl.arange(0, state.shape[0]), S)
    store_cells(tile, state, exists, S)
    store_position(parts, slot, head, first, position, state.shape[0], S)


@inline
def store_position(
    parts: Args, slot: tl.tensor, head: tl.tensor, first: tl.tensor, position: tl.tensor,
    values: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    if not S.bare:
        cell = first // POSITION_TILE + tl.arange(0, values // POSITION_TILE)
        tl.store(
            at_head(parts.position, slot, head) + cell, position, cell * POSITION_TILE < S.values
        )


@inline
def load_rows(
    base: tl.tensor, live: tl.tensor, column: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    return tl.load(base[:, None] + column[None, :], live[:, None] & (column[None, :] < width), 0.0)


@inline
def load_columns(
    base: tl.tensor, live: tl.tensor, row: tl.tensor, height: tl.constexpr
) -> tl.tensor:
    """`load_rows`, transposed. The compiler does not load ahead through a `tl.trans`."""
    return tl.load(base[None, :] + row[:, None], live[None, :] & (row[:, None] < height), 0.0)


@inline
def tokens_of(
    x: Args, start: tl.tensor, head: tl.tensor, count: tl.tensor, width: tl.constexpr,
    block: tl.constexpr, S: tl.constexpr,
) -> Args:  # fmt: skip
    """One head of `count` tokens, for `load_chunk` and `store_chunk`."""
    base, token_stride, head_stride = x
    base = base + start * token_stride + head * head_stride
    if S.descriptors:
        shape = [tl.maximum(count, 1), width]
        base = tl.make_tensor_descriptor(base, shape, [token_stride, 1], [S.chunk, block])
    return base, token_stride, count


@inline
def _chunk(
    tokens: Args, low: tl.tensor, first: tl.tensor, width: tl.constexpr, block: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    base, stride, count = tokens
    index, column = tl.arange(0, S.chunk)[:, None], first + tl.arange(0, block)[None, :]
    mask = index < count - low
    if width % block != 0:
        mask &= column < width
    base += tl.cast(low, tl.int64) * stride
    return base + (index.to(tl.int64) * stride + column), mask


@inline
def load_chunk(
    tokens: Args, low: tl.tensor, first: tl.tensor, width: tl.constexpr, block: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if S.descriptors:
        descriptor, _, _ = tokens
        x = descriptor.load([low, first])
    else:
        at, mask = _chunk(tokens, low, first, width, block, S)
        x = tl.load(at, mask, 0.0)
    return x


@inline
def store_chunk(
    tokens: Args, low: tl.tensor, first: tl.tensor, x: tl.tensor, width: tl.constexpr,
    block: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    if S.descriptors:
        descriptor, _, _ = tokens
        descriptor.store([low, first], x)
    else:
        at, mask = _chunk(tokens, low, first, width, block, S)
        tl.store(at, x, mask)


@inline
def owner(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, or its segment among all rows'; its head; and its first value."""
    program = tl.program_id(0)
    head = (program // S.slices % S.heads).to(tl.int64)
    return program // (S.slices * S.heads), head, program % S.slices * S.value_block
