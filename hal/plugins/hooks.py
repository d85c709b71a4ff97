"""The two hooks of a plugin: a module named by an entry point in the group `hal`."""

from collections.abc import Sequence
from typing import Any

import pluggy

from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel

GROUP = "hal"
INTERFACE = 1

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def hal_drivers() -> Sequence[type[Driver]]:
    """The plugin's drivers. This must not touch a device or load a kernel library."""
    return ()


@hookspec
def hal_kernels(driver: Driver) -> Sequence[type[Kernel[Any]]]:
    """More kernels for a driver that is opening. They are tried before its own."""
    return ()
