"""What a kernel is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from hal.limits import Limits
from hal.ops.base import Cache, Part, Role, Spec
from hal.plugins.driver import Driver
from hal.plugins.rows import Rows

S = TypeVar("S", bound=Spec, covariant=True)


@dataclass(frozen=True)
class Setup(Generic[S]):
    """All that is known at `open` about the job offered to a kernel."""

    driver: Driver
    spec: S
    role: Role
    limits: Limits
    dtype: torch.dtype
    page_size: int
    parts: Mapping[str, Part]
    device_lengths: bool  # a batch's `past`, pages and slots may be known only on the device
    context_chunk: int  # cached MLA tokens that are expanded at a time
    choose: Callable[[Spec, Role], "Kernel[Spec]"]  # the best kernel for a part of the job


class Kernel(ABC, Generic[S]):
    """Serves one spec in one role: it plans once a step, and runs once a layer.

    | Role       | Serves                                       | `run` gets           |
    |------------|----------------------------------------------|----------------------|
    | `long`     | rows of more than `limits.short` new tokens  | the spec's call      |
    | `short`    | decode and verify rows                       | the spec's call      |
    | `write`    | storing in a cache; it has no plan           | `Write`, `SlotCopy`  |
    | `gather`   | reading from a cache; of slots, with no plan | `Gather`, `SlotCopy` |
    | `absorbed` | MLA's short rows, on the latent              | `AbsorbedCall`       |
    | `merge`    | `Merge`; it has no plan                      | `MergeCall`          |
    """

    name: ClassVar[str]
    specs: ClassVar[tuple[type[Spec], ...]]
    roles: ClassVar[tuple[Role, ...]]
    features: ClassVar[tuple[str, ...]] = ()
    """The fields that it implements, of those that specs have gained since interface 1. It is not
    offered a spec that sets another."""

    own_layout = False
    """Whether it uses the parts that the driver's `layout` gives, whatever they are. If not, and
    those are not the standard ones, it gets a converted copy."""
    bare_state = False
    """With `own_layout`: whether it also takes a slot that is only the standard `state`."""
    alignment = 1
    """Bytes. Above 1, activations and `out` have a dense last axis, whose vectors start on
    multiples of gcd(alignment, their size). The core copies those that do not."""
    adjacent = False
    """Whether its rows' tokens must be adjacent, from 0. The core gathers those that are not."""
    capturable = False
    """Whether its launches depend only on a bucket's bounds."""
    host_lengths = True
    """Whether `plan` reads the rows' `past`, `slots`, `sources` or `pages`. Where a batch keeps
    those on the device, the core then waits for them, and `Runtime.explain` says so."""
    host_past = False
    """For a paged cache's kernel without `host_lengths`: whether `plan` still reads `past`. The
    core then waits only for a row that the batch's `known_past` leaves out."""
    raw_gates = False
    """Whether it applies a `DeltaCall`'s `A_log` and `dt_bias`. If not, the core does so first."""
    checks_spans = False
    """For a state layer: whether it holds each row to its source's span, and writes its slot's. If
    not, the core does both, and on an accelerator must copy the slots to do so."""
    workspace = 0
    """Bytes of scratch. Kernels share it, so it holds anything when `run` starts."""
    metadata = 0
    """Ints of the tables that it derives in one step."""
    note: str | None = None
    """A line for `Runtime.explain`, such as a slower path that the bound caches force."""
    second_stream = False
    """Whether it may run a paged cache's short rows on a second stream, beside the long ones."""

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        """Why the kernel cannot do this job, if it cannot."""
        return None

    def __init__(self, setup: Setup[S]) -> None:
        self.setup = setup
        self.spec = setup.spec
        self.device = setup.driver.device

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        """Why it cannot use these tensors, if it cannot. Strides are known only at `bind`.

        For a kernel that has this method, `open` keeps the next one without it as a backup.
        """
        return None

    def bind(self, caches: Sequence[Cache]) -> None:
        """Compile for the caches of all its layers. It may be called again, with others."""

    def plan(self, rows: Rows) -> Any:
        """What `run` needs for these rows."""
        return rows

    @abstractmethod
    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        """Write the rows' tokens of `call.out` and `call.lse`, and no others."""
