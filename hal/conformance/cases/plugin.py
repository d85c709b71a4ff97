"""The driver as a plugin: listing it starts nothing, and other plugins do not unsettle it."""

import subprocess
import sys
from unittest import mock

import hal
from hal.conformance.case import Declined, case
from hal.conformance.trace import Phase
from hal.conformance.trial import Trial
from hal.plugins import discovery

FORK = """
import os, sys, torch
before = set(sys.modules)
import hal
hal.drivers()
loaded = {"triton", "flashinfer"} & sys.modules.keys() - before
assert not loaded, f"listing drivers imported {loaded}"
if (kind := torch.device(sys.argv[2]).type) != "cpu":
    started = getattr(torch.get_device_module(kind), "is_initialized", bool)()
    assert not started, "listing drivers made a device context"
if not os.fork():
    device = hal.select(sys.argv[1], device=sys.argv[2]).device
    os._exit(torch.ones(2, device=device).sum().item() != 2)
assert not os.wait()[1], "a forked child could not use the device"
"""


@case(one_dtype=True, slow=True)
def listing_starts_no_device_and_a_forked_child_works(trial: Trial) -> None:
    driver = trial.driver
    if driver.emulated:
        raise Declined("an emulated driver has no device to start")
    with trial.watch.phase(Phase.OPENING):
        command = [sys.executable, "-c", FORK, driver.name, str(driver.device)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr.strip()[-500:]


@case()
def the_order_of_installation_changes_nothing(driver: hal.Driver) -> None:
    listed = hal.drivers()
    assert listed == hal.drivers(), "the driver's probe gave two answers"
    installed = list(discovery.installed())
    with mock.patch.object(discovery, "installed", lambda: installed[::-1]):
        assert hal.drivers() == listed
        assert type(hal.select(driver.name, device=driver.device)) is type(driver)
