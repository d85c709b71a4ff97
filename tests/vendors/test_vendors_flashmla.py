"""What FlashMLA makes hard: it knows no sequences, no 8-bit prefill, and no sink in its LSE."""

import sys
from dataclasses import replace

import pytest
import torch
from hal_drivers.cuda import flashmla as kernels
from hal_drivers.cuda import flashmla_library

import hal
from hal.conformance.cases.graphs import Replay
from hal.conformance.harness import PAD, Rig, Row
from hal.conformance.harness.entry_layers import Sparse

from .emulation import flashmla
from .layers import LAYERS
from .subjects import ON_A_GPU, Leading, Subject, leading

BF16 = torch.bfloat16
PACKED = LAYERS["sparse-fp8"].spec
emulated = pytest.mark.skipif(ON_A_GPU, reason="it looks inside the emulation")


def refusal(driver, spec, kernel, context=64):
    with pytest.raises(hal.HalError) as error:
        driver.open({"layer": spec}, hal.Limits(2, 8, context), dtype=BF16, kernels=[f"+{kernel}"])
    return str(error.value)


@pytest.mark.parametrize("subject", ["flashmla", "flashmla-standalone"])
def test_sinks_a_ratio_and_any_top_k(subject):
    spec = replace(PACKED, top_k=19, ratio=4, sinks=True)
    with leading(subject) as driver:
        rig = Rig(driver, BF16, {"layer": Sparse(spec)})
        explained = rig.runtime.explain()
        assert "long: flashmla-prefill" in explained and "short: flashmla-decode" in explained
        a, b = rig.sequence(21), rig.sequence()
        rig.run(Row(b, 6), PAD, Row(a, 2))
        Replay(rig, hal.Bucket(rows=2, tokens=4, max_new=2))(Row(a, 1))


@pytest.mark.parametrize("device_lengths", [False, True])
def test_prefill_unpacks_as_many_rows_as_it_has_room_for(monkeypatch, device_lengths):
    """With DeepSeek-V4's record, whose last channels are values too."""
    spec = replace(PACKED, head_dim=512, scale_block=64)
    limits, counts = hal.Limits(rows=4, tokens=64, context=64), []
    monkeypatch.setattr(kernels, "LEAST_UNPACKED", 1)
    attend = kernels.FlashMlaPrefill._attend
    with leading("flashmla") as driver:
        rig = Rig(
            driver, BF16, {"layer": Sparse(spec)}, limits=limits, device_lengths=device_lengths
        )
        rows = [Row(rig.sequence(past), new) for past, new in ((20, 3), (0, 5), (50, 2), (13, 4))]
        monkeypatch.setattr(
            kernels.FlashMlaPrefill,
            "_attend",
            lambda kernel, given: (counts.append(len(given.q)), attend(kernel, given))[1],
        )
        rig.run(*rows)
    assert counts == ([3, 5, 2, 4] if device_lengths else [8, 2, 4])


def test_few_tokens_on_a_long_context_are_not_worth_unpacking_it(monkeypatch):
    direct, attend = [], kernels.FlashMlaDecode._attend
    with leading("flashmla") as driver:
        rig = Rig(driver, BF16, {"layer": Sparse(replace(PACKED, top_k=16))})
        sequence = rig.imagine(90)
        monkeypatch.setattr(
            kernels.FlashMlaDecode,
            "_attend",
            lambda kernel, given: (direct.append(len(given.q)), attend(kernel, given))[1],
        )
        for new in 6, 30:
            rig.run(Row(sequence, new))
    assert direct == [6]


def test_the_workspace_is_bounded_whatever_the_rows():
    spec = replace(PACKED, heads=128, top_k=2048)
    limits = hal.Limits(rows=256, tokens=2048, context=131072 + 2048)
    with leading("flashmla") as driver:
        runtime = driver.open({"layer": spec}, limits, dtype=BF16)
        assert "long: flashmla-prefill" in runtime.explain()
        assert runtime.workspace.nbytes < 200 << 20
        assert "unpacks at most 524288" in refusal(driver, spec, "flashmla-prefill", 1 << 20)


@emulated
def test_a_schedule_is_made_once_for_each_number_of_tokens():
    with leading("flashmla") as driver:
        rig = Rig(driver, BF16, {"layer": LAYERS["sparse-fp8"]})
        sequence = rig.sequence(9)
        flashmla.SCHEDULED.clear()
        for new in 1, 2, 1, 2:
            rig.run(Row(sequence, new))
    assert flashmla.SCHEDULED == [1, 2]


@emulated
def test_a_build_whose_lse_is_in_base_2_fails_the_trial():
    def in_base_2(*args):
        out, tops, lse = flashmla.sparse_prefill_fwd(*args)
        return [out, tops, lse * 1.4427]

    with flashmla.installed("_flashmla_C", sparse_prefill_fwd=in_base_2):
        driver = Leading(Subject("flashmla", "sm_90"))
        assert "in a trial its LSE was off" in refusal(driver, PACKED, "flashmla-prefill")


@emulated
def test_forcing_it_where_it_is_missing_says_so(monkeypatch):
    for name in "vllm", "flash_mla":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(flashmla_library, "load", flashmla_library.load.__wrapped__)
    driver = Leading(Subject("flashmla", "sm_90"))
    assert "FlashMLA is not installed" in refusal(driver, PACKED, "flashmla-decode")
