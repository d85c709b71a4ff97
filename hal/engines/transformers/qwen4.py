"""Qwen4's sparse attention, and the embedding of n-grams that some of its layers add."""

from typing import Any

import torch
from torch import Tensor

from hal.engines.transformers.recurrent import conv_weight
from hal.engines.transformers.sparse_layer import ForwardPass, Rotation, SparseLayer


class GroupIndexedAttention(SparseLayer):
    """The indexer chooses groups of tokens by the mean of their index keys."""

    attributes = ("q_proj", "indexer")

    def forward(
        self, run: ForwardPass, hidden_states: Tensor, position_embeddings: Rotation, **_cache: Any
    ) -> Any:
        self._check_attention()
        module, spec, x = self.module, self.specs["attn"], hidden_states
        q, gate = module.q_proj(x).unflatten(-1, (spec.heads, 2, -1)).unbind(-2)
        k = module.k_proj(x).unflatten(-1, (spec.kv_heads, -1))
        groups = self._select(run, x, position_embeddings)
        out = run.step.sparse_attention(
            self._name("attn"),
            q=self._rotated(module.q_norm(q), position_embeddings),
            k=self._rotated(module.k_norm(k), position_embeddings),
            v=self._tokens(module.v_proj(x)).unflatten(-1, (spec.kv_heads, -1)),
            indices=_attended_tokens(groups, run.positions, self.specs["indexer"].ratio),
        )
        return module.o_proj((out * gate.sigmoid()).flatten(2)), None

    def _select(self, run: ForwardPass, x: Tensor, rotation: Rotation) -> Tensor:
        indexer, spec = self.module.indexer, self.specs["indexer"]
        q, k = indexer.index_qk_proj(x).unflatten(-1, (spec.heads + 1, -1)).split(spec.heads, 2)
        means = run.step.compress(self._name("index_compressor"), self._tokens(k)[:, 0])
        at_start = run.group_rotation(self.decoder.rotary_emb, x, spec.ratio)
        return run.step.select(
            self._name("indexer"),
            q=self._rotated(indexer.q_layernorm(q), rotation),
            k=self._rotated(indexer.k_layernorm(means)[None, :, None], at_start)[:, 0],
            weights=means.new_ones(len(means), spec.heads),
        )

    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        """[1, T, H, D] -> [T, H, D]"""
        cos, sin = rotation
        rotate = self._library.apply_rotary_pos_emb
        return self._tokens(rotate(x, cos=cos, sin=sin, unsqueeze_dim=2))


def _attended_tokens(groups: Tensor, positions: Tensor, ratio: int) -> Tensor:
    """The tokens of the chosen groups, and then of the unfinished one. Padding stays negative."""
    offsets = torch.arange(ratio, dtype=torch.int32, device=groups.device)
    chosen = (groups[:, :, None] * ratio + offsets).flatten(1)
    seen = positions.int()[:, None] + 1
    unfinished = seen - seen % ratio + offsets[:-1]
    return torch.cat([chosen, unfinished.masked_fill(unfinished >= seen, -1)], 1)


class NgramEmbedding(SparseLayer):
    """It hashes the ids of the last few tokens, which may have run in earlier steps.

    A convolution remembers them: each group of its channels has one tap, at another distance.
    Its inputs are the bytes of id + 1, since a byte is exact in any dtype, and 0 means no token.
    """

    suffix = "ngram_ids"
    attributes = ("ngram_embedding", "eos_token_id")

    def forward(self, run: ForwardPass, input_ids: Tensor, *_cache: Any, **_others: Any) -> Tensor:
        module, spec, device = self.module, self.specs[self.suffix], input_ids.device
        id_bytes = spec.channels // spec.width
        shifts = torch.arange(0, 8 * id_bytes, 8, device=device)
        own = ((input_ids[0, :, None] + 1) >> shifts) & 0xFF
        taps = torch.eye(spec.width, device=device).repeat_interleave(id_bytes, dim=0)
        x = own.to(self.dtype).repeat(1, spec.width)
        recalled = run.step.causal_conv(self._name(self.suffix), x, taps)
        ngrams = (recalled.long().unflatten(1, (spec.width, id_bytes)) << shifts).sum(-1) - 1
        # To the module, each n-gram is a sequence of its own.
        ngrams = ngrams.masked_fill(ngrams < 0, module.eos_token_id)
        embeddings: Tensor = type(module).forward(module, ngrams, None)
        return embeddings[None, :, -1]


class DilatedConv(SparseLayer):
    """It is a wider convolution, with zeros between the taps."""

    suffix = "ngram_conv"
    attributes = ("ple_embedding", "conv1d", "_short_conv")
    method = "_short_conv"

    def forward(self, run: ForwardPass, x: Tensor, *_cache: Any, **_others: Any) -> Tensor:
        conv, spec = self.module.conv1d, self.specs[self.suffix]
        taps = conv_weight(conv, self.index)
        weight = taps.new_zeros(spec.channels, spec.width)
        weight[:, :: conv.dilation[0]] = taps
        out = run.step.causal_conv(self._name(self.suffix), self._tokens(x), weight, conv.bias)
        return out[None]
