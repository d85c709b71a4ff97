"""transformers' attention interface, on a hal step."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import hal

_ABSENT = object()


@contextmanager
def replaced(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give objects other attributes for a while. Each change is (object, name, value)."""
    before = [vars(target).get(name, _ABSENT) for target, name, _ in changes]
    try:
        for target, name, value in changes:
            vars(target)[name] = value
        yield
    finally:
        for (target, name, _), value in zip(changes, before):
            if value is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value


@contextmanager
def registered(interface: Any, name: str, function: Any) -> Iterator[None]:
    interface.register(name, function)
    try:
        yield
    finally:
        del interface._global_mapping[name]  # nothing public undoes `register`


@contextmanager
def attention_function(model: Any, function: Any) -> Iterator[str]:
    """Send the language model's attention to a function, and yield the name that it goes by.

    The name is registered only meanwhile, so that no other model can be loaded with it.
    transformers has no mask function under that name, and so builds no mask.
    """
    from transformers import AttentionInterface

    name, config = f"hal_{id(function)}", model.config.get_text_config()
    before = config._attn_implementation
    with registered(AttentionInterface, name, function):
        try:
            config._attn_implementation = {"": name}  # this form leaves any inner config alone
            yield name
        finally:
            config._attn_implementation = {"": before}


def attention_changes(model: Any, specs: Mapping[str, hal.Spec]) -> list[tuple[Any, str, Any]]:
    """What must differ in the attention modules while hal serves them."""
    latent = any(isinstance(spec, hal.LatentAttention) for spec in specs.values())
    changes: list[tuple[Any, str, Any]] = []
    for module in model.modules():
        if latent and hasattr(module, "expand_kv"):
            # Left unexpanded, the latent and the rotary key arrive in place of keys and values.
            changes.append((module, "expand_kv", lambda latent, k_rope: (latent, k_rope)))
        if scales_by_position(module):
            changes.append((module, "attn_temperature_tuning", False))
    return changes


def scales_by_position(module: Any) -> bool:
    """Llama 4's layers without rotary embedding do, and count positions from the call's start."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not module.use_rope


def scaled_by_position(module: Any, q: Tensor, positions: Tensor) -> Tensor:
    """What such a module would have made of q [T, H, D], had it known the positions [1, T]."""
    periods = ((positions[0].float() + 1) / module.floor_scale).floor()
    scaled: Tensor = q * (periods.log1p() * module.attn_scale + 1)[:, None, None]
    return scaled.to(q.dtype)


def attend(
    step: hal.Step,
    name: str,
    spec: hal.Attention,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keywords: Mapping[str, Any],
) -> Tensor:
    """Attention for tensors [T, heads, size], under the keywords that transformers gave."""
    check_keywords(name, spec, keywords)
    return step.attention(name, q, k, v, sinks=keywords.get("s_aux"))


def attend_latent(
    step: hal.Step,
    name: str,
    spec: hal.LatentAttention,
    project: Any,
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    keywords: Mapping[str, Any],
) -> Tensor:
    """The same for MLA. `project` is the layer that expands a latent to keys and values."""
    check_keywords(name, spec, keywords)

    def expand(cached: Tensor) -> tuple[Tensor, Tensor]:
        both = project(cached).to(q.dtype).unflatten(-1, (spec.heads, -1))
        return both[..., : spec.nope_dim], both[..., spec.nope_dim :]

    weights = latent_weights(project, spec.heads, spec.latent_dim, like=q)
    w_uk, w_uv = weights.split([spec.nope_dim, spec.value_dim], 1)
    return step.latent_attention(
        name,
        q_nope=q[..., : spec.nope_dim],
        q_rope=q[..., spec.nope_dim :],
        latent=latent[:, 0],
        k_rope=k_rope[:, 0],
        w_uk=w_uk,
        w_uv=w_uv,
        expand=expand,
    )


def latent_weights(project: Any, heads: int, latent_dim: int, *, like: Tensor) -> Tensor:
    """The matrix of the layer that expands a latent, as [H, nope + Dv, L]."""
    weight: Tensor
    if type(project) is torch.nn.Linear and type(project.weight) is torch.nn.Parameter:
        weight = project.weight
    else:  # A quantised or adapted layer shows its matrix only by what it does.
        weight = project(torch.eye(latent_dim, dtype=like.dtype, device=like.device)).T
    return weight.reshape(heads, -1, latent_dim)


def check_keywords(
    name: str,
    spec: hal.Attention | hal.LatentAttention | hal.SparseAttention,
    keywords: Mapping[str, Any],
) -> None:
    """Notice a transformers that reads the configuration otherwise than hal does."""
    if keywords.get("dropout"):
        raise hal.HalError("attention dropout is on, as in training; call model.eval() first")
    window, cap = getattr(spec, "window", None), getattr(spec, "soft_cap", None)
    scale = keywords.get("scaling") or spec.softmax_scale
    rule = (keywords.get("sliding_window", window), keywords.get("softcap"))
    if rule != (window, cap) or not math.isclose(scale, spec.softmax_scale, rel_tol=1e-6):
        raise hal.HalError(
            f"layer {name} was opened with (scale, window, cap) = "
            f"{(spec.softmax_scale, window, cap)}, but transformers asks for {(scale, *rule)}"
        )
