"""Decide which tokens each step computes, and apply what it sampled.

Sequences are served oldest first. When pages run out the youngest gives up its cache and waits, to
be recomputed from its tokens. The pool holds any one sequence, so the oldest always advances.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.pool import Lease, Pool
from hal.engines.transformers.results import Finish, Stats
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
    past: int = 0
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


@dataclass(frozen=True)
class Row:
    """One request's share of a step."""

    request: Request
    lease: Lease
    tokens: list[int]  # Known tokens, then drafts.
    drafts: int
    samples: int  # How many of the last tokens need logits: none in the middle of a prefill.


class Scheduler:
    """Continuous batching under a budget of tokens per step."""

    def __init__(
        self, requests: list[Request], pool: Pool, budget: int, drafts: int, stats: Stats
    ) -> None:
        self._waiting = deque(requests)
        self._running: list[tuple[Request, Lease]] = []
        self._pool = pool
        self._budget = budget
        self._drafts = drafts
        self._stats = stats

    def schedule(self) -> list[Row]:
        """Return the next step's rows, with their pages in place; none once all are done."""
        rows: list[Row] = []
        left = self._budget
        while left and (len(rows) < len(self._running) or self._admit()):
            # Keep one token for each younger sequence, so that drafts never stall a decode.
            younger = len(self._running) - len(rows) - 1
            if row := self._row(*self._running[len(rows)], room=left - younger):
                rows.append(row)
                left -= len(row.tokens)
            else:
                self._preempt()
        return rows

    def commit(self, rows: list[Row], samples: list[tuple[int, float]]) -> None:
        """Apply a step's (token, log-probability) pairs, which come in row order."""
        start = 0
        for row in rows:
            self._advance(row, samples[start : start + row.samples])
            start += row.samples
            if row.request.done:
                self._pool.release(row.lease)
                row.request.drafter = None
                self._stats.finished += 1
            else:
                self._pool.trim(row.lease, row.request.past)
        self._running = [each for each in self._running if not each[0].done]

    def _admit(self) -> bool:
        if self._waiting and (
            lease := self._pool.admit(len(self._waiting[0].tokens), self._budget)
        ):
            self._running.append((self._waiting.popleft(), lease))
            return True
        return False

    def _preempt(self) -> None:
        request, lease = self._running.pop()
        self._pool.release(lease)
        request.past = 0
        self._waiting.appendleft(request)
        self._stats.preempted += 1

    def _row(self, request: Request, lease: Lease, room: int) -> Row | None:
        known = request.tokens[request.past : request.past + room]
        end = request.past + len(known)
        if not self._pool.grow(lease, end):
            return None
        if end < len(request.tokens):
            return Row(request, lease, known, drafts=0, samples=0)
        drafts: list[int] = []
        if count := min(self._drafts, room - len(known), request.max_length - end - 1):
            request.drafter = request.drafter or NgramDrafter()
            drafts = request.drafter.propose(request.tokens, count)
            if not self._pool.grow(lease, end + len(drafts)):
                drafts = []  # A guess is not worth another sequence's cache.
        return Row(request, lease, known + drafts, len(drafts), samples=1 + len(drafts))

    def _advance(self, row: Row, samples: list[tuple[int, float]]) -> None:
        request, stats = row.request, self._stats
        known = len(row.tokens) - row.drafts
        request.past += known
        stats.computed += len(row.tokens)
        stats.drafted += row.drafts
        for (token, logprob), draft in zip(samples, [*row.tokens[known:], None], strict=False):
            request.append(token, logprob)
            if request.error is None:
                stats.generated += 1
            if token != draft or request.done:
                break  # The next step's shorter `past` withdraws the remaining drafts.
            request.past += 1
            stats.accepted += 1
