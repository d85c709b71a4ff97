"""A batch whose rows all gain one token at a time, as in transformers' `generate`.

The tokens stay on the device, so a step never waits for them. The pool is therefore told only how
many there are, and caches no prefix.
"""

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hal
from hal.engines.transformers import graphs
from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.model import PackedModel, device_of, driver_for, fingerprint
from hal.engines.transformers.padded import Packed
from hal.engines.transformers.runner import (
    CACHE_SHARE,
    Row,
    Runner,
    free_memory,
    pieces,
    return_memory,
)

STEP_TOKENS = 2048
# Caches are first made for this many new tokens, and four times as many whenever they fill up.
FIRST_ROOM = 1024
_LEAST_CONTEXT = 8192
_KEPT_SHARE = 0.1  # of the free memory: larger caches are dropped at the end of a call


@dataclass(frozen=True)
class Options:
    step_tokens: int
    drafts: int
    longest_match: int  # of the n-grams by which drafts are found
    new_tokens: int  # the most that a row may gain


@dataclass(frozen=True)
class _Idle:
    """A runner between calls. Its graphs hold only while the model's fingerprint does."""

    runner: Runner
    key: list[Any]


_IDLE: "weakref.WeakKeyDictionary[Any, _Idle]" = weakref.WeakKeyDictionary()


class Lockstep:
    """Call `start`, then `advance` with each step's tokens, then `close`.

    The first two return logits [rows, vocabulary], which last until the next call.
    """

    def __init__(
        self, module: Any, *, driver: hal.Driver | None, eager: bool, images: bool
    ) -> None:
        self._module, self._eager = module, eager
        self._choice: Hashable = (
            type(driver).__name__,
            getattr(driver, "device", None),
            eager,
            images,
        )
        self._runner: Runner | None = None
        self._known_key: list[Any] | None = None
        idle = _IDLE.pop(module, None)
        if idle is not None and idle.key == self._key():
            self._runner, self._known_key = idle.runner, idle.key
            self.driver, self.model = idle.runner.runtime.driver, idle.runner.model
        else:
            self.driver = driver_for(device_of(module), driver)
            self.model = PackedModel(module, images=images)
        self._sequences: list[hal.Sequence] = []
        self._generated: list[Tensor] = []
        self._room = 0  # new tokens for which the caches were made
        self._history: list[int] = []  # of the one row that has drafts
        self._verified: deque[tuple[int, Tensor]] = deque()  # drafts, and the logits after each

    def start(self, prompts: Packed, options: Options) -> Tensor:
        self._prompts, self._options, self._rows = prompts, options, len(prompts.lengths)
        self._first_positions = prompts.next_positions()
        self._drafter = NgramDrafter(options.longest_match)
        if options.drafts and "input_ids" in prompts.by_token:
            self._history = prompts.by_token["input_ids"][0].tolist()
        return self._compute_all(room=FIRST_ROOM)

    def advance(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self.driver.device)
        self._generated.append(tokens)
        if self._options.drafts:
            self._history.append(int(tokens))
        if len(self._generated) > self._room:
            return self._compute_all(room=4 * len(self._generated))
        assert self._runner is not None
        positions = self._first_positions + (len(self._generated) - 1)
        if self._options.drafts:
            return self._verify(self._runner, positions)
        rows = [Row(sequence, [0]) for sequence in self._sequences]
        inputs = torch.stack([tokens, positions])
        return self._runner.logits(rows, inputs=inputs, keep=range(self._rows))

    def close(self) -> None:
        """Keep the runner and its graphs for the model's next call, if it takes little memory."""
        self._release()
        runner, self._runner = self._runner, None
        if runner is None:
            return
        if runner.memory <= _KEPT_SHARE * (runner.memory + free_memory(self.driver)):
            _IDLE[self._module] = _Idle(runner=runner, key=self._known_key or self._key())
        else:
            del runner
            return_memory(self.driver.device)

    def _key(self) -> list[Any]:
        return [self._choice, torch.is_autocast_enabled("cuda"), *fingerprint(self._module)]

    def _release(self) -> None:
        while self._runner and self._sequences:
            self._runner.pool.release(self._sequences.pop())

    def _compute_all(self, room: int) -> Tensor:
        """Make caches with room for so many new tokens, and run every token so far."""
        self._room = min(room, max(self._options.new_tokens - 1, len(self._generated)))
        self._verified.clear()
        self._release()
        runner = self._find_runner()
        for _ in range(self._rows):
            self._sequences.append(runner.pool.admit([0], cache=False))
        logits = self._prefill(runner, self._prompts)
        if count := len(self._generated):
            offsets = torch.arange(count, device=self._first_positions.device)
            generated = Packed(
                lengths=[count] * self._rows,
                by_token={"input_ids": torch.stack(self._generated, dim=1).view(1, -1)},
                positions=(self._first_positions[:, None] + offsets).view(1, -1),
            )
            logits = self._prefill(runner, generated)
        return logits

    def _find_runner(self) -> Runner:
        options = self._options
        lengths = [length + self._room for length in self._prompts.lengths]
        limits = hal.Limits(
            rows=self._rows,
            tokens=max(
                options.step_tokens, len(self._prompts.image_tokens), self._rows, 1 + options.drafts
            ),
            context=max(_LEAST_CONTEXT, 1 << (max(lengths) - 1).bit_length()),
            drafts=options.drafts,
        )
        if self._runner is not None:
            if self._runner.serves(limits, lengths):
                return self._runner
            self._runner = None
        self._runner = Runner(
            self.model,
            self.driver,
            limits,
            budget=lambda runtime: self._budget(runtime, lengths),
            eager=self._eager,
        )
        return self._runner

    def _budget(self, runtime: hal.Runtime, lengths: list[int]) -> int:
        driver, needed = runtime.driver, hal.Pool.memory_for(runtime, lengths)
        if needed > CACHE_SHARE * free_memory(driver):
            return_memory(driver.device)
        free = free_memory(driver)
        if needed > CACHE_SHARE * free:
            raise hal.OutOfCache(
                f"{len(lengths)} sequences of up to {max(lengths)} tokens need "
                f"{needed / 2**20:,.1f} MiB of cache, and {driver.device} has "
                f"{CACHE_SHARE * free / 2**20:,.1f} MiB to spare; use a smaller batch"
            )
        if driver.device.type not in graphs.DEVICE_TYPES:
            return needed
        # With some to spare, a slightly longer call can use the same graphs.
        longer = [min(length + FIRST_ROOM, runtime.limits.context) for length in lengths]
        roomy = hal.Pool.memory_for(runtime, longer)
        return roomy if roomy <= _KEPT_SHARE * free else needed

    def _prefill(self, runner: Runner, packed: Packed) -> Tensor:
        logits = []
        for begin, end in packed.steps(self._options.step_tokens):
            rows: list[Row] = []
            keep, ranges, tokens = [], [], 0
            for row, start, stop in pieces(packed.lengths, begin, end):
                ranges += [(len(rows), a, b) for at, a, b in packed.image_ranges if at == row]
                rows.append(Row(self._sequences[row], [0] * (stop - start)))
                tokens += stop - start
                if stop == packed.lengths[row]:
                    keep.append(tokens - 1)
            step = runner.pool.plan(
                rows, bidirectional=ranges if self.model.bidirectional else None
            )
            logits.append(runner.run(step, keep=keep, **packed.inputs(begin, end)))
        return torch.cat(logits)

    def _verify(self, runner: Runner, position: Tensor) -> Tensor:
        """Run the newest token with drafts after it, unless it was itself the next draft."""
        token, [sequence] = self._history[-1], self._sequences
        if self._verified and self._verified[0][0] == token:
            return self._verified.popleft()[1]
        runner.pool.withdraw(sequence, len(self._verified))
        count = min(self._options.drafts, self._room - len(self._generated))
        tokens = [token, *self._drafter.propose(self._history, count)]
        offsets = torch.arange(len(tokens), device=position.device)
        logits = runner.logits(
            [Row(sequence, tokens, drafts=len(tokens) - 1)],
            inputs=torch.stack([position.new_tensor(tokens), position + offsets]),
            keep=range(len(tokens)),
        )
        self._verified = deque(zip(tokens[1:], logits[1:, None]))
        return logits[:1]
