"""Rule 7 and what only the attentions have: LSE, merge, key counts, context chunks, writes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import (
    PAD,
    MemoryImage,
    Rig,
    Row,
    Tokens,
    assert_close,
    assert_lse_close,
    assert_same_bits,
    poison,
    poisoned,
)
from hal.conformance.harness.layers import Paged
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial

REAL_SIZE = hal.Attention(heads=2, kv_heads=1, head_dim=128)
FEATURES = {"soft_cap": 2.0}, {"sinks": True}, {"scale": 0.2}, {"head_dim": 64}, {"head_dim": 256}


def random_tokens(rig: Rig, name: str, count: int) -> Tokens:
    tokens = rig.layers[name].tokens(torch.Generator().manual_seed(count), count)
    return {key: tensor.to(rig.device, rig.dtype) for key, tensor in tokens.items()}


@case(role="merge")
def two_parts_merge_in_base_e(trial: Trial) -> None:
    """All scores are 0: three cached keys of value 0, and one new key of value 1."""
    rig = trial.open("attention")
    q, k, v = (torch.zeros_like(t) for t in random_tokens(rig, "attention", 3).values())
    step = rig.plan(hal.Batch([0, 0], [3, 1], [[1], [2]]))
    out, lse = step.attention(
        "attention",
        torch.cat([q, q[:1]]),
        torch.cat([k, k[:1]]),
        torch.cat([v, v[:1] + 1]),
        return_lse=True,
    )
    merged, total = rig.runtime.merge(out[2:3], lse[2:3], out[3:], lse[3:])
    assert_close(merged, torch.full_like(q[:1], 0.25), rig.dtype)
    assert_lse_close(total, torch.full((1, 4), math.log(4)), torch.float32)


@case()
@each("name", ["ragged", "window", "mla", "mla-expand"])
def lse_is_tokens_by_heads(rig: Rig, name: str) -> None:
    """Two tokens and two heads, where a transpose has the right shape."""
    [result] = rig.run(Row(rig.sequence(), 2))
    assert len(set(result[name][1].flatten().tolist())) == 4


@case()
@each("name", ["ragged"])
@each("shape", [(2, 2, 32), (37, 3, 20), (0, 2, 32)])
def merge_weighs_each_token_and_head(rig: Rig, shape: tuple[int, ...]) -> None:
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(2, *shape, generator=generator).to(rig.device, rig.dtype)
    lses = (torch.randn(2, *shape[:2], generator=generator) * 2 + 100).to(rig.device)
    out, lse = rig.runtime.merge(outs[0], lses[0], outs[1], lses[1])
    assert_close(out, (outs.double() * lses.double().softmax(0)[..., None]).sum(0), rig.dtype)
    assert_lse_close(lse, lses.double().logsumexp(0), torch.float32)


@case(role="merge", every_dtype=True)
@each("name", ["ragged"])
def merging_empty_parts_is_safe(rig: Rig, name: str) -> None:
    part = rig.run(Row(rig.sequence(), 3))[0][name]
    empty = torch.zeros_like(part[0]), torch.full_like(part[1], -math.inf)
    for first, second, want in [(part, empty, part), (empty, part, part), (empty, empty, empty)]:
        out, lse = rig.runtime.merge(*first, *second)
        assert_close(out, want[0], rig.dtype)
        assert_lse_close(lse, want[1], torch.float32)


@case()
@each("name", ["ragged", "ragged-odd"])
@each(
    "new, keys",
    [
        ([2, 2, 2], [0, 3, 4]),
        ([2, 2, 2], [0, 0, 1]),
        ([2, 7], [0, 0]),
        ([7, 0, 1, 9], [70, 50, 33, 4]),
    ],
)
def key_counts_differ_from_query_counts(
    rig: Rig, name: str, new: list[int], keys: list[int]
) -> None:
    """A causal row with fewer keys than queries begins with queries that see nothing."""
    spec, taken = (
        rig.layers[name].spec,
        [count if n else 0 for n, count in zip(new, keys)],
    )
    q = random_tokens(rig, name, sum(new))["q"]
    _, k, v = random_tokens(rig, name, sum(taken)).values()
    step = rig.plan(hal.Batch([0] * len(new), new, keys=keys))
    out = poisoned((sum(new), spec.heads, v.shape[-1]), rig.dtype, rig.device)
    _, lse = rig.call(step, name, {"q": q, "k": k, "v": v}, out=out)
    assert lse is not None
    columns = (q.split(new), k.split(taken), v.split(taken), out.split(new), lse.split(new))
    for q, k, v, out, lse in zip(*columns):
        blind = max(len(q) - len(k), 0) if spec.causal or not len(k) else 0
        assert (out[:blind] == 0).all()
        assert lse[:blind].isneginf().all()
        if blind < len(q):
            want = spec.reference(q[blind:], k, v)
            assert_close(out[blind:], want[0], rig.dtype)
            assert_lse_close(lse[blind:], want[1], rig.dtype)


@case()
@each("name", ["mla", "mla-expand"])
@each("chunk, new", [(4, 2), (4, 5), (7, 5), (12, 5)])
def context_chunks_with_empty_rows(trial: Trial, name: str, chunk: int, new: int) -> None:
    rig = trial.open(name, context_chunk=chunk)
    sequences = [rig.sequence() for _ in range(3)]
    rig.run(Row(sequences[1], 3), Row(sequences[2], 9))
    rig.run(*(Row(sequence, new) for sequence in sequences), PAD)


@case()
@each("name", ["mla"])
def prefill_uses_the_engines_expansion_within_its_bound(trial: Trial, name: str) -> None:
    rig, lengths = trial.open(name, context_chunk=16), []
    weights = [rig.parameters[name][key] for key in ("w_uk", "w_uv")]

    def expand(latent: Tensor) -> tuple[Tensor, ...]:
        lengths.append(len(latent))
        return tuple(torch.einsum("tl,hdl->thd", latent, weight) for weight in weights)

    work = rig.prepare(Row(rig.sequence(50), 6))
    rig.verify(work, {name: rig.call(rig.plan(work.batch), name, work.inputs[name], expand=expand)})
    assert sum(lengths) >= 56
    assert max(lengths) <= 16 + 6


@case()
@each("name", ["attention", "attention-odd", "attention-fp8"])
def write_then_attend_without_keys(rig: Rig, name: str) -> None:
    sequence = rig.sequence()
    work = rig.prepare(Row(sequence, 19), spare=2)
    pages, inputs = sequence.places["full"], work.inputs[name]
    size = rig.runtime.page_size
    locations = [pages[token // size] * size + token % size for token in range(19)] + [-1, -17]
    scales = {key: value for key, value in rig.parameters[name].items() if key != "sinks"}
    rig.runtime.write(
        name, inputs["k"], inputs["v"], torch.tensor(locations, device=rig.device), **scales
    )
    written, last = MemoryImage(rig.runtime.caches), pages[18 // size]
    before = rig.read_page(name, last)
    rig.verify(work, {name: rig.call(rig.plan(work.batch), name, inputs, k=None, v=None)})
    assert not written.changes({name: [last]})
    for part, now in rig.read_page(name, last).items():
        was, now = before[part].float(), now.float()
        cleared = ~was.isfinite() & ((now == 0) | ~now.isfinite())
        assert ((now == was) | cleared).all(), f"{part} changed in the last page"


@case()
@each("name", ["attention"])
@each("index", [torch.int32, torch.int64])
def write_touches_only_its_locations(rig: Rig, name: str, index: torch.dtype) -> None:
    _, k, v = random_tokens(rig, name, 4).values()
    image = MemoryImage(rig.runtime.caches)
    want = {page: rig.read_page(name, page) for page in (47, 0, 2)}
    for part, values in (("k", k), ("v", v)):
        want[47][part][-1], want[0][part][0], want[2][part][5] = values[0], values[2], values[3]
    size = rig.runtime.page_size
    locations = torch.tensor([48 * size - 1, -1, 0, 2 * size + 5], dtype=index, device=rig.device)
    rig.runtime.write(name, k, v, locations)
    assert not image.changes({name: want})
    for page, tokens in want.items():
        assert_same_bits(rig.read_page(name, page), tokens)


@case()
@each("changes", FEATURES)
def one_feature_on_heads_of_a_real_size(trial: Trial, changes: dict[str, Any]) -> None:
    """The catalogue's variants have several at once, and a kernel may decline one of them."""
    spec = replace(REAL_SIZE, **changes)
    tour(trial.open(layers={"attention": Paged(spec)}))


@case()
@each("name", ["window"])
def a_window_never_reads_behind_itself(trial: Trial, name: str) -> None:
    """Cells behind the window hold NaN, also in a page that the window still reaches."""
    size = trial.page_size(name, 16)
    rig = trial.open(name, page_size=size)
    sequence = rig.sequence(21)
    for new in (1, 5, 3, 20, 1):
        for token in range(sequence.length - 6):
            page = sequence.places["window-7"][token // size]
            rig.edit_token(name, page, token % size, lambda parts: [*map(poison, parts.values())])
        rig.run(Row(sequence, new))
