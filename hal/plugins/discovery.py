"""Loading the installed plugins, each on its own, so that a broken one breaks nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from hal.errors import HalError
from hal.plugins import hooks
from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel

DISTRIBUTION = "inference-hal"


@dataclass(frozen=True)
class Offer:
    """A driver, or under its entry point's name, why a plugin's could not be had."""

    name: str
    driver: type[Driver] | None = None
    fault: str | None = None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def offers() -> list[Offer]:
    found: list[Offer] = []
    for point, plugin in _plugins():
        if isinstance(plugin, str):
            found.append(Offer(point.name, fault=plugin))
            continue
        try:
            offered = [driver for group in plugin.hook.hal_drivers() for driver in group]
        except (Exception, SystemExit) as error:
            found.append(Offer(point.name, fault=f"hal_drivers failed: {describe(error)}"))
            continue
        for driver in offered:
            fault = _fault(driver, {offer.name for offer in found if offer.driver})
            found.append(Offer(point.name, fault=fault) if fault else Offer(driver.name, driver))
    return found


def offered_kernels(driver: Driver) -> list[type[Kernel[Any]]]:
    kernels: list[type[Kernel[Any]]] = []
    for point, plugin in _plugins():
        if isinstance(plugin, str):
            continue  # `offers` reports it
        try:
            kernels += [k for group in plugin.hook.hal_kernels(driver=driver) for k in group]
        except Exception as error:
            raise HalError(f"plugin {point.name!r}: hal_kernels: {describe(error)}") from error
    return kernels


def _plugins() -> Iterator[tuple[EntryPoint, pluggy.PluginManager | str]]:
    """Each plugin or its fault: the built-in ones, then by name, whatever the install order."""

    def order(point: EntryPoint) -> tuple[bool, str, str]:
        return not point.dist or point.dist.name != DISTRIBUTION, point.name, point.value

    for point in sorted(entry_points(group=hooks.GROUP), key=order):
        manager = pluggy.PluginManager(hooks.GROUP)
        manager.add_hookspecs(hooks)
        try:
            manager.register(point.load(), point.name)
            manager.check_pending()
        except (Exception, SystemExit) as error:
            yield point, f"{point.value} did not load: {describe(error)}"
        else:
            yield point, manager


def _fault(driver: Any, taken: set[str]) -> str | None:
    if not (isinstance(driver, type) and issubclass(driver, Driver)):
        return f"it offered {driver!r:.80}, which is not a subclass of hal.Driver"
    for name, kind in ("interface", int), ("name", str), ("priority", int), ("device_type", str):
        if not isinstance(getattr(driver, name, None), kind):
            return f"{driver.__name__} needs the attribute {name}, of type {kind.__name__}"
    if driver.interface != hooks.INTERFACE:
        return f"it was written for interface {driver.interface}, and hal has {hooks.INTERFACE}"
    if driver.name in taken:
        return f"another plugin already has a driver named {driver.name!r}"
    return None
