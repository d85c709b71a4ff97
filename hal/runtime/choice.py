"""Picking the best kernel for each job, and the record of why."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from hal.errors import HalError
from hal.limits import Limits
from hal.ops.base import Cache, Part, Role, Spec, StateSpec
from hal.plugins.driver import Driver
from hal.plugins.features import unknown_feature
from hal.plugins.kernel import Kernel, Setup
from hal.runtime.conversion import Converter
from hal.runtime.converted import ConvertedPages, ConvertedSlots
from hal.runtime.latent import AbsorbedDecode, ExpandedPrefill
from hal.runtime.observer import Decision, Observer
from hal.runtime.policy import Policy
from hal.runtime.wrappers import WithBackup, may_decline_caches

COMPOSED = (AbsorbedDecode, ExpandedPrefill)  # device-neutral, built from the driver's kernels
COPYING: tuple[Role, ...] = ("write", "gather")


class NoKernel(HalError):
    """Every kernel that is made for a job has declined it."""


@dataclass(eq=False)
class Choice:
    """The kernels that serve one spec."""

    spec: Spec
    kernels: dict[Role, Kernel[Spec]] = field(default_factory=dict)
    all: list[Kernel[Spec]] = field(default_factory=list)  # with their helpers, which come first
    decisions: list[Decision] = field(default_factory=list)  # each before those of its helpers
    converter: Converter | None = None  # if the driver has a layout of its own for the spec

    @property
    def alignment(self) -> int:
        return max(kernel.alignment for kernel in self.kernels.values())

    def bind(self, caches: Sequence[Cache]) -> None:
        for kernel in self.all:
            kernel.bind(caches if kernel.spec == self.spec else [])


class _Scope(NamedTuple):
    """Where a job comes from."""

    choice: Choice
    built: list[Kernel[Spec]]  # gains the job's kernel, after its helpers
    page_size: int
    parts: Mapping[str, Part]
    own_layout: bool  # whether those parts are the driver's own
    depth: int = 0


@dataclass
class Chooser:
    driver: Driver
    limits: Limits
    dtype: torch.dtype
    context_chunk: int
    device_lengths: bool
    kernels: Sequence[str] | None  # these two are `open`'s
    fallbacks: bool | None
    observer: Observer

    def __post_init__(self) -> None:
        self._fallbacks = self.driver.fallbacks()
        own = [*self.observer.offered_kernels(self.driver), *self.driver.kernels()]
        self._candidates = self.observer.rank([*own, *COMPOSED, *self._fallbacks])
        self._policy = Policy(self.kernels, self.fallbacks, {k.name for k in self._candidates})

    def choose(
        self, spec: Spec, page_size: int, parts: Mapping[str, Part], standard: dict[str, Part]
    ) -> Choice:
        choice = Choice(spec)
        scope = _Scope(choice, choice.all, page_size, parts, own_layout=False)
        if parts and not (spec.is_standard(parts, standard) and self._writes_standard(scope)):
            scope = scope._replace(own_layout=True)
            write, gather = (self._best(scope, spec, role) for role in COPYING)
            choice.converter = Converter(gather, write, standard)
        for role in spec.roles:
            if role == "write" and choice.converter:
                choice.kernels[role] = choice.converter.write
            else:
                choice.kernels[role] = self._best(scope, spec, role)
        return choice

    def _writes_standard(self, scope: _Scope) -> bool:
        """Shapes cannot tell: a transposed part has the standard one if its axes are equal."""
        setup = self._setup(scope, scope.choice.spec, "write")
        return not any(k.own_layout and not k.decline(setup) for k in self._made_for(setup))

    def _setup(self, scope: _Scope, spec: Spec, role: Role) -> Setup[Spec]:
        return Setup(
            driver=self.driver,
            spec=spec,
            role=role,
            limits=self.limits,
            dtype=self.dtype,
            page_size=scope.page_size,
            parts=scope.parts,
            device_lengths=self.device_lengths,
            context_chunk=self.context_chunk,
            choose=partial(self._best, scope._replace(depth=scope.depth + 1)),
        )

    def _made_for(self, setup: Setup[Spec]) -> list[type[Kernel[Any]]]:
        spec, role = setup.spec, setup.role
        return [k for k in self._candidates if isinstance(spec, k.specs) and role in k.roles]

    def _best(self, scope: _Scope, spec: Spec, role: Role) -> Kernel[Spec]:
        if spec != scope.choice.spec:  # a helper of another kind has no cache
            scope = scope._replace(own_layout=False)
        setup = self._setup(scope, spec, role)
        self.observer.offering(setup)
        objections = dict(self._objections(scope, setup))
        allowed = [kernel for kernel, objection in objections.items() if not objection]
        declined: dict[type[Kernel[Any]], str] = {}
        for kernel, objection in objections.items():
            if reason := objection or self._decline(scope, kernel, setup):
                declined[kernel] = reason
                continue
            built = self._build(scope, kernel, setup, declined=declined, allowed=allowed)
            if may_decline_caches(kernel):
                built = self._back_up(scope, built, setup, allowed[allowed.index(kernel) + 1 :])
            scope.built.append(built)
            return built
        lacks = f"{role!r} kernel for {spec} in {self.dtype}"
        if scope.own_layout and role in COPYING:
            lacks = f"{lacks} that has own_layout, and its parts are not the standard ones"
        reasons = "".join(f"; {k.name} declined: {reason}" for k, reason in declined.items())
        raise NoKernel(f"the {self.driver} has no {lacks}{reasons}")

    def _objections(
        self, scope: _Scope, setup: Setup[Spec]
    ) -> Iterator[tuple[type[Kernel[Any]], str | None]]:
        """Each kernel that could have the job, and why the user rules it out."""
        kernels = self._made_for(setup)
        converts = scope.own_layout and setup.role in COPYING  # for all other kernels
        if converts:
            kernels = [kernel for kernel in kernels if kernel.own_layout]
        forced = any(self._policy.forces(kernel.name) for kernel in kernels)
        for kernel in kernels:
            objection = self._policy.objection(
                kernel.name,
                fallback=kernel in self._fallbacks,
                implied=converts or kernel in COMPOSED,
                rival=forced,
            )
            yield kernel, objection

    def _decline(self, scope: _Scope, kernel: type[Kernel[Any]], setup: Setup[Spec]) -> str | None:
        if reason := unknown_feature(kernel, setup.spec, setup.role):
            return reason
        if scope.own_layout and not kernel.own_layout:
            if kernel.adjacent:
                return "it needs adjacent rows, so cannot run on a copy in the standard layout"
            setup = replace(setup, parts=_converter(scope).standard)
        return kernel.decline(setup)

    def _build(
        self,
        scope: _Scope,
        kernel: type[Kernel[Any]],
        setup: Setup[Spec],
        *,
        declined: dict[type[Kernel[Any]], str],
        allowed: Sequence[type[Kernel[Any]]],
        backup: bool = False,
    ) -> Kernel[Spec]:
        converted = scope.own_layout and not kernel.own_layout
        if converted:
            scope = scope._replace(built=[], parts=_converter(scope).standard, own_layout=False)
            setup = self._setup(scope, setup.spec, setup.role)
        decisions = scope.choice.decisions
        before_its_helpers = len(decisions)
        decision = Decision(
            kernel=kernel(setup),
            fallback=kernel in self._fallbacks,
            backup=backup,
            declined=declined,
            allowed=allowed,
            depth=scope.depth,
        )
        decisions.insert(before_its_helpers, decision)
        built = self.observer.chose(decision)
        if not converted:
            return built
        wrapper = ConvertedSlots if isinstance(setup.spec, StateSpec) else ConvertedPages
        return wrapper(built, scope.built, _converter(scope))

    def _back_up(
        self,
        scope: _Scope,
        first: Kernel[Spec],
        setup: Setup[Spec],
        later: Sequence[type[Kernel[Any]]],
    ) -> Kernel[Spec]:
        """With the best later kernel that takes any caches, and makes steps wait no more."""
        for kernel in later:
            waits = self.device_lengths and kernel.host_lengths and not first.host_lengths
            waits = waits and setup.role != "write"  # which has no plan
            if not (may_decline_caches(kernel) or waits or self._decline(scope, kernel, setup)):
                backup = self._build(scope, kernel, setup, declined={}, allowed=(), backup=True)
                return WithBackup(first, backup, fallback=kernel in self._fallbacks)
        return first


def _converter(scope: _Scope) -> Converter:
    assert scope.choice.converter, "a kernel that converts a layout has no helpers"
    return scope.choice.converter
