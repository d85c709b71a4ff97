"""vLLM 0.36's own scheduler and cache manager, for the same layers. No model runs."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1", VLLM_PLUGINS="")

import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

import hal

from .books import LIMITS, PAGE, Hybrid

SETTINGS: dict[str, dict[str, Any]] = {
    "vLLM": {},
    "vLLM, tuned": {"prefix_match_unit": PAGE, "enable_mamba_shared_prefix_checkpoint": True},
}


class VllmBooks:
    """A scheduler for each budget. They share each prompt's hashes."""

    def __init__(self, model: Hybrid, budgets: list[int], setting: str) -> None:
        kv_cache_utils.init_none_hash(sha256)
        self._schedulers = [_scheduler(model, memory, SETTINGS[setting]) for memory in budgets]
        self._hasher = kv_cache_utils.get_request_block_hasher(
            self._schedulers[0].hash_block_size, sha256
        )
        self.block_size = self._schedulers[0].block_size
        self.hits = [0] * len(budgets)
        self._served = 0

    def serve(self, prompt: list[int]) -> None:
        self._served += 1
        name = str(self._served)
        hashes: list[Any] = []

        def hasher(request: Request) -> list[Any]:
            if request.block_hashes or request.num_output_tokens:
                return list(self._hasher(request))
            if not hashes:
                hashes.extend(self._hasher(request))
            return list(hashes)

        for number, scheduler in enumerate(self._schedulers):
            request = Request(name, prompt, SamplingParams(max_tokens=1), None, block_hasher=hasher)
            scheduler.add_request(request)
            computed = 0
            while not request.is_finished():
                step = scheduler.schedule()
                computed += step.num_scheduled_tokens[name]
                sampled = [] if request.is_prefill_chunk else [0]
                output = ModelRunnerOutput(req_ids=[name], sampled_token_ids=[sampled])
                scheduler.update_from_output(step, output)
            self.hits[number] += len(prompt) - computed


def _scheduler(model: Hybrid, memory: int, settings: dict[str, Any]) -> Scheduler:
    """As vLLM's engine makes one. It raises the block's size until a page holds a state."""
    conv, state, attention = model.conv, model.state, model.attention
    matrix = (
        (state.heads, state.head_dim, state.state_size)
        if isinstance(state, hal.Mamba2)
        else (state.heads, state.value_dim, state.key_dim)
    )
    states: dict[str, Any] = {
        "shapes": ((conv.width - 1, conv.channels), matrix),
        "dtypes": (torch.bfloat16, torch.float32),
    }
    keys: dict[str, Any] = {
        "num_kv_heads": attention.kv_heads,
        "head_size": attention.head_dim,
        "dtype": torch.bfloat16,
    }
    state_bytes = MambaSpec(block_size=-1, **states).page_size_bytes
    block = PAGE * -(-state_bytes // AttentionSpec(block_size=PAGE, **keys).page_size_bytes)
    paged = AttentionSpec(block_size=block, **keys)
    recurrent = MambaManager.layer_config(
        MambaSpec(block_size=block, page_size_padded=paged.page_size_bytes, **states),
        enable_prefix_caching=True,
        num_prefill_checkpoint_blocks=1,  # its kernels can save a state in mid-prefill
        prefill_checkpoint_alignment=1,
    )
    full = FullAttentionManager.layer_config(paged)
    layers = {f"layers.{n}.mixer": recurrent for n in range(model.state_layers)}
    layers |= {f"layers.{model.state_layers + n}.attn": full for n in range(model.attention_layers)}

    config = _config(CacheConfig(block_size=block, enable_prefix_caching=True, **settings))
    config.cache_config.mamba_block_size = block
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # as it is on a GPU
    resolve_kv_cache_layout(config, [["LBNHC"]], list(layers.values()))
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
    caches, _ = kv_cache_planning.plan_kv_cache(config, [layers], [memory], groups)
    config.cache_config.num_gpu_blocks = caches.num_blocks
    block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(caches, config)
    caches.hash_block_size = hashed
    caches.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        caches, config, block, hashed
    )
    return Scheduler(
        vllm_config=config,
        kv_cache_config=caches,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
        hash_block_size=hashed,
    )


def _config(cache: CacheConfig) -> VllmConfig:
    """The model here only has to be one that vLLM knows."""
    with tempfile.TemporaryDirectory() as folder:
        stated = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "max_position_embeddings": LIMITS.context,
        }
        Path(folder, "config.json").write_text(json.dumps(stated))
        return VllmConfig(
            model_config=ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True),
            cache_config=cache,
            device_config=DeviceConfig(device="cpu"),
            scheduler_config=SchedulerConfig(
                max_num_batched_tokens=LIMITS.tokens,
                max_model_len=LIMITS.context,
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
        )
