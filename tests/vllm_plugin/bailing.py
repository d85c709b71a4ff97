"""A tiny Bailing 2.5, and its dense forward. It shares no code with hal or vLLM.

Lightning attention is computed in its quadratic form, with a decay mask and no state.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

ARCHITECTURE = "BailingMoeV2_5ForCausalLM"
WIDTH, HEADS, DIM, LAYERS, VOCABULARY = 32, 4, 16, 3, 16
LATENT, QUERY, NOPE, ROPE, VALUE = 64, 16, 16, 16, 32
NORM_GROUPS, THETA, EPS = 2, 1e4, 1e-6

CONFIG = {
    "architectures": [ARCHITECTURE],
    "model_type": "bailing_hybrid",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "hidden_act": "silu",
    "num_hidden_layers": LAYERS,
    "layer_group_size": LAYERS,  # the last layer of a group is MLA
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": DIM,
    "group_norm_size": NORM_GROUPS,
    "use_qk_norm": True,
    "use_bias": False,
    "use_qkv_bias": False,
    "linear_silu": False,
    "partial_rotary_factor": 0.5,
    "rope_theta": THETA,
    "kv_lora_rank": LATENT,
    "q_lora_rank": QUERY,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "rms_norm_eps": EPS,
    "num_experts": 1,
    "tie_word_embeddings": False,
}
# As with the published model, the folder brings its own configuration class.
CONFIGURATION = """from transformers import PreTrainedConfig


class Config(PreTrainedConfig):
    model_type = "bailing_hybrid"
"""
LIGHTNING = {
    "query_key_value": (3 * HEADS * DIM, WIDTH),
    "query_layernorm": (DIM,),
    "key_layernorm": (DIM,),
    "g_proj": (HEADS * DIM, WIDTH),
    "g_norm": (HEADS * DIM,),
    "dense": (WIDTH, HEADS * DIM),
}
MLA = {
    "q_a_proj": (QUERY, WIDTH),
    "q_a_layernorm": (QUERY,),
    "q_b_proj": (HEADS * (NOPE + ROPE), QUERY),
    "kv_a_proj_with_mqa": (LATENT + ROPE, WIDTH),
    "kv_a_layernorm": (LATENT,),
    "kv_b_proj": (HEADS * (NOPE + VALUE), LATENT),
    "dense": (WIDTH, HEADS * VALUE),
}


def saved(folder, context):
    if folder.exists():
        return folder
    shapes = {
        "model.word_embeddings": (VOCABULARY, WIDTH),
        "model.norm": (WIDTH,),
        "lm_head": (VOCABULARY, WIDTH),
    }
    for index in range(LAYERS):
        mixer = LIGHTNING if index < LAYERS - 1 else MLA
        layer = {f"attention.{name}": shape for name, shape in mixer.items()}
        layer |= {f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
        layer |= {f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    draw = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": 0.2 * torch.randn(shape, generator=draw) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": context}))
    (folder / "configuration.py").write_text(CONFIGURATION)
    return folder


def _norm(x, weight):
    return rms_norm(x, x.shape[-1:], weight, EPS)


def _rotated(first, second):
    """Turn each pair (first, second), both [tokens, heads, pairs], by its position's angle."""
    tokens, _, pairs = first.shape
    angles = torch.arange(tokens)[:, None, None] * THETA ** -(torch.arange(pairs) / pairs)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def _lightning(x, w, index):
    q, k, v = (x @ w("query_key_value").T).unflatten(1, (3, HEADS, DIM)).unbind(1)
    q, k = _norm(q, w("query_layernorm")), _norm(k, w("key_layernorm"))
    half = DIM // 2  # only the first half of a head turns
    q, k = (torch.cat([_rotated(*t[..., :half].chunk(2, -1)), t[..., half:]], -1) for t in (q, k))
    slopes = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS) * (1 - index / (LAYERS - 1) + 1e-5)
    age = torch.arange(len(x))[:, None] - torch.arange(len(x))
    decay = (-slopes[:, None, None] * age.clamp(min=0)).exp().tril()
    y = torch.einsum("thd,shd,hts,shv->thv", q / DIM**0.5, k, decay, v)
    y = _norm(y.reshape(len(x), NORM_GROUPS, -1), None).flatten(1) * w("g_norm")
    return (y * (x @ w("g_proj").T).sigmoid()) @ w("dense").T


def _latent(x, w):
    q = _norm(x @ w("q_a_proj").T, w("q_a_layernorm")) @ w("q_b_proj").T
    q, q_rope = q.unflatten(1, (HEADS, -1)).split([NOPE, ROPE], -1)
    latent, k_rope = (x @ w("kv_a_proj_with_mqa").T).split([LATENT, ROPE], -1)
    both = _norm(latent, w("kv_a_layernorm")) @ w("kv_b_proj").T
    k, v = both.unflatten(1, (HEADS, -1)).split([NOPE, VALUE], -1)
    q_rope, k_rope = (_rotated(t[..., ::2], t[..., 1::2]) for t in (q_rope, k_rope[:, None]))
    q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand(-1, HEADS, -1)], -1)
    scores = torch.einsum("thd,shd->hts", q, k) / (NOPE + ROPE) ** 0.5
    scores += torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("hts,shv->thv", scores.softmax(-1), v).flatten(1) @ w("dense").T


def forward(folder, tokens):
    """Logits [tokens, vocabulary]."""
    weights = load_file(folder / "model.safetensors")

    def under(prefix):
        return lambda name: weights[f"{prefix}{name}.weight"]

    x = under("model.")("word_embeddings")[tokens]
    for index in range(LAYERS):
        w, mixer = under(f"model.layers.{index}."), under(f"model.layers.{index}.attention.")
        h = _norm(x, w("input_layernorm"))
        x = x + (_lightning(h, mixer, index) if index < LAYERS - 1 else _latent(h, mixer))
        h = _norm(x, w("post_attention_layernorm"))
        x = x + (silu(h @ w("mlp.gate_proj").T) * (h @ w("mlp.up_proj").T)) @ w("mlp.down_proj").T
    return _norm(x, under("model.")("norm")) @ under("")("lm_head").T
