"""Decode context parallelism: tensor-parallel ranks that would hold copies of a cache share it out.

Each rank has some query heads. It gathers the others', attends with all of them to its shard, and
gets back its own heads' merged results. The exchanges are vLLM's, as `dcp_comm_backend` chooses.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import hal
from hal.engines.vllm.overrides import replace_attribute
from hal.engines.vllm.refusals import refusal

MERGES = {"ag_rs": cp_lse_ag_out_rs, "a2a": dcp_a2a_lse_reduce}


def not_sharded(what: str) -> hal.HalError:
    return refusal(f"decode context parallelism with {what}")


class Ranks:
    """Those that share one layer's cache."""

    def __init__(self, config: Any) -> None:
        self._config, self._group = config, get_dcp_group()
        self._backend = config.parallel_config.dcp_comm_backend
        self.count: int = self._group.world_size

    def shard(self, value_dim: int) -> hal.Shard:
        """vLLM settles the interleave only as it allocates the caches."""
        if value_dim.bit_count() > 1:
            raise not_sharded(f"values of {value_dim} channels: vLLM merges only a power of two")
        if self.count.bit_count() > 1 and self._backend == "ag_rs":
            raise not_sharded(f"{self.count} ranks and ag_rs: set dcp_comm_backend to a2a")
        interleave = self._config.parallel_config.cp_kv_cache_interleave_size
        return hal.Shard(self._group.rank_in_group, self.count, interleave)

    def require_one_key_head(self, layer: Any) -> None:
        """Every rank must compute the same keys. vLLM checks this only for the target model."""
        config = self._config
        drafts = layer.is_draft_layer
        model = config.speculative_config.draft_model_config if drafts else config.model_config
        needed = model.get_total_num_kv_heads() * self.count
        if layer.num_kv_heads > 1 or config.parallel_config.tensor_parallel_size % needed:
            advice = ": set draft_decode_context_parallel_size to 1" if drafts else ""
            raise not_sharded(f"layer {layer.layer_name!r}, whose ranks have other keys{advice}")

    def gather(self, x: Tensor, heads_axis: int = 1) -> Tensor:
        gathered: Tensor = self._group.all_gather(x.contiguous(), heads_axis)
        return gathered

    def merge(self, part: Tensor, lse: Tensor, out: Tensor) -> Tensor:
        """From this rank's part for all heads, to the whole result for its own."""
        return out.copy_(MERGES[self._backend](part, lse, self._group))


def shard_layers(config: Any, layers: Iterable[Any]) -> None:
    """Give their ranks to the attention layers whose caches vLLM shards.

    A layer's `dcp_world_size` does not tell: a draft model's is 1 even with a sharded cache.
    """
    for layer in layers:
        count = config.parallel_config.decode_context_parallel_size
        if layer.is_draft_layer:
            count = config.speculative_config.draft_decode_context_parallel_size
        if count > 1:
            layer.impl.ranks = Ranks(config)
            replace_attribute(layer.impl, "need_to_return_lse_for_decode", True)
            replace_attribute(layer.impl, "supports_mtp_with_cp_non_trivial_interleave_size", True)
