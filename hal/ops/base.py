"""What the core knows of every mixer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hal.errors import HalError, require_int, use_python_numbers
from hal.limits import Limits

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Role: TypeAlias = Literal["long", "short", "write", "gather", "absorbed", "merge"]
Cache: TypeAlias = Mapping[str, Tensor]
"""A layer's parts by name, each with the page or slot as its first axis."""


@dataclass(frozen=True)
class Part:
    """One tensor of a cache, as a single page or slot holds it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    align: int = 256  # bytes, of the part's first page or slot when hal allocates it

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self.shape), self.dtype


class Arg(NamedTuple):
    """A tensor that a call takes."""

    name: str
    shape: tuple[int, ...]  # after the leading axis, if it has one
    leading: Literal["tokens", "keys"] | None = "tokens"
    parameter: bool = False  # any float dtype, any strides
    optional: bool = False
    label: str = ""  # its name on the step, if that is another
    dtype: torch.dtype | None = None  # if it is not the activations'


@dataclass(slots=True)
class Call:
    """The checked arguments of one call. Tensors may be longer than the step's tokens."""

    out: Tensor = field(init=False)
    lse: Tensor | None = field(init=False, default=None)
    fault: Tensor = field(init=False)  # of a state layer: where a kernel reports a refused row

    def arguments(self) -> dict[str, Any]:
        """What it was made with, by name."""
        names: tuple[str, ...] = self.__match_args__
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Spec(ABC):
    """A layer's sequence mixer, on one rank. Equal specs share one kernel choice and one plan."""

    call_type: ClassVar[type[Call]] = Call
    """Holds the arguments of a call on a layer with this spec."""
    roles: ClassVar[tuple[Role, ...]] = ("long", "short")
    unstored_fields: ClassVar[tuple[str, ...]] = ()
    """Fields, such as masks, that change nothing in what a cache holds. So `write` and `gather`
    kernels need not know them."""
    output_dtype: ClassVar[torch.dtype | None] = None
    """If it is not the activations'."""

    def __post_init__(self) -> None:
        use_python_numbers(self)

    @abstractmethod
    def check(self) -> None:
        """Refuse values that describe no mixer."""

    @abstractmethod
    def arguments(self) -> tuple[Arg, ...]:
        """The tensors of a call. The first gives the output its length."""

    @abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one token's output."""

    def check_call(self, call: Any, device: torch.device) -> None:  # noqa: B027
        """Refuse what `arguments` cannot describe."""

    def parts(self, limits: Limits, dtype: torch.dtype, page_size: int) -> dict[str, Part]:
        """The standard layout of one page or slot."""
        return {}

    def is_standard(self, parts: Mapping[str, Part], standard: Mapping[str, Part]) -> bool:
        """Whether a kernel that was written for the `standard` parts can use a driver's."""
        return parts.keys() == standard.keys() and all(
            parts[name].form == part.form for name, part in standard.items()
        )

    def require_sizes(self, *names: str) -> None:
        for name in names:
            require_int(name, getattr(self, name))

    def require_flags(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), bool):
                raise HalError(f"{name} must be True or False, not {value!r:.80}")


class SlotCopy(NamedTuple):
    """Between slots in a driver's own layout and the standard parts, of which `span` is none.

    A `gather` kernel fills `parts` from the cache, and a `write` kernel stores them in it.
    """

    slots: Tensor  # int64 [n] on the device
    parts: Cache  # each [n, ...]


@dataclass(frozen=True)
class StateSpec(Spec):
    """A mixer whose history is one slot of fixed size."""

    allows_bare_state: ClassVar[bool] = (
        False  # whether its `state` part works alone, without drafts
    )

    def is_standard(self, parts: Mapping[str, Part], standard: Mapping[str, Part]) -> bool:
        """A slot may have more parts, which only the driver's own kernels use."""
        return all(name in parts and parts[name].form == p.form for name, p in standard.items())

    @abstractmethod
    def exported_part(self, dtype: torch.dtype) -> Part:
        """The state in its device-neutral form."""

    @abstractmethod
    def export_state(self, slot: Cache, length: int) -> Tensor:
        """The state after `length` tokens, from the parts of one slot."""

    @abstractmethod
    def import_state(self, slot: Cache, length: int, state: Tensor) -> None:
        """The reverse of `export_state`."""


def check_spec(spec: Spec, name: str | None = None) -> None:
    where = "" if name is None else f"layer {name!r}: "
    if not isinstance(spec, Spec):
        raise HalError(f"{where}{spec!r:.80} is not a spec, such as hal.Attention(...)")
    try:
        spec.check()
    except HalError as error:
        raise HalError(f"{where}{type(spec).__name__}: {error}") from None


def require_dtype(name: str, dtype: object, allowed: tuple[torch.dtype, ...] = FLOATS) -> None:
    if dtype not in allowed:
        raise HalError(f"{name} is {dtype!r}, and must be one of {', '.join(map(str, allowed))}")
