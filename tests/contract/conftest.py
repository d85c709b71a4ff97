"""Fixtures that put the harness on the driver and type under test."""

import contextlib
import fcntl
import gc

import pytest
import torch

from .harness import CATALOGUE, Rig


@pytest.fixture
def open_rig(driver, dtype):
    """Opens a rig on layers of the catalogue, by name, or on a dict of other layers."""

    def open_rig(*names, layers=None, **options):
        return Rig(driver, dtype, layers or {name: CATALOGUE[name] for name in names}, **options)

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
