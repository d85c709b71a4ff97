"""One prompt of a call, and what it has produced so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.results import Finish
from hal.engines.transformers.sampling import NO_TOKEN


@dataclass
class Request:
    """One prompt, and what it has produced so far."""

    index: int
    tokens: list[int]  # The prompt, then the output.
    max_length: int
    end_tokens: frozenset[int]
    stops: Callable[[list[int]], bool] | None = None  # Whether tokens end in a stop string.
    logprobs: list[float] = field(default_factory=list)
    drafter: NgramDrafter | None = None
    finish: Finish | None = None
    error: str | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def prompt(self) -> list[int]:
        """The tokens that were given."""
        return self.tokens[: self.prompt_length]

    @property
    def done(self) -> bool:
        """Whether there is nothing more to generate."""
        return self.finish is not None

    def append(self, token: int, logprob: float) -> None:
        """Add a sampled token to the output, or fail if there is no good one."""
        if not math.isfinite(logprob):
            self.fail(
                f"the model's logits for position {len(self.tokens)} are not finite; "
                "the weights are damaged, or need a dtype of wider range"
            )
        elif token == NO_TOKEN:
            self.fail(f"the generation config bans every token at position {len(self.tokens)}")
        else:
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in self.end_tokens:
                self.finish = "eos"
            elif self.stops and self.stops(self.tokens):
                self.finish = "stop"
            elif len(self.tokens) == self.max_length:
                self.finish = "length"

    def fail(self, error: str) -> None:
        """End the output where it is."""
        self.error, self.finish = error, "error"
