"""What the libraries make hard: a plan that lives in a wrapper, and launches that follow it."""

import contextlib
import gc
import random
import runpy
from dataclasses import replace
from unittest.mock import MagicMock, patch

import pytest
import torch
from hal_drivers.cuda import fa3

import hal
from hal.conformance.cases.attention import FEATURES, REAL_SIZE
from hal.conformance.cases.graphs import Replay
from hal.conformance.cases.real_shapes import REAL
from hal.conformance.harness import PAD, Rig, Row
from hal.conformance.harness.catalogue import STAND_INS
from hal.conformance.harness.layers import Latent, Ragged

from .emulation import flashinfer_host, trtllm
from .layers import LAYERS
from .subjects import ON_A_GPU, leading

BF16 = torch.bfloat16
PAGED = "fa3", "flashinfer", "trtllm"
emulated = pytest.mark.skipif(ON_A_GPU, reason="it looks inside the emulation")


def random_rows(sequences, chance, most):
    rows = [Row(s, chance.randint(1, most)) for s in sequences if chance.random() < 0.7]
    rows.insert(chance.randint(0, len(rows)), PAD)
    return rows


@pytest.mark.parametrize("subject", PAGED)
@pytest.mark.parametrize("heads", [3, 16, 32, 128])
def test_a_verify_graph_of_mla_serves_rows_of_any_length(subject, heads):
    """FlashInfer's grid follows a batch's mean length, and its mask needs tokens uncut by tiles."""
    spec = hal.LatentAttention(heads, latent_dim=512, nope_dim=16, rope_dim=64, value_dim=16)
    with leading(subject) as driver:
        rig = Rig(driver, BF16, {"mla": Latent(spec)})
        assert f"absorbed: {subject}-absorbed" in rig.runtime.explain()
        replay = Replay(rig, hal.Bucket(rows=2, tokens=8, max_new=4))
        a, b = rig.sequence(63), rig.sequence(5)
        replay(Row(a, 4), Row(b, 4))
        replay(Row(b, 1))
        rig.run(Row(a, 3), Row(b, 4))


@pytest.mark.parametrize("subject", PAGED)
def test_graphs_lanes_and_groups_keep_their_own_plans(subject):
    """Two groups share one kernel, which so plans twice in a step."""
    third = LAYERS["mla" if subject == "trtllm" else "window"]
    layers = {"a": LAYERS["attention"], "b": LAYERS["attention"], "w": third}
    buckets, chance = (hal.Bucket(4, 4, 1), hal.Bucket(4, 12, 4)), random.Random(0)
    with leading(subject) as driver:
        options = {"cache_groups": {"one": ["a"], "two": ["b"]}, "num_pages": 96}
        rig = Rig(driver, BF16, layers, **options)
        rig.pools["two"].free.reverse()
        graphs = [Replay(rig, bucket, lane) for lane in (0, 1) for bucket in buckets]
        sequences = [rig.sequence(length) for length in (1, 30, 17)]
        for _ in range(12):
            graph = chance.choice(graphs)
            graph(*random_rows(sequences, chance, graph.bucket.max_new))
        works = [rig.prepare(Row(sequence, 2)) for sequence in sequences]
        steps = [rig.plan(work.batch, lane=lane) for lane, work in enumerate(works)]
        for step, work in zip(steps, works):
            rig.check_outputs(work, rig.forward(step, work.inputs))


@pytest.mark.parametrize("subject", ["flashinfer", "trtllm"])
def test_random_steps_after_open_load_nothing(subject, monkeypatch):
    """FlashAttention-3 is one library, which has nothing to load later."""
    layers = {name: LAYERS[name] for name in ("attention-odd", "mla", "ragged-odd")}
    with leading(subject) as driver:
        if not ON_A_GPU:
            flashinfer_host.forget_modules()
        rig, chance = Rig(driver, BF16, layers, context_chunk=64), random.Random(0)
        loaded = list(flashinfer_host.LOADED)
        assert loaded or subject != "flashinfer" or ON_A_GPU
        monkeypatch.setattr("flashinfer.jit.core.JitSpec.build_and_load", pytest.fail)
        for step in range(10):
            if step % 5 == 0:
                for pool in rig.pools.values():
                    pool.free = list(range(pool.size))
                sequences = [rig.sequence() for _ in range(4)]
            rig.run(*random_rows(sequences, chance, chance.choice([1, 4, 32])))
        assert loaded == flashinfer_host.LOADED


@pytest.mark.parametrize("subject", PAGED)
def test_a_first_plan_in_inference_mode_serves_later_ones_outside_it(subject):
    with leading(subject) as driver:
        rig = Rig(driver, BF16, {name: LAYERS[name] for name in ("attention", "mla")})
        for inside in True, False:
            with torch.inference_mode(inside):
                rig.run(Row(rig.sequence(), 2), bucket=hal.Bucket(2, 4, 2))


@emulated
def test_trtllm_serves_one_long_row_among_many_inside_its_workspace(monkeypatch):
    limits, counts = hal.Limits(rows=9, tokens=600, context=600), []
    launch = trtllm.Trtllm.trtllm_ragged_attention
    with leading("trtllm") as driver:
        rig = Rig(driver, BF16, {"heads": Ragged(hal.RaggedAttention(1, 1, 256))}, limits=limits)
        monkeypatch.setattr(
            trtllm.Trtllm,
            "trtllm_ragged_attention",
            lambda *args: (counts.append(args[12]), launch(*args)),
        )
        rig.run(*(Row(rig.sequence(), new) for new in (3, 3, 3, 3, 520, 3, 3, 3, 3)))
    assert counts == [4, 3, 2]
    assert rig.runtime.workspace.nbytes == 8 * (3 + 8) * 256 + 2**20


@pytest.mark.parametrize("subject", PAGED)
def test_a_long_mla_context_stays_inside_2_gib(subject):
    spec, limits = replace(LAYERS["mla"].spec, heads=128), hal.Limits(64, 2048, 131072 + 2048)
    with leading(subject) as driver:
        runtime = driver.open({"mla": spec}, limits, dtype=BF16, kernels=["*-ragged", "torch-*"])
    assert f"causal=True): {subject}-ragged" in runtime.explain()
    assert runtime.workspace.nbytes <= 2 << 30


@emulated
def test_fa3_is_bounded_in_what_it_allocates_for_splits(monkeypatch):
    spec, splits = replace(LAYERS["mla"].spec, heads=16), []
    with leading("fa3") as driver:
        rig = Rig(driver, BF16, {"mla": Latent(spec)})
        monkeypatch.setattr(fa3, "PARTIAL_BYTES", 12 * 16 * 512 * 4)
        call = fa3.fa3_operator.Forward.__call__
        spy = lambda forward, given: (splits.append(given["num_splits"]), call(forward, given))[1]  # noqa: E731
        monkeypatch.setattr(fa3.fa3_operator.Forward, "__call__", spy)
        for new in 1, 4:
            rig.run(Row(rig.sequence(), new))
    assert splits == [0, 3]


@emulated
def test_the_build_script_lists_the_modules_that_these_layers_load(pytestconfig):
    script = runpy.run_path(pytestconfig.rootpath / "benchmarks" / "build_flashinfer.py")
    layers = *LAYERS.values(), *STAND_INS.values(), *REAL.values()
    specs = {layer.spec for layer in layers if layer.has_lse}
    specs |= {replace(REAL_SIZE, **changes) for changes in FEATURES}
    specs.add(replace(LAYERS["attention"].spec, cache_dtype=torch.float8_e5m2))
    with leading("flashinfer") as driver:
        flashinfer_host.forget_modules()
        for spec in specs:
            driver.open({"layer": spec}, hal.Limits(2, 8, 32), dtype=BF16)
    assert set(flashinfer_host.LOADED) == set(script["MODULES"].values())


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("error", [None, KeyError])
def test_the_collector_rests_during_a_recording_and_only_then(collecting, error):
    seen = []

    def forward(step):
        seen.append((driver.capturing(), gc.isenabled()))
        if error and driver.capturing():
            raise error

    with leading("fa3") as driver, contextlib.ExitStack() as stack:
        runtime = Rig(driver, BF16, {"a": LAYERS["attention"]}).runtime
        stack.callback(gc.enable)
        if not collecting:
            gc.disable()
        with pytest.raises(error) if error else contextlib.nullcontext():
            runtime.capture(forward, hal.Bucket(1, 1, 1))
        assert gc.isenabled() == collecting
    assert seen == [(False, collecting), (True, False)]


@emulated
@pytest.mark.parametrize("layer", ["attention", "mla"])
def test_flashinfer_plans_again_only_when_its_last_upload_has_ended(layer):
    with leading("flashinfer") as driver:
        rig, stream = Rig(driver, BF16, {layer: LAYERS[layer]}), MagicMock()
        batch = rig.prepare(Row(rig.sequence(5), 1)).batch
        with patch.object(type(driver), "stream", return_value=stream):
            for _ in range(2):
                rig.plan(batch)
    calls = [name for name, _, _ in stream.mock_calls if name.startswith("record_event")]
    assert calls == ["record_event", "record_event().synchronize", "record_event"]
