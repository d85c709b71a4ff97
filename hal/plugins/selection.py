"""Listing the drivers, and choosing one."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hal.errors import HalError
from hal.plugins.discovery import Offer, contained, describe, offers
from hal.plugins.driver import Driver

Ranked = list[tuple[Offer, str | None]]
CPU = torch.device("cpu")


@dataclass(frozen=True)
class DriverStatus:
    name: str
    available: bool
    reason: str | None  # why not


def drivers() -> list[DriverStatus]:
    """Every installed driver, in order of preference. This creates no device context."""
    return [DriverStatus(offer.name, reason is None, reason) for offer, reason in ranked()]


def select(name: str | None = None, *, device: str | torch.device | None = None) -> Driver:
    """The driver of that name, or the one that HAL_DRIVER names, or the best one available.

    A driver named with device="cpu" runs emulated. Emulation is never chosen otherwise.
    """
    name = name or os.environ.get("HAL_DRIVER")
    try:
        place = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HalError(f"{device!r:.80} is not a device: {error}") from None
    if name:
        return _start(_named(name, place), place)
    return _best(place, lambda driver: _start(driver, place))


def for_layout(name: str | None) -> Driver:
    """The driver that `select` would choose, made without its chip, and good only for `layout`."""
    if name := name or os.environ.get("HAL_DRIVER"):
        return _start(_find(name)[0], CPU)
    return _best(None, lambda driver: _start(driver, CPU))


def ranked() -> Ranked:
    """Each offer, best first, with why it cannot run here."""

    def order(offer: Offer) -> tuple[bool, int, str]:
        return offer.driver is None, -offer.driver.priority if offer.driver else 0, offer.name

    return [
        (offer, _reason(offer.driver.unavailable) if offer.driver else offer.fault)
        for offer in sorted(offers(), key=order)
    ]


def _reason(probe: Callable[[], object]) -> str | None:
    answer = contained(probe)
    if isinstance(answer, BaseException):
        return f"its probe failed: {describe(answer)}"
    if answer is None or (answer and isinstance(answer, str)):
        return answer
    return f"its probe must return a reason or None, not {answer!r:.80}"


def _find(name: str) -> tuple[type[Driver], str | None]:
    known = ranked()
    found = [(offer, reason) for offer, reason in known if name in (offer.name, offer.claimed)]
    if not found:
        raise HalError(f"no driver is named {name!r}; there are {[o.name for o, _ in known]}")
    offer, reason = found[0]
    if offer.driver is None:
        raise HalError(f"driver {name!r} is not available: {reason}")
    return offer.driver, reason


def _named(name: str, place: torch.device | None) -> type[Driver]:
    driver, reason = _find(name)
    if place and place.type != driver.device_type:
        if place.type != "cpu":
            raise HalError(f"driver {name!r} runs on {driver.device_type}, not on {place}")
        if reason := _reason(driver.cannot_emulate):
            raise HalError(f"driver {name!r} cannot run emulated on the CPU: {reason}")
    if reason:
        raise HalError(f"driver {name!r} is not available: {reason}")
    return driver


def _start(driver: type[Driver], place: torch.device | None) -> Driver:
    def start() -> Driver:
        device = place or torch.device(driver.device_type)
        return driver(CPU if device.type == "cpu" else device)

    started = contained(start)
    if isinstance(started, HalError):
        raise started
    if isinstance(started, BaseException):
        raise HalError(f"driver {driver.name!r} did not start: {describe(started)}") from started
    return started


def _best(place: torch.device | None, start: Callable[[type[Driver]], Driver]) -> Driver:
    """The first driver that starts. Passing over one that may have a chip here gets a warning."""
    known, reasons, doubts = ranked(), [], []
    for offer, reason in known:
        driver = offer.driver
        wanted = driver and (place is None or place.type == driver.device_type)
        if driver and wanted and reason is None:
            try:
                chosen = start(driver)
                break
            except HalError as error:
                reason = str(error)
        reasons.append(f"{offer.name}: {reason or 'for another device'}")
        if driver and wanted and contained(driver.present):  # or its probe failed
            doubts += [f"this machine has a device for {offer.name!r}, which cannot run: {reason}"]
    else:
        found = "; ".join(reasons) or "none is installed: install hal with pip"
        raise HalError(f"no driver is available{f' for {place}' if place else ''} ({found})")
    for offer, _ in known if place is None and chosen.device_type == "cpu" else ():
        if offer.fault:  # so it cannot be asked whether its chip is here
            doubts += [f"the plugin {offer.name!r} is broken: {offer.fault}"]
    for doubt in doubts:
        warnings.warn(f"{doubt}; using {chosen.name!r}", RuntimeWarning, stacklevel=3)
    return chosen
