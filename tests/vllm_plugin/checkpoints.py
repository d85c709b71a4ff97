"""Tiny checkpoints that are long enough for several of a hybrid's blocks, and their oracles."""

import json
from pathlib import Path
from unittest.mock import patch

import bailing
import tiny_models
import torch
from tiny_models import CONFIGS

CONTEXT = 320
_YARN = {"factor": 10.0, "beta_fast": 32.0, "beta_slow": 1.0}  # times the original 32 positions

CHANGES = {
    "llama": {},
    "gemma2": {"tie_word_embeddings": True},
    "gpt_oss": {"rope_parameters": CONFIGS["gpt_oss"]["rope_parameters"] | _YARN},
    "deepseek_v3": {
        "rope_parameters": CONFIGS["deepseek_v3"]["rope_parameters"] | _YARN,
        "topk_method": "noaux_tc",  # as in the published file: transformers assumes both
        "scoring_func": "sigmoid",
    },
    # With several groups, the transformers that vLLM allows has another norm than vLLM for these.
    "mamba2": {"n_groups": 1},
    "granitemoehybrid": {"mamba_n_groups": 1, "head_dim": 8},  # vLLM derives the head's size
    "nemotron_h": {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*"},
    "falcon_h1": {},
    "qwen3_next": {},
}


def saved(tmp_path_factory, name):
    if name == "bailing":
        return bailing.saved(tmp_path_factory.getbasetemp() / name, CONTEXT)
    variant = f"{name}-vllm"
    config = {**CONFIGS.get(name, {}), **CHANGES[name], "max_position_embeddings": CONTEXT}
    with patch.dict(CONFIGS, {variant: config}):
        return tiny_models.saved(tmp_path_factory, variant)


def architecture(model):
    config = Path(model, "config.json")
    return json.loads(config.read_text())["architectures"][0] if config.exists() else None


def dense(model, tokens):
    """Log-probabilities [tokens, vocabulary] of the next token, from one float32 forward."""
    if architecture(model) == bailing.ARCHITECTURE:
        with torch.no_grad():
            return bailing.forward(model, tokens).log_softmax(-1)
    return tiny_models.oracle(model, tokens[:1], [*tokens[1:], 0])
