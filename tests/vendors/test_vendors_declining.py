"""Each reason for which a library's kernel declines, and what serves the job then."""

import logging
import threading
from dataclasses import replace

import pytest
import torch
from hal_drivers.cuda import fa3_operator, flashinfer_library, trial

import hal
from hal.conformance.harness import Rig
from hal.conformance.harness.allocators import Interleaved, separate
from hal.conformance.harness.schedules import tour

from .emulation import fa3
from .layers import LAYERS
from .subjects import ON_A_GPU, leading

pytestmark = pytest.mark.skipif(ON_A_GPU, reason="these replace parts of the emulated libraries")

LIMITS = hal.Limits(rows=2, tokens=8, context=32)
GQA, MLA, HEADS = (LAYERS[name].spec for name in ("attention", "mla", "ragged-odd"))
E4M3 = torch.float8_e4m3fn
MANY = hal.Limits(rows=16384, tokens=16384, context=64)


def explain(driver, spec, limits=LIMITS, dtype=torch.bfloat16, **options):
    return driver.open({"layer": spec}, limits, dtype=dtype, **options).explain()


@pytest.mark.parametrize(
    "subject, spec, options, reason",
    [
        ("fa3", GQA, {"dtype": torch.float32}, "not torch.float32"),
        ("fa3", replace(GQA, head_dim=20), {}, "multiples of 8 up to 256, not (20, 20)"),
        ("fa3", replace(GQA, value_dim=64), {}, "near (192, 128), not (128, 64)"),
        ("fa3", replace(GQA, cache_dtype=E4M3), {}, f"on a {E4M3} cache"),
        ("fa3", replace(MLA, latent_dim=256), {}, "not (256, 64)"),
        ("fa3", HEADS, {"limits": hal.Limits(1, 2**21, 2**21)}, "a step's queries may have"),
        ("flashinfer", replace(GQA, head_dim=96), {}, "not (96, 96)"),
        ("flashinfer", replace(GQA, head_dim=64, cache_dtype=E4M3), {}, f"on a {E4M3} cache"),
        ("flashinfer", replace(MLA, cache_dtype=E4M3), {}, f"on a {E4M3} cache"),
        ("flashinfer", GQA, {"device_lengths": True}, "it plans on the host"),
        ("flashinfer", MLA, {"limits": MANY}, "its planner holds 16384"),
        ("flashinfer", GQA, {"limits": hal.Limits(8, 8, 2**29), "page_size": 2**16}, "4294967295"),
        ("flashinfer-sm80", replace(GQA, cache_dtype=E4M3), {}, f"on a {E4M3} cache"),
        ("flashinfer-sm80", HEADS, {"limits": hal.Limits(8, 8, 2**20)}, "a step's keys may have"),
        ("trtllm", hal.RaggedAttention(2, 2, 64), {}, "(192, 128), (256, 256), not (64, 64)"),
        ("trtllm", replace(GQA, head_dim=96), {}, "not (96, 96)"),
        ("trtllm", replace(GQA, soft_cap=30.0), {}, "it has no soft cap"),
        ("trtllm", replace(GQA, window=9), {}, "NaN behind a window"),
        ("trtllm", replace(GQA, cache_dtype=E4M3), {}, f"on a {E4M3} cache"),
        ("trtllm", GQA, {"page_size": 8}, "(16, 32, 64), not 8"),
        ("trtllm", GQA, {"limits": hal.Limits(2**16, 2**16, 8)}, "the most is 65535"),
        ("trtllm", MLA, {"page_size": 16}, "(32, 64), not 16"),
        ("trtllm", MLA, {"dtype": torch.float16}, "takes bfloat16, not torch.float16"),
        ("trtllm", replace(MLA, heads=96), {}, "or 128, not 96"),
    ],
)
def test_a_job_outside_the_limits_goes_to_the_next_kernel(subject, spec, options, reason):
    with leading(subject) as driver:
        lines = explain(driver, spec, **options).splitlines()
    assert any(f"{driver.subject.library}-" in line and reason in line for line in lines), lines


@pytest.mark.parametrize("subject, other", [("fa3", "sm_100"), ("trtllm", "sm_120")])
def test_another_architecture_is_named(subject, other):
    with leading(subject) as driver:
        driver.machine = driver.machine.emulating(other)
        assert f", not {other}" in explain(driver, HEADS)


def explain_as_release(release, subject, monkeypatch):
    monkeypatch.setattr(flashinfer_library, "unusable", flashinfer_library.unusable.__wrapped__)
    with leading(subject) as driver:
        monkeypatch.setattr("flashinfer.__version__", release)
        return explain(driver, replace(HEADS, causal=True))


@pytest.mark.parametrize("subject", ["flashinfer", "trtllm"])
@pytest.mark.parametrize("release", ["0.6.12.post1", "0.7.6rc2", "0.7.6", "0.0.0+unknown"])
def test_an_old_flashinfer_is_declined_with_the_release_needed(release, subject, monkeypatch):
    reason = f"it needs FlashInfer 0.7.6.post1 or later, and {release} is installed"
    report = explain_as_release(release, subject, monkeypatch)
    assert f"{subject}-ragged declined: {reason}" in report


@pytest.mark.parametrize("subject", ["flashinfer", "trtllm"])
@pytest.mark.parametrize("release", ["0.7.6.post1", "0.7.6.post1+cu130", "0.7.8", "0.10.0"])
def test_the_least_flashinfer_and_later_ones_are_accepted(release, subject, monkeypatch):
    assert f"long: {subject}-ragged" in explain_as_release(release, subject, monkeypatch)


def test_a_release_that_lacks_a_keyword_is_declined_at_open(monkeypatch):
    with leading("trtllm") as driver:
        function = "flashinfer.prefill.trtllm_ragged_attention_deepseek"
        monkeypatch.setattr(function, lambda query, key, value, workspace_buffer: None)
        assert "trtllm-ragged declined: its trial raised TypeError" in explain(driver, HEADS)


def test_with_compiling_forbidden_a_missing_module_is_declined(monkeypatch):
    with leading("flashinfer") as driver:
        from flashinfer import jit, prefill

        monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
        module = jit.core.JitSpecNvcc("hal_test_module", [], None, None, None, None)
        monkeypatch.setattr(prefill, "get_batch_prefill_module", lambda *_: module.build_and_load())
        report = explain(driver, HEADS)
    assert "flashinfer-ragged declined" in report and "FLASHINFER_DISABLE_JIT" in report
    assert "long: torch-ragged" in report


def in_base_2(**arguments):
    out, lse, *rest = fa3.forward(**arguments)
    return out, lse * 1.442695, *rest


def with_whole_tiles(**arguments):
    return fa3.forward(**arguments | {"leftpad_k": None})


def without_a_cap(**arguments):
    if arguments["softcap"]:
        raise RuntimeError("this build does not support soft caps")
    return fa3.forward(**arguments)


VLLM = fa3.SCHEMAS["_vllm_fa3_C"]


@pytest.mark.parametrize(
    "schema, implementation, reason",
    [
        (VLLM, in_base_2, "in a trial its LSE was off"),
        (VLLM, with_whole_tiles, "in a trial its output was off by nan"),
        (VLLM, without_a_cap, "RuntimeError: this build does not support soft caps"),
        (VLLM.replace("Tensor? leftpad_k, ", ""), None, "too old to take leftpad_k"),
        (VLLM.replace("int cp_rank", "int mode"), None, "needs the argument mode"),
    ],
    ids=["lse", "tails", "feature", "old", "new"],
)
def test_a_build_that_differs_is_declined(schema, implementation, reason, monkeypatch):
    monkeypatch.setattr(fa3_operator, "load", fa3_operator.load.__wrapped__)
    with leading("trtllm") as driver, fa3.installed("_vllm_fa3_C", schema, implementation):
        driver.subject = driver.subject._replace(library="fa3")
        driver.machine = driver.machine.emulating("sm_90")
        report = explain(driver, replace(GQA, soft_cap=30.0), page_size=64)
    assert reason in report and "long: torch-attention" in report


def test_a_slow_preparation_is_announced(monkeypatch, caplog):
    told = threading.Event()
    monkeypatch.setattr(trial, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(logging.getLogger(trial.__name__), "filters", [lambda _: not told.set()])
    with leading("trtllm") as driver:
        from flashinfer import prefill

        module = prefill.get_trtllm_gen_fmha_module
        monkeypatch.setattr(
            prefill, "get_trtllm_gen_fmha_module", lambda: told.wait(5) and module()
        )
        assert "long: trtllm-ragged" in explain(driver, HEADS)
    assert "Preparing trtllm-ragged" in caplog.text


@pytest.mark.parametrize("subject", ["fa3", "flashinfer"])
def test_unreadable_caches_go_to_an_allowed_kernel_or_are_refused(subject):
    layers, odd = {"layer": LAYERS["attention"]}, Interleaved(torch.device("cpu"), gap=3)
    with leading(subject) as driver:
        rig = Rig(driver, torch.bfloat16, layers, allocate=odd)
        assert (
            f"torch-attention serves instead (fallback), since {subject}-decode"
            in rig.runtime.explain()
        )
        tour(rig)
        rig.runtime.bind(separate(driver.device)(rig.layouts()))
        assert "serves instead" not in rig.runtime.explain()
        for kernels in [f"+{subject}-*"], ["!torch-attention"]:
            with pytest.raises(hal.HalError, match=r"no other kernel may: k.* not aligned to 16"):
                Rig(driver, torch.bfloat16, layers, allocate=odd, kernels=kernels)
