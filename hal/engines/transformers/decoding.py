"""Apply a checkpoint's generation config: its penalties, bans, cut-offs and stop strings.

The arithmetic is that of transformers' logits processors, in the order of its `generate`. Each is a
function of the tokens so far, so it serves a draft's position as well as any other.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal import HalError
from hal.engines.transformers.checkpoint import Checkpoint
from hal.engines.transformers.scheduler import Request, Row

Processor = Callable[[Tensor, Tensor], Tensor]  # Tokens [N, T] and scores [N, vocabulary].

_PENALTIES = (
    "sequence_bias",
    "encoder_repetition_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
)
_NEED_END_TOKENS = ("min_length", "min_new_tokens", "exponential_decay_length_penalty")
# For sampling only. Each has its processor's name in transformers.
_CUTOFFS = {
    "top_h": "TopHLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}
# The values that turn a setting off, besides null and an empty list.
_OFF = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "repetition_penalty": 1,
    "token_healing": False,
    "top_k": 0,
    "top_p": 1,
    "typical_p": 1,
}
# Any setting that is in none of these tables is refused, such as one from a newer transformers.
_NOT_APPLIED = {
    # The call's own arguments decide these.
    "do_sample",
    "temperature",
    "max_length",
    "max_new_tokens",
    "max_time",
    "num_return_sequences",
    # Only beam search reads these.
    "early_stopping",
    "length_penalty",
    "num_beam_groups",
    "diversity_penalty",
    "low_memory",
    # These change how transformers computes or returns the tokens, and not which they are.
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "continuous_batching_config",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "return_dict_in_generate",
    "renormalize_logits",
    "remove_invalid_values",
    "use_mtp",
    "is_assistant",
    "speculation_type",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "assistant_lookbehind",
    "target_lookbehind",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "transformers_version",
}


def read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that change which tokens come out, or refuse those that are not built."""
    config = checkpoint.generation_config
    settings = {}
    for name in vars(type(config)()):  # Other keys mean nothing to transformers.
        value = getattr(config, name, None)
        if not name.startswith("_") and value not in (None, [], _OFF.get(name)):
            settings[name] = value
    if "min_new_tokens" in settings:
        settings.pop("min_length", None)
    known = {*_PENALTIES, *_CUTOFFS, *_NOT_APPLIED, "stop_strings"}
    if unknown := [name for name in settings if name not in known]:
        raise _refusal(checkpoint, unknown[0], "which the engine does not do")
    return settings


def _refusal(checkpoint: Checkpoint, name: str, why: str) -> HalError:
    value = reprlib.repr(getattr(checkpoint.generation_config, name))
    return HalError(
        f"the generation config of {checkpoint.name!r} sets {name} to {value}, {why}; to generate "
        "without its settings, give --ignore-generation-config or ignore_generation_config=True"
    )


class Decoding:
    """The settings that `read_settings` returned, for one call."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: dict[str, Any],
        end_tokens: frozenset[int],
        device: torch.device,
        sampling: bool,
    ) -> None:
        self._checkpoint, self._settings, self._device = checkpoint, settings, device
        self._end_tokens = sorted(token for token in end_tokens if token < checkpoint.vocabulary)
        self._penalties = [
            name
            for name in _PENALTIES
            if name in settings and (self._end_tokens or name not in _NEED_END_TOKENS)
        ]
        self._processors: dict[int, list[Processor]] = {}  # Of the latest step's requests.
        self._cutoffs = [
            self._tried(name) for name in _CUTOFFS if sampling and name in self._settings
        ]
        for name in self._penalties:
            self._tried(name)

    def penalise(self, logits: Tensor, rows: list[Row]) -> Tensor | None:
        """Return the scores of a step's logits, or None if no setting changes them."""
        if not self._penalties or not len(logits):
            return None
        earlier, self._processors = self._processors, {}
        scores: list[Tensor] = []
        for row in rows:
            if not row.samples:
                continue
            request = row.request
            processors = earlier.get(request.index) or [
                self._processor(name, request) for name in self._penalties
            ]
            self._processors[request.index] = processors
            drafts = row.tokens[len(row.tokens) - row.drafts :]
            tokens = torch.tensor([request.tokens + drafts], device=self._device)
            for accepted in range(row.samples):
                score = logits[len(scores), None].float()
                for processor in processors:
                    score = processor(tokens[:, : len(request.tokens) + accepted], score)
                scores.append(score)
        return torch.cat(scores)

    @property
    def cut_off(self) -> Callable[[Tensor], Tensor] | None:
        """What sets the tempered scores of unlikely tokens to -inf, if any setting does."""
        return self._cut_off if self._cutoffs else None

    def _cut_off(self, scores: Tensor) -> Tensor:
        no_tokens = scores.new_empty(len(scores), 0, dtype=torch.long)
        for processor in self._cutoffs:
            scores = processor(no_tokens, scores)
        return scores

    def _tried(self, name: str) -> Any:
        """Some processors check their value only when they run, and some cannot fail safely on a
        GPU. So each is first run on the CPU, before the weights load."""
        request = Request(0, [0], max_length=2, end_tokens=frozenset())
        scores = torch.zeros(1, self._checkpoint.vocabulary)
        try:
            self._processor(name, request, "cpu")(torch.tensor([request.tokens]), scores)
        except Exception as error:  # A value of the wrong type raises almost anything.
            raise _refusal(self._checkpoint, name, f"which is not valid ({error})") from error
        return self._processor(name, request)

    def _processor(self, name: str, request: Request, device: str | None = None) -> Any:
        transformers = self._checkpoint.library

        value, ends = self._settings[name], self._end_tokens
        device = device or str(self._device)
        start = request.prompt_length
        match name:
            case "sequence_bias":
                biases = {tuple(tokens): float(bias) for tokens, bias in value}
                return transformers.SequenceBiasLogitsProcessor(biases)
            case "encoder_repetition_penalty":
                prompt = torch.tensor([request.prompt], device=device)
                return transformers.EncoderRepetitionPenaltyLogitsProcessor(float(value), prompt)
            case "repetition_penalty":
                return transformers.RepetitionPenaltyLogitsProcessor(float(value))
            case "no_repeat_ngram_size":
                return transformers.NoRepeatNGramLogitsProcessor(value)
            case "encoder_no_repeat_ngram_size":
                prompt = torch.tensor([request.prompt], device=device)
                return transformers.EncoderNoRepeatNGramLogitsProcessor(value, prompt)
            case "bad_words_ids":
                return transformers.NoBadWordsLogitsProcessor(value, ends)
            case "min_length":
                return transformers.MinLengthLogitsProcessor(value, ends, device)
            case "min_new_tokens":
                return transformers.MinNewTokensLengthLogitsProcessor(start, value, ends, device)
            case "forced_bos_token_id":
                return transformers.ForcedBOSTokenLogitsProcessor(value)
            case "forced_eos_token_id":
                return transformers.ForcedEOSTokenLogitsProcessor(request.max_length, value, device)
            case "exponential_decay_length_penalty":
                after, factor = value
                return transformers.ExponentialDecayLengthPenalty(
                    (after, float(factor)), ends, start
                )
            case "suppress_tokens":
                return transformers.SuppressTokensLogitsProcessor(value, device)
            case "begin_suppress_tokens":
                if start == 1 and "forced_bos_token_id" in self._settings:
                    start += 1  # The first token is forced, so the second one begins.
                return transformers.SuppressTokensAtBeginLogitsProcessor(value, start, device)
            case "eta_cutoff":
                return transformers.EtaLogitsWarper(value, device=device)
            case _:
                return getattr(transformers, _CUTOFFS[name])(value)


def stop_test(
    checkpoint: Checkpoint, settings: dict[str, Any]
) -> Callable[[list[int]], bool] | None:
    """What tells whether a sequence's last token completed a stop string, if there are any."""
    if "stop_strings" not in settings:
        return None
    if checkpoint.tokenizer is None:
        raise _refusal(checkpoint, "stop_strings", "and there is no tokenizer to find them with")
    try:
        criteria = checkpoint.library.StopStringCriteria(
            checkpoint.tokenizer, settings["stop_strings"]
        )
    except Exception as error:
        raise _refusal(checkpoint, "stop_strings", f"which is not valid ({error})") from error

    def stops(tokens: list[int]) -> bool:
        return bool(criteria(torch.tensor([tokens[-criteria.maximum_token_len :]]), None))

    return stops
