"""Small configurations, one for each way that files spell a model."""

BASE = {
    "num_hidden_layers": 4,
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "torch_dtype": "bfloat16",
}
WIDE = BASE | {"head_dim": 16}
MLA = BASE | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
MAMBA = BASE | {
    "mamba_n_heads": 8,
    "mamba_d_head": 12,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
NEMOTRON = WIDE | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 10,
    "ssm_state_size": 16,
    "n_groups": 2,
    "n_group": 1,
    "conv_kernel": 4,
    "expand": 2,
}
DELTA = WIDE | {
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 3,
    "full_attention_interval": 4,
}
QWEN4 = DELTA | {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
INDEXER = {"index_n_heads": 2, "index_head_dim": 12, "index_topk": 6}
GEMMA = WIDE | {"sliding_window": 20, "query_pre_attn_scalar": 9}
ALTERNATE = ["sliding_attention", "full_attention"] * 2
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3}
YARN = {"type": "yarn", "factor": 8, "mscale_all_dim": 0.7, "original_max_position_embeddings": 32}

_FIELDS = {
    "llama": BASE,
    "mistral": BASE | {"sliding_window": 20},
    "qwen3": WIDE | QWEN_WINDOW,
    "qwen2": BASE | QWEN_WINDOW,
    "qwen2_moe": BASE | QWEN_WINDOW,
    "qwen3_moe": WIDE | QWEN_WINDOW,
    "mixtral": BASE | {"sliding_window": 20},
    "ministral": WIDE | {"sliding_window": 20, "layer_types": ALTERNATE},
    "ministral3": WIDE | {"sliding_window": None},
    "phi3": BASE | {"sliding_window": 20},
    "llama4_text": WIDE | {"attention_chunk_size": 20},
    "glm4": WIDE,
    "glm4_moe": WIDE,
    "minimax_m2": WIDE,
    "olmo3": BASE | {"sliding_window": 20, "layer_types": ALTERNATE},
    "smollm3": BASE,
    "granite": BASE | {"attention_multiplier": 0.125},
    "cohere2": BASE | {"sliding_window": 20, "sliding_window_pattern": 3},
    "mimo_v2_flash": WIDE
    | {"v_head_dim": 8, "sliding_window_size": 20, "hybrid_layer_pattern": [0, 1, 1, 1]},
    "deepseek_v2": MLA | {"rope_scaling": YARN},
    "deepseek_v32": MLA | INDEXER,
    "lfm2": BASE | {"full_attn_idxs": [2], "conv_L_cache": 3},
    "olmo_hybrid": DELTA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma2": GEMMA | {"attn_logit_softcapping": 30.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 3, "attn_logit_softcapping": 30.0},
    "gemma4_text": GEMMA
    | {
        "layer_types": ALTERNATE,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gpt_oss": WIDE | {"sliding_window": 20, "layer_types": ALTERNATE},
    "deepseek_v3": MLA | {"rope_scaling": YARN},
    "kimi_k2": MLA,
    "glm_moe_dsa": MLA | INDEXER | {"head_dim": 8},
    "deepseek_v4": WIDE
    | INDEXER
    | {"qk_rope_head_dim": 4, "sliding_window": 20, "compress_ratios": [0, 4, 128, 4, 0]},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4,
    "qwen4_exp_text": QWEN4
    | {
        "ple_layer_ids": [2],
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "ngram_vocab_size_base": 50,
        "hc_count": 2,
        "eos_token_id": 0,
    },
    "mamba2": {
        "num_hidden_layers": 2,
        "hidden_size": 48,
        "num_heads": 8,
        "head_dim": 12,
        "state_size": 16,
        "n_groups": 2,
        "conv_kernel": 4,
        "time_step_limit": [0.1, 0.5],
    },
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_head": "auto", "mamba_d_ssm": 80},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "attention_multiplier": 0.125},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*E"},
    "minimax": BASE | {"head_dim": None, "layer_types": ["linear_attention", "full_attention"] * 2},
    "minimax_m1": BASE | {"attn_type_list": [0, 1, 0, 1]},
    "bailing_hybrid": MLA
    | {"architectures": ["BailingMoeV2_5ForCausalLM"], "layer_group_size": 4, "head_dim": 16},
    "qwen3_next": DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
    "kimi_linear": MLA
    | {
        "linear_attn_config": {
            "kda_layers": [1, 2, 4],
            "full_attn_layers": [3],
            "num_heads": 2,
            "head_dim": 12,
            "short_conv_kernel_size": 4,
        }
    },
}
CONFIGS = {name: {"model_type": name} | fields for name, fields in _FIELDS.items()}
SPARSE = {name for name, fields in CONFIGS.items() if {"index_topk", "indexer_budget"} & {*fields}}


def config(name, *without, **changes):
    return {key: value for key, value in CONFIGS[name].items() if key not in without} | changes
