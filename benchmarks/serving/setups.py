"""The models, engines and workloads that are compared."""

import random
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]  # as in a config.json
    cache_gib: float  # small enough for three engines to share an H100


_COMMON = {"max_position_embeddings": 32768, "num_key_value_heads": 8, "head_dim": 128}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
    "num_hidden_layers": 52,
    "hidden_size": 3072,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "mamba_num_heads": 112,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
MODELS = {
    "nemotron-h-4b": Model(_COMMON | _NEMOTRON_H, cache_gib=14),
    "qwen3.5-4b": Model(_COMMON | _QWEN3_5, cache_gib=11),
    "qwen3-4b": Model(_COMMON | _QWEN3, cache_gib=14),
}

# What every engine is started with, besides vLLM's defaults.
OPTIONS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "max_model_len": 8192,
    "max_num_seqs": 96,
    "max_num_batched_tokens": 8192,
    "gpu_memory_utilization": 0.05,  # which must be free; the cache's size is given in bytes
    "mamba_ssm_cache_dtype": "float32",
    "cudagraph_capture_sizes": [1, 4, 16, 32, 64, 96, 128, 192, 384],
}
# Random weights accept no drafts, so vLLM's sampler accepts them at a given rate: 2.5 tokens a
# step, of at most 4.
DRAFTS: dict[str, Any] = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 2.5,
}


@dataclass(frozen=True)
class Engine:
    environment: dict[str, str]
    options: dict[str, Any] = field(default_factory=dict)


ENGINES = {
    "hal": Engine({"HAL_VLLM": "1"}),
    "vllm": Engine({"HAL_VLLM": "0"}),
    "vllm-ring": Engine({"HAL_VLLM": "0"}, {"use_replayssm": True}),
}


@dataclass(frozen=True)
class Workload:
    """Requests that all arrive at once."""

    requests: int
    shortest: int  # tokens of a request's own prompt
    longest: int
    new: int  # tokens generated for each
    shared: int = 0  # tokens before every prompt

    def prompts(self, seed: int, vocabulary: int) -> list[list[int]]:
        """Every seed gives the same lengths, and tokens that no other seed or workload has."""
        lengths, draw = random.Random(0), random.Random(f"{self}{seed}")
        prefix = draw.choices(range(vocabulary), k=self.shared)
        counts = [lengths.randint(self.shortest, self.longest) for _ in range(self.requests)]
        return [prefix + draw.choices(range(vocabulary), k=count) for count in counts]


WORKLOADS = {
    "prefill": Workload(16, 4096, 4096, new=1),
    "decode": Workload(96, 64, 64, new=192),
    "single": Workload(1, 64, 64, new=192),
    "chat": Workload(128, 128, 1536, new=64),
    "prefix": Workload(96, 32, 256, new=16, shared=3000),
}
WITH_DRAFTS = {"drafts": Workload(32, 64, 64, new=384)}
CHECKED = Workload(4, 16, 1500, new=96)  # whose log-probabilities are compared with float32
