"""Picking the best kernel for each job, and the record of why."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from hal.errors import HalError
from hal.limits import Limits
from hal.ops.base import Part, Role, Spec, StateSpec
from hal.ops.paged import PagedSpec
from hal.plugins.discovery import offered_kernels
from hal.plugins.driver import Driver
from hal.plugins.features import unknown_feature
from hal.plugins.kernel import Kernel, Setup
from hal.runtime.latent import AbsorbedDecode, ExpandedPrefill
from hal.runtime.policy import Policy

COMPOSED = (AbsorbedDecode, ExpandedPrefill)  # device-neutral, built from the driver's kernels


class Choice:
    """The kernels that serve one spec, with those that they are built from."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.kernels: dict[Role, Kernel[Spec]] = {}
        self.all: list[Kernel[Spec]] = []
        self.notes: list[str] = []

    @property
    def alignment(self) -> int:
        return max(kernel.alignment for kernel in self.kernels.values())


class Chooser:
    def __init__(
        self,
        driver: Driver,
        limits: Limits,
        dtype: torch.dtype,
        context_chunk: int,
        device_lengths: bool,
        kernels: Sequence[str] | None,
        fallbacks: bool | None,
    ) -> None:
        self._driver, self._limits, self._dtype = driver, limits, dtype
        self._context_chunk, self._device_lengths = context_chunk, device_lengths
        self._fallbacks = driver.fallbacks()
        own = [*offered_kernels(driver), *driver.kernels()]
        self._candidates: list[type[Kernel[Any]]] = [*own, *COMPOSED, *self._fallbacks]
        self._policy = Policy(kernels, fallbacks, {kernel.name for kernel in self._candidates})

    def choose(self, spec: Spec, page_size: int, parts: Mapping[str, Part]) -> Choice:
        choice = Choice(spec)

        def best(inner: Spec, role: Role, depth: int) -> Kernel[Spec]:
            setup = replace(base, spec=inner, role=role, choose=lambda s, r: best(s, r, depth + 1))
            job = role if inner == spec else f"{role} of {inner}"
            kernel = self._first(setup, "  " * depth, job, choice.notes)
            choice.all.append(kernel)
            return kernel

        base = Setup(
            *(self._driver, spec, spec.roles[0], self._limits, self._dtype, page_size, parts),
            *(self._device_lengths, self._context_chunk, lambda inner, role: best(inner, role, 1)),
        )
        choice.kernels = {role: base.choose(spec, role) for role in spec.roles}
        return choice

    def _first(self, setup: Setup[Spec], indent: str, job: str, notes: list[str]) -> Kernel[Spec]:
        declined = []
        made_for_it = [
            kernel
            for kernel in self._candidates
            if isinstance(setup.spec, kernel.specs) and setup.role in kernel.roles
        ]
        forced = any(self._policy.forces(kernel.name) for kernel in made_for_it)
        objections = [
            self._policy.objection(
                k.name, fallback=k in self._fallbacks, composed=k in COMPOSED, rival=forced
            )
            for k in made_for_it
        ]
        for at, kernel in enumerate(made_for_it):
            later = zip(made_for_it[at + 1 :], objections[at + 1 :])
            setup = replace(setup, others=[other for other, objection in later if not objection])
            if (
                reason := objections[at]
                or unknown_feature(kernel, setup.spec, setup.role)
                or kernel.decline(setup)
            ):
                declined.append(f"{kernel.name} declined: {reason}")
                continue
            mark = " (fallback)" if kernel in self._fallbacks else ""
            notes.append(f"{indent}{job}: {kernel.name}{mark}")
            notes += [f"{indent}  {line}" for line in declined]
            built = kernel(setup)
            if built.adjacent:
                notes.append(f"{indent}  copies its rows' tokens when other rows lie between them")
            if self._device_lengths and (wait := _wait(built)):
                notes.append(f"{indent}  {wait}")
            return built
        raise HalError(
            f"the {self._driver} has no {setup.role!r} kernel for {setup.spec} in {self._dtype}"
            + "".join(f"; {line}" for line in declined)
        )


def _wait(kernel: Kernel[Spec]) -> str | None:
    """When a step with this kernel waits for lengths that are on the device, if it ever does."""
    cached = isinstance(kernel.spec, PagedSpec | StateSpec)
    if not cached or kernel.setup.role not in ("long", "short"):
        return None
    if kernel.host_lengths:
        return "needs lengths on the host: its steps wait for the device"
    if kernel.host_past:
        return "needs past on the host: its steps wait for a row that known_past leaves out"
    return None
