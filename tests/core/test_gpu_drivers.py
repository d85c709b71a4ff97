"""How `cuda` and `rocm` tell their GPUs apart, with torch's answers about the device mocked."""

import os
from types import SimpleNamespace

import pytest
import torch
from hal_drivers.cuda import CudaDriver
from hal_drivers.rocm import RocmDriver

import hal

emulated = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs emulation")


@pytest.fixture
def machine(monkeypatch):
    def with_gpu(hip=None, cuda=None, **properties):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        found = SimpleNamespace(multi_processor_count=100, **properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)

    return with_gpu


def explained(driver, spec):
    return driver.open({"x": spec}, hal.Limits(1, 4, 4), dtype=torch.bfloat16).explain()


@pytest.mark.filterwarnings("ignore:this machine has a device")
@pytest.mark.parametrize(
    ("name", "fp8"),
    [
        ("gfx90a:sramecc+:xnack-", None),
        ("gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz),
        ("gfx950", torch.float8_e4m3fn),
    ],
)
def test_a_rocm_build_selects_rocm_with_its_own_fp8(machine, name, fp8):
    machine(hip="7.1", gcnArchName=name)
    driver = hal.select()
    assert (driver.name, str(driver.device), driver.fp8_dtype) == ("rocm", "cuda:0", fp8)
    with pytest.raises(hal.HalError, match="built for ROCm"):
        hal.select("cuda")


@pytest.mark.parametrize(("minor", "fp8"), [(0, torch.float8_e5m2), (9, torch.float8_e4m3fn)])
def test_a_cuda_build_selects_cuda(machine, minor, fp8):
    machine(cuda="13.0", major=8, minor=minor, shared_memory_per_block_optin=99 * 1024)
    assert (hal.select().name, hal.select().fp8_dtype) == ("cuda", fp8)
    with pytest.raises(hal.HalError, match="built without ROCm"):
        hal.select("rocm")
    with pytest.raises(hal.HalError, match="no cuda:3"):
        hal.select("cuda", device="cuda:3")


def test_a_gpu_without_bfloat16_units_is_refused(machine):
    machine(cuda="13.0", major=7, minor=5)
    with pytest.raises(hal.HalError, match="sm_75; the least is sm_80"):
        CudaDriver(torch.device("cuda"))


def test_an_unknown_amd_chip_falls_back_and_says_why():
    driver = RocmDriver(torch.device("cpu"))
    chip = SimpleNamespace(gcnArchName="gfx1100", multi_processor_count=48)
    driver.machine = driver._describe(chip)
    text = explained(driver, hal.CausalConv(8, 4))
    assert "torch-conv (fallback)\n    triton-conv declined: it has no tiles for gfx1100" in text


@emulated
@pytest.mark.parametrize(
    ("name", "native"), [("gfx950", True), ("gfx942", False), ("gfx90a", False)]
)
def test_another_chips_fp8_is_read_by_a_fallback(monkeypatch, name, native):
    monkeypatch.setenv("HAL_ROCM_ARCH", name)
    spec = hal.Attention(2, 1, 16, cache_dtype=torch.float8_e4m3fn)
    text = explained(hal.select("rocm", device="cpu"), spec)
    assert f"(emulated) for {name}" in text
    assert ("long: triton-attention" in text) == native
    assert (f"no conversion for torch.float8_e4m3fn on {name}" in text) != native
