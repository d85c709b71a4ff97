"""Without the libraries, and where they rank. These tests need none of them."""

import sys
import tomllib

import pytest
import torch
from hal_drivers.cuda import CudaDriver, fa3_operator, flashinfer_library
from hal_drivers.cuda.ranking import RANKING
from hal_drivers.machine import Machine

import hal
from hal.conformance.harness import Rig, Row
from hal.conformance.harness.layers import Latent

LIMITS = hal.Limits(rows=2, tokens=8, context=32)
MLA_HEADS = hal.RaggedAttention(2, 2, 192, 128)


def chip(architecture, pretend=False):
    driver = CudaDriver(torch.device("cpu"))
    driver.machine, driver._emulates_libraries = Machine.emulating(architecture), pretend
    return driver


def refusal(driver, kernel):
    with pytest.raises(hal.HalError) as error:
        driver.open({"layer": MLA_HEADS}, LIMITS, dtype=torch.bfloat16, kernels=[f"+{kernel}"])
    return str(error.value)


@pytest.fixture
def absent(monkeypatch):
    if hasattr(torch.ops._vllm_fa3_C, "fwd") or hasattr(torch.ops.flash_attn_3, "fwd"):
        pytest.skip("this process has loaded FlashAttention-3")
    for name in "flashinfer", "flash_attn_3", "vllm":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(fa3_operator, "load", fa3_operator.load.__wrapped__)
    monkeypatch.setattr(flashinfer_library, "unusable", flashinfer_library.unusable.__wrapped__)


ON_HOPPER = """flashinfer-context fa3-ragged flashinfer-ragged fa3-prefill flashinfer-prefill
flashinfer-absorbed fa3-absorbed flashmla-prefill"""
ON_BLACKWELL = "trtllm-ragged trtllm-prefill trtllm-decode trtllm-absorbed"


@pytest.mark.parametrize(
    "architecture, ahead", [("sm_80", ""), ("sm_90", ON_HOPPER), ("sm_100", ON_BLACKWELL)]
)
def test_only_these_libraries_rank_before_triton(architecture, ahead):
    kernels = chip(architecture).kernels()
    first = next(at for at, kernel in enumerate(kernels) if kernel.name.startswith("triton"))
    assert [kernel.name for kernel in kernels[:first]] == ahead.split()
    assert set(RANKING) < set(kernels)


def test_flashmla_decodes_behind_the_hopper_kernel_and_before_the_portable_one():
    kernels = chip("sm_90").kernels()
    found = [k.name for k in kernels if hal.SparseAttention in k.specs and "short" in k.roles]
    assert found == ["triton-sparse-hopper", "flashmla-decode", "triton-sparse"]


@pytest.mark.parametrize(
    "architecture, kernel, reason",
    [
        ("sm_90", "fa3-ragged", "FlashAttention-3 is not installed"),
        ("sm_90", "flashinfer-ragged", "FlashInfer is not installed"),
        ("sm_100", "trtllm-ragged", "FlashInfer is not installed"),
    ],
)
def test_forcing_a_missing_library_says_so(absent, architecture, kernel, reason):
    assert f"{kernel} declined: {reason}" in refusal(chip(architecture, pretend=True), kernel)


def test_the_extra_and_the_makefile_name_the_least_flashinfer(pytestconfig):
    root, least = pytestconfig.rootpath, flashinfer_library.LEAST_RELEASE
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["flashinfer"] == [f"flashinfer-python>={least}"]
    assert f"FLASHINFER := {least}" in (root / "Makefile").read_text().splitlines()


def test_an_emulated_driver_tries_no_library():
    assert "fa3-ragged declined: it needs a GPU" in refusal(chip("sm_90"), "fa3-ragged")


def test_a_build_that_does_not_load_is_named(absent, monkeypatch, tmp_path):
    folder = tmp_path / "vllm" / "vllm_flash_attn"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("raise SystemExit('vLLM was imported')")
    (folder / "_vllm_fa3_C.abi3.so").write_bytes(b"no library")
    monkeypatch.delitem(sys.modules, "vllm")
    monkeypatch.syspath_prepend(tmp_path)
    found = refusal(chip("sm_90", pretend=True), "fa3-ragged")
    assert "vLLM's build cannot be used" in found and "_vllm_fa3_C.abi3.so" in found


@pytest.mark.parametrize(
    "architecture, asked, parts",
    [("sm_100", "1", "joined"), ("sm_100", "", "latent rope"), ("sm_90", "1", "latent rope")],
)
def test_without_flashinfer_triton_reads_either_layout_of_mla_in_place(
    absent, monkeypatch, architecture, asked, parts
):
    if CudaDriver.cannot_emulate():
        pytest.skip("it runs in Triton's interpreter")
    monkeypatch.setenv("HAL_CUDA_JOIN_LATENT", asked)
    monkeypatch.setattr(CudaDriver, "_describe", lambda *_: Machine.emulating(architecture))
    layers = {"mla": Latent(hal.LatentAttention(2, 512, 16, 64, 16))}
    rig = Rig(chip(architecture, pretend=True), torch.bfloat16, layers, page_size=32)
    assert [*rig.runtime.caches["mla"]] == parts.split()
    explained = rig.runtime.explain()
    assert "absorbed: triton-absorbed" in explained and "runs on a copy" not in explained
    assert rig.runtime.can_capture(hal.Bucket(1, 1, 1))
    rig.run(Row(rig.sequence(6), 1))
