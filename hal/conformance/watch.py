"""Watches every runtime that a case opens: it puts one kernel first, and tells which ones run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any
from unittest import mock

import hal
from hal.conformance.case import Declined
from hal.conformance.trace import Event, Offered, Phase, Planned, Rivals, Use
from hal.ops.base import Spec
from hal.plugins import Kernel, Setup
from hal.plugins.discovery import offered_kernels
from hal.runtime.choice import COMPOSED, Chooser

Tell = Callable[[Event], None]
_offered = lru_cache(maxsize=1)(offered_kernels)  # finding plugins takes longer than most cases


class Refused(Declined):
    """The driver itself declined: it has no layout or no kernel for a layer."""


def labels(driver: hal.Driver) -> dict[type[Kernel[Any]], str]:
    """The driver's kernels by name. A name that is repeated gets a number."""
    seen: Counter[str] = Counter()
    found = {}
    for kernel in dict.fromkeys([*_offered(driver), *driver.kernels(), *driver.fallbacks()]):
        seen[kernel.name] += 1
        found[kernel] = kernel.name + (f"-{seen[kernel.name]}" if seen[kernel.name] > 1 else "")
    return found


class Watch:
    def __init__(self, driver: hal.Driver, first: str | None, tell: Tell) -> None:
        self.first, self.tell, self.labels = first, tell, labels(driver)
        self.chosen: set[str] = set()  # kernels that got a job, other than fallbacks
        self.reasons: dict[str, str] = {}  # why each kernel first declined one
        self._phase = Phase.RUNNING

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[None]:
        with (
            mock.patch.multiple(
                "hal.runtime.runtime", Runtime=self._open, Chooser=partial(_Chooser, self)
            ),
            mock.patch("hal.runtime.choice.offered_kernels", _offered),
        ):
            yield

    def _open(self, *arguments: Any, **options: Any) -> hal.Runtime:
        if self._phase is Phase.RUNNING:
            return _Runtime(self, *arguments, **options)
        with mock.patch(
            "hal.runtime.runtime.Chooser", Chooser
        ):  # a kernel opens one to try itself out
            return hal.Runtime(*arguments, **options)

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        self._phase = phase
        self.tell(phase)
        try:
            yield
        finally:
            self._phase = Phase.RUNNING
            self.tell(Phase.RUNNING)

    def follow(self, kernel: Kernel[Spec], use: Use, rivals: Rivals) -> None:
        run, tell, untold = kernel.run, self.tell, [rivals]

        def watched(plan: Any, call: Any, cache: Any, workspace: Any) -> None:
            tell(use)
            if untold:
                tell(untold.pop())
            run(plan, call, cache, workspace[: kernel.workspace])  # no more than it declared

        kernel.run = watched  # type: ignore[method-assign]


class _Chooser(Chooser):
    def __init__(self, watch: Watch, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._watch = watch
        self._candidates.sort(key=lambda kernel: self._label(kernel) != watch.first)

    def _label(self, kernel: type[Kernel[Any]]) -> str:
        return self._watch.labels.get(kernel, kernel.name)

    def _first(self, setup: Setup[Spec], indent: str, job: str, notes: list[str]) -> Kernel[Spec]:
        watch, noted = self._watch, len(notes)
        sizes = setup.limits, setup.page_size, setup.parts, setup.context_chunk
        watch.tell(Offered(repr((setup.spec, setup.role, *sizes, setup.device_lengths))))
        try:
            built = super()._first(setup, indent, job, notes)
        except hal.HalError as error:
            if str(error).startswith(f"the {self._driver} has no {setup.role!r} kernel"):
                raise Refused(str(error)) from error
            raise
        for line in notes[noted:]:
            name, declined, reason = line.strip().partition(" declined: ")
            if declined and name in self._allowed(setup):
                watch.reasons.setdefault(name, reason)
        name, fallback = self._label(type(built)), type(built) in self._fallbacks
        if type(built) not in COMPOSED:
            if name == watch.first or not fallback:
                watch.chosen.add(name)
            use = Use(name, type(setup.spec).__name__, setup.role, fallback)
            watch.follow(built, use, Rivals(tuple(x for x in self._allowed(setup) if x != name)))
        return built

    def _allowed(self, setup: Setup[Spec]) -> Iterator[str]:
        """The kernels that are made for a job and worth a run, less those that a user ruled out."""
        made = [
            k for k in self._candidates if isinstance(setup.spec, k.specs) and setup.role in k.roles
        ]
        forced = any(self._policy.forces(kernel.name) for kernel in made)
        for kernel in made:
            fallback = kernel in self._fallbacks
            # The plain-torch fallbacks have cases of their own, and would double all the others.
            if kernel in COMPOSED or (fallback and kernel.name.startswith("torch-")):
                continue
            if not self._policy.objection(
                kernel.name, fallback=fallback, composed=False, rival=forced
            ):
                yield self._label(kernel)


class _Runtime(hal.Runtime):
    def __init__(self, watch: Watch, *arguments: Any, **options: Any) -> None:
        self._watch = watch
        with watch.phase(Phase.OPENING):
            super().__init__(*arguments, **options)
        for kernel, label in watch.labels.items():
            if label == watch.first not in watch.chosen and kernel.name in watch.reasons:
                raise Refused(f"{label} declined: {watch.reasons[kernel.name]}")

    def _attach(self, *arguments: Any, **options: Any) -> None:
        with self._watch.phase(Phase.OPENING):
            super()._attach(*arguments, **options)

    def plan(self, batch: hal.Batch, **options: Any) -> hal.Step:
        bucket = f" in {options['bucket']}" if options.get("bucket") else ""
        self._watch.tell(Planned(show(batch) + bucket))
        return super().plan(batch, **options)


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
