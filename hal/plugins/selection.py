"""Listing the drivers, and choosing one."""

import os
import warnings
from dataclasses import dataclass

import torch

from hal.errors import HalError
from hal.plugins.discovery import Offer, describe, offers
from hal.plugins.driver import Driver


@dataclass(frozen=True)
class DriverStatus:
    name: str
    available: bool
    reason: str | None  # why not


def drivers() -> list[DriverStatus]:
    """Every installed driver, in order of preference. This creates no device context."""
    return [DriverStatus(offer.name, reason is None, reason) for offer, reason in _ranked()]


def select(name: str | None = None, *, device: str | torch.device | None = None) -> Driver:
    """The driver of that name, or the one that HAL_DRIVER names, or the best one available.

    A driver named with device="cpu" runs emulated. Emulation is never chosen otherwise.
    """
    name = name or os.environ.get("HAL_DRIVER")
    try:
        place = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HalError(f"{device!r:.80} is not a device: {error}") from None
    ranked = _ranked()
    driver = _named(name, place, ranked) if name else _best(place, ranked)
    place = place or torch.device(driver.device_type)
    return driver(torch.device("cpu") if place.type == "cpu" else place)


def for_layout(name: str | None) -> Driver:
    """The driver that `select` would choose, made without its chip, and good only for `layout`."""
    name, ranked = name or os.environ.get("HAL_DRIVER"), _ranked()
    driver, reason = _find(name, ranked) if name else (_best(None, ranked), None)
    if driver is None:
        raise HalError(f"driver {name!r} is not available: {reason}")
    return driver(torch.device("cpu"))


Ranked = list[tuple[Offer, str | None]]


def _ranked() -> Ranked:
    def order(offer: Offer) -> tuple[bool, int, str]:
        return offer.driver is None, -offer.driver.priority if offer.driver else 0, offer.name

    def reason(offer: Offer) -> str | None:
        try:
            return offer.driver.unavailable() if offer.driver else offer.fault
        except (Exception, SystemExit) as error:
            return f"its probe failed: {describe(error)}"

    return [(offer, reason(offer)) for offer in sorted(offers(), key=order)]


def _find(name: str, ranked: Ranked) -> tuple[type[Driver] | None, str | None]:
    found = [(offer.driver, reason) for offer, reason in ranked if offer.name == name]
    if not found:
        raise HalError(f"no driver is named {name!r}; there are {[o.name for o, _ in ranked]}")
    return found[0]


def _named(name: str, place: torch.device | None, ranked: Ranked) -> type[Driver]:
    driver, reason = _find(name, ranked)
    if driver and place and place.type != driver.device_type:
        if place.type != "cpu":
            raise HalError(f"driver {name!r} runs on {driver.device_type}, not on {place}")
        if reason := driver.cannot_emulate():
            raise HalError(f"driver {name!r} cannot run emulated on the CPU: {reason}")
    if reason or driver is None:
        raise HalError(f"driver {name!r} is not available: {reason}")
    return driver


def _best(place: torch.device | None, ranked: Ranked) -> type[Driver]:
    for offer, reason in ranked:
        if offer.driver is None or (place and place.type != offer.driver.device_type):
            continue
        if reason is None:
            return offer.driver
        if _present(offer.driver):
            message = f"this machine has a device for {offer.name!r}, which cannot run: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    reasons = "; ".join(f"{o.name}: {why or 'for another device'}" for o, why in ranked)
    raise HalError(
        f"no driver is available{f' for {place}' if place else ''} "
        f"({reasons or 'none is installed: install hal with pip, so that it has entry points'})"
    )


def _present(driver: type[Driver]) -> bool:
    try:
        return driver.present()
    except Exception:  # its probe has failed as well, and that reason is the one reported
        return True
