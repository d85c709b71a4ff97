"""The best `top_k` entries of each token of a wave, exactly. A program owns one token.

1. A sample of the scores gives a floor that somewhat more than `top_k` are likely to reach.
2. One pass over all scores sets a bit for each that does. If too few do, the floor is lowered.
3. These candidates are listed in order, and a search finds the best of them in registers. Where
   they are too many for that, as when most are tied, they join the best so far in several rounds.

So the sample decides only how long it takes. Nothing depends on the order in which threads run.
Few scores need no sample: the search runs on them all, and only a tie needs the last step.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..common.language import INTERPRETED, Args, inline, steps
from ..common.token_language import find_token
from .cut import NAN_RANK, NO_RANK, TOP_RANK, find_cut, rank_of, score_of, searchable

BYTE, WORD = tl.constexpr(8), tl.constexpr(32)  # entries whose marks share one
RUN = tl.constexpr(4)  # neighbours that are one load
LEAST_RANK = tl.constexpr(8)  # of the floor in the sample; a lesser one says too little


@dataclass(frozen=True)
class Constants:
    top_k: int
    ratio: int
    few: int  # scores that all fit in registers; at least `room`
    room: int  # candidates in a round; at least twice `top_k`, and under 2^16
    sample: int  # scores; 0 if no token has more than `few`
    marked: int  # bytes that a thread makes at a time
    listed: int  # words that it reads at a time
    dense: int  # words that the program reads at a time, of few scores
    threads: int
    warps: int
    registers: int
    follows: bool
    stages: int = 1


@inline
def _count_bits(words: tl.tensor) -> tl.tensor:
    """The compilers know this form, and make it one instruction."""
    words = words - ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@inline
def _sample(scores: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Runs of scores that are evenly spread."""
    runs: tl.constexpr = S.sample // RUN
    first = (tl.arange(0, runs).to(tl.int64) * (visible // RUN) // runs).to(tl.int32) * RUN
    return tl.load(scores + first[:, None] + tl.arange(0, RUN)[None, :])


@inline
def _bytes(scores: tl.tensor, byte: tl.tensor, visible: tl.tensor) -> Args:
    """The scores of some bytes of marks, in two halves, so that a thread makes whole bytes. Past
    the last byte they repeat it."""
    byte = tl.minimum(byte, (visible - 1) // BYTE)
    source = scores + byte[:, None] * BYTE + tl.arange(0, RUN)[None, :]
    return tl.load(source), tl.load(source + RUN)


@inline
def _store_marks(
    halves: Args, floor: tl.tensor, marks: tl.tensor, byte: tl.tensor, visible: tl.tensor
) -> None:
    """Set a bit for each score that is not below the floor. Those after the last are arbitrary."""
    bit, lower, upper = tl.arange(0, RUN)[None, :], halves[0], halves[1]
    bits = tl.where(lower < floor, 0, 1 << bit) | tl.where(upper < floor, 0, 1 << (bit + RUN))
    byte = tl.max_contiguous(byte, 1)  # stay unpacked
    target = marks.to(tl.pointer_type(tl.uint8)) + byte
    tl.store(target, tl.sum(bits, 1).to(tl.uint8), byte < tl.cdiv(visible, BYTE))


@inline
def _mark(
    scores: tl.tensor, block: Args, marks: tl.tensor, visible: tl.tensor, floor: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """`block` is the first. Each is loaded a turn ahead, or the assembler would wait for it."""
    size: tl.constexpr = S.marked * S.threads
    for first in steps(0, tl.cdiv(visible, BYTE), size):
        _store_marks(block, floor, marks, first + tl.arange(0, size), visible)
        block = _bytes(scores, first + size + tl.arange(0, size), visible)


@inline
def _by_thread(each: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Numbers from 0, as [threads, each]. In this shape a thread keeps its neighbouring values
    through scattered loads and stores, which would otherwise go through shared memory."""
    return tl.arange(0, S.threads)[:, None] * each + tl.arange(0, each)[None, :]


@inline
def _sums_before(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In the order of `_by_thread`; and the sum of all."""
    own = tl.sum(counts, 1)
    return (tl.cumsum(own, 0) - own)[:, None] + tl.cumsum(counts, 1) - counts, tl.sum(own, 0)


@inline
def _load_marks(marks: tl.tensor, word: tl.tensor, visible: tl.tensor) -> tl.tensor:
    left = visible - word * WORD
    seen = tl.where(left < WORD, (1 << (left & (WORD - 1))) - 1, -1)
    return (tl.load(marks + word, left > 0, 0) & seen).to(tl.uint32, bitcast=True)


@inline
def _list_few(
    marks: tl.tensor, visible: tl.tensor, target: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """As `_list`, for the first `top_k`. Among few scores marks are dense, so a warp takes a word
    at a time, and its stores lie side by side."""
    count = tl.zeros([], tl.int32)
    own = (1 << tl.arange(0, WORD)[:, None]).to(tl.uint32, bitcast=True)
    for low in steps(0, tl.cdiv(visible, WORD), S.dense):
        word = low + tl.arange(0, S.dense)
        bits = _load_marks(marks, word, visible)
        counts = _count_bits(bits)
        before = count + tl.cumsum(counts, 0) - counts
        cell = before[None, :] + _count_bits(bits[None, :] & (own - 1))
        entry = word[None, :] * WORD + tl.arange(0, WORD)[:, None]
        tl.store(target + cell, entry, ((bits[None, :] & own) != 0) & (cell < S.top_k))
        count += tl.sum(counts, 0)
    return count


@inline
def _list(
    marks: tl.tensor, visible: tl.tensor, first: tl.tensor, most: tl.tensor, cells: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the marked entries in `cells`, `most` of them from the `first`. Gives how many are
    marked in all."""
    count = tl.zeros([], tl.int32)
    for low in steps(0, tl.cdiv(visible, WORD), S.listed * S.threads):
        word = low + _by_thread(S.listed, S)
        bits = _load_marks(marks, word, visible)
        counts = _count_bits(bits)
        before, total = _sums_before(counts)
        cell = count - first + before
        count += total
        wanted = (cell + counts > 0) & (cell < most)
        for _ in steps(0, tl.max(tl.max(tl.where(wanted, counts, 0), 1), 0)):
            rest = bits & (bits - 1)
            entry = word * WORD + _count_bits((bits ^ rest) - 1)
            tl.store(cells + cell, entry, (bits != 0) & (cell >= 0) & (cell < most))
            bits, cell = rest, cell + 1
    return count


@inline
def _find_candidates(
    scores: tl.tensor, marks: tl.tensor, visible: tl.tensor, cells: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Mark at least `top_k` entries, and list as many as have room. Gives how many are marked."""
    aim: tl.constexpr = (S.top_k + S.room) * 15 // 32  # too few cost more than too many
    wanted = tl.maximum(aim * S.sample // visible, LEAST_RANK)
    count = tl.zeros([], tl.int32)
    while count < S.top_k:
        sample = _sample(scores, visible, S)
        block = _bytes(scores, tl.arange(0, S.marked * S.threads), visible)
        sample = searchable(sample, True)
        cut = find_cut((sample,), S.sample, tl.minimum(wanted, S.sample), wanted // 8)
        floor = tl.where(wanted < S.sample, score_of(cut), float("-inf"))
        _mark(scores, block, marks, visible, floor, S)
        tl.debug_barrier()
        count = _list(marks, visible, 0, S.room, cells, S)
        wanted *= 2
    return count


@inline
def _mark_best(scores: tl.tensor, marks: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> None:
    """Of few scores, mark the best `top_k` and those that are tied with the last of them."""
    rows: tl.constexpr = min(S.threads, S.few // BYTE)  # of a block, each a byte of marks
    byte, size = tl.arange(0, rows), rows * BYTE
    within = tl.arange(0, BYTE)[None, :]
    entry = byte[:, None] * BYTE + within // 2 + within % 2 * RUN  # of the two halves, joined
    loaded: Args = ()
    blocks: Args = ()
    for i in tl.static_range(S.few // (rows * BYTE)):  # all loads first, so that they overlap
        lower, upper = _bytes(scores, i * rows + byte, visible)
        loaded += (tl.reshape(tl.join(lower, upper), [rows, BYTE]),)
    for i in tl.static_range(len(loaded)):
        block = loaded[i]
        if i * size < visible:
            block = searchable(block, entry < visible - i * size)
        blocks += (block,)
    floor = score_of(find_cut(blocks, visible, tl.full([], S.top_k, tl.int32), 0))
    for i in tl.static_range(len(blocks)):
        if i * size < visible:
            halves = tl.split(tl.reshape(blocks[i], [rows, RUN, 2]))
            _store_marks(halves, floor, marks, i * rows + byte, visible)


@inline
def _keep_best(
    scores: tl.tensor, cells: tl.tensor, count: tl.tensor, target: tl.tensor, S: tl.constexpr
) -> None:
    """Of the entries in `count` cells, which ascend. `target` may be those cells."""
    cell = _by_thread(S.room // S.threads, S)
    entries = tl.load(
        cells + cell, tl.arange(0, S.threads)[:, None] * (S.room // S.threads) < count
    )
    found = tl.load(scores + tl.where(cell < count, entries, 0))  # masked, they would wait in turn
    cut = find_cut((searchable(found, cell < count),), count, tl.full([], S.top_k, tl.int32), 0)
    ranks = tl.where(cell < count, rank_of(found), NO_RANK)
    if cut == TOP_RANK:  # The search took NaN for infinity.
        cut = tl.where(tl.sum((ranks == NAN_RANK).to(tl.int32)) < S.top_k, cut, NAN_RANK)
    # Two counts in one integer: of those above the cut, and of those that are tied with it.
    before, total = _sums_before(tl.where(ranks > cut, 1, tl.where(ranks == cut, 1 << 16, 0)))
    above, tied, open_places = before & 0xFFFF, before >> 16, S.top_k - (total & 0xFFFF)
    kept = (ranks > cut) | ((ranks == cut) & (tied < open_places))
    tl.debug_barrier()
    tl.store(target + above + tl.minimum(tied, open_places), entries, kept)


@triton.jit
def keep_best(
    out: Args, scratch: tl.tensor, width: tl.tensor, rows: Args, first: tl.tensor, S: tl.constexpr
) -> None:
    """`scratch` has `width` scores for each program, then their candidates, then their marks."""
    place = tl.program_id(0)
    token = find_token(rows, first + place)
    if not token.exists:
        return
    visible, chosen = (token.position + 1) // S.ratio, out.base + token.at * out.stride
    if S.follows and not INTERPRETED:
        gdc_wait()
    if visible <= S.top_k:
        every = tl.arange(0, S.room // 2)
        tl.store(chosen + every, tl.where(every < visible, every, -1), every < S.top_k)
        return

    scores, places = scratch + place * width, tl.num_programs(0)
    ints = scratch.to(tl.pointer_type(tl.int32)) + places * width
    cells = ints + place * S.room
    marks = ints + places * S.room + place * tl.multiple_of(width // WORD, 8)
    if S.sample == 0 or visible <= S.few:
        _mark_best(scores, marks, visible, S)
        tl.debug_barrier()
        count = _list_few(marks, visible, chosen, S)
        if count == S.top_k:
            return
        _list(marks, visible, 0, S.room, cells, S)
    else:
        count = _find_candidates(scores, marks, visible, cells, S)
    tl.debug_barrier()

    done = tl.minimum(count, S.room)
    held = done
    while held > 0:
        _keep_best(scores, cells, held, chosen if done == count else cells, S)
        more = tl.minimum(count - done, S.room - S.top_k)
        if more > 0:
            _list(marks, visible, done, more, cells + S.top_k, S)
            tl.debug_barrier()
        done, held = done + more, tl.where(more > 0, S.top_k + more, 0)
