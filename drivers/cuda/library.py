"""What the kernels of other projects' libraries share: why they decline, and what they can read."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Kernel, Rows, Setup

from ..machine import machine_of
from . import trial

S = TypeVar("S", bound=hal.Spec)
T = TypeVar("T")

VECTOR_BYTES = 16
MOST_OFFSET = 2**31 - 1  # elements: some of the libraries' offsets into activations are 32-bit


class LibraryKernel(Kernel[S]):
    alignment = VECTOR_BYTES
    adjacent = True
    joined_latent = False
    """Whether it needs MLA's two parts to be the halves of one tensor."""

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        """The cheap reasons come first: loading a library takes seconds, and compiling minutes."""
        backed = getattr(setup.driver, "_emulates_libraries", False)  # only by hal's tests
        if setup.driver.emulated and not backed:
            return "it needs a GPU"
        reason = _unfit(setup) or cls._unserved(setup) or cls._unusable()
        return reason or trial.failure(cls, setup, joined=cls.joined_latent)

    @classmethod
    @abstractmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        """Why the library has nothing for this job on this device."""

    @classmethod
    @abstractmethod
    def _unusable(cls) -> str | None:
        """Why the library cannot be loaded, or is the wrong release."""


def _unfit(setup: Setup[Any]) -> str | None:
    spec = setup.spec
    if setup.dtype == torch.float32:
        return f"it takes bfloat16 and float16, not {setup.dtype}"
    latent = isinstance(spec, hal.LatentAttention)
    width = spec.latent_dim if latent else max(spec.head_dim, spec.out_dim)
    if (size := most_tokens(setup) * spec.heads * width) > MOST_OFFSET:
        return f"a step's queries may have {size} elements, and the most is {MOST_OFFSET}"
    return None


def load_from_vllm(pattern: str) -> None:
    """Only such libraries are loaded: importing vLLM takes seconds, and changes the process."""
    if package := find_spec("vllm"):
        for folder in package.submodule_search_locations or ():
            for library in Path(folder).glob(pattern):
                torch.ops.load_library(library)


def capability(setup: Setup[Any]) -> int:
    return int(machine_of(setup.driver).architecture.removeprefix("sm_"))


def most_rows(setup: Setup[Any]) -> int:
    return min(setup.limits.rows, setup.limits.tokens)


def most_tokens(setup: Setup[Any]) -> int:
    limits = setup.limits
    return min(limits.tokens, limits.rows * most_new(setup))


def most_new(setup: Setup[Any]) -> int:
    return setup.limits.tokens if setup.role == "long" else setup.limits.short


def sizes_unserved(spec: Any, served: tuple[tuple[int, int], ...]) -> str | None:
    sizes = spec.head_dim, spec.out_dim
    if sizes in served:
        return None
    return f"its (key, value) head sizes are {', '.join(map(str, served))}, not {sizes}"


def unreadable_cache(cache: Cache) -> str | None:
    for name, part in cache.items():
        strides = part.stride()[:-1]
        places = part.data_ptr(), *(stride * part.element_size() for stride in strides)
        if any(place % VECTOR_BYTES for place in places):
            return f"{name}, with strides {strides}, is not aligned to {VECTOR_BYTES} bytes"
        if max(*strides, part.shape[1] * strides[1]) > MOST_OFFSET:
            return f"{name} has strides {strides}, and the most is {MOST_OFFSET}"
    return None


def readable(x: Tensor, length: int) -> Tensor:
    """Exactly `length` tokens, copied if a 32-bit offset or a tensor map cannot reach them."""
    x = x[:length]
    if len(x) < length:  # a bucket's spare tokens need not exist outside a graph
        return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, length - len(x)))
    if x.is_contiguous():
        return x
    by_token, by_head, _ = x.stride()
    reach = length * by_token + x.shape[1] * by_head
    return x if by_token and by_head and reach <= MOST_OFFSET else x.contiguous()


class PerPlan(Generic[T]):
    """Something on the device for each plan that a kernel makes in a step, kept for the next step.

    A kernel plans once for each cache group that it serves, and once for each chunk of MLA's
    context. The nth plan of a lane's step always gets the same item, so a graph finds it again.
    """

    def __init__(self) -> None:
        self._items: dict[tuple[int, Hashable, int], T] = {}
        self._taken: dict[int, int] = {}

    def get(self, lane: int, kind: Hashable, nth: int, make: Callable[[], T]) -> T:
        if (lane, kind, nth) not in self._items:
            with torch.inference_mode(False):
                self._items[lane, kind, nth] = make()
        return self._items[lane, kind, nth]

    def fill(
        self, rows: Rows, kind: Hashable, make: Callable[[], T], fill: Callable[[T], object]
    ) -> None:
        """Call `fill` on this plan's item, once the lane's earlier work is ordered before it."""
        lane = rows.lane
        self._taken[lane] = 0  # all of a step's plans are made before any is filled

        def take() -> None:
            item = self.get(lane, kind, self._taken[lane], make)
            self._taken[lane] += 1
            with torch.inference_mode(False):
                fill(item)

        rows.then(take)
