"""From logits to tokens, under a generation config's penalties, bans, cut-offs and stop strings.

transformers builds the logits processors, as for its own `generate`. Each is a function of the
tokens so far, so it serves a draft's position as well as any other.
"""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hal import HalError
from hal.engines.transformers.request import Request
from hal.engines.transformers.sampling import NO_TOKEN, choose
from hal.engines.transformers.scheduler import Scheduled
from hal.engines.transformers.source import Source

# Other ways to search, each with the value that turns it off besides null.
_REFUSED = {
    "constraints": [],
    "dola_layers": [],
    "force_words_ids": [],
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
# The call's own arguments decide the first five. The others would hide damaged logits, or come
# after the last use of the scores.
_OVERRIDDEN = {
    "do_sample",
    "eos_token_id",
    "max_length",
    "num_return_sequences",
    "temperature",
    "remove_invalid_values",
    "renormalize_logits",
}
# Beyond these, float32 cannot divide by a temperature, and the cut-offs no longer change.
_COLDEST, _HOTTEST = 1e-30, 1e30


def read_settings(source: Source) -> dict[str, Any]:
    """The generation config's settings that have a value. Other ways to search are refused."""
    config = source.generation_config
    settings = {}
    for name in vars(type(config)()):  # Other keys mean nothing to transformers.
        value = getattr(config, name, None)
        if name.startswith("_") or name in _OVERRIDDEN or value in (None, [], _REFUSED.get(name)):
            continue
        if name in _REFUSED:
            raise _refusal(source, name, value, "which the engine does not do")
        # JSON may spell 2.0 as 2, which these processors refuse.
        whole = name.endswith("repetition_penalty") and isinstance(value, int)
        settings[name] = float(value) if whole else value
    return settings


def _refusal(source: Source, name: str, value: object, why: str) -> HalError:
    return HalError(
        f"the generation config of {source.name!r} sets {name} to {reprlib.repr(value)}, {why}; to "
        "generate without its settings, give --ignore-generation-config or "
        "ignore_generation_config=True"
    )


class Decoding:
    """The settings of one call, by their names in a `GenerationConfig`."""

    def __init__(
        self,
        source: Source,
        settings: Mapping[str, Any],
        *,
        device: torch.device,
        temperature: float,
        seed: int,
        has_end_tokens: bool,
    ) -> None:
        self._source, self._settings, self._device = source, dict(settings), device
        self._seed = seed if temperature > 0 else None
        self._sampling: dict[str, Any] = {}
        if temperature > 0:
            bounded = float(min(max(temperature, _COLDEST), _HOTTEST))
            self._sampling = {"do_sample": True, "temperature": bounded}
        ends = frozenset([0] if has_end_tokens else [])
        example = Request(index=0, tokens=[0], max_length=2, end_tokens=ends)
        for name in self._settings:
            self._try(name, example)
        penalties = self._processors(self._settings, example, device)
        self._penalised = bool(penalties)
        # The cut-offs come last and read no tokens, so one list serves a whole batch.
        self._cut_offs = self._processors(self._settings | self._sampling, example, device)
        del self._cut_offs[: len(penalties)]
        self._penalties: dict[int, Any] = {}  # of the latest step's requests

    def sample(self, logits: Tensor, step: list[Scheduled]) -> list[tuple[int, float]]:
        """A token and the model's log-probability of it, for each row of a step's logits.

        The log-probability is NaN in a row whose logits are not finite.
        """
        if not len(logits):
            return []
        logits = logits.float()
        scores = self._penalise(logits, step) if self._penalised else logits
        banned = scores.isneginf().all(dim=-1)
        if self._seed is not None:
            # A bad row fails by itself, and must not make a cut-off or a draw raise for all rows.
            best = scores.amax(dim=-1, keepdim=True)
            scores = torch.where(best.isfinite(), scores - best, 0)
            scores = self._cut_offs(scores.new_empty(len(scores), 0, dtype=torch.long), scores)
        places = [
            (each.request.index, len(each.request.tokens) + accepted)
            for each in step
            for accepted in range(each.samples)
        ]
        tokens = choose(scores, places=places, seed=self._seed)
        logprobs = logits.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
        return list(zip(tokens.masked_fill(banned, NO_TOKEN).tolist(), logprobs.tolist()))

    def _penalise(self, logits: Tensor, step: list[Scheduled]) -> Tensor:
        earlier, self._penalties = self._penalties, {}
        scores: list[Tensor] = []
        for each in step:
            request, row = each.request, each.row
            if not each.samples:
                continue
            penalties = earlier.get(request.index)
            if penalties is None:
                penalties = self._processors(self._settings, request, self._device)
            self._penalties[request.index] = penalties
            drafts = row.tokens[len(row.tokens) - row.drafts :]
            tokens = torch.tensor([request.tokens + drafts], device=self._device)
            for length in range(len(request.tokens), len(request.tokens) + each.samples):
                scores.append(penalties(tokens[:, :length], logits[len(scores), None].clone()))
        return torch.cat(scores)

    def _try(self, name: str, example: Request) -> None:
        """Some processors check their value only when they run, and some cannot fail safely on a
        GPU. So each is first run on the CPU, before the weights load."""
        value = self._settings[name]
        try:
            alone = self._processors({name: value} | self._sampling, example, torch.device("cpu"))
            alone(torch.tensor([example.tokens]), torch.zeros(1, self._source.vocabulary))
        except Exception as error:  # A value of the wrong type raises almost anything.
            raise _refusal(self._source, name, value, f"which is not valid ({error})") from error

    def _processors(self, settings: dict[str, Any], request: Request, device: torch.device) -> Any:
        library = self._source.library
        config = library.GenerationConfig()
        vars(config).update(settings)
        ends = sorted(token for token in request.end_tokens if token < self._source.vocabulary)
        config.eos_token_id = ends or None
        if not ends:
            config.exponential_decay_length_penalty = None
        config.max_length = request.max_length
        if config.min_new_tokens is not None:
            config.min_length = None
        # These methods read only a model's configuration, so they need not wait for its weights.
        builder = library.GenerationMixin()
        builder.config = self._source.config
        builder._prepare_special_tokens(config, device=device)
        return builder._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=request.prompt_length,
            encoder_input_ids=torch.tensor([request.prompt], device=device),
            device=device,
        )


def stop_test(source: Source, strings: Any) -> Callable[[list[int]], bool]:
    """What tells whether a sequence's last token completed one of the config's stop strings."""
    if source.tokenizer is None:
        raise _refusal(source, "stop_strings", strings, "and there is no tokenizer to find them")
    try:
        criteria = source.library.StopStringCriteria(source.tokenizer, strings)
    except Exception as error:
        raise _refusal(source, "stop_strings", strings, f"which is not valid ({error})") from error

    def stops(tokens: list[int]) -> bool:
        return bool(criteria(torch.tensor([tokens[-criteria.maximum_token_len :]]), None))

    return stops
