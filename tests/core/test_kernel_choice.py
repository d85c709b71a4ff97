"""Kernels get only the specs and caches that they know."""

from dataclasses import dataclass, fields

import pytest
import torch
from hal_drivers.cpu import CpuDriver
from hal_drivers.torch_kernels.attention import TorchAttention
from hal_drivers.torch_kernels.pages import TorchWrite

import hal
from hal.conformance.harness import CATALOGUE, LIMITS, Rig, Row
from hal.conformance.harness.allocators import Interleaved, separate
from hal.plugins.features import BASELINE

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Tilted(hal.Attention):
    tilt: float = 0.0


@dataclass(frozen=True)
class Masked(Tilted):
    unstored_fields = ("tilt",)


@dataclass(frozen=True)
class Sharpened(hal.Mamba2):
    sharp: bool = False


class Tilting(TorchAttention):
    name, features = "tilting", ("tilt",)


class TiltingWrite(TorchWrite):
    name, features = "tilting-write", ("tilt",)


class Contiguous(TorchAttention):
    name = "contiguous"

    def decline_caches(self, caches):
        dense = all(part.is_contiguous() for cache in caches for part in cache.values())
        return None if dense else "they have gaps"

    def run(self, plan, call, cache, workspace):
        assert cache["k"].is_contiguous()
        super().run(plan, call, cache, workspace)


def driver_with(*kernels):
    own = {"kernels": lambda self: [*kernels, *CpuDriver.kernels(self)]}
    return type("Driver", (CpuDriver,), own)(CPU)


def chosen(driver, spec):
    runtime = driver.open({"a": spec}, LIMITS, dtype=torch.float32)
    return {role: kernel.name for role, kernel in runtime.kernels("a").items()}


@pytest.mark.parametrize("spec", [Tilted(2, 1, 8, tilt=0.5), Sharpened(2, 8, 8, 1, sharp=True)])
def test_every_kernel_declines_a_field_that_it_does_not_know(driver, spec):
    with pytest.raises(hal.HalError, match=f"features do not include {fields(spec)[-1].name}"):
        chosen(driver, spec)


def test_a_new_field_at_its_default_changes_nothing(driver):
    assert chosen(driver, Tilted(2, 1, 16)) == chosen(driver, hal.Attention(2, 1, 16))


def test_a_kernel_opts_in_and_a_write_need_not_for_a_mask():
    tilted, masked = Tilted(2, 1, 8, tilt=0.5), Masked(2, 1, 8, tilt=0.5)
    assert chosen(driver_with(Tilting, TiltingWrite), tilted)["write"] == "tilting-write"
    assert chosen(driver_with(Tilting), masked)["long"] == "tilting"
    with pytest.raises(hal.HalError, match="no 'write' kernel"):
        chosen(driver_with(Tilting), tilted)


def test_every_spec_has_a_baseline():
    """Without one, the fields that it gains would count as known to its kernels."""
    classes = [getattr(hal, name) for name in hal.__all__ if isinstance(getattr(hal, name), type)]
    assert {kind for kind in classes if issubclass(kind, hal.Spec)} - {hal.Spec} == set(BASELINE)


def test_the_next_kernel_serves_caches_that_one_declines_until_the_next_bind():
    layers = {"a": CATALOGUE["attention"]}
    rig = Rig(driver_with(Contiguous), torch.float32, layers, allocate=Interleaved(CPU, gap=3))
    rig.run(Row(rig.sequence(9), 1))
    assert rig.runtime.kernels("a")["short"].name != "contiguous"
    assert "serves instead, since contiguous declined: they have gaps" in rig.runtime.explain()
    rig.runtime.bind(separate(CPU)(rig.layouts()))
    rig.run(Row(rig.sequence(9), 1))
    assert rig.runtime.kernels("a")["short"].name == "contiguous"
    assert "instead" not in rig.runtime.explain()


def test_caches_that_no_kernel_takes_are_refused_and_the_old_ones_stay():
    layers, allowed = {"a": CATALOGUE["attention"]}, ["contiguous", "torch-write", "torch-merge"]
    rig = Rig(driver_with(Contiguous), torch.float32, layers, kernels=allowed)
    sequence = rig.sequence(9)
    with pytest.raises(hal.HalError, match="no other kernel may: they have gaps"):
        rig.runtime.bind(Interleaved(CPU, gap=3)(rig.layouts()))
    rig.run(Row(sequence, 1))
