"""The specs of layers that choose or compress their keys.

Every rank keeps a whole indexer and whole compressors, since all heads share what they give.
"""

import math
from dataclasses import replace
from typing import Any

from hal.cache.describe import dtype_name
from hal.errors import HalError
from hal.models.config import specs
from hal.models.config.fields import Fields
from hal.models.config.layer_types import translate
from hal.models.config.specs import LayerConfig, Specs
from hal.ops.compressor import Compressor
from hal.ops.conv import CausalConv
from hal.ops.indexer import Indexer
from hal.ops.sparse import SCALE_BLOCK, SparseAttention

# A token id is kept as this many bytes, each of which is exact in any dtype of activations.
ID_BYTES = 4


def indexed_latent(layer: LayerConfig) -> Specs:
    """MLA over the chosen tokens. With `w_uk` in the queries, all heads attend to the latent."""
    fields = layer.fields
    latent, rope = fields.size("kv_lora_rank"), fields.size("qk_rope_head_dim")
    attention = _shared_kv(
        layer,
        head_dim=latent + rope,
        rope_dim=rope,
        value_dim=latent,
        scale=specs.latent_scale(fields),
        top_k=fields.size("index_topk"),
    )
    return {"indexer": _weighted_indexer(layer, ratio=1), "attn": attention}


def glm_indexed_latent(layer: LayerConfig) -> Specs:
    """The same, but some layers have no indexer, and reuse the latest selection."""
    fields, found = layer.fields, indexed_latent(layer)
    if fields.given("indexer_types"):
        fields.need("num_hidden_layers")  # which both lists are held to
        owners = translate(fields, "indexer_types", {"full": "full", "shared": "none"})
        if owners[0] == "none":
            fields.refuse("indexer_types", "'full' in the first layer, which has nothing to reuse")
        if owners[layer.index] == "none":
            del found["indexer"]
    elif fields.given("index_topk_pattern") or fields.values.get("index_topk_freq", 1) != 1:
        fields.need("indexer_types")  # only this says which layers reuse one
    return found


def deepseek_v4(layer: LayerConfig) -> Specs:
    """A window of tokens, and in most layers compressed entries: all of them, or the chosen."""
    fields = layer.fields
    size = fields.size("head_dim")
    attention = _shared_kv(layer, head_dim=size, rope_dim=_v4_rope_dim(fields))
    found: Specs = {"attn": replace(attention, window=fields.size("sliding_window"), sinks=True)}
    if layer.type == "sliding":
        return found
    if layer.type == "compressed":
        ratio = _v4_ratio(fields, "compress_rate_hca", "heavily_compressed_attention", usual=128)
        return found | {
            "compressor": Compressor(size, ratio),
            "entries": replace(attention, ratio=ratio),
        }
    ratio = _v4_ratio(fields, "compress_rate_csa", "compressed_sparse_attention", usual=4)
    indexer = _weighted_indexer(layer, ratio=ratio)
    return found | {
        "index_compressor": Compressor(indexer.head_dim, ratio, overlap=True),
        "indexer": indexer,
        "compressor": Compressor(size, ratio, overlap=True),
        "entries": replace(attention, ratio=ratio, top_k=indexer.top_k),
    }


def qwen4(layer: LayerConfig) -> Specs:
    """Grouped heads over the tokens of the chosen groups, and those of the unfinished one."""
    fields = layer.fields
    ratio, budget = fields.size("indexer_compress_ratio"), fields.size("indexer_budget")
    if budget % ratio:
        fields.refuse("indexer_budget", f"a multiple of indexer_compress_ratio, which is {ratio}")
    fields.size("indexer_kv_heads", most=1)
    if layer.cache_dtype is not None:
        raise HalError(
            f"cache_dtype is {dtype_name(layer.cache_dtype)}, and Qwen4's sparse attention keeps "
            "its keys and values only in the activations' dtype"
        )
    size = fields.size("indexer_head_dim")
    return {
        "index_compressor": Compressor(size, ratio, gated=False),
        "indexer": Indexer(fields.size("indexer_n_heads"), size, budget // ratio, ratio=ratio),
        "attn": SparseAttention(
            heads=layer.heads("num_attention_heads"),
            kv_heads=layer.heads("num_key_value_heads", repeat=True),
            head_dim=fields.size("head_dim"),
            top_k=budget + ratio - 1,
        ),
    }


def qwen4_delta(layer: LayerConfig) -> Specs:
    """Some layers first add an embedding of the last token ids, through a dilated convolution."""
    fields, delta = layer.fields, specs.qwen_delta(layer)
    numbers = fields.entries("ple_layer_ids") if fields.given("ple_layer_ids") else ()
    if any(type(number) is not int or number < 1 for number in numbers):
        fields.refuse("ple_layer_ids", "a list of layers, which count from 1")
    if layer.index + 1 not in numbers:
        return delta
    ngram = fields.size("ngram_size", least=2)
    return {
        "ngram_ids": CausalConv(ID_BYTES * ngram, ngram, activation=None),
        "ngram_conv": CausalConv(
            channels=fields.size("hc_count") * fields.size("hidden_size"),
            width=(fields.size("ple_conv_kernel_size") - 1) * ngram + 1,
        ),
    } | delta


def _shared_kv(
    layer: LayerConfig, *, head_dim: int, rope_dim: int, **options: Any
) -> SparseAttention:
    return SparseAttention(
        heads=layer.heads("num_attention_heads"),
        kv_heads=1,
        head_dim=head_dim,
        shared_kv=True,
        cache_dtype=layer.cache_dtype,
        scale_block=math.gcd(SCALE_BLOCK, head_dim - rope_dim),
        rope_dim=rope_dim,
        **options,
    )


def _weighted_indexer(layer: LayerConfig, *, ratio: int) -> Indexer:
    fields = layer.fields
    return Indexer(
        heads=fields.size("index_n_heads"),
        head_dim=fields.size("index_head_dim"),
        top_k=fields.size("index_topk"),
        ratio=ratio,
        cache_dtype=layer.cache_dtype,
    )


def _v4_ratio(fields: Fields, key: str, layer_type: str, *, usual: int) -> int:
    """Published files name a layer's type by its usual ratio, and state no other."""
    if fields.given(key):
        return fields.size(key)
    if fields.given("compress_rates"):
        return fields.inner("compress_rates").size(layer_type)
    return usual


def _v4_rope_dim(fields: Fields) -> int:
    key, size = fields.need("partial_rotary_factor", "qk_rope_head_dim"), fields.size("head_dim")
    if key == "qk_rope_head_dim":
        return fields.size(key, most=size - 1)
    if fields.number(key) >= 1:
        fields.refuse(key, "below 1")
    return int(size * fields.number(key))
