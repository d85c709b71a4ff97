"""MLA's cache as one part, [page_size, latent + rope], which is how TRT-LLM's decode reads it.

The two standard parts are views of it, and any kernel takes strided parts. So each kernel that
touches MLA's cache gets a twin for this layout, which hands it those views.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

import hal
from hal.plugins import Cache, Kernel, Setup

JOINED = "joined"
ROLES = "write", "gather", "absorbed"


def joined_layout(parts: Mapping[str, hal.Part]) -> dict[str, hal.Part]:
    latent, rope = parts["latent"], parts["rope"]
    page_size, width = latent.shape
    return {JOINED: hal.Part((page_size, width + rope.shape[1]), latent.dtype)}


def halves(joined: Tensor, spec: hal.LatentAttention) -> dict[str, Tensor]:
    return {"latent": joined[..., : spec.latent_dim], "rope": joined[..., spec.latent_dim :]}


def rejoined(parts: Cache) -> Tensor | None:
    """The tensor that the standard parts are the halves of, if they are."""
    latent, rope = parts["latent"], parts["rope"]
    one_storage = latent.untyped_storage().data_ptr() == rope.untyped_storage().data_ptr()
    follows = rope.storage_offset() == latent.storage_offset() + latent.shape[-1]
    if not (one_storage and follows and latent.stride() == rope.stride()):
        return None
    shape = *latent.shape[:-1], latent.shape[-1] + rope.shape[-1]
    return latent.as_strided(shape, latent.stride())


def with_twins(kernels: Sequence[type[Kernel[Any]]]) -> Iterator[type[Kernel[Any]]]:
    for kernel in kernels:
        if hal.LatentAttention in kernel.specs and set(kernel.roles) & set(ROLES):
            yield _twin(kernel)
        yield kernel


def _standard(setup: Setup[Any]) -> Setup[Any]:
    return replace(setup, parts=setup.spec.parts(setup.limits, setup.dtype, setup.page_size))


@cache
def _twin(kernel: Any) -> type[Kernel[Any]]:
    """It has the kernel's name, so that a pattern allows, forbids or forces both."""

    class Twin(kernel):  # type: ignore[misc]
        specs = (hal.LatentAttention,)
        own_layout = True

        @classmethod
        def decline(cls, setup: Setup[Any]) -> Any:
            if JOINED not in setup.parts:
                return "this form of it is for a joined cache"
            return kernel.decline(_standard(setup))

        def __init__(self, setup: Setup[Any]) -> None:
            super().__init__(_standard(setup))

        def bind(self, caches: Sequence[Cache]) -> None:
            self._halves = {id(parts): halves(parts[JOINED], self.spec) for parts in caches}
            super().bind(list(self._halves.values()))

        def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
            super().run(plan, call, self._halves[id(cache)], workspace)

    class ParticularTwin(Twin):
        def decline_caches(self, caches: Sequence[Cache]) -> Any:
            return super().decline_caches([halves(parts[JOINED], self.spec) for parts in caches])

    # Only a kernel without that method can be another's backup.
    return Twin if kernel.decline_caches is Kernel.decline_caches else ParticularTwin
