"""The engine's front: check the request, load on first use, and step until every prompt is done."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import torch

import hal
from hal.engines.transformers.call import Call, Settings, integer
from hal.engines.transformers.checkpoint import Checkpoint
from hal.engines.transformers.drafts import MOST_DRAFTS
from hal.engines.transformers.memory import Budget, require_room
from hal.engines.transformers.model import (
    PackedModel,
    checked_driver,
    device_of,
    driver_for,
    fingerprint,
    weight_versions,
)
from hal.engines.transformers.request import Request
from hal.engines.transformers.results import Completion, Stats
from hal.engines.transformers.runner import Runner, return_memory
from hal.engines.transformers.scheduler import Scheduled, Scheduler
from hal.engines.transformers.source import LoadedModel, Source

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOST_LANES = 64  # `open` would say so too, but only after the weights load.
_LEAST_CONTEXT = 2**15  # so that a growing chat seldom needs another runtime


class Engine:
    """Generates with a Hugging Face model whose sequence mixers run on hal.

    Construction reads only the configuration. A checkpoint's weights load in the first `generate`,
    once its prompts are known to be good. What one call computed stays cached for the next. One
    engine serves one call at a time, and refuses a second.

    Args:
        model: A folder, a name on the Hugging Face Hub, or a model that is already loaded.
        tokenizer: By default that of the model's checkpoint.
        driver: What `hal.select` returned; by default the best one, on a loaded model's device.
        dtype: float32, bfloat16 or float16, or its name. By default float32 on a CPU, and on an
            accelerator the checkpoint's own, or bfloat16 if it states none.
        max_batch_tokens: The most tokens in one step. Longer prompts are cut.
        max_sequences: The most sequences in one step.
        drafts: The most n-gram drafts to verify per sequence and step.
        micro_batches: Run each step as up to this many parts, one after another.
        eager: Capture no graphs. A GPU otherwise replays decode and verify steps that are not
            cut into micro-batches.
        memory: The caches' budget, such as "8GiB". By default it is sized to the calls.
        cache_tokens: The budget as a number of tokens, in place of `memory`.
        random_weights: A seed, to draw the weights instead of reading them.

    Attributes:
        stats: The totals of the running or latest call.

    Raises:
        hal.HalError: For a bad argument, or a model that would be computed wrongly.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        *,
        tokenizer: Any = None,
        driver: hal.Driver | None = None,
        dtype: torch.dtype | str | None = None,
        max_batch_tokens: int = 2048,
        max_sequences: int = 64,
        drafts: int = 0,
        micro_batches: int = 1,
        eager: bool = False,
        memory: int | str | None = None,
        cache_tokens: int | None = None,
        random_weights: int | None = None,
    ) -> None:
        # Neither rows, drafts nor parts can outnumber a step's tokens.
        self._tokens = tokens = integer("max_batch_tokens", max_batch_tokens, least=1)
        self._rows = min(integer("max_sequences", max_sequences, least=1), tokens)
        self._drafts = min(integer("drafts", drafts, least=0, most=MOST_DRAFTS), tokens - 1)
        self._lanes = min(
            integer("micro_batches", micro_batches, least=1, most=_MOST_LANES), tokens
        )
        if cache_tokens is not None:
            cache_tokens = integer("cache_tokens", cache_tokens, least=1)
            if memory is not None:
                raise hal.HalError("give memory or cache_tokens, not both")
        if random_weights is not None:
            random_weights = integer("random_weights, a seed,", random_weights)
        self._budget, self._eager = Budget(memory=memory, cache_tokens=cache_tokens), eager
        chosen = None if dtype is None else _dtype(dtype)

        self._source: Source
        if isinstance(model, str | os.PathLike):
            self._driver = hal.select() if driver is None else checked_driver(driver)
            self._source = Checkpoint(model, tokenizer=tokenizer, random_weights=random_weights)
            self._dtype = chosen or self._default_dtype()
        else:
            self._source = LoadedModel(model, tokenizer=tokenizer)
            self._driver = driver_for(device_of(model), driver)
            self._dtype = _dtype(str(model.dtype))
            if chosen not in (None, self._dtype) or random_weights is not None:
                raise hal.HalError(
                    f"a loaded model keeps its weights, which are {self._dtype}; leave out dtype "
                    "and random_weights"
                )
        self._runner: Runner | None = None
        self._sized_for = 0  # the bytes that were wanted when the runner was made
        self._fingerprint: list[Any] = []
        self._busy = threading.Lock()
        self.stats = Stats()

    def generate(
        self,
        prompts: Sequence[Prompt] | Mapping[str, Prompt],
        *,
        max_new_tokens: int | Sequence[int] | Mapping[str, int] = 64,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        chat: bool = False,
        system: str | None = None,
        ignore_eos: bool = False,
        ignore_generation_config: bool = False,
        progress: Callable[[Stats], None] | None = None,
        on_text: Callable[[int, str], None] | None = None,
        on_completion: Callable[[int, Completion], None] | None = None,
    ) -> list[Completion]:
        """Continue every prompt, and return the completions in the same order.

        Args:
            prompts: Each is text, token ids or a list of chat messages. In a mapping, the keys name
                them in refusals. A tokenizer's output stands for its texts, without their padding.
            max_new_tokens: The most tokens for any prompt, or for each. The context also ends one.
            temperature: 0 takes the likeliest token; more samples.
            top_p, top_k: Cut-offs for sampling, in place of the generation config's.
            seed: With a prompt's index, fixes its samples, whatever the batching and drafts.
            stop: Texts that end a completion, besides the generation config's.
            chat: Send each text as a user's message, through the chat template.
            system: A system message to put first in each chat. It implies `chat`.
            ignore_eos: Carry on past end tokens and the generation config's stop strings.
            ignore_generation_config: Take only the end tokens from the generation config.
            progress: Called after every step.
            on_text: Called with a prompt's index and each new piece of its text, as it comes.
            on_completion: Called with each prompt's index and completion, in order, as soon as its
                turn comes. If the call is interrupted, it still gets every finished one; an
                unfinished one before those comes with an `error`.

        Raises:
            hal.HalError: For a bad argument or prompt, before any work.
            GenerationError: At the end, if some prompts failed. It holds all the completions.
        """
        settings = Settings(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            chat=chat,
            system=system,
            ignore_eos=ignore_eos,
            ignore_generation_config=ignore_generation_config,
        )
        completions: list[Completion] = []

        def hand_over() -> None:
            for completion in call.finished_in_turn():
                completions.append(completion)
                if on_completion:
                    on_completion(len(completions) - 1, completion)

        with self._one_call(), torch.no_grad():
            call = Call(self._source, prompts, settings, self._driver.device)
            if on_text and self.tokenizer is None:
                raise hal.HalError("on_text needs a tokenizer, and the model has none")
            self.stats = Stats()
            with closing(self._steps(call)) as steps:
                try:
                    for advanced in steps:
                        if on_text:
                            call.stream(advanced, on_text)
                        hand_over()
                        if progress:
                            progress(self.stats)
                except (Exception, KeyboardInterrupt):
                    call.abandon()
                    hand_over()
                    raise
        call.raise_failures(completions)
        return completions

    @property
    def tokenizer(self) -> Any:
        """The one that gives completions their text, or None."""
        return self._source.output_tokenizer

    def explain(self) -> str:
        """Say which kernels served the latest call, why others declined, and how memory is cut."""
        if self._runner is None:
            raise hal.HalError("no kernels are chosen until the first call to generate")
        return self._runner.pool.explain()

    @cached_property
    def _module(self) -> Any:
        return self._source.load(self._dtype, self._driver.device)

    def _default_dtype(self) -> torch.dtype:
        if self._driver.device.type == "cpu":
            return torch.float32
        config = self._source.config
        stated = config.dtype or config.get_text_config().dtype
        return _DTYPES.get(str(stated).removeprefix("torch."), torch.bfloat16)

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise hal.HalError("this engine is in another call to generate; use one for each")
        try:
            yield
        finally:
            self._busy.release()

    def _steps(self, call: Call) -> Generator[list[Request], None, None]:
        """Run the requests, and after each step yield those that it sampled for."""
        if not call.requests:
            return
        # The last token of a sequence is sampled and never run.
        runner = self._find_runner([request.max_length - 1 for request in call.requests])
        with closing(Scheduler(call.requests, runner.pool, self.stats)) as scheduler:
            start = time.perf_counter()
            while step := scheduler.schedule():
                scheduler.commit(step, call.decoding.sample(_logits(runner, step), step))
                self.stats.seconds += time.perf_counter() - start
                yield [each.request for each in step if each.samples]
                start = time.perf_counter()

    def _find_runner(self, lengths: list[int]) -> Runner:
        """Keep the runner, with its prefixes, if it serves this call; otherwise make another."""
        context = max(_LEAST_CONTEXT, 2 * max(lengths))
        limits = hal.Limits(
            rows=self._rows,
            tokens=self._tokens,
            context=min(context, self._source.context or context),
            drafts=self._drafts,
            lanes=self._lanes,
        )
        marks = self._marks()
        if self._runner is not None and not (marks == self._fingerprint and self._serves(lengths)):
            self._runner = None
            return_memory(self._driver.device)
        if self._runner is None:
            driver_for(device_of(self._module), self._driver)  # A loaded model may have moved.
            self._runner = Runner(
                PackedModel(self._module),
                self._driver,
                limits,
                budget=lambda runtime: self._budget.granted(runtime, lengths),
                eager=self._eager,
            )
            self._sized_for = self._budget.wanted(self._runner.runtime, lengths)
            self._fingerprint = self._marks()
        require_room(self._runner.runtime, self._runner.memory, max(lengths))
        return self._runner

    def _marks(self) -> list[Any]:
        return [fingerprint(self._module), weight_versions(self._module)]

    def _serves(self, lengths: list[int]) -> bool:
        assert self._runner is not None
        runtime, memory = self._runner.runtime, self._runner.memory
        if max(lengths) > runtime.limits.context:
            return False
        if self._budget.memory is not None:
            return True
        # Where free memory held the last pool back, another would be no larger.
        return self._budget.wanted(runtime, lengths) <= max(memory, self._sized_for)


def _logits(runner: Runner, step: list[Scheduled]) -> torch.Tensor:
    """Of each row's last `samples` tokens, in row order."""
    tokens: list[int] = []
    positions: list[int] = []
    keep: list[int] = []
    for each in step:
        tokens += each.row.tokens
        positions += range(each.past, each.past + len(each.row.tokens))
        keep += range(len(tokens) - each.samples, len(tokens))
    rows = [each.row for each in step]
    return runner.logits(rows, inputs=torch.tensor([tokens, positions]), keep=keep)


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise hal.HalError(f"dtype is {name!r}; it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]
