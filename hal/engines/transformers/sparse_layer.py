"""What the stand-ins for the modules of sparse models share.

transformers builds dense masks for these models, and pools their keys outside its attention
interface. So a stand-in takes the place of a module's method, as for a recurrent layer. It only
calls the module's projections, norms and rotary functions, and never waits for the device.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

import hal
from hal.engines.transformers.attention import check_keywords

Rotation = tuple[Tensor, Tensor]  # cos and sin


@dataclass(frozen=True)
class ForwardPass:
    """What the layers of one forward pass share."""

    step: hal.Step
    runtime: hal.Runtime
    position_ids: Tensor  # [1, T], or [axes, 1, T]
    _rotations: dict[int, Rotation] = field(default_factory=dict)

    @property
    def positions(self) -> Tensor:
        """[T]"""
        return self.position_ids.flatten(0, -2)[0]

    def group_rotation(self, rotary: Any, like: Tensor, ratio: int, **options: Any) -> Rotation:
        """At the first position of each token's group. Layers of one ratio rotate alike."""
        if ratio not in self._rotations:
            starts = self.positions - self.positions % ratio
            self._rotations[ratio] = rotary(like, starts[None], **options)
        return self._rotations[ratio]


@dataclass(frozen=True)
class SparseLayer(ABC):
    """One module, and the specs of its layer by suffix, such as "indexer" and "attn"."""

    module: Any
    decoder: Any  # the language model that it is in
    index: int
    specs: Mapping[str, Any]
    dtype: torch.dtype

    suffix: ClassVar[str] = "attn"  # of the spec that calls for this stand-in
    attributes: ClassVar[tuple[str, ...]]  # by which its module is known
    method: ClassVar[str] = "forward"  # that it stands in for

    @abstractmethod
    def forward(self, run: ForwardPass, /, *given: Any, **named: Any) -> Any:
        """What the module's method returns for packed tokens."""

    @property
    def _library(self) -> Any:
        """The file of transformers that has the module's class, and its rotary functions."""
        return sys.modules[type(self.module).__module__]

    def _name(self, suffix: str) -> str:
        return f"{self.index}.{suffix}"

    def _tokens(self, x: Tensor) -> Tensor:
        """[1, T, ...] as hal takes it. Under autocast, or with float32 norms, types are mixed."""
        return x[0].to(self.dtype)

    def _check_attention(self) -> None:
        module = self.module
        dropout = module.attention_dropout if module.training else 0.0
        keywords = {"scaling": module.scaling, "dropout": dropout}
        check_keywords(self._name("attn"), self.specs["attn"], keywords)
