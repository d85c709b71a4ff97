"""Loading the installed plugins, each on its own, so that a broken one breaks nothing else."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple, TypeVar

import pluggy

from hal.plugins import hooks
from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel

DISTRIBUTION = "inference-hal"
T = TypeVar("T")
_DRIVER = {"interface": int, "name": str, "priority": int, "device_type": str}
_KERNEL: dict[str, type] = {"name": str, "specs": tuple, "roles": Collection}


@dataclass(frozen=True)
class Offer:
    """A driver, or under its entry point's name, why a plugin's could not be had."""

    name: str
    driver: type[Driver] | None = None
    fault: str | None = None
    claimed: object = None  # the name that a faulty driver gave itself


class _Plugin(NamedTuple):
    name: str
    offers: list[Offer]
    hook: pluggy.HookRelay | None  # None if any of it is broken


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # its own __str__ is a plugin's code too
        return type(error).__name__


def contained(function: Callable[[], T]) -> T | BaseException:
    """A plugin's answer, or whatever it raised. What it prints stays out of a command's output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return function()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return error


def installed() -> Iterable[EntryPoint]:
    return entry_points(group=hooks.GROUP)


def offers() -> list[Offer]:
    return [offer for plugin in _plugins() for offer in plugin.offers]


def offered_kernels(driver: Driver) -> list[type[Kernel[Any]]]:
    """Those of every sound plugin. One whose offer is broken is left out, with a warning."""
    kernels: list[type[Kernel[Any]]] = []
    for plugin in _plugins():
        found = _ask(plugin.hook.hal_kernels, driver=driver) if plugin.hook else []
        if isinstance(found, str):
            fault: str | None = found
        elif not (fault := next(filter(None, (_fault(k, Kernel, _KERNEL) for k in found)), None)):
            kernels += found
        if fault:
            message = f"the {driver} gets no kernels from plugin {plugin.name!r}: {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return kernels


def _plugins() -> Iterator[_Plugin]:
    """The built-in ones, then the others by name, whatever the order of installation."""

    def order(point: EntryPoint) -> tuple[bool, str, str]:
        return not point.dist or point.dist.name != DISTRIBUTION, point.name, point.value

    owners: dict[str, str] = {}  # by a driver's name, its plugin's module
    for point in sorted(installed(), key=order):
        hook = _load(point)
        drivers = hook if isinstance(hook, str) else _ask(hook.hal_drivers)
        if isinstance(hook, str) or isinstance(drivers, str):
            yield _Plugin(point.name, [Offer(point.name, fault=str(drivers))], None)
            continue
        found = []
        for driver in drivers:
            if fault := _driver_fault(driver, owners):
                found.append(Offer(point.name, None, fault, getattr(driver, "name", None)))
            else:
                found.append(Offer(driver.name, driver))
                owners[driver.name] = point.value
        yield _Plugin(point.name, found, None if any(o.fault for o in found) else hook)


def _load(point: EntryPoint) -> pluggy.HookRelay | str:
    """The plugin's hooks, or its fault. pluggy's own loader would stop at the first broken one."""
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)

    def register() -> None:
        manager.register(point.load(), point.name)
        manager.check_pending()

    if isinstance(error := contained(register), BaseException):
        return f"{point.value} did not load: {describe(error)}"
    if not (manager.hook.hal_drivers.get_hookimpls() or manager.hook.hal_kernels.get_hookimpls()):
        return f"{point.value} has no hal_drivers or hal_kernels marked with hal.plugins.hookimpl"
    return manager.hook


def _ask(hook: pluggy.HookCaller, **arguments: object) -> list[Any] | str:
    found = contained(lambda: [item for items in hook(**arguments) for item in items])
    return f"{hook.name} failed: {describe(found)}" if isinstance(found, BaseException) else found


def _fault(given: Any, base: type, attributes: dict[str, type]) -> str | None:
    if not (isinstance(given, type) and issubclass(given, base)):
        return f"it offered {given!r:.80}, which is not a subclass of {base.__name__}"
    for name, kind in attributes.items():
        if not isinstance(value := getattr(given, name, None), kind) or value in ("", ()):
            return f"{given.__name__} needs the attribute {name}, of type {kind.__name__}"
    if inspect.isabstract(given):
        return f"{given.__name__} lacks {', '.join(sorted(vars(given)['__abstractmethods__']))}()"
    return None


def _driver_fault(driver: Any, owners: dict[str, str]) -> str | None:
    interface = getattr(driver, "interface", None)
    if isinstance(interface, int) and interface != hooks.INTERFACE:  # which explains any other
        return f"it was written for interface {interface}, and hal has {hooks.INTERFACE}"
    fault = _fault(driver, Driver, _DRIVER)
    if not fault and driver.name in owners:
        return f"{owners[driver.name]} already has a driver named {driver.name!r}"
    return fault
