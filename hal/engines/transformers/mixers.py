"""Route the sequence mixers of a transformers model through a hal step.

The model sees one packed sequence, [1, T]. Projections, norms and rotary embedding stay
transformers' own. Attention is reached through its attention interface; the recurrent mixers have
no such seam, so their `forward` is replaced on the instance.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

import hal
from hal.engines.transformers.families import Family


class Model:
    """A causal language model whose mixers run on hal. It takes over the module it is given."""

    step: hal.Step

    def __init__(self, module: Any, family: Family) -> None:
        from transformers import AttentionInterface

        self.module = module
        self.layers: dict[str, hal.Spec] = {}
        config = module.config.get_text_config()
        for each in module.modules():
            kind = type(each).__name__
            if kind == family.attention:
                each.hal_attend = _Attention(self, each, family)
            elif kind == family.latent:
                each.hal_attend = _Latent(self, each)
            elif kind == family.mamba:
                each.forward = _Mamba(self, each)
            elif kind == family.lightning:
                each.forward = _Lightning(self, each)
            elif kind == family.delta:
                each.forward = (_KimiDelta if hasattr(each, "forget_gate") else _Delta)(self, each)
        self._check_attached(config)

        # With no mask function under this name, transformers builds no mask.
        AttentionInterface.register("hal", _attend)
        config._attn_implementation = "hal"

    def add(self, module: Any, suffix: str, spec: hal.Spec) -> str:
        """Declare one mixer of a module, and return its layer name."""
        name = f"{module.layer_idx}.{suffix}"
        self.layers[name] = spec
        return name

    def logits(self, step: hal.Step, tokens: Tensor, positions: Tensor, keep: Tensor) -> Tensor:
        """Run a step's tokens [T] and return the logits [len(keep), vocabulary] of those kept."""
        self.step = step
        try:
            output = self.module(
                input_ids=tokens[None],
                position_ids=positions[None],
                logits_to_keep=keep,
                use_cache=False,
                return_dict=True,
            )
        finally:
            del self.step  # It would keep the caches alive after the engine drops its runtime.
        logits: Tensor = output.logits[0]
        return logits

    def _check_attached(self, config: Any) -> None:
        """A mixer that was missed would blend the packed sequences without any error."""
        kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
        expected = sum({"mlp": 0, "moe": 0, "hybrid": 2}.get(kind, 1) for kind in kinds)
        found = sum(not isinstance(spec, hal.CausalConv) for spec in self.layers.values())
        if found != expected:
            raise hal.HalError(
                f"found {found} of the {expected} sequence mixers of this {config.model_type} "
                "model; the installed transformers builds it in a way that the engine does not know"
            )


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **keywords: Any) -> Any:
    """transformers' attention interface: [1, H, T, D] in, ([1, T, H, Dv], weights) out."""
    attend = module.hal_attend
    asked = (keywords.get("scaling"), keywords.get("sliding_window"), keywords.get("softcap"))
    if asked != attend.rule:
        raise hal.HalError(
            f"layer {attend.name} was opened with (scale, window, cap) = {attend.rule}, "
            f"but transformers asks for {asked}"
        )
    return attend(*(each[0].transpose(0, 1) for each in (q, k, v)))[None], None


class _Attention:
    def __init__(self, model: Model, module: Any, family: Family) -> None:
        window = None
        if family.window_on:
            window = (module if family.window_on == "module" else module.config).sliding_window
        cap = module.attn_logit_softcapping if family.soft_cap else None
        self.model = model
        self.sinks = getattr(module, "sinks", None)
        self.rule = (module.scaling, window, cap)
        spec = hal.Attention(
            heads=module.o_proj.in_features // module.head_dim,  # q_proj may hold a gate too
            kv_heads=module.k_proj.out_features // module.head_dim,
            head_dim=module.head_dim,
            scale=float(module.scaling),
            window=window,
            soft_cap=cap,
            sinks=self.sinks is not None,
        )
        self.name = model.add(module, "attn", spec)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.model.step.attention(self.name, q, k, v, sinks=self.sinks)


class _Latent:
    def __init__(self, model: Model, module: Any) -> None:
        self.model = model
        self.rule = (module.scaling, None, None)
        self.spec = hal.LatentAttention(
            heads=module.num_heads,
            latent_dim=module.kv_lora_rank,
            nope_dim=module.qk_nope_head_dim,
            rope_dim=module.qk_rope_head_dim,
            value_dim=module.v_head_dim,
            scale=float(module.scaling),
        )
        self.name = model.add(module, "attn", self.spec)
        self.project = module.kv_b_proj
        weight = self.project.weight.unflatten(0, (module.num_heads, -1))  # [H, nope + Dv, L]
        self.w_uk, self.w_uv = weight.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
        # Left unexpanded, the latent and the rotary key arrive in place of keys and values.
        module.expand_kv = lambda latent, k_rope: (latent, k_rope)

    def expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        both = self.project(latent).unflatten(-1, (self.spec.heads, -1))
        return both[..., : self.spec.nope_dim], both[..., self.spec.nope_dim :]

    def __call__(self, q: Tensor, latent: Tensor, k_rope: Tensor) -> Tensor:
        return self.model.step.latent_attention(
            self.name,
            q[..., : self.spec.nope_dim],
            q[..., self.spec.nope_dim :],
            latent[:, 0],
            k_rope[:, 0],
            self.w_uk,
            self.w_uv,
            expand=self.expand,
        )


class _Mamba:
    def __init__(self, model: Model, module: Any) -> None:
        self.model = model
        self.module = module
        self.A = -module.A_log.float().exp()
        low, high = module.time_step_limit or (0.0, math.inf)
        scan = hal.Mamba2(
            heads=module.num_heads,
            head_dim=module.head_dim,
            state_size=module.ssm_state_size,
            groups=module.n_groups,
            # Some files spell "unbounded" as 1e308, which float32 cannot hold.
            dt_limit=(float(low), float(high) if high < 1e38 else math.inf),
        )
        conv = hal.CausalConv(channels=module.conv_dim, width=module.conv_kernel_size)
        self.conv = model.add(module, "conv", conv)
        self.scan = model.add(module, "ssm", scan)

    def __call__(self, hidden_states: Tensor, **_cache_and_mask: Any) -> Tensor:
        module, step = self.module, self.model.step
        if hasattr(module, "mup_vector"):  # Falcon-H1's fixed multipliers.
            projected = module.in_proj(hidden_states * module.ssm_in_multiplier) * module.mup_vector
            projected = projected.to(hidden_states.dtype)
        else:
            projected = module.in_proj(hidden_states)
        inner, shared = module.intermediate_size, module.n_groups * module.ssm_state_size
        gate, mixed, dt = projected[0].split([inner, module.conv_dim, module.num_heads], dim=-1)
        mixed = step.causal_conv(self.conv, mixed, module.conv1d.weight[:, 0], module.conv1d.bias)
        y = step.mamba2(
            self.scan,
            mixed[:, :inner].unflatten(1, (module.num_heads, -1)),
            dt,
            self.A,
            mixed[:, inner : inner + shared].unflatten(1, (module.n_groups, -1)),
            mixed[:, inner + shared :].unflatten(1, (module.n_groups, -1)),
            D=module.D,
            dt_bias=module.dt_bias,
        ).flatten(1)[None]
        normed = getattr(module, "mamba_rms_norm", True)
        y = module.norm(y, gate[None]) if normed else y * silu(gate)
        out: Tensor = module.out_proj(y.to(hidden_states.dtype))
        return out


class _Lightning:
    def __init__(self, model: Model, module: Any) -> None:
        self.model = model
        self.module = module
        self.slopes = module.slope_rate.flatten().float()
        spec = hal.LinearAttention(
            heads=module.num_attention_heads, key_dim=module.head_dim, value_dim=module.head_dim
        )
        self.name = model.add(module, "linear", spec)

    def __call__(self, hidden_states: Tensor, **_cache_and_mask: Any) -> tuple[Tensor, None]:
        module = self.module
        fused = module.act_fn(module.qkv_proj(hidden_states[0]))
        q, k, v = fused.unflatten(1, (module.num_attention_heads, 3, -1)).unbind(2)
        y = self.model.step.linear_attention(self.name, q, k, v, self.slopes).flatten(1)[None]
        gate = torch.sigmoid(module.output_gate(hidden_states))
        return module.out_proj(gate * module.norm(y)), None


class _ConvolvedDelta:
    """One convolution over q, k and v side by side, and then the delta rule."""

    def __init__(self, model: Model, module: Any, spec: hal.GatedDelta) -> None:
        self.model, self.module, self.spec = model, module, spec
        conv = hal.CausalConv(channels=module.conv_dim, width=module.conv_kernel_size)
        self.conv = model.add(module, "conv", conv)
        self.name = model.add(module, "delta", spec)

    def mix(self, projected: list[Tensor], g: Tensor, b: Tensor) -> Tensor:
        spec, step, conv = self.spec, self.model.step, self.module.conv1d
        mixed = projected[0] if len(projected) == 1 else torch.cat(projected, dim=1)
        mixed = step.causal_conv(self.conv, mixed, conv.weight[:, 0], conv.bias)
        keys = spec.key_heads * spec.key_dim
        q, k = mixed[:, : 2 * keys].unflatten(1, (2, spec.key_heads, -1)).unbind(1)
        v = mixed[:, 2 * keys :].unflatten(1, (spec.heads, -1))
        return step.gated_delta(self.name, q, k, v, g, b.sigmoid())


class _Delta(_ConvolvedDelta):
    def __init__(self, model: Model, module: Any) -> None:
        sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
        super().__init__(model, module, hal.GatedDelta(*sizes))
        self.A = -module.A_log.float().exp()

    def __call__(self, hidden_states: Tensor, **_cache_and_mask: Any) -> Tensor:
        module, x = self.module, hidden_states[0]
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next fuses them, a key head at a time.
            fused = module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states)
            *qkv, z, b, a = (t[0].flatten(1) for t in module.fix_query_key_value_ordering(*fused))
        else:
            qkv = [module.in_proj_qkv(x)]
            z, b, a = module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
        y = self.mix(qkv, self.A * softplus(a.float() + module.dt_bias), b)
        out: Tensor = module.out_proj(module.norm(y, z.reshape(y.shape)).flatten(1))
        return out[None]


class _KimiDelta(_ConvolvedDelta):
    def __init__(self, model: Model, module: Any) -> None:
        heads, size = module.num_heads, module.head_dim
        super().__init__(model, module, hal.GatedDelta(heads, heads, size, size, per_channel=True))

    def __call__(self, hidden_states: Tensor, **_cache_and_mask: Any) -> Tensor:
        module, x = self.module, hidden_states[0]
        qkv = [module.q_proj(x), module.k_proj(x), module.v_proj(x)]
        y = self.mix(qkv, module.forget_gate(hidden_states)[0], module.b_proj(x))
        gate = module.g_b_proj(module.g_a_proj(x)).view(y.shape)
        out: Tensor = module.o_proj(module.o_norm(y, gate).flatten(1))
        return out[None]
