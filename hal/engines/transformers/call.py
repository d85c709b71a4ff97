"""One call of `Engine.generate`: its checked requests, and the reports on them as they run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import hal
from hal.engines.transformers.decoding import Decoding, read_settings, stop_test
from hal.engines.transformers.encoding import encode, is_chat, name_prompts, plain
from hal.engines.transformers.request import Request
from hal.engines.transformers.results import Completion, GenerationError
from hal.engines.transformers.source import Source
from hal.engines.transformers.text import completion_text, ends_with_any, settled_text


@dataclass(frozen=True)
class Settings:
    """`Engine.generate` describes them."""

    max_new_tokens: int | Sequence[int] | Mapping[str, int]
    temperature: float
    top_p: float | None
    top_k: int | None
    seed: int
    stop: str | Sequence[str]
    chat: bool
    system: str | None
    ignore_eos: bool
    ignore_generation_config: bool

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, plain(value))
        integer("seed", self.seed)
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise hal.HalError(
                f"temperature is {self.temperature!r}; it must be finite and at least 0"
            )
        top_p = self.top_p
        if top_p is not None and not (isinstance(top_p, int | float) and 0 < top_p <= 1):
            raise hal.HalError(f"top_p is {top_p!r}; it must be above 0 and at most 1")
        if self.top_k is not None:
            integer("top_k", self.top_k, least=0)
        if self.cut_offs and not self.temperature:
            names = " and ".join(self.cut_offs)
            raise hal.HalError(f"{names} can only limit sampling: give a temperature above 0")
        if not isinstance(self.stop, Sequence) or not all(
            isinstance(each, str) and each for each in self.stop_strings
        ):
            raise hal.HalError(f"stop is {self.stop!r:.80}; it must be texts that are not empty")
        if not isinstance(self.system, str | None):
            raise hal.HalError(f"system is {self.system!r:.80}; it must be text")

    @property
    def cut_offs(self) -> dict[str, float]:
        given = {"top_p": self.top_p, "top_k": self.top_k}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def new_tokens(self, places: list[str]) -> list[int]:
        """The most for each prompt."""
        given: Any = self.max_new_tokens
        if isinstance(given, Mapping):
            if given.keys() != set(places):
                raise hal.HalError("max_new_tokens must have the same keys as the prompts")
            given = [given[place] for place in places]
        elif isinstance(given, str) or not isinstance(given, Sequence):
            return [integer("max_new_tokens", given, least=1)] * len(places)
        if len(given) != len(places):
            raise hal.HalError(
                f"max_new_tokens has {len(given)} entries, for {len(places)} prompts"
            )
        return [integer(f"{at}: max_new_tokens", each, least=1) for at, each in zip(places, given)]


def integer(name: str, value: object, *, least: int | None = None, most: int | None = None) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise hal.HalError(f"{name} is {value!r}; it must be an integer")
    if least is not None and value < least:
        raise hal.HalError(f"{name} is {value}; it must be at least {least}")
    if most is not None and value > most:
        raise hal.HalError(f"{name} is {value}; it must be at most {most}")
    return value


class Call:
    """Making one refuses any bad prompt or setting, and loads no weights."""

    def __init__(
        self, source: Source, prompts: Any, settings: Settings, device: torch.device
    ) -> None:
        self._source = source
        named = name_prompts(prompts)
        self._places = list(named)
        self._new_tokens = settings.new_tokens(self._places)
        chat = settings.chat or settings.system is not None
        encoded = [
            encode(source, prompt, place=place, chat=chat, system=settings.system)
            for place, prompt in named.items()
        ]

        stated = {} if settings.ignore_generation_config else read_settings(source)
        strings = stated.pop("stop_strings", [])
        self._stop_test = (
            stop_test(source, strings) if strings and not settings.ignore_eos else None
        )
        self._stop_texts = settings.stop_strings
        if self._stop_texts and source.tokenizer is None:
            raise hal.HalError("stop is given, and the model has no tokenizer to find it with")
        self.requests: list[Request] = []
        for index, (prompt, tokens) in enumerate(zip(named.values(), encoded)):
            ends: frozenset[int] = frozenset() if settings.ignore_eos else source.end_tokens
            if (chat or is_chat(prompt)) and not settings.ignore_eos:
                ends |= source.reply_end_tokens
            stops = partial(self._stops, prompt_length=len(tokens))
            length = len(tokens) + self._new_tokens[index]
            length = min(length, source.context or length)
            self.requests.append(
                Request(index=index, tokens=tokens, max_length=length, end_tokens=ends, stops=stops)
            )
        self.decoding = Decoding(
            source,
            stated | settings.cut_offs,
            device=device,
            temperature=settings.temperature,
            seed=settings.seed,
            has_end_tokens=any(request.end_tokens for request in self.requests),
        )
        self._streamed: dict[int, str] = {}  # the text so far of each request that is running
        self._turn = 0  # the first request whose completion has not been handed over

    def stream(self, advanced: Iterable[Request], on_text: Callable[[int, str], None]) -> None:
        """Report what these requests have added to their texts."""
        for request in advanced:
            sent = self._streamed.pop(request.index, "")
            tokens = _output(request)
            if request.done:
                text = completion_text(self._source.output_tokenizer, request.prompt, tokens)
            else:
                text = settled_text(self._source.output_tokenizer, request.prompt, tokens)
                self._streamed[request.index] = max(sent, text, key=len)
            if len(text) > len(sent):
                on_text(request.index, text[len(sent) :])

    def finished_in_turn(self) -> Iterator[Completion]:
        """The next completions, as far as their requests and all before them are done."""
        while self._turn < len(self.requests) and self.requests[self._turn].done:
            self._turn += 1
            yield self._completion(self.requests[self._turn - 1])

    def abandon(self) -> None:
        """Fail the unfinished requests that finished ones are waiting behind."""
        end = max((request.index + 1 for request in self.requests if request.done), default=0)
        for request in self.requests[self._turn : end]:
            if not request.done:
                request.fail("the run stopped before this prompt was finished")

    def raise_failures(self, completions: list[Completion]) -> None:
        failures = [
            f"{at}: {each.error}" for at, each in zip(self._places, completions) if each.error
        ]
        if failures:
            error = GenerationError(
                f"{len(failures)} of {len(completions)} prompts failed; the first is {failures[0]}"
            )
            error.completions = completions
            raise error

    def _stops(self, tokens: list[int], *, prompt_length: int) -> bool:
        if self._stop_test and self._stop_test(tokens):
            return True
        return bool(self._stop_texts) and ends_with_any(
            self._source.tokenizer, tokens, prompt_length=prompt_length, texts=self._stop_texts
        )

    def _completion(self, request: Request) -> Completion:
        assert request.finish is not None
        tokens, finish, text = _output(request), request.finish, None
        if finish == "length" and len(tokens) < self._new_tokens[request.index]:
            finish = "context"
        if self._source.output_tokenizer is not None:
            text = completion_text(self._source.output_tokenizer, request.prompt, tokens)
        return Completion(
            tokens=tokens, logprobs=request.logprobs, text=text, finish=finish, error=request.error
        )


def _output(request: Request) -> list[int]:
    """An interruption may have come between a token and its log-probability."""
    return request.tokens[request.prompt_length :][: len(request.logprobs)]
