"""The attention of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, on a hal step.

An indexer's scores are scaled by positive constants, which change no choice and are left out.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from hal.engines.transformers.attention import latent_weights
from hal.engines.transformers.sparse_layer import ForwardPass, Rotation, SparseLayer


class IndexedLatent(SparseLayer):
    """DeepSeek-V3.2: MLA over the tokens that its indexer chooses."""

    attributes = ("kv_b_proj", "indexer")
    index_rotary: ClassVar[str] = "apply_rotary_pos_emb"

    def forward(
        self, run: ForwardPass, hidden_states: Tensor, position_embeddings: Rotation, **_cache: Any
    ) -> Any:
        out, _ = self._attend(run, hidden_states, position_embeddings, indices=None)
        return out, None

    def _attend(
        self, run: ForwardPass, x: Tensor, rotation: Rotation, *, indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the indices: those given, if the layer has no indexer."""
        self._check_attention()
        module, spec = self.module, self.specs["attn"]
        low_rank = module.q_a_layernorm(module.q_a_proj(x))
        if "indexer" in self.specs:
            indices = self._select(run, x, low_rank, rotation)
        assert indices is not None

        q = module.q_b_proj(low_rank).unflatten(-1, (spec.heads, -1))
        q_nope, q_rope = q.split([module.qk_nope_head_dim, spec.rope_dim], -1)
        compressed = module.kv_a_proj_with_mqa(x)[:, :, None]
        latent, k_rope = compressed.split([spec.out_dim, spec.rope_dim], -1)
        rotate = self._library.apply_rotary_pos_emb_interleave
        q_rope, k_rope = rotate(q_rope, k_rope, *rotation, unsqueeze_dim=2)
        k = torch.cat([module.kv_a_layernorm(latent), k_rope], -1)

        weights = latent_weights(module.kv_b_proj, spec.heads, spec.out_dim, like=q)
        w_uk, w_uv = weights.split([module.qk_nope_head_dim, module.v_head_dim], 1)
        q = torch.cat([torch.einsum("bthn,hnl->bthl", q_nope, w_uk), q_rope], -1)
        out = run.step.sparse_attention(
            self._name("attn"), self._tokens(q), self._tokens(k), indices=indices
        )
        return module.o_proj(torch.einsum("thl,hvl->thv", out, w_uv).flatten(1)[None]), indices

    def _select(self, run: ForwardPass, x: Tensor, low_rank: Tensor, rotation: Rotation) -> Tensor:
        indexer, turned = self.module.indexer, self.specs["attn"].rope_dim
        q = indexer.wq_b(low_rank).unflatten(-1, (self.specs["indexer"].heads, -1))
        k = indexer.k_norm(indexer.wk(x))[:, :, None]
        rotate = getattr(self._library, self.index_rotary)
        q_rope, k_rope = rotate(q[..., :turned], k[..., :turned], *rotation, unsqueeze_dim=2)
        return run.step.select(
            self._name("indexer"),
            q=self._tokens(torch.cat([q_rope, q[..., turned:]], -1)),
            k=self._tokens(torch.cat([k_rope, k[..., turned:]], -1))[:, 0],
            weights=_project(indexer.weights_proj, x)[0],
        )


class GlmIndexedLatent(IndexedLatent):
    """GLM-5: the same, but the model hands each layer the indices of the one before."""

    index_rotary = "apply_rotary_pos_emb_interleave"

    def forward(
        self,
        run: ForwardPass,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        prev_topk_indices: Tensor | None = None,
        **_cache: Any,
    ) -> Any:
        out, indices = self._attend(
            run, hidden_states, position_embeddings, indices=prev_topk_indices
        )
        return out, None, indices


class CompressedAttention(SparseLayer):
    """DeepSeek-V4: one softmax over a window of tokens, a sink, and compressed entries."""

    attributes = ("compressor", "sinks")

    def forward(
        self,
        run: ForwardPass,
        hidden_states: Tensor,
        position_embeddings: dict[str, Rotation],
        **_cache: Any,
    ) -> Any:
        self._check_attention()
        module, x, step = self.module, hidden_states, run.step
        cos, sin = rotation = position_embeddings[module.rope_layer_type]
        low_rank = module.q_a_norm(module.q_a_proj(x))
        q = module.q_b_proj(low_rank).unflatten(-1, (self.specs["attn"].heads, -1))
        q = self._rotated(module.q_b_norm(q), rotation)
        k = self._rotated(module.kv_norm(module.kv_proj(x))[:, :, None], rotation)
        out, lse = step.sparse_attention(
            self._name("attn"), q, k, sinks=module.sinks, return_lse=True
        )
        if "entries" in self.specs:
            indices = self._select(run, x, low_rank, rotation) if "indexer" in self.specs else None
            entries = self._compress(run, "compressor", module.compressor, x)
            distant = step.sparse_attention(
                self._name("entries"), q, entries, indices=indices, return_lse=True
            )
            out, _ = run.runtime.merge(out, lse, *distant)
        # The values are the keys, so the output has the rotation of the token's position.
        out = self._rotated(out[None], (cos, -sin))
        grouped = module.o_a_proj(out.reshape(1, len(out), module.config.o_groups, -1))
        return module.o_b_proj(grouped.flatten(2)), None

    def _select(self, run: ForwardPass, x: Tensor, low_rank: Tensor, rotation: Rotation) -> Tensor:
        indexer = self.module.compressor.indexer
        q = indexer.q_b_proj(low_rank).unflatten(-1, (self.specs["indexer"].heads, -1))
        return run.step.select(
            self._name("indexer"),
            q=self._rotated(q, rotation),
            k=self._compress(run, "index_compressor", indexer, x)[:, 0],
            weights=_project(indexer.scorer.weights_proj, x)[0],
        )

    def _compress(self, run: ForwardPass, suffix: str, compressor: Any, x: Tensor) -> Tensor:
        """[T, 1, D]. Only the tokens that end a group have an entry, and only those are stored."""
        pooled = run.step.compress(
            self._name(suffix),
            x=self._tokens(_project(compressor.kv_proj, x)),
            gates=self._tokens(_project(compressor.gate_proj, x)),
            bias=compressor.position_bias,
        )
        ratio = self.specs[suffix].ratio
        rotation = run.group_rotation(compressor.rotary_emb, x, ratio, layer_type="compress")
        return self._rotated(compressor.kv_norm(pooled)[None, :, None], rotation)

    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        """[1, T, H, D] -> [T, H, D]"""
        return self._tokens(self._library.apply_rotary_pos_emb(x, *rotation, unsqueeze_dim=2))


def _project(linear: Any, x: Tensor) -> Tensor:
    """transformers keeps some of a float16 model's projections in float32."""
    kept = getattr(linear, "weight", x).dtype == torch.float32  # A quantised layer may have none.
    out: Tensor = linear(x.float() if kept else x)
    return out
