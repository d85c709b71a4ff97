"""Decide which tokens each step computes, and apply what it sampled.

Requests are served oldest first. When memory runs out the youngest gives up its sequence and waits,
to be computed again from what the pool still has. The pool holds any one request, so the oldest
always advances.
"""

from collections import deque
from dataclasses import dataclass

import hal
from hal.engines.transformers.drafts import NgramDrafter
from hal.engines.transformers.request import Request
from hal.engines.transformers.results import Stats
from hal.engines.transformers.runner import Row


@dataclass(frozen=True)
class Scheduled:
    """One request's share of a step."""

    request: Request
    row: Row  # its known tokens, then drafts
    past: int
    samples: int  # how many of the last tokens need logits: none in the middle of a prefill


class Scheduler:
    """Continuous batching within a pool's memory and its runtime's limits."""

    def __init__(self, requests: list[Request], pool: hal.Pool, stats: Stats) -> None:
        self._waiting = deque(requests)
        self._running: list[tuple[Request, hal.Sequence]] = []
        self._pool, self._limits, self._stats = pool, pool.runtime.limits, stats
        self._full = False  # nobody can join until somebody has finished

    def schedule(self) -> list[Scheduled]:
        """Return the next step, for which the pool has room; nothing once all are done."""
        while self._can_admit() and self._admit():
            pass
        drafts = self._limits.drafts
        while True:
            step = self._step(drafts)
            if self._pool.fits({x.row.sequence: x.past + len(x.row.tokens) for x in step}):
                return step
            if any(each.row.drafts for each in step):
                drafts = 0  # A guess is not worth another request's cache.
            else:
                self._preempt()

    def commit(self, step: list[Scheduled], samples: list[tuple[int, float]]) -> None:
        """Apply a step's (token, log-probability) pairs, which come in row order."""
        start = 0
        for each in step:
            self._advance(each, samples[start : start + each.samples])
            start += each.samples
        finished = [each for each in self._running if each[0].done]
        self._running = [each for each in self._running if not each[0].done]
        for request, sequence in finished:
            self._pool.release(sequence)
            request.drafter = None
            self._stats.finished += 1
            self._full = False

    def close(self) -> None:
        """Release what an interrupted call still has."""
        while self._running:
            self._pool.release(self._running.pop()[1])

    def _can_admit(self) -> bool:
        if not self._waiting or self._full or len(self._running) == self._limits.rows:
            return False
        due = sum(len(request.tokens) - sequence.length for request, sequence in self._running)
        return due < self._limits.tokens

    def _admit(self) -> bool:
        """Start a request if its whole prompt would fit now, so that prefill is seldom wasted."""
        request = self._waiting[0]
        try:
            sequence = self._pool.admit(request.tokens)
        except hal.OutOfCache:
            if not self._running:
                raise
            self._full = True
            return False
        together = [*self._running, (request, sequence)]
        if self._running and not self._pool.fits({s: len(r.tokens) for r, s in together}):
            self._pool.release(sequence)
            self._full = True
            return False
        self._stats.cached += sequence.length
        self._running.append((self._waiting.popleft(), sequence))
        return True

    def _preempt(self) -> None:
        if len(self._running) == 1:
            raise hal.OutOfCache("the pool cannot hold one sequence; give the engine more memory")
        request, sequence = self._running.pop()
        self._pool.release(sequence)
        self._waiting.appendleft(request)
        self._stats.preempted += 1
        self._full = True

    def _step(self, drafts: int) -> list[Scheduled]:
        step, left = [], self._limits.tokens
        for index, (request, sequence) in enumerate(self._running):
            # Keep one token for each younger request, so that drafts never stall a decode.
            room = left - (len(self._running) - index - 1)
            step.append(_share(request, sequence, room=room, most_drafts=drafts))
            left -= len(step[-1].row.tokens)
        return step

    def _advance(self, scheduled: Scheduled, samples: list[tuple[int, float]]) -> None:
        request, row, stats = scheduled.request, scheduled.row, self._stats
        drafts = row.tokens[len(row.tokens) - row.drafts :]
        accepted = 0
        for (token, logprob), draft in zip(samples, [*drafts, None]):
            request.append(token, logprob)
            if request.error is None:
                stats.generated += 1
            if token != draft or request.done:
                break
            accepted += 1
        if accepted < row.drafts:
            self._pool.withdraw(row.sequence, row.drafts - accepted)
        stats.computed += len(row.tokens)
        stats.drafted += row.drafts
        stats.accepted += accepted


def _share(request: Request, sequence: hal.Sequence, *, room: int, most_drafts: int) -> Scheduled:
    past = sequence.length
    known = request.tokens[past : past + room]
    end = past + len(known)
    if end < len(request.tokens):
        return Scheduled(request, Row(sequence, known), past=past, samples=0)
    drafts: list[int] = []
    if count := min(most_drafts, room - len(known), request.max_length - end - 1):
        request.drafter = request.drafter or NgramDrafter()
        drafts = request.drafter.propose(request.tokens, count)
    row = Row(sequence, known + drafts, drafts=len(drafts))
    return Scheduled(request, row, past=past, samples=1 + len(drafts))
