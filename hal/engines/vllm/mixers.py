"""One rank's layers, opened as a hal runtime on the caches that vLLM allocates."""

from typing import Any

import torch
from torch import Tensor

import hal
from hal.engines.vllm.refusals import served_layers
from hal.engines.vllm.state import StateLayer

DRAFTER = "drafter"  # the cache group of a draft model's layers, which are planned apart


class Mixers:
    def __init__(self, config: Any, device: torch.device, device_lengths: bool) -> None:
        self.config, self.device_lengths = config, device_lengths
        self.driver = hal.select(device=device)
        self.layers = served_layers(config)
        self.specs: dict[str, dict[str, hal.Spec]] = {}  # a layer of vLLM's may be two of hal's
        self.shared: dict[str, str] = {}
        for name, layer in self.layers.items():
            if isinstance(layer, StateLayer):
                specs = self.specs[name] = layer.specs()
                layer.lay_out({mixer: self._layout(spec) for mixer, spec in specs.items()})
            else:
                self.specs[name] = {name: layer.impl.spec(layer)}
                if layer.impl.shares:
                    self.shared[name] = layer.impl.shares

    @property
    def limits(self) -> hal.Limits:
        scheduler = self.config.scheduler_config
        return hal.Limits(
            rows=scheduler.max_num_seqs,
            tokens=scheduler.max_num_batched_tokens,
            context=self.config.model_config.max_model_len,
            drafts=self.config.num_speculative_tokens,
        )

    def _layout(self, spec: hal.Spec) -> dict[str, hal.Part]:
        return self.driver.layout(spec, self.limits, self.config.model_config.dtype)

    def open(self, groups: list[Any]) -> hal.Runtime:
        """With a cache group for each of vLLM's, named by its index; or hal's own, given none."""
        members: dict[str, list[str]] = {}
        sizes = {}
        for index, group in enumerate(groups):
            for layer in group.layer_names:
                name = DRAFTER if self.layers[layer].is_draft_layer else str(index)
                members.setdefault(name, []).extend(self.specs[layer])
                sizes[name] = group.kv_cache_spec.block_size
        return self.driver.open(
            {mixer: spec for specs in self.specs.values() for mixer, spec in specs.items()},
            self.limits,
            dtype=self.config.model_config.dtype,
            page_size=sizes or self.config.cache_config.block_size,
            shared=self.shared,
            cache_groups=members,
            device_lengths=self.device_lengths,
        )

    def caches(self) -> dict[str, dict[str, Tensor]]:
        """Views of the tensors that vLLM has bound to the layers."""
        caches = {}
        for name, layer in self.layers.items():
            if isinstance(layer, StateLayer):
                caches.update(layer.caches())
            elif name not in self.shared:
                caches[name] = layer.impl.parts(layer.kv_cache)
        return caches
