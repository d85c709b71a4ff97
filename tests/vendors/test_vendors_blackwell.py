"""What TRT-LLM's paged kernels make hard: the tails of pages, and MLA's joined cache."""

from dataclasses import replace

import pytest
import torch
from hal_drivers.cuda import tails

import hal
from hal.conformance.cases.graphs import Replay
from hal.conformance.harness import PAD, Rig, Row, poison
from hal.conformance.harness.allocators import heads_first, separate
from hal.conformance.harness.layers import Paged
from hal.conformance.harness.schedules import tour

from .emulation import trtllm
from .layers import LAYERS
from .subjects import ON_A_GPU, leading

BF16 = torch.bfloat16
ONLY_TRTLLM = {"kernels": ["+trtllm-*"]}
emulated = pytest.mark.skipif(ON_A_GPU, reason="it looks inside the emulation")


@pytest.fixture
def blackwell():
    with leading("trtllm") as driver:
        yield driver


@pytest.fixture(params=["attention", "mla"])
def layers(request):
    return {"layer": LAYERS[request.param]}


@emulated
def test_without_clearing_the_tails_the_trial_fails(blackwell, layers, monkeypatch):
    monkeypatch.setattr(tails.ClearTails, "run", lambda *_: None)
    assert "in a trial its output was off by nan" in Rig(blackwell, BF16, layers).runtime.explain()


@pytest.mark.parametrize("new", [1, 2, 9])
@pytest.mark.parametrize("origin", ["import", "copy", "drafts"])
def test_a_tail_may_hold_anything_however_the_page_was_filled(blackwell, layers, origin, new):
    rig = Rig(blackwell, BF16, layers, **ONLY_TRTLLM)
    sequence = rig.sequence(35)
    [pages] = sequence.places.values()
    if origin == "drafts":
        step = rig.plan(hal.Batch([35], [4], [pages], drafts=[3]))
        drawn = layers["layer"].tokens(torch.Generator(), 4)
        rig.call(step, "layer", {key: poison(x.to(rig.device, BF16)) for key, x in drawn.items()})
    else:
        data = rig.runtime.export_sequence(35, pages=pages)
        rig.fill_caches(poison)
        first = pages if origin == "import" else [40, 41]
        rig.runtime.import_sequence(data, pages=first)
        if origin == "copy":
            rig.runtime.copy_pages(list(zip(first, pages)))
    rig.run(Row(sequence, new))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_written_tokens_beyond_a_row_are_kept_and_infinities_are_not(blackwell, dtype):
    spec, limits = hal.Attention(6, 3, 128), hal.Limits(rows=1, tokens=64, context=64)
    runtime = blackwell.open({"layer": spec}, limits, dtype=dtype, num_pages=1, **ONLY_TRTLLM)
    for part, value in zip(runtime.caches["layer"].values(), (-torch.inf, torch.inf)):
        part.fill_(value)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(20, n, 128, generator=generator).to(dtype) for n in (6, 3, 3))
    expected, _ = spec.reference(q, k, v)
    q, k, v = (x.to(blackwell.device) for x in (q, k, v))
    runtime.write("layer", k, v, range(20))
    for past, new in (0, 1), (1, 10), (11, 9):
        step = runtime.plan(hal.Batch([past], [new], [[0]]))
        out = step.attention("layer", q[past : past + new], None, None)
        assert (out.cpu() - expected[past : past + new]).abs().max() < 0.03


def test_decode_and_verify_without_an_lse(blackwell, layers):
    """MLA then takes rows of several lengths in one launch."""
    rig = Rig(blackwell, BF16, layers, **ONLY_TRTLLM)
    a, b = rig.sequence(31), rig.sequence(130)
    for bucket in None, hal.Bucket(rows=4, tokens=9, max_new=4):
        rig.run(Row(a, 4), PAD, Row(b, 2), lse=False, bucket=bucket, spare=3)
    for bucket in None, hal.Bucket(rows=4, tokens=2, max_new=1):
        rig.run(Row(a, 1), Row(b, 1), lse=False, bucket=bucket)


def test_a_graph_serves_more_tokens_than_rows(blackwell, layers):
    rig = Rig(blackwell, BF16, layers, limits=hal.Limits(2, 64, 448, drafts=3), **ONLY_TRTLLM)
    replay, a, b = Replay(rig, hal.Bucket(2, 8, 4)), rig.sequence(30), rig.sequence(3)
    replay(Row(a, 4), Row(b, 3))
    replay(Row(b, 1))


@emulated
def test_prefill_serves_one_long_row_among_many_inside_its_workspace(blackwell, monkeypatch):
    limits, counts = hal.Limits(rows=9, tokens=600, context=600), []
    rig = Rig(blackwell, BF16, {"layer": Paged(hal.Attention(1, 1, 64, sinks=True))}, limits=limits)
    launch = trtllm.Trtllm.trtllm_paged_attention_context
    monkeypatch.setattr(
        trtllm.Trtllm,
        "trtllm_paged_attention_context",
        lambda *args: (counts.append(len(args[8])), launch(*args)),
    )
    rig.run(*(Row(rig.sequence(), new) for new in (3, 3, 3, 3, 520, 3, 3, 3, 3)))
    assert counts == [4, 3, 2]


@pytest.mark.parametrize("page_size", [32, 64])
def test_the_standard_parts_are_served_where_an_engine_binds_them_joined(page_size):
    """`heads_first` gives the views that the vLLM plugin binds."""
    layers = {"layer": LAYERS["mla"]}
    with leading("trtllm", joined=False) as driver:
        rig = Rig(driver, BF16, layers, page_size=page_size, allocate=heads_first(driver.device))
        assert [*rig.runtime.caches["layer"]] == ["latent", "rope"]
        explained = rig.runtime.explain()
        assert "absorbed: trtllm-absorbed" in explained and "serves instead" not in explained
        tour(rig)
        rig.runtime.bind(separate(driver.device)(rig.layouts()))
        assert "since trtllm-absorbed declined: each token's rope" in rig.runtime.explain()
        tour(rig)


def test_only_what_trtllm_serves_is_joined(blackwell):
    spec, limits = LAYERS["mla"].spec, hal.Limits(1, 8, 64)
    assert blackwell.layout(spec, limits, BF16) == {"joined": hal.Part((32, 576), BF16)}
    for arguments in (
        (spec, limits, BF16, 16),
        (spec, limits, torch.float16),
        (replace(spec, cache_dtype=torch.float8_e4m3fn), limits, BF16),
    ):
        assert [*blackwell.layout(*arguments)] == ["latent", "rope"]
