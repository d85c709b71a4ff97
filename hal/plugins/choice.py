"""Picking the best kernel for each job, and the record of why."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from hal.errors import HalError, require_names
from hal.limits import Limits
from hal.ops.base import Part, Role, Spec
from hal.plugins.discovery import offered_kernels
from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel, Setup
from hal.plugins.latent import AbsorbedDecode, ExpandedPrefill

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
        allowed: Sequence[str] | None,
    ) -> None:
        self._driver, self._limits, self._dtype = driver, limits, dtype
        self._context_chunk = context_chunk
        self._allowed = None if allowed is None else require_names("kernels", allowed)
        self._fallbacks = driver.fallbacks()
        own = [*offered_kernels(driver), *driver.kernels()]
        self._candidates: list[type[Kernel[Any]]] = [*own, *COMPOSED, *self._fallbacks]

    def choose(self, spec: Spec, page_size: int, parts: Mapping[str, Part]) -> Choice:
        choice = Choice(spec)

        def best(inner: Spec, role: Role, depth: int) -> Kernel[Spec]:
            setup = replace(base, spec=inner, role=role, choose=lambda s, r: best(s, r, depth + 1))
            job = role if inner == spec else f"{role} of {inner}"
            kernel = self._first(setup, "  " * depth, job, choice.notes)
            choice.all.append(kernel)
            return kernel

        base = Setup(
            *(self._driver, spec, spec._roles[0], self._limits, self._dtype, page_size, parts),
            *(self._context_chunk, lambda inner, role: best(inner, role, 1)),
        )
        choice.kernels = {role: base.choose(spec, role) for role in spec._roles}
        return choice

    def _first(self, setup: Setup[Spec], indent: str, job: str, notes: list[str]) -> Kernel[Spec]:
        declined = []
        for kernel in self._candidates:
            if not isinstance(setup.spec, kernel.specs) or setup.role not in kernel.roles:
                continue
            if reason := self._forbidden(kernel) or kernel.decline(setup):
                declined.append(f"{kernel.name} declined: {reason}")
                continue
            mark = " (fallback)" if kernel in self._fallbacks else ""
            notes.append(f"{indent}{job}: {kernel.name}{mark}")
            notes += [f"{indent}  {line}" for line in declined]
            built = kernel(setup)
            if built.adjacent:
                notes.append(f"{indent}  copies its rows' tokens when other rows lie between them")
            return built
        raise HalError(
            f"the {self._driver} has no {setup.role!r} kernel for {setup.spec} in {self._dtype}"
            + "".join(f"; {line}" for line in declined)
        )

    def _forbidden(self, kernel: type[Kernel[Any]]) -> str | None:
        if self._allowed is None or kernel in COMPOSED:
            return None
        if any(fnmatchcase(kernel.name, pattern) for pattern in self._allowed):
            return None
        return f"kernels={list(self._allowed)} does not name it"
