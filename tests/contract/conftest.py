"""Fixtures that put the harness on the driver and type under test."""

import contextlib
import fcntl
import gc

import pytest
import torch

import hal

from .harness import CATALOGUE, LIMITS, Rig
from .harness.catalogue import MODEL_SIZED


def pytest_configure(config):
    if config.getoption("model_sized"):
        CATALOGUE.update(MODEL_SIZED)


def skip_a_missing_float8(driver, spec):
    """Not every chip has 8-bit floats. Its driver must then refuse them by name."""
    stored = getattr(spec, "cache_dtype", None)
    if stored and stored.is_floating_point and stored.itemsize == 1:
        try:
            driver.layout(spec, LIMITS, torch.float32)
        except hal.HalError as refusal:
            assert f"cannot convert {stored}" in str(refusal)
            pytest.skip(f"the {driver.name} driver refuses 8-bit floats")


@pytest.fixture
def open_rig(driver, dtype):
    """Opens a rig on layers of the catalogue, by name, or on a dict of other layers."""

    def open_rig(*names, layers=None, **options):
        layers = layers or {name: CATALOGUE[name] for name in names}
        for layer in layers.values():
            skip_a_missing_float8(driver, layer.spec)
        return Rig(driver, dtype, layers, **options)

    return open_rig


@pytest.fixture
def rig(open_rig, name):
    """A rig on the one layer that the test's `name` parameter picks."""
    return open_rig(name)


@pytest.fixture
def whole_device(driver, tmp_path_factory):
    """Entered by tests that take tens of GiB, so that parallel workers take turns."""

    @contextlib.contextmanager
    def turn():
        with (tmp_path_factory.getbasetemp().parent / "whole-device.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                gc.collect()
                torch.cuda.empty_cache()

    return turn if torch.device(driver.device).type != "cpu" else contextlib.nullcontext
