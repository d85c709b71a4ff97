"""Opening vLLM's layers as a hal runtime, on the caches that vLLM allocates."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

import hal
from hal.engines.vllm.ranks import not_sharded
from hal.engines.vllm.state import StateLayer

PADDING = hal.Batch([0], [0])  # in the place of vLLM's dummy rows, which own no blocks


def limits_of(config: Any) -> hal.Limits:
    scheduler = config.scheduler_config
    return hal.Limits(
        rows=scheduler.max_num_seqs,
        tokens=scheduler.max_num_batched_tokens,
        context=config.model_config.max_model_len,
        drafts=config.num_speculative_tokens,
    )


def waits_to_check() -> bool:
    return os.environ.get("HAL_CHECK", "") not in ("", "0")


def open_runtime(
    driver: hal.Driver,
    config: Any,
    limits: hal.Limits,
    layers: Mapping[str, Any],
    groups: Sequence[Any] = (),
) -> hal.Runtime:
    """With a cache group for each of vLLM's, named by its index; or hal's own, given none."""
    specs = {name: _specs(name, layer) for name, layer in layers.items()}
    members, sizes = {}, {}
    for index, group in enumerate(groups):
        if own := [mixer for name in group.layer_names for mixer in specs.get(name, ())]:
            members[str(index)], sizes[str(index)] = own, group.block_size
    shared = {name: layer.kv_sharing_target_layer_name for name, layer in layers.items()}
    runtime = driver.open(
        {mixer: spec for own in specs.values() for mixer, spec in own.items()},
        limits,
        dtype=config.model_config.dtype,
        page_size=sizes or config.cache_config.block_size,
        shared={name: owner for name, owner in shared.items() if owner},
        cache_groups=members,
        device_lengths=True,
    )
    if config.parallel_config.decode_context_parallel_size > 1:
        for name, own in members.items():
            if groups[int(name)].dcp_sharded != (runtime.groups[name].shard is not None):
                raise not_sharded(f"layer {own[0]!r}, whose blocks vLLM shards in another way")
    return runtime


def _specs(name: str, layer: Any) -> dict[str, hal.Spec]:
    """A layer of vLLM's may be two of hal's."""
    return layer.specs() if isinstance(layer, StateLayer) else {name: layer.impl.spec(layer)}


def caches_of(layers: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """Views of the tensors that vLLM has bound to the layers."""
    caches = {}
    for name, layer in layers.items():
        if isinstance(layer, StateLayer):
            caches.update(layer.caches())
        elif not layer.kv_sharing_target_layer_name:
            caches[name] = layer.impl.parts(layer.kv_cache)
    return caches


def graph_bucket(rows: int, tokens: int) -> hal.Bucket:
    """vLLM captures whole graphs only for rows of equal length: decode and verify."""
    return hal.Bucket(rows, tokens, tokens // rows)


def can_capture(runtime: hal.Runtime) -> bool:
    longest = min(1 + runtime.limits.drafts, runtime.limits.tokens)
    # HAL_CHECK looks at each call from the host, which would not see one in a replay.
    return not waits_to_check() and runtime.can_capture(graph_bucket(1, longest))
