"""Find the specs of a model whose family is not listed, by running it on a few tokens.

Three things must hold, and each is checked, not assumed:

1. Every mask is one that `hal.Attention` has, up to the model's context.
2. The model's own eager attention computes what the spec's reference does.
3. Outside attention, a token's result depends only on its id and its `position_ids`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal.engines.transformers.attention import attention_function, registered
from hal.engines.transformers.options import unsupported

_TOKENS = 8
_FEWEST_POSITIONS, _MOST_POSITIONS = 2**17, 2**21  # at which a mask is read
_SERVED_KEYWORDS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal"}
# The model's own arguments, which its layers hand on to whatever they call.
_PASSED_KEYWORDS = {"position_ids", "use_cache", "return_dict", "logits_to_keep"}


class _Unserved(Exception):
    """Says what the model does that hal does not."""


@dataclass(frozen=True)
class _Call:
    module: Any
    q: Tensor  # [1, H, T, D], as k and v
    k: Tensor
    v: Tensor
    mask: Any
    keywords: dict[str, Any]


@dataclass(frozen=True)
class _Mask:
    marker: Tensor  # what the model was given in its place
    visible: Callable[..., Tensor]  # of a batch index, a head, queries and keys
    local_size: int | None


def probe(model: Any) -> dict[str, hal.Spec]:
    """The spec of each call to attention, in order, or a HalError that says what is not served."""
    try:
        with torch.no_grad():
            return _probe(model)
    except _Unserved as reason:
        raise unsupported(model.config, str(reason)) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model's own code may raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise unsupported(model.config, f"it does not run as packed tokens ({cause})") from error


def _probe(model: Any) -> dict[str, hal.Spec]:
    if getattr(model, "_is_stateful", False):
        raise _Unserved("it has recurrent layers, which hal serves only in families that it lists")
    text = model.config.get_text_config()
    positions = torch.arange(_TOKENS, device=model.device)[None]
    tokens = (positions * 7 + 3) % text.vocab_size
    masks: list[_Mask] = []
    calls, _ = _run(model, tokens, positions, masks=masks)
    if not calls:
        raise _Unserved("it does not attend through transformers' attention interface")

    context = getattr(text, "max_position_embeddings", None) or 0
    rules: dict[int, dict[str, int]] = {}
    specs: dict[str, hal.Spec] = {}
    for index, call in enumerate(calls):
        mask = next((each for each in masks if each.marker is call.mask), None)
        if mask is None or mask.marker.any():
            raise _Unserved(f"the mask of layer {index} is not one of transformers' own")
        if id(mask) not in rules:
            rules[id(mask)] = _read_mask(mask, context, index)
        spec = _spec(call, rules[id(mask)], index)
        _compare_with_eager(call, spec, index)
        specs[f"{index}.attn"] = spec
    _check_tokens_are_independent(model, tokens, positions)
    return specs


def _run(
    model: Any, tokens: Tensor, positions: Tensor, *, masks: list[_Mask] | None = None
) -> tuple[list[_Call], Tensor]:
    """One forward pass in which each token attends to itself alone."""
    calls = []

    def record(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        calls.append(
            _Call(module=module, q=query, k=key, v=value, mask=attention_mask, keywords=keywords)
        )
        own = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return own.transpose(1, 2).contiguous(), None

    with attention_function(model, record) as name, _recording_masks(name, masks):
        output = model(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True)
    return calls, output.logits


@contextmanager
def _recording_masks(name: str, masks: list[_Mask] | None) -> Iterator[None]:
    from transformers import AttentionMaskInterface

    if masks is None:
        yield
        return

    def record(*, mask_function: Any, dtype: torch.dtype, device: Any, **others: Any) -> Tensor:
        marker = torch.zeros(1, 1, _TOKENS, _TOKENS, dtype=dtype, device=device)
        masks.append(_Mask(marker, visible=mask_function, local_size=others.get("local_size")))
        return marker

    with registered(AttentionMaskInterface, name, record):
        yield


def _read_mask(mask: _Mask, context: int, index: int) -> dict[str, int]:
    """The fields of `hal.Attention` that give this mask."""
    length = min(max(context, _FEWEST_POSITIONS, 2 * (mask.local_size or 0)), _MOST_POSITIONS)
    device = mask.marker.device
    zero, keys = torch.tensor(0, device=device), torch.arange(length, device=device)
    queries = torch.tensor([0, 1, 5, length // 3, length - 2, length - 1], device=device)[:, None]
    try:
        visible = mask.visible(zero, zero, queries, keys)
    except IndexError:
        raise _Unserved(f"the mask of layer {index} depends on the tokens") from None
    causal = keys <= queries
    if (visible == causal).all():
        return {}
    window = int(visible[-1].sum())
    if window and (visible == causal & (queries - keys < window)).all():
        return {"window": window}
    chunk = mask.local_size
    if chunk and (visible == causal & (queries // chunk == keys // chunk)).all():
        return {"chunk": chunk}
    raise _Unserved(f"the mask of layer {index} is neither causal, nor a window, nor in chunks")


def _spec(call: _Call, mask_fields: dict[str, Any], index: int) -> hal.Attention:
    keywords = call.keywords
    given = {name for name, value in keywords.items() if value is not None and value is not False}
    if others := sorted(given - _SERVED_KEYWORDS - _PASSED_KEYWORDS):
        raise _Unserved(f"the attention of layer {index} takes {', '.join(others)}")
    if not call.q.shape[2] == call.k.shape[2] == _TOKENS:
        raise _Unserved(f"layer {index} attends to other keys than those of its tokens")
    window = mask_fields.get("window")
    if keywords.get("sliding_window", window) != window:
        raise _Unserved(
            f"layer {index} asks for a window of {keywords['sliding_window']}, and its mask has "
            f"{window or 'none'}"
        )
    # No short run shows this, since what it scales may change only after thousands of tokens.
    if "get_seq_length" in inspect.unwrap(type(call.module).forward).__code__.co_names:
        raise _Unserved(f"layer {index} takes its positions from transformers' cache")
    scale = keywords.get("scaling")
    return hal.Attention(
        heads=call.q.shape[1],
        kv_heads=call.k.shape[1],
        head_dim=call.q.shape[3],
        value_dim=call.v.shape[3],
        scale=None if scale is None else float(scale),
        soft_cap=keywords.get("softcap"),
        sinks="s_aux" in given,
        **mask_fields,
    )


def _compare_with_eager(call: _Call, spec: hal.Attention, index: int) -> None:
    """An eager function may read more from its module than the keywords say."""
    eager = getattr(sys.modules[type(call.module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise _Unserved(f"layer {index} has no eager attention to compare with")
    device, generator = call.q.device, torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(x.shape, generator=generator).to(device) for x in (call.q, call.k, call.v)
    )
    # Scores of about 1 for the first query and 30 for the last, so that sinks and caps both show.
    sizes = torch.linspace(1, 30, _TOKENS, device=device)[:, None]
    q = q * sizes / (spec.softmax_scale * spec.head_dim**0.5)
    mask = torch.full((1, 1, _TOKENS, _TOKENS), -torch.inf, device=device).triu(1)
    with torch.autocast(device.type, enabled=False):
        theirs = eager(call.module, q, k, v, mask, **(call.keywords | {"dropout": 0.0}))[0][0]
    causal = replace(spec, window=None, chunk=None)
    q, k, v = (x[0].transpose(0, 1).cpu() for x in (q, k, v))
    sinks = call.keywords.get("s_aux")
    ours, _ = causal.reference(q, k, v, sinks=None if sinks is None else sinks.cpu())
    # Where float32 products are rounded to TF32, such scores are off by some hundredths.
    rounded = device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if not torch.allclose(theirs.cpu().double(), ours, rtol=0, atol=0.1 if rounded else 1e-3):
        raise _Unserved(f"the attention of layer {index} is not the softmax that its keywords give")


def _check_tokens_are_independent(model: Any, tokens: Tensor, positions: Tensor) -> None:
    """If they are, then reversing the tokens with their positions only reverses every result."""
    calls, logits = _run(model, tokens, positions)
    reversed_calls, reversed_logits = _run(model, tokens.flip(1), positions.flip(1))
    pairs = [(logits, reversed_logits)]
    for one, other in zip(calls, reversed_calls, strict=True):
        pairs += [(one.q, other.q), (one.k, other.k), (one.v, other.v)]
    for result, reversed_result in pairs:
        difference = (result.float() - reversed_result.flip(-2).float()).norm()
        if not difference <= max(1e-4, 2 * torch.finfo(result.dtype).eps) * result.float().norm():
            raise _Unserved(
                "it mixes tokens outside attention, or takes their positions from elsewhere "
                "than position_ids"
            )
