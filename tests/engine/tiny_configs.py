"""The configuration of a tiny model of each family."""

# A small vocabulary repeats itself, so that n-gram drafts are often proposed and sometimes right.
VOCABULARY = 16
CONTEXT = 128

# Every model has the same head sizes, which keeps Triton's compilations few.
_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_DENSE = dict(
    _BASE,
    intermediate_size=32,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=CONTEXT,
)
_MAMBA = dict(
    _DENSE,
    mamba_n_heads=4,
    mamba_d_head=16,
    mamba_d_state=16,
    mamba_n_groups=2,
    mamba_chunk_size=16,
)
# Every expert serves every token: a routing decision that rounding flips is no measure of hal.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_ROUTED = {
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
}
_WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = dict(_DENSE, **_WINDOW, query_pre_attn_scalar=9, final_logit_softcapping=3.0)
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LATENT = dict(
    _DENSE,
    **_ROUTED,
    num_key_value_heads=4,
    first_k_dense_replace=1,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=16,
    v_head_dim=32,
)
_FALCON = dict(
    _MAMBA,
    mamba_d_ssm=64,
    ssm_in_multiplier=1.25,
    ssm_multipliers=[0.5, 1.5, 0.75, 1.25, 2.0],
    key_multiplier=0.5,
    lm_head_multiplier=0.75,
)
_DELTA = dict(
    _DENSE,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
)
_QWEN_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_DELTA_EXPERTS = dict(_DELTA, **_QWEN_EXPERTS)
# With fewer index heads, many scores are exactly 0, and torch.topk breaks ties in no stated order.
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}
_INDEXED_LATENT = dict(_LATENT, **_INDEXER, q_lora_rank=16)
_DEEPSEEK_V4 = dict(
    _BASE,
    **_ROUTED,
    **_INDEXER | {"index_topk": 3},
    num_hidden_layers=3,
    num_attention_heads=4,
    head_dim=32,
    qk_rope_head_dim=16,
    q_lora_rank=16,
    o_groups=2,
    o_lora_rank=16,
    hc_mult=2,
    hc_sinkhorn_iters=2,
    num_hash_layers=1,
    sliding_window=6,
    compress_ratios=[0, 4, 128, 0],
    compress_rate_hca=16,
    max_position_embeddings=CONTEXT,
    rope_parameters=_YARN,
)
_QWEN4 = dict(
    _DELTA,
    hc_count=2,
    hc_lowrank=8,
    indexer_n_heads=16,
    indexer_kv_heads=1,
    indexer_head_dim=32,
    indexer_budget=8,
    indexer_compress_ratio=4,
)
_QWEN4_EXPERTS = dict(_QWEN4, **_QWEN_EXPERTS)
# The end token cuts n-grams. The generation config has another, so it ends no sequence.
_QWEN4_NGRAMS = dict(
    _QWEN4_EXPERTS,
    ple_layer_ids=[1],
    heads_per_ngram=2,
    ngram_vocab_size_base=50,
    split_ngram_parts=2,
    eos_token_id=5,
)
_MINISTRAL3 = dict(_DENSE, rope_parameters=dict(_YARN, llama_4_scaling_beta=0.5))
_LLAMA4 = dict(
    _DENSE,
    **_EXPERTS,
    intermediate_size_mlp=32,
    attention_chunk_size=20,
    no_rope_layer_interval=2,
    floor_scale=8,
    attn_scale=0.5,
)
_LLAMA4_VISION = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 2,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
_GEMMA4 = dict(
    _DENSE,
    num_hidden_layers=4,
    sliding_window=20,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_kv_shared_layers=2,
    global_head_dim=32,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=8,
)
_GEMMA4_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "patch_size": 2,
    "pooling_kernel_size": 2,
    "position_embedding_size": 8,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "patch_size": 4,
}

# A name is a model_type, and after a hyphen a second form of that family.
CONFIGS = {
    "llama": _DENSE,
    "qwen3": dict(_DENSE, **_WINDOW, use_sliding_window=True),
    "mistral": dict(_DENSE, sliding_window=20),
    "qwen2": dict(_DENSE, **_WINDOW, use_sliding_window=True),
    "qwen2_moe": dict(_DENSE, **_QWEN_EXPERTS, use_sliding_window=True, sliding_window=20),
    "qwen3_moe": dict(_DENSE, **_QWEN_EXPERTS, use_sliding_window=True, sliding_window=20),
    "mixtral": dict(_DENSE, **_EXPERTS, sliding_window=20),
    "ministral": dict(_DENSE, **_WINDOW),
    "ministral3": _MINISTRAL3,
    "mistral3": {
        "text_config": dict(_MINISTRAL3, model_type="ministral3"),
        "vision_config": _VISION,
        "tie_word_embeddings": False,
    },
    "phi3": dict(_DENSE, sliding_window=20),
    "llama4_text": _LLAMA4,
    "llama4": {"text_config": _LLAMA4, "vision_config": _LLAMA4_VISION},
    "glm4": _DENSE,
    "glm4_moe": dict(_DENSE, **_ROUTED, use_qk_norm=True),
    "minimax_m2": dict(_DENSE, **_EXPERTS),
    "olmo3": dict(_DENSE, **_WINDOW),
    "smollm3": dict(_DENSE, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=20),
    "granite": dict(_DENSE, attention_multiplier=0.125, logits_scaling=0.5),
    "cohere2": dict(_DENSE, **_WINDOW, hidden_size=64, logit_scale=0.5),
    "mimo_v2_flash": dict(
        _DENSE,
        **_ROUTED,
        head_dim=48,
        v_head_dim=32,
        num_key_value_heads=1,
        sliding_window_size=20,
        attention_value_scale=0.7,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4": {
        "text_config": dict(_GEMMA4, pad_token_id=0),
        "vision_config": _GEMMA4_VISION,
        "tie_word_embeddings": False,
    },
    "deepseek_v2": dict(
        _LATENT, q_lora_rank=None, rope_parameters=dict(_YARN, mscale=0.7, mscale_all_dim=0.7)
    ),
    "kimi_k2": dict(_LATENT, q_lora_rank=16),
    "lfm2": dict(_DENSE, full_attn_idxs=[1], conv_bias=True, block_auto_adjust_ff_dim=False),
    "olmo_hybrid": dict(_DELTA, linear_num_key_heads=4, linear_allow_neg_eigval=True),
    "gemma2": dict(_GEMMA, attn_logit_softcapping=2.0),
    "gemma3_text": dict(_GEMMA, attn_logit_softcapping=2.0),
    "gemma3": {"text_config": _GEMMA, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gpt_oss": dict(_DENSE, **_WINDOW, **_EXPERTS, rope_parameters=_YARN),
    "deepseek_v3": dict(
        _LATENT, q_lora_rank=16, rope_parameters=dict(_YARN, mscale=1.0, mscale_all_dim=1.0)
    ),
    "deepseek_v3-plain": dict(_LATENT, q_lora_rank=None, rope_interleave=False),
    "mamba2": dict(
        _BASE,
        num_heads=4,
        head_dim=16,
        state_size=16,
        n_groups=2,
        chunk_size=16,
        time_step_limit=(0.1, 0.5),
    ),
    "granitemoehybrid": dict(
        _MAMBA,
        **_EXPERTS,
        layer_types=["mamba", "attention"],
        shared_intermediate_size=16,
        attention_multiplier=0.125,
        logits_scaling=0.5,
    ),
    "nemotron_h": dict(
        _DENSE,
        **_ROUTED,
        num_hidden_layers=4,
        hybrid_override_pattern="M-*E",
        moe_shared_expert_intermediate_size=16,
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=16,
        n_groups=2,
        chunk_size=16,
    ),
    "bamba": dict(_MAMBA, attn_layer_indices=[1], mamba_conv_bias=False, mamba_proj_bias=True),
    "falcon_h1": _FALCON,
    "falcon_h1-norm": dict(_FALCON, mamba_rms_norm=True, mamba_norm_before_gate=False),
    "minimax": dict(
        _DENSE,
        **_EXPERTS,
        num_hidden_layers=3,
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        block_size=16,
    ),
    "qwen3_next": _DELTA_EXPERTS,
    "qwen3_5_text": _DELTA,
    "qwen3_5": {"text_config": _DELTA, "vision_config": _QWEN_VISION},
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "qwen3_5_moe": {"text_config": _DELTA_EXPERTS, "vision_config": _QWEN_VISION},
    "deepseek_v32": dict(
        _INDEXED_LATENT, rope_parameters=dict(_YARN, mscale=1.0, mscale_all_dim=1.0)
    ),
    "glm_moe_dsa": dict(
        _INDEXED_LATENT, num_hidden_layers=4, indexer_types=["full", "shared", "full", "shared"]
    ),
    "deepseek_v4": _DEEPSEEK_V4,
    "qwen4_text": _QWEN4,
    "qwen4": {"text_config": _QWEN4, "vision_config": _QWEN_VISION},
    "qwen4_moe_text": _QWEN4_EXPERTS,
    "qwen4_moe": {"text_config": _QWEN4_EXPERTS, "vision_config": _QWEN_VISION},
    "qwen4_exp_text": _QWEN4_NGRAMS,
    "qwen4_exp": {"text_config": _QWEN4_NGRAMS, "vision_config": _QWEN_VISION},
    "kimi_linear": dict(
        _LATENT,
        num_experts=2,
        linear_attn_config={
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 2,
            "head_dim": 16,
        },
    ),
}
