"""What a call to `Engine.generate` reports."""

from dataclasses import dataclass
from typing import Literal

from hal import HalError

Finish = Literal["eos", "stop", "length", "context", "error"]


@dataclass(frozen=True)
class Completion:
    """What one prompt produced.

    Attributes:
        tokens: The generated ids, with the end token if one stopped the sequence.
        logprobs: The model's natural-log probability of each, before any temperature.
        text: What the tokens add to the prompt's text, without special tokens, or None where there
            is no tokenizer.
        finish: What stopped it: an end token, a stop string, `max_new_tokens`, the model's
            context, or an error.
        error: Why it is incomplete, if `finish` is "error". The tokens before that are good.
    """

    tokens: list[int]
    logprobs: list[float]
    text: str | None
    finish: Finish
    error: str | None = None


class GenerationError(HalError):
    """Some prompts failed, and the others ran to their end.

    Attributes:
        completions: One for each prompt, in order. Those that failed have an `error`.
    """

    completions: list[Completion]


@dataclass
class Stats:
    """Running totals of one call.

    Attributes:
        finished: Prompts that are complete, or have failed.
        generated: Tokens produced.
        computed: Tokens run through the model, with prompts, drafts and recomputation.
        cached: Tokens that the prefix cache had, and that were not run.
        drafted: Draft tokens proposed.
        accepted: Draft tokens that became output.
        preempted: Times that a sequence gave up its cache, to be recomputed.
        seconds: Time spent in steps, with capturing graphs but without loading and compiling.
    """

    finished: int = 0
    generated: int = 0
    computed: int = 0
    drafted: int = 0
    accepted: int = 0
    preempted: int = 0
    seconds: float = 0.0
    cached: int = 0
