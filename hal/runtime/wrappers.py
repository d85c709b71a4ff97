"""Kernels that stand in front of others."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hal.ops.base import Cache, Spec
from hal.plugins.kernel import Kernel
from hal.plugins.rows import Rows

# What a kernel says of itself: the attributes of `Kernel` that hold plain values.
TRAITS = [
    name
    for name, value in vars(Kernel).items()
    if not name.startswith("_") and isinstance(value, int | str | None)
]


class Wrapper(Kernel[Spec]):
    """Does and says what its inner kernel does."""

    def __init__(self, inner: Kernel[Spec]) -> None:
        super().__init__(inner.setup)
        self.follow(inner)

    def follow(self, inner: Kernel[Spec]) -> None:
        self.inner = inner
        for name in "name", *TRAITS:
            setattr(self, name, getattr(inner, name))

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return self.inner.decline_caches(caches)

    def bind(self, caches: Sequence[Cache]) -> None:
        self.inner.bind(caches)
        self.follow(self.inner)

    def plan(self, rows: Rows) -> Any:
        return self.inner.plan(rows)

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        self.inner.run(plan, call, cache, workspace)


class WithBackup(Wrapper):
    """A kernel, and another for caches that it declines at `bind`.

    It is then too late to ask for workspace, or for another form of the activations. So from the
    start this asks for what either of them needs.
    """

    def __init__(self, first: Kernel[Spec], backup: Kernel[Spec], *, fallback: bool) -> None:
        self._first, self._backup, self._fallback = first, backup, fallback
        super().__init__(first)

    def follow(self, inner: Kernel[Spec]) -> None:
        super().follow(inner)
        first, backup = self._first, self._backup
        self.workspace = max(first.workspace, backup.workspace)
        self.metadata = max(first.metadata, backup.metadata)
        self.alignment = max(first.alignment, backup.alignment)
        self.adjacent = first.adjacent or backup.adjacent
        self.raw_gates = first.raw_gates and backup.raw_gates
        self.second_stream = first.second_stream and backup.second_stream

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return self._first.decline_caches(caches) and self._backup.decline_caches(caches)

    def bind(self, caches: Sequence[Cache]) -> None:
        reason = self._first.decline_caches(caches)
        self.inner = self._backup if reason else self._first
        super().bind(caches)
        if reason:
            mark = " (fallback)" if self._fallback else ""
            self.note = f"serves instead{mark}, since {self._first.name} declined: {reason}"


def may_decline_caches(kernel: type[Kernel[Any]]) -> bool:
    return kernel.decline_caches is not Kernel.decline_caches
