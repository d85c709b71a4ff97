"""The engine's front: check the request, load on first use, and step until every prompt is done."""

import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

import hal
from hal.engines.transformers.checkpoint import Checkpoint
from hal.engines.transformers.decoding import Decoding, read_settings, stop_test
from hal.engines.transformers.encoding import encode, name_prompts
from hal.engines.transformers.forward import Forward
from hal.engines.transformers.model import PackedModel
from hal.engines.transformers.pool import Pool
from hal.engines.transformers.results import Completion, GenerationError, Stats
from hal.engines.transformers.sampling import sample
from hal.engines.transformers.scheduler import Request, Scheduler
from hal.engines.transformers.sizing import Caches, Sizes
from hal.engines.transformers.text import completion_text

_log = logging.getLogger(__name__)

Prompt = str | Sequence[int]
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOST_DRAFTS, _MOST_LANES = 63, 64  # `open` would say so too, but only after the weights load.


class Engine:
    """Generates with a Hugging Face checkpoint whose sequence mixers run on hal.

    Construction reads only the configuration. The weights load in the first `generate`, once its
    prompts are known to be good. One engine serves one call at a time, and refuses a second.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        driver: What `hal.select` returned; by default the best driver present.
        dtype: float32, bfloat16 or float16, or its name. By default float32 on a CPU, and on an
            accelerator the checkpoint's own, or bfloat16 if it states none.
        max_batch_tokens: The most tokens in one step. Longer prompts are cut.
        max_sequences: The most sequences in one step.
        drafts: The most n-gram drafts to verify per sequence and step.
        micro_batches: Run each step as up to this many parts, one after another.
        eager: Capture no graphs. A GPU otherwise replays decode and verify steps that are not
            cut into micro-batches.
        cache_tokens: Cap each paged cache at this many tokens, rounded up to a page. By default
            only free memory does.
        random_weights: A seed, to draw the weights instead of reading them.

    Attributes:
        stats: The totals of the running or latest call.

    Raises:
        hal.HalError: For a bad argument, or a model that would be computed wrongly.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        driver: hal.Driver | None = None,
        dtype: torch.dtype | str | None = None,
        max_batch_tokens: int = 2048,
        max_sequences: int = 64,
        drafts: int = 0,
        micro_batches: int = 1,
        eager: bool = False,
        cache_tokens: int | None = None,
        random_weights: int | None = None,
    ) -> None:
        self._max_tokens = _integer("max_batch_tokens", max_batch_tokens, 1)
        self._max_rows = _integer("max_sequences", max_sequences, 1)
        # Neither drafts nor parts can outnumber a step's tokens.
        self._drafts = min(_integer("drafts", drafts, 0, _MOST_DRAFTS), max_batch_tokens - 1)
        self._parts = min(
            _integer("micro_batches", micro_batches, 1, _MOST_LANES), max_batch_tokens
        )
        if cache_tokens is not None:
            _integer("cache_tokens", cache_tokens, 1)
        if random_weights is not None:
            _integer("random_weights, a seed,", random_weights)
        self._cache_tokens, self._eager = cache_tokens, eager
        self._weight_seed = random_weights
        chosen = None if dtype is None else _dtype(dtype)
        self._driver = driver or hal.select()
        self._checkpoint = Checkpoint(model)
        self._dtype = chosen or self._default_dtype()
        self._opened: tuple[Forward, Sizes, Sizes] | None = None  # With wanted and actual.
        self._busy = threading.Lock()
        self.stats = Stats()

    def generate(
        self,
        prompts: Sequence[Prompt] | Mapping[str, Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool = False,
        ignore_eos: bool = False,
        ignore_generation_config: bool = False,
        progress: Callable[[Stats], None] | None = None,
        on_completion: Callable[[int, Completion], None] | None = None,
    ) -> list[Completion]:
        """Continue every prompt, and return the completions in the same order.

        Args:
            prompts: Each is text or token ids. In a mapping, the keys name them in refusals. A
                tokenizer's output stands for its texts, without their padding.
            max_new_tokens: The most tokens for one prompt. The model's context also ends one.
            temperature: 0 takes the likeliest token; more samples.
            seed: With a prompt's index, fixes its samples, whatever the batching and drafts.
            chat: Send each text as a user's message, through the chat template.
            ignore_eos: Carry on past end tokens and stop strings.
            ignore_generation_config: Take only the end tokens from generation_config.json.
            progress: Called after every step.
            on_completion: Called with each prompt's index and completion, in order, as soon as its
                turn comes. If the call is interrupted, it still gets every finished one; an
                unfinished one before those comes with an `error`.

        Raises:
            hal.HalError: For a bad argument or prompt, before any work.
            GenerationError: At the end, if some prompts failed. It holds all the completions.
        """
        _integer("max_new_tokens", max_new_tokens, 1)
        _integer("seed", seed)
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise hal.HalError(f"temperature is {temperature!r}; it must be finite and at least 0")
        with self._one_call(), torch.no_grad():
            checkpoint = self._checkpoint
            named = name_prompts(prompts)
            encoded = [encode(checkpoint, each, place, chat) for place, each in named.items()]
            self.stats = Stats()
            if not encoded:
                return []

            settings = {} if ignore_generation_config else read_settings(checkpoint)
            end_tokens: frozenset[int] = frozenset()
            stops = None
            if not ignore_eos:
                end_tokens = checkpoint.chat_end_tokens if chat else checkpoint.end_tokens
                stops = stop_test(checkpoint, settings)
            decoding = Decoding(
                checkpoint, settings, end_tokens, self._driver.device, sampling=temperature > 0
            )
            requests = []
            for index, tokens in enumerate(encoded):
                length = len(tokens) + max_new_tokens
                length = min(length, checkpoint.context or length)
                requests.append(Request(index, tokens, length, end_tokens, stops))

            completions = []
            steps = self._steps(requests, decoding, temperature, seed)
            for request in _in_order(requests, steps, progress):
                completions.append(self._completion(request, max_new_tokens))
                if on_completion:
                    on_completion(request.index, completions[-1])
        _raise_failures(list(named), completions)
        return completions

    def explain(self) -> str:
        """Say which kernels served the latest call, and why others declined."""
        if self._opened is None:
            raise hal.HalError("no kernels are chosen until the first call to generate")
        return self._opened[0].runtime.explain()

    @cached_property
    def _module(self) -> Any:
        return self._checkpoint.load(self._dtype, self._driver.device, self._weight_seed)

    @cached_property
    def _model(self) -> PackedModel:
        return PackedModel(self._module)

    @cached_property
    def _caches(self) -> Caches:
        return Caches(self._model, self._driver)

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return self._checkpoint.tokenizer
        except hal.HalError as error:  # Only prompts of token ids get this far without one.
            _log.warning("the output has no text: %s", error)
            return None

    def _default_dtype(self) -> torch.dtype:
        if self._driver.device.type == "cpu":
            return torch.float32
        config = self._checkpoint.config
        stated = config.dtype or config.get_text_config().dtype
        return _DTYPES.get(str(stated).removeprefix("torch."), torch.bfloat16)

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        """Two calls would hand out the same pages."""
        if not self._busy.acquire(blocking=False):
            raise hal.HalError("this engine is in another call to generate; use one for each")
        try:
            yield
        finally:
            self._busy.release()

    def _steps(
        self, requests: list[Request], decoding: Decoding, temperature: float, seed: int
    ) -> Iterator[Stats]:
        """Run the requests, and yield the totals after each step."""
        # The last token of a sequence is sampled and never run.
        forward, sizes = self._reserve([request.max_length - 1 for request in requests])
        pool = Pool(self._caches.groups, sizes.pages, sizes.limits.rows)
        scheduler = Scheduler(requests, pool, sizes.limits.tokens, self._drafts, self.stats)
        start = time.perf_counter()
        while rows := scheduler.schedule():
            logits = forward(rows)
            places = [
                (row.request.index, len(row.request.tokens) + offset)
                for row in rows
                for offset in range(row.samples)
            ]
            penalised = decoding.penalise(logits, rows)
            samples = sample(logits, places, temperature, seed, penalised, decoding.cut_off)
            scheduler.commit(rows, samples)
            self.stats.seconds += time.perf_counter() - start
            yield self.stats
            start = time.perf_counter()

    def _reserve(self, lengths: list[int]) -> tuple[Forward, Sizes]:
        """Keep the open runtime if it is large enough; otherwise open one sized to this call."""
        rows = min(len(lengths), self._max_rows, self._max_tokens)
        tokens = min(self._max_tokens, max(rows * max(lengths), 1 + self._drafts))
        limits = hal.Limits(
            rows=rows, tokens=tokens, context=max(lengths), drafts=self._drafts, lanes=self._parts
        )
        wanted = self._caches.wanted(limits, lengths, self._cache_tokens)
        if self._opened is None or not self._opened[1].cover(wanted):
            self._close()
            sizes = self._caches.affordable(wanted)
            forward = Forward(self._model, self._caches.open(sizes), self._eager)
            self._opened = (forward, wanted, sizes)
        return self._opened[0], self._opened[2]

    def _close(self) -> None:
        """Give the old caches back to the device, so that their memory counts as free."""
        if self._opened is not None:
            self._opened = None
            gc.collect()
            if self._driver.device.type != "cpu":
                torch.accelerator.empty_cache()

    def _completion(self, request: Request, max_new_tokens: int) -> Completion:
        assert request.finish is not None
        # An interruption may have come between a token and its log-probability.
        tokens = request.tokens[request.prompt_length :][: len(request.logprobs)]
        finish = request.finish
        if finish == "length" and len(tokens) < max_new_tokens:
            finish = "context"
        text = None
        if self._tokenizer is not None:
            text = completion_text(self._tokenizer, request.prompt, tokens)
        return Completion(tokens, request.logprobs, text, finish, request.error)


def _in_order(
    requests: list[Request], steps: Iterator[Stats], progress: Callable[[Stats], None] | None
) -> Iterator[Request]:
    """Take the steps, and yield each request once it and all before it are done."""
    turn = 0
    try:
        for stats in steps:
            while turn < len(requests) and requests[turn].done:
                turn += 1
                yield requests[turn - 1]
            if progress:
                progress(stats)
    except (Exception, KeyboardInterrupt):
        # Finished requests may be waiting behind unfinished ones, which then keep their places.
        end = max((request.index + 1 for request in requests if request.done), default=0)
        for request in requests[turn:end]:
            if not request.done:
                request.fail("the run stopped before this prompt was finished")
            yield request
        raise


def _raise_failures(places: list[str], completions: list[Completion]) -> None:
    failures = [f"{place}: {each.error}" for place, each in zip(places, completions) if each.error]
    if failures:
        error = GenerationError(
            f"{len(failures)} of {len(completions)} prompts failed; the first is {failures[0]}"
        )
        error.completions = completions
        raise error


def _integer(name: str, value: int, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise hal.HalError(f"{name} is {value!r}; it must be an integer")
    if least is not None and value < least:
        raise hal.HalError(f"{name} is {value}; it must be at least {least}")
    if most is not None and value > most:
        raise hal.HalError(f"{name} is {value}; it must be at most {most}")
    return value


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise hal.HalError(f"dtype is {name!r}; it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]
