"""`hal doctor`: what a bug report needs."""

import os
import warnings
from collections.abc import Iterator

import torch

import hal
from hal.cli.text import printable
from hal.plugins.discovery import contained, describe, installed, offered_kernels
from hal.plugins.selection import ranked
from hal.plugins.versions import versions

SETTINGS = ("HAL_", "TRITON_INTERPRET", "TORCH_DEVICE_BACKEND_AUTOLOAD")


def doctor() -> None:
    """Print versions, plugins, and the driver that is selected and why, for a bug report."""
    sections = {
        "Versions": (f"{name} {version}" for name, version in versions().items()),
        "Environment": (
            f"{name}={value}"
            for name, value in sorted(os.environ.items())
            if name.startswith(SETTINGS) or name.endswith("_VISIBLE_DEVICES")
        ),
        "Plugins": sorted(
            f"{point.name} = {point.value}" + (f", from {point.dist.name}" if point.dist else "")
            for point in installed()
        ),
        "Drivers, best first": _drivers(),
        "Selection": _selection(),
    }
    for title, lines in sections.items():
        print(title, flush=True)  # if a device then takes the process down, the rest is out
        for line in list(lines) or ["none"]:
            print("  " + printable(line).replace("\n", "\n    "), flush=True)


def _drivers() -> Iterator[str]:
    for offer, reason in ranked():
        state = f"priority {offer.driver.priority}" if offer.driver else "broken"
        yield f"{offer.name} ({state}): {reason or 'available'}"


def _selection() -> Iterator[str]:
    lines: list[str] = []

    def look() -> None:
        driver = hal.select()
        named = os.environ.get("HAL_DRIVER")
        why = "HAL_DRIVER names it" if named else "it is the best that can run here"
        lines.append(f"the {driver}, because {why}")
        module = torch.get_device_module(driver.device)
        if hasattr(module, "get_device_name"):
            lines.append(f"chip: {module.get_device_name(driver.device)}")
        for title, kernels in (
            ("kernels from plugins", offered_kernels(driver)),
            ("its kernels", driver.kernels()),
            ("its fallbacks", driver.fallbacks()),
        ):
            lines.append(f"{title}: {', '.join(kernel.name for kernel in kernels) or 'none'}")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        error = contained(look)
    yield from lines
    if error:
        yield f"failed: {error if isinstance(error, hal.HalError) else describe(error)}"
    yield from (f"warning: {warning.message}" for warning in caught)
