"""Tiny checkpoints that are long enough for several of a hybrid's blocks, and their oracles."""

import json
from pathlib import Path
from unittest.mock import patch

import bailing
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from tiny_models import CONFIGS
from transformers import CONFIG_MAPPING

CONTEXT = 320
WIDTH = CONFIGS["llama"]["hidden_size"]
_YARN = {"factor": 10.0, "beta_fast": 32.0, "beta_slow": 1.0}  # times the original 32 positions

# Two state groups for vLLM, as it has one layer of attention.
_NEMOTRON = CONFIGS["nemotron_h"] | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*M"}

CHANGES = {
    "llama": {},
    "gemma4_text": CONFIGS["llama"]
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,  # which read the caches of the first two
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 16,
        "tie_word_embeddings": True,
    },
    "gemma3_text": {"tie_word_embeddings": True, "attn_logit_softcapping": None},
    # vLLM scales queries by their position only in a long context, whatever the file says.
    "llama4_text": {
        "attention_chunk_size": 32,
        "num_experts_per_tok": 1,
        "attn_temperature_tuning": False,
    },
    "gemma2": {"tie_word_embeddings": True},
    "gpt_oss": {"rope_parameters": CONFIGS["gpt_oss"]["rope_parameters"] | _YARN},
    "deepseek_v3": {
        "rope_parameters": CONFIGS["deepseek_v3"]["rope_parameters"] | _YARN,
        "topk_method": "noaux_tc",  # as in the published file: transformers assumes both
        "scoring_func": "sigmoid",
    },
    # As a drafter: vLLM takes any DeepSeek-V3 there for a prediction layer.
    "deepseek_v2": CONFIGS["deepseek_v3-plain"] | {"first_k_dense_replace": 2},
    # With several groups, the transformers that vLLM allows has another norm than vLLM for these.
    "mamba2": {"n_groups": 1},
    "granitemoehybrid": {"mamba_n_groups": 1, "head_dim": 8},  # vLLM derives the head's size
    "nemotron_h": _NEMOTRON,
    "nemotron_h-one-key-head": _NEMOTRON | {"num_key_value_heads": 1},  # which two ranks share
    "nemotron_h-wide": _NEMOTRON | {"ssm_state_size": 64},  # so that a block has 256 tokens
    "falcon_h1": {},
    "qwen3_next": {},
    "qwen3_5_text": {},
    "qwen3_5_text-wide": CONFIGS["qwen3_5_text"] | {"linear_key_head_dim": 64},  # blocks of 256
    "kimi_linear": {  # vLLM reads fields of the published file that transformers assumes
        "first_k_dense_replace": 0,
        "mla_use_nope": True,
        "linear_attn_config": CONFIGS["kimi_linear"]["linear_attn_config"]
        | {"short_conv_kernel_size": 4},
    },
    "lfm2": CONFIGS["llama"]
    | {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "block_dim": WIDTH,
        "conv_dim": WIDTH,
        "tie_word_embeddings": True,
        "head_dim": 8,
    },
}


def _transformers_own_configs():
    """vLLM registers its own classes for some families, which transformers' models cannot read."""
    return patch.dict(CONFIG_MAPPING._extra_content, clear=True)


def saved(tmp_path_factory, name):
    if name == "bailing":
        return bailing.saved(tmp_path_factory.getbasetemp() / name, CONTEXT)
    variant = f"{name}-vllm"
    # Changes that state a vocabulary are a whole configuration.
    base = {} if "vocab_size" in CHANGES[name] else CONFIGS[name]
    config = {**base, **CHANGES[name], "max_position_embeddings": CONTEXT}
    with patch.dict(CONFIGS, {variant: config}), _transformers_own_configs():
        return tiny_models.saved(tmp_path_factory, variant)


def architecture(model):
    config = Path(model, "config.json")
    return json.loads(config.read_text())["architectures"][0] if config.exists() else None


def dense(model, tokens):
    """Log-probabilities [tokens, vocabulary] of the next token, from one float32 forward."""
    if architecture(model) == bailing.ARCHITECTURE:
        with torch.no_grad():
            return bailing.forward(model, tokens).log_softmax(-1)
    with _transformers_own_configs():
        return tiny_models.oracle(model, tokens[:1], [*tokens[1:], 0])


def greedy(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(dense(model, text)[-1].argmax().item())
    return text


def _derived(model, suffix, change, **fields):
    folder = model.with_name(f"{model.name}-{suffix}")
    folder.mkdir(exist_ok=True)
    save_file(change(load_file(model / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def _last_layer(weights, prefix):
    found = {name.partition("model.layers.1.")[2]: weight for name, weight in weights.items()}
    return {prefix + name: weight.clone() for name, weight in found.items() if name}


def with_prediction_layer(model):
    """With a copy of its last layer, which drafts from the newest token's embedding."""

    def qwen3_next(weights):
        norms = "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"
        extra = {f"mtp.{name}.weight": torch.zeros(WIDTH) for name in norms}
        extra["mtp.fc.weight"] = torch.eye(WIDTH, 2 * WIDTH)
        return weights | extra | _last_layer(weights, "mtp.layers.0.")

    def deepseek_v3(weights):
        extra = {name: torch.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
        extra["eh_proj"] = torch.eye(WIDTH, 2 * WIDTH)
        extra["shared_head.head"] = weights["lm_head.weight"].clone()
        extra["embed_tokens"] = weights["model.embed_tokens.weight"].clone()
        extra = {f"model.layers.2.{name}.weight": weight for name, weight in extra.items()}
        return weights | extra | _last_layer(weights, "model.layers.2.")

    change = qwen3_next if architecture(model) == "Qwen3NextForCausalLM" else deepseek_v3
    return _derived(model, "mtp", change, num_nextn_predict_layers=1)


def eagle(model):
    """An EAGLE head for Llama, made in the same way."""

    def change(weights):
        layer = _last_layer(weights, "layers.0.")
        del layer["layers.0.input_layernorm.weight"]
        return layer | {"fc.weight": torch.eye(WIDTH, 2 * WIDTH)}

    return _derived(model, "eagle", change, num_hidden_layers=1)


def one_layer(model):
    def change(weights):
        return {name: weight for name, weight in weights.items() if ".layers.1." not in name}

    return _derived(model, "one-layer", change, num_hidden_layers=1)
