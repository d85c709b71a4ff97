"""The decoding loop behind `model.generate(..., custom_generate=hal.engines.generate)`."""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any

import torch
from torch import Tensor

import hal
from hal.engines.transformers.call import integer
from hal.engines.transformers.drafts import LONGEST_MATCH, MOST_DRAFTS
from hal.engines.transformers.library import import_transformers
from hal.engines.transformers.lockstep import STEP_TOKENS, Lockstep, Options
from hal.engines.transformers.model import lock_of
from hal.engines.transformers.options import rotary_limit
from hal.engines.transformers.padded import Packed, marks_images, pack
from hal.engines.transformers.sparse import check_positions

_REFUSED_SETTINGS = (
    "assistant_early_exit",
    "output_attentions",
    "output_hidden_states",
    "token_healing",
    "use_mtp",
)
_SERVED_MODES = ("greedy_search", "sample", "assisted_generation")


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    streamer: Any = None,
    tokenizer: Any = None,
    assistant_model: Any = None,
    synced_gpus: bool = False,
    driver: hal.Driver | None = None,
    eager: bool = False,
    **model_kwargs: Any,
) -> Any:
    """Decode for transformers' `generate`, with the model's sequence mixers on hal.

    Give it to `model.generate` as `custom_generate`. transformers passes the arguments, and has
    already made the tokenizer's stop strings into criteria. The last two are hal's own, and may
    be given to `model.generate` beside it.

    Args:
        driver: What `hal.select` returned; by default the best one for the model's device.
        eager: Capture no graphs on a GPU.

    Returns:
        What `generate` would, except that no cache comes with it.

    Raises:
        hal.HalError: For a setting, an input or a model that hal does not serve.
    """
    try:
        _check_settings(generation_config, assistant_model=assistant_model, synced=synced_gpus)
        max_length = stopping_criteria.max_length or generation_config.max_length
        options = Options(
            step_tokens=_count(generation_config, "prefill_chunk_size") or STEP_TOKENS,
            drafts=_count(generation_config, "prompt_lookup_num_tokens", most=MOST_DRAFTS),
            longest_match=_count(generation_config, "max_matching_ngram_size") or LONGEST_MATCH,
            new_tokens=max(1, max_length - input_ids.shape[1]),
        )
        images = marks_images(model_kwargs)
        with (
            lock_of(model),
            closing(Lockstep(model, driver=driver, eager=eager, images=images)) as batch,
        ):
            device, listed = batch.driver.device, batch.model.listed
            prompts = pack(
                input_ids, model_kwargs, config=model.config, device=device, listed=listed
            )
            _check_lengths(model.config, prompts, options)
            check_positions(batch.model.layers, prompts)
            return _decode(
                batch,
                input_ids,
                next_logits=batch.start(prompts, options),
                process=logits_processor,
                criteria=stopping_criteria,
                config=generation_config,
                streamer=streamer,
                run_ahead_until=0 if device.type == "cpu" else max_length,
            )
    finally:
        if streamer is not None:
            streamer.end()  # After an error too: another thread may be waiting for it.


def _decode(
    batch: Lockstep,
    input_ids: Tensor,
    *,
    next_logits: Tensor,
    process: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    run_ahead_until: int,
) -> Any:
    """Below the length `run_ahead_until`, a step is launched before the host learns whether it is
    needed, so that the device never idles while the host prepares one."""
    as_dict = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if as_dict and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if as_dict and config.output_logits else None
    padding = None  # As in transformers, a finished row is padded only if there is an end token.
    if any(hasattr(each, "eos_token_id") for each in criteria):
        padding = config._pad_token_tensor.to(input_ids.device)
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    while True:
        logits = next_logits.to(input_ids.device, torch.float32, copy=True)
        scores = process(input_ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(dim=-1), 1)[:, 0]
        else:
            tokens = scores.argmax(dim=-1)
        if padding is not None:
            tokens = torch.where(finished, padding, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
        finished = finished | criteria(input_ids, all_scores)

        arrived = _download(torch.stack([tokens, finished.long()]))
        ahead = input_ids.shape[1] < run_ahead_until
        if ahead:
            next_logits = batch.advance(tokens)
        chosen, done = arrived()
        if streamer is not None:
            streamer.put(chosen)
        if done.all():
            break
        if not ahead:
            next_logits = batch.advance(tokens)

    if not as_dict:
        return input_ids
    output = import_transformers().generation.GenerateDecoderOnlyOutput
    return output(sequences=input_ids, scores=all_scores, logits=all_logits)


def _download(values: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The result waits for that copy, and not for any later work."""
    if values.is_cpu:
        return lambda: values
    copy = values.to("cpu", non_blocking=True)
    copied = torch.get_device_module(values.device).current_stream(values.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy.clone()  # A streamer may keep it, and pinned memory is scarce.

    return wait


def _check_settings(config: Any, *, assistant_model: Any, synced: bool) -> None:
    refused = [name for name in _REFUSED_SETTINGS if getattr(config, name, None)]
    if (mode := config.get_generation_mode()) not in _SERVED_MODES:
        beams = f" (num_beams={config.num_beams})" if (config.num_beams or 1) > 1 else ""
        refused.append(mode.value.replace("_", " ") + beams)
    if any(word in (config.cache_implementation or "") for word in ("offloaded", "quantized")):
        refused.append(f"cache_implementation={config.cache_implementation!r}")
    if assistant_model is not None:
        refused.append("assistant_model")
    if synced:
        refused.append("synced_gpus")
    if refused:
        raise hal.HalError(
            f"hal does not generate with {', '.join(refused)}; leave out that or custom_generate"
        )


def _count(config: Any, name: str, *, most: int | None = None) -> int:
    return integer(name, getattr(config, name, None) or 0, least=0, most=most)


def _check_lengths(config: Any, prompts: Packed, options: Options) -> None:
    if options.drafts and len(prompts.lengths) > 1:
        raise hal.HalError("prompt_lookup_num_tokens is for one prompt at a time")
    limit, longest = rotary_limit(config), max(prompts.lengths) + options.new_tokens
    if limit is not None and longest - 1 > limit:
        raise hal.HalError(
            f"a sequence may reach {longest} tokens, and beyond {limit} this model's rope_type "
            "rotates a token by the length of its batch; lower max_new_tokens"
        )


def pass_on_arguments() -> None:
    """Have transformers give `generate` the arguments that its own decoding loops get.

    For any function in `custom_generate`, it drops the tokenizer, the streamer, the assistant and
    `synced_gpus`: stop strings then raise, and a streamer stays silent. This changes nothing for
    other calls.
    """
    mixin = import_transformers().GenerationMixin
    extract = mixin._extract_generation_mode_kwargs
    if getattr(extract, "serves", None) is generate:
        return

    @wraps(extract)
    def extract_all(model: Any, custom_generate: Any, *others: Any, **keywords: Any) -> Any:
        if getattr(custom_generate, "func", custom_generate) is not generate:  # or a partial of it
            return extract(model, custom_generate, *others, **keywords)
        usual = extract(model, None, *others, **keywords)
        return usual | extract(model, custom_generate, *others, **keywords)

    vars(extract_all)["serves"] = generate
    mixin._extract_generation_mode_kwargs = extract_all
