"""Watches every runtime that a case opens: it puts one kernel first, and tells which ones run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

from torch import Tensor

import hal
from hal.conformance.case import Declined
from hal.conformance.trace import Event, Offered, Phase, Planned, Rivals, Use
from hal.plugins import Cache, Kernel, Setup
from hal.plugins.discovery import offered_kernels
from hal.runtime.choice import COMPOSED, NoKernel
from hal.runtime.observer import Decision, Observer
from hal.runtime.wrappers import Wrapper

Tell = Callable[[Event], None]
_offered = lru_cache(maxsize=1)(offered_kernels)  # finding plugins takes longer than most cases


class Refused(Declined):
    """The driver itself declined: it has no layout or no kernel for a layer."""


class KernelRefused(Refused):
    """The kernel that was put first declined every job."""


def labels(driver: hal.Driver) -> dict[type[Kernel[Any]], str]:
    """The driver's kernels by name. A name that is repeated gets a number."""
    seen: Counter[str] = Counter()
    found = {}
    for kernel in dict.fromkeys([*_offered(driver), *driver.kernels(), *driver.fallbacks()]):
        seen[kernel.name] += 1
        found[kernel] = kernel.name + (f"-{seen[kernel.name]}" if seen[kernel.name] > 1 else "")
    return found


class Watch(Observer):
    def __init__(self, driver: hal.Driver, first: str | None, tell: Tell) -> None:
        self.first, self.tell, self.labels = first, tell, labels(driver)
        self.chosen: set[str] = set()  # kernels that got a job, other than fallbacks
        self.reasons: dict[str, str] = {}  # why each kernel first declined one
        self._fallbacks = driver.fallbacks()

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        self.tell(phase)
        try:
            yield
        finally:
            self.tell(Phase.RUNNING)

    def offered_kernels(self, driver: hal.Driver) -> Sequence[type[Kernel[Any]]]:
        return _offered(driver)

    def rank(self, kernels: Sequence[type[Kernel[Any]]]) -> Sequence[type[Kernel[Any]]]:
        return sorted(kernels, key=lambda kernel: self._label(kernel) != self.first)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        with self.phase(Phase.OPENING):
            try:
                yield
            except NoKernel as error:
                raise Refused(str(error)) from error

    def offering(self, setup: Setup[hal.Spec]) -> None:
        sizes = setup.limits, setup.page_size, setup.parts, setup.context_chunk
        self.tell(Offered(repr((setup.spec, setup.role, *sizes, setup.device_lengths))))

    def chose(self, decision: Decision) -> Kernel[hal.Spec]:
        kernel = decision.kernel
        rivals = [other for other in decision.allowed if self._is_worth_a_run(other)]
        for other in rivals:
            if other in decision.declined:
                self.reasons.setdefault(self._label(other), decision.declined[other])
        if type(kernel) in COMPOSED:
            return kernel
        name = self._label(type(kernel))
        if not decision.backup and (name == self.first or not decision.fallback):
            self.chosen.add(name)
        use = Use(name, type(kernel.spec).__name__, kernel.setup.role, decision.fallback)
        others = Rivals(tuple(self._label(other) for other in rivals if other is not type(kernel)))
        return _Watched(kernel, self.tell, use, others)

    def opened(self) -> None:
        if self.first in self.reasons and self.first not in self.chosen:
            raise KernelRefused(f"{self.first} declined: {self.reasons[self.first]}")

    def planning(self, batch: hal.Batch, bucket: hal.Bucket | None) -> None:
        if isinstance(batch, hal.Batch):
            self.tell(Planned(show(batch) + (f" in {bucket}" if bucket else "")))

    def _label(self, kernel: type[Kernel[Any]]) -> str:
        return self.labels.get(kernel, kernel.name)

    def _is_worth_a_run(self, kernel: type[Kernel[Any]]) -> bool:
        """The plain-torch fallbacks have cases of their own, and would double all the others."""
        plain = kernel in self._fallbacks and kernel.name.startswith("torch-")
        return not plain and kernel not in COMPOSED


class _Watched(Wrapper):
    """Tells of each run, and gives the kernel no more workspace than it declared."""

    def __init__(self, inner: Kernel[hal.Spec], tell: Tell, use: Use, rivals: Rivals) -> None:
        super().__init__(inner)
        self._tell, self._use, self._untold = tell, use, [rivals]

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        self._tell(self._use)
        if self._untold:
            self._tell(self._untold.pop())
        self.inner.run(plan, call, cache, workspace[: self.workspace])


def show(batch: hal.Batch) -> str:
    """The fields that were given. Reading a tensor on the device would be a wait."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if str(getattr(value, "device", "cpu")) != "cpu":
            return ...
        return value.tolist() if hasattr(value, "tolist") else value

    given = [(f.name, getattr(batch, f.name), f.default) for f in fields(batch) if f.repr]
    shown = (f"{name}={plain(value)}" for name, value, default in given if value is not default)
    return f"Batch({', '.join(shown)})"
