"""What the layers with a recurrent state share: how a slot lies in one of vLLM's blocks."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.mamba.abstract import MambaBase

import hal
from hal.engines.vllm.backend import Backend
from hal.engines.vllm.overrides import extends_vllm

PART_ALIGN = 128  # bytes


@extends_vllm
class StateBackend(Backend):
    @classmethod
    @override
    def is_ssm(cls) -> bool:
        return True


class StateLayer(MambaBase):
    """To vLLM its state is one block of bytes. The parts of hal's slots lie in it side by side."""

    slot_bytes = 0  # until `lay_out`

    @abstractmethod
    def specs(self) -> dict[str, hal.Spec]:
        """The layer's mixers, by their names in the runtime."""

    def lay_out(self, driver: hal.Driver, limits: hal.Limits, dtype: torch.dtype) -> None:
        self._places = []
        self.slot_bytes = 0
        for mixer, spec in self.specs().items():
            for name, part in driver.layout(spec, limits, dtype).items():
                self._places.append((mixer, name, part, self.slot_bytes))
                self.slot_bytes += part.bytes + -part.bytes % PART_ALIGN

    @property
    def slots(self) -> Tensor:
        """[blocks, slot_bytes]"""
        slots: Tensor = self.kv_cache[0]
        return slots

    def caches(self) -> dict[str, dict[str, Tensor]]:
        caches: dict[str, dict[str, Tensor]] = {}
        for mixer, name, part, at in self._places:
            flat = self.slots[:, at : at + part.bytes].view(part.dtype)
            caches.setdefault(mixer, {})[name] = flat.unflatten(1, part.shape)
        return caches

    @override
    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        spec = MambaBase.get_kv_cache_spec(self, vllm_config)
        return replace(spec, shapes=((self.slot_bytes,),), dtypes=(torch.int8,))

    @override
    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """Drafts live in the slot's ring, so they take no blocks of their own."""
        config = super().get_kv_cache_config(vllm_config)
        manager = config.manager_config.replace_params(num_speculative_blocks=0)
        return replace(config, manager_config=manager)

    @override
    def get_cache_checkpoint_alignment(self) -> int:
        """A snapshot may be taken after any token, so vLLM need not end a chunk there."""
        return 1

    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = (kv_cache[:, 0, 0],)

    @override
    def get_attn_backend(self) -> type[Backend]:
        return StateBackend
