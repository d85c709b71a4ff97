"""Which jobs reach the vendor's operators, and the reasons for those that do not."""

from dataclasses import replace

import pytest
import torch
from hal_drivers.ascend import AscendDriver
from hal_drivers.ascend.attention import AscendAttention
from hal_drivers.ascend.batched import AscendBatched
from hal_drivers.ascend.fused import causal_mask

import hal
from hal.conformance.harness import LIMITS, PAD, Row
from hal.conformance.harness.allocators import Interleaved, separate
from hal.conformance.harness.catalogue import MODEL_SIZED
from hal.conformance.harness.layers import Latent, Paged, Ragged
from hal.conformance.harness.schedules import tour
from hal.plugins import Write

ATTEND, SCATTER = "npu_fused_infer_attention_score_v2", "npu_scatter_pa_kv_cache"
GATHER, UPDATE = "npu_gather_pa_kv_cache", "npu_attention_update"
GQA, MLA = MODEL_SIZED["attention"].spec, MODEL_SIZED["mla"].spec
LONG = replace(LIMITS, tokens=700, context=1100)

# (past, new) of one row, and the operators of its step on attention and on MLA.
PHASES = {
    "fresh prefill": (0, 140, {SCATTER: 1, GATHER: 1, ATTEND: 1}),
    "cached prefill": (128, 20, {SCATTER: 1, GATHER: 3, ATTEND: 3, UPDATE: 2}),
    "chunked prefill": (250, 140, {SCATTER: 1, GATHER: 4, ATTEND: 4, UPDATE: 3}),
    "decode": (256, 1, {SCATTER: 1, ATTEND: 1}),
    "verify": (126, 4, {SCATTER: 1, ATTEND: 1}),
}


@pytest.mark.parametrize("name", MODEL_SIZED)
@pytest.mark.parametrize("phase", PHASES)
def test_every_phase_runs_on_the_operators(open_rig, calls, name, phase):
    past, new, latent = PHASES[phase]
    rig = open_rig(name, context_chunk=100)
    sequence = rig.sequence(past)
    calls.clear()
    rig.run(Row(sequence, new))
    expected = {Paged: {SCATTER: 1, ATTEND: 1}, Ragged: {ATTEND: 1}, Latent: latent}
    assert calls == expected[type(rig.layers[name])]
    assert "fallback" not in rig.runtime.explain()


def test_the_watch_for_fallbacks_sees_one(open_rig, monkeypatch):
    for kernel in AscendAttention, AscendBatched:
        monkeypatch.setattr(kernel, "decline", classmethod(lambda cls, setup: "broken"))
    with pytest.raises(AssertionError, match="torch-attention ran"):
        open_rig("attention").sequence(3)


@pytest.mark.parametrize("name", ["attention-odd", "mla-odd"])
@pytest.mark.parametrize("page_size", [128, 384])
def test_rows_over_many_blocks_and_large_pages(open_rig, name, page_size):
    rig = open_rig(name, limits=LONG, page_size=page_size, num_pages=24, context_chunk=300)
    a, b, c = rig.imagine(383), rig.imagine(766), rig.imagine(129)
    rig.run(Row(a, 1), Row(b, 4, drafts=3), Row(c, 260))
    rig.run(Row(b.withdraw(3), 135), Row(a, 1), PAD, Row(rig.sequence(), 9), Row(c, 7))
    rig.run(Row(rig.fork(b), 3), Row(a, 130))


def test_the_smallest_chunks_of_the_fullest_step_fit_the_lane(open_rig):
    limits = hal.Limits(rows=3, tokens=15, context=131)
    rig = open_rig("mla", limits=limits, context_chunk=1)
    rig.run(*(Row(rig.imagine(126), 5) for _ in range(3)))


def test_an_int8_latent_beside_a_16_bit_rope(open_rig, calls):
    layer = Latent(replace(MLA, cache_dtype=torch.int8), latent_scale=2**-5)
    rig = open_rig(layers={"mla": layer})
    sequence = rig.sequence(130)
    rig.run(Row(sequence, 9), Row(rig.sequence(), 5))
    assert calls == {SCATTER: 2, GATHER: 3, ATTEND: 3, UPDATE: 1}
    rig.run(Row(sequence, 1))
    rig.export(sequence)
    assert "absorbed: torch-absorbed (fallback)" in rig.runtime.explain()


@pytest.mark.parametrize("name", ["attention", "attention-odd", "ragged-odd", "mla"])
def test_float16_runs_on_the_operators(open_rig, name):
    rig = open_rig(name, dtype=torch.float16, fallbacks=False)
    rig.run(Row(rig.sequence(130), 1), Row(rig.sequence(), 4), Row(rig.sequence(2), 9))


def test_a_write_skips_locations_on_both_sides_of_the_cache(open_rig, calls):
    """Only locations on an accelerator get this far without a refusal."""
    rig = open_rig("attention", num_pages=2)
    kernel = rig.runtime._context.layer_sets["attention"].choice.kernels["write"]
    cache = {name: part.zero_() for name, part in rig.runtime.caches["attention"].items()}
    values = dict.fromkeys("kv", torch.ones(4, 2, 128, dtype=torch.bfloat16))
    locations = torch.tensor([-1, 256, 255, -1], dtype=torch.int32)
    kernel.run(None, Write(values, dict.fromkeys("kv"), locations, dense=False), cache, None)
    for part in cache.values():
        assert part.flatten(2).any(2).nonzero().tolist() == [[1, 127]]
    assert calls == {SCATTER: 1}


@pytest.mark.parametrize("width", [4, 512, 1030])
def test_a_merge_of_any_width_runs_on_the_operator(open_rig, calls, width):
    rig, generator = open_rig("ragged"), torch.Generator().manual_seed(0)
    outs = torch.randn(2, 5, 3, width, generator=generator)
    lses = torch.randn(2, 5, 3, generator=generator)
    outs[0, 0], lses[0, 0] = torch.nan, -torch.inf
    out, lse = rig.runtime.merge(*(x[i].to(rig.device) for i in (0, 1) for x in (outs, lses)))
    torch.testing.assert_close(out.cpu(), (outs.nan_to_num() * lses.softmax(0)[..., None]).sum(0))
    torch.testing.assert_close(lse.cpu(), lses.logsumexp(0))
    assert calls == {UPDATE: -(-width // 512)}


def test_every_kernel_of_a_device_shares_one_mask(open_rig):
    causal_mask.cache_clear()
    tour(open_rig("attention", "ragged", "mla"))
    open_rig("attention-odd")
    assert causal_mask.cache_info().misses == 1


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        (GQA, {"dtype": torch.float32}, "not torch.float32"),
        (GQA, {"page_size": 16}, "a page of 16 tokens is no multiple of the operators' 128"),
        (
            GQA,
            {"limits": hal.Limits(4097, 4097, 128)},
            "4097 requests, and the operator takes 4096",
        ),
        (replace(GQA, head_dim=72), {}, "size is 72, and must be a multiple of 16 up to 256"),
        (replace(GQA, head_dim=512, window=4), {}, "512, and must be a multiple of 16 up to 256"),
        (replace(GQA, value_dim=64), {}, "size 128 and values 64, which must be equal"),
        (replace(GQA, heads=130), {}, "65 heads share a key head, and the most is 64"),
        (replace(GQA, heads=264, kv_heads=8), {}, "264 heads, and the most is 256"),
        (replace(GQA, chunk=200), {}, "a chunk of 200 tokens does not end with one of the blocks"),
        (replace(GQA, bidirectional=True), {}, "bidirectional"),
        (replace(GQA, soft_cap=30.0), {}, "soft cap"),
        (replace(GQA, cache_dtype=torch.int8), {}, "not torch.int8"),
        (replace(MLA, latent_dim=256), {}, "(256, 64), and must be (512, 64)"),
        (MLA, {"limits": replace(LIMITS, drafts=16)}, "17 tokens, and the most is 16"),
        (MLA, {"dtype": torch.float32}, "not torch.float32"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_the_operator_does_not_take_is_declined_with_the_reason(
    open_rig, spec, options, reason
):
    kind, kernel = (Paged, "attention") if isinstance(spec, hal.Attention) else (Latent, "absorbed")
    scales = {"k_scale": 2**-5, "v_scale": 2**-5} if spec.cache_dtype else {}
    rig = open_rig(layers={"layer": kind(spec, **scales)}, **options)
    lines = rig.runtime.explain().splitlines()
    assert any(f"ascend-{kernel} declined" in line and reason in line for line in lines)
    rig.run(Row(rig.sequence(6), 1))


@pytest.mark.parametrize("name", ["attention", "mla"])
def test_strided_caches_fall_back_and_say_so_until_bound_again(open_rig, driver, calls, name):
    rig, bucket = open_rig(name, allocate=Interleaved(driver.device, gap=0)), hal.Bucket(2, 2, 1)
    rig.sequence(2)
    assert "(fallback)" in rig.runtime.explain() and "must be contiguous" in rig.runtime.explain()
    assert not calls and not rig.runtime.can_capture(bucket)
    rig.runtime.bind(separate(driver.device)(rig.layouts()))
    rig.sequence(2)
    assert "fallback" not in rig.runtime.explain()
    assert calls == {SCATTER: 1, ATTEND: 1} and rig.runtime.can_capture(bucket)


def test_strided_caches_are_refused_where_fallbacks_are_forbidden(open_rig, driver):
    with pytest.raises(hal.HalError, match=r"no other kernel may: .* must be contiguous"):
        open_rig("attention", allocate=Interleaved(driver.device, gap=0), fallbacks=False)


def test_aligned_caches_and_a_shared_one_run_on_the_operators(open_rig, calls):
    layers = {"a": Paged(GQA), "b": Paged(GQA), "c": Latent(MLA)}
    rig = open_rig(layers=layers, shared={"b": "a"}, num_pages=8, align="2MiB", memory="10MiB")
    addresses = [part.data_ptr() for name in "ac" for part in rig.runtime.caches[name].values()]
    assert {address % 2**21 for address in addresses} == {0}
    assert rig.runtime.caches["b"]["v"].data_ptr() == rig.runtime.caches["a"]["v"].data_ptr()
    rig.sequence(2)
    assert calls == {SCATTER: 2, ATTEND: 3}


@pytest.mark.parametrize(
    ("version", "device", "reason"),
    [
        (202, "npu", "npu:1: it is a 310P"),
        (260, "npu:0", "version is 260"),
        (221, "npu:2", "no npu:2: this machine has 2"),
        (221, "npu", None),
        (251, "npu:1", None),
    ],
)
def test_only_known_chips_are_selected(monkeypatch, version, device, reason):
    monkeypatch.setattr(AscendDriver, "present", classmethod(lambda cls: True))
    monkeypatch.setattr(torch.npu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.npu, "current_device", lambda: 1)
    monkeypatch.setattr(torch.npu, "get_soc_version", lambda: version)
    if reason:
        with pytest.raises(hal.HalError, match=reason):
            hal.select("ascend", device=device)
    else:
        assert repr(hal.select(device=device)) == "ascend driver on npu:1"
