"""Random use of a small pool, with NaN in all free memory, equals one pass for every sequence."""

import contextlib
import os
import random
from collections import Counter
from functools import partial

import pytest
import torch

import hal
from hal.conformance.cases.shards import MIDDLE, on_a_rank
from hal.conformance.harness import CATALOGUE
from hal.conformance.harness.catalogue import MODEL_SIZED
from hal.conformance.harness.layers import Mamba, Paged

from .model import HYBRID, LIMITS, VOCABULARY, WINDOW, Model, layers_of

SEEDS = range(int(os.environ.get("HAL_TEST_SEEDS", "1")))


class Traffic:
    """An engine that does whatever is allowed, with prompts that go on from earlier sequences."""

    def __init__(self, model, seed, longest):
        self.model, self.pool, self.longest = model, model.pool, longest
        self.random = random.Random(seed)
        self.running, self.suspended, self.history = [], [], []
        self.done = Counter()
        self.streams = [contextlib.nullcontext] * 2  # each makes a context
        if model.device.type == "cuda":
            self.streams = [partial(torch.cuda.stream, torch.cuda.Stream()) for _ in range(2)]

    def play(self, moves):
        weights = {
            self.admit: 5,
            self.step: 8,
            self.two_lanes: 2,
            self.withdraw: 2,
            self.fork: 2,
            self.suspend: 2,
            self.resume: 2,
            self.release: 3,
            self.hand_over: 1,
            self.abandon: 0.3,
        }
        for _ in range(moves):
            [move] = self.random.choices(list(weights), list(weights.values()))
            before = [(x.sequence.length, x.sequence.status) for x in self.running + self.suspended]
            try:
                with self.random.choice(self.streams)():
                    self.done[move.__name__] += move() is not False
            except hal.OutOfCache as error:
                assert "unfinished" not in str(error)  # nothing else keeps pages from moving
                self.done["out of cache"] += 1
                after = [
                    (x.sequence.length, x.sequence.status) for x in self.running + self.suspended
                ]
                assert after == before
                self.release()
            self.model.poison_free_memory()
        while self.running or self.suspended:
            self.release()

    def tokens(self, count):
        return self.random.choices(range(VOCABULARY), k=count)

    def admit(self):
        if len(self.running) >= 8:
            return False
        choice, start, salt = self.random.random(), [], self.random.choice([b"", b"", b"other"])
        if self.history and choice < 0.85:
            earlier_salt, start = self.random.choice(self.history[-6:])
            salt = earlier_salt if self.random.random() < 0.85 else salt
            start = start if choice < 0.6 else start[: self.random.randint(0, len(start))]
        prompt = start[: self.longest] + self.tokens(
            self.random.randint(not start, self.longest // 2)
        )
        request = self.model.admit(prompt, salt=salt, cache=self.random.random() < 0.9)
        assert request.waiting
        self.running.append(request)
        self.history.append((salt, prompt))

    def row(self, request, room):
        """Returns the row, and what is then left of the prompt."""
        room = min(room, LIMITS.context - len(request.tokens))
        count = self.random.choice([1, 16, 33, room, room])
        tokens, rest = request.waiting[: min(count, room)], request.waiting[min(count, room) :]
        if not tokens:
            tokens = self.tokens(min(room, 1))
        guesses = self.tokens(0 if rest else min(room - len(tokens), self.random.randint(0, 3)))
        drafts = len(guesses)
        if tokens and self.random.random() < 0.2:  # also some that were drafts before
            drafts = min(3, request.drafts + len(tokens) + drafts)
        return (request, tokens + guesses, drafts if tokens else request.drafts), rest

    def plan(self, requests, **options):
        chosen = [self.row(request, LIMITS.tokens // len(requests)) for request in requests]
        rows, hidden = [row for row, _ in chosen], self.random.random() < 0.15
        for request in requests:
            self.model.resolve(request)
        step = self.model.plan(rows, hidden=hidden, **options)
        for (request, *_), rest in chosen:
            request.waiting = rest
        return step, rows

    def some(self):
        return self.random.sample(self.running, min(len(self.running), self.random.randint(1, 5)))

    def step(self):
        if not self.running:
            return False
        self.model.run(*self.plan(self.some(), lane=self.random.randrange(2)))

    def two_lanes(self):
        """Both steps are open at once, and may have sequences in common."""
        if not self.running:
            return False
        with self.streams[0]():
            first, first_rows = self.plan(self.some(), lane=0)
        planned = [(self.streams[0], first, first_rows, {})]
        with contextlib.suppress(hal.OutOfCache), self.streams[1]():
            planned.append((self.streams[1], *self.plan(self.some(), lane=1, after=first), {}))
        for name in self.model.layers:
            if self.random.random() < 0.3:
                with contextlib.suppress(hal.OutOfCache):
                    self.admit()
            self.model.poison_free_memory()
            for stream, step, rows, outputs in planned:
                with stream():
                    outputs[name] = self.model.call(step, name, self.model.inputs(name, rows))
        for _, _, rows, outputs in planned:
            self.model.record(rows, outputs)

    def abandon(self):
        """A step that its last layer never runs."""
        if not self.running:
            return False
        step, rows = self.plan(self.some()[:2])
        for name in list(self.model.layers)[:-1]:
            self.model.call(step, name, self.model.inputs(name, rows))
        for request, tokens, _ in rows:
            self.running.remove(request)
            self.history.append((request.source, list(request.tokens)))
            del request.tokens[len(request.tokens) - len(tokens) :]
            self.model.release(request)

    def withdraw(self):
        if not (drafting := [request for request in self.running if request.drafts]):
            return False
        for request in drafting:
            count = self.random.randint(0, request.drafts)
            if request.waiting:
                request.waiting[:0] = request.tokens[len(request.tokens) - count :]
            self.model.withdraw(request, count)

    def fork(self):
        if not 0 < len(self.running) < 8:
            return False
        self.running.append(self.model.fork(self.random.choice(self.running)))

    def hand_over(self):
        """To a new sequence of the same pool, which takes only what it finds no prefix for."""
        cached = [request for request in self.running if not request.source.startswith(b"image")]
        if not (cached := [request for request in cached if request.tokens]):
            return False
        sender = self.random.choice(cached)
        receiver = self.model.admit(sender.tokens, salt=sender.source)
        try:
            self.model.take_in(receiver, self.model, sender)
        except hal.OutOfCache:
            self.model.release(receiver)
            raise
        self.running[self.running.index(sender)] = receiver
        self.model.release(sender)

    def suspend(self):
        if not self.running:
            return False
        request = self.random.choice(self.running)
        self.pool.suspend(request.sequence)
        self.running.remove(request)
        self.suspended.append(request)

    def resume(self):
        if not self.suspended:
            return False
        self.pool.resume(self.suspended[0].sequence)
        self.running.append(self.suspended.pop(0))

    def release(self):
        lists = [each for each in (self.running, self.running, self.suspended) if each]
        if not lists:
            return False
        request = self.random.choice(lists).pop(0)
        if self.random.random() < 0.8:
            self.model.resolve(request)
        self.model.release(request)
        self.history.append((request.source, request.tokens))


def play(model, seed, moves, longest=90):
    traffic = Traffic(model, seed, longest)
    traffic.play(moves)
    stats = model.pool.stats
    model.assert_nothing_leaked()
    return traffic.done, stats


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hybrid_with_windows(driver, seed):
    layers, options, moves, longest = HYBRID, {"memory": [100, 100, 60]}, 400, 90
    if driver.name == "ascend":  # at the sizes that its operators serve
        layers, longest = HYBRID | {"attention": MODEL_SIZED["attention"]}, 180
        options["dtype"] = torch.bfloat16
    elif driver.emulated:  # Triton's interpreter is slow
        options["memory"], moves, longest = [40, 30, 20], 60, 50
    done, stats = play(Model(driver, layers, host_memory="2MiB", **options), seed, moves, longest)
    if seed == 0:
        assert all(done[move] for move in ("step", "withdraw", "fork", "resume", "out of cache"))
        assert stats.hit_tokens and stats.evictions
        assert stats.moved or driver.contiguous_parts


@pytest.mark.gpu
def test_a_hybrid_of_real_sizes(driver, monkeypatch):
    """Its slots are copied one by one, and its pages in batches."""
    monkeypatch.setattr("hal.pool.layout.SCRATCH_SHARE", 64)
    wide = {"mamba2": Mamba(hal.Mamba2(heads=32, head_dim=64, state_size=128, groups=1))}
    layers = wide | {"attention": MODEL_SIZED["attention"]}
    model = Model(driver, layers, memory=[100] * 4, host_memory="12MiB", dtype=torch.bfloat16)
    done, stats = play(model, seed=0, moves=120)
    assert done["resume"] and stats.hit_tokens and stats.evictions


READER = {"reader": WINDOW["window"]}
MODELS = {
    "attention alone": (layers_of("attention"), {}),
    "windows alone": (WINDOW, {}),
    "chunks": ({"chunks": Paged(hal.Attention(2, 1, 16, chunk=24))} | layers_of("attention"), {}),
    "states alone": (layers_of("conv-plain", "linear"), {}),
    "mla and delta": (layers_of("mla", "delta"), {"page_size": 8}),
    "compressed entries": (layers_of("compressor", "indexer", "sparse-compressed"), {}),
    "8-bit entries and a window": (layers_of("indexer-fp8", "sparse-window", "conv"), {}),
    "quantised": (layers_of("attention-fp8", "mla-fp8", "conv"), {}),
    "a shared cache": (WINDOW | READER | layers_of("attention"), {"shared": {"reader": "window"}}),
    "a shard": (
        {name: on_a_rank(x, MIDDLE) for name, x in layers_of("attention", "mla").items()},
        {"page_size": 4},
    ),
    "a shard beside a whole window and states": (
        HYBRID | {"attention": on_a_rank(CATALOGUE["attention"], MIDDLE)},
        {"page_size": 4},
    ),
    "groups with their own pages": (
        layers_of("attention", "attention-odd", "conv", "linear"),
        {
            "cache_groups": {"odd": ["attention-odd"], "linear": ["linear"]},
            "page_size": {"full": 6, "odd": 4},
        },
    ),
    "two groups of full attention": (
        {"first": CATALOGUE["attention"], "second": CATALOGUE["attention-odd"]},
        {"cache_groups": {"second": ["second"]}, "page_size": {"full": 16, "second": 8}},
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("host_memory", [None, "150KiB"])
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_cache(name, host_memory, seed):
    layers, options = MODELS[name]
    model = Model(
        hal.select("cpu"), layers, memory=[100, 100, 60, 30], host_memory=host_memory, **options
    )
    done, stats = play(model, seed, 120)
    if seed == 0:
        assert done["step"] and stats.hit_tokens and stats.evictions


@pytest.mark.parametrize("contiguous", [False, True])
def test_copies_in_batches(contiguous, monkeypatch):
    """Pools as small as the others here have too little scratch for any."""
    driver = hal.select("cpu")
    monkeypatch.setattr("hal.pool.layout.SCRATCH_SHARE", 16)
    monkeypatch.setattr("hal.pool.sequences.RECENT", 20)  # which their rows never fill either
    monkeypatch.setattr(type(driver), "contiguous_parts", contiguous)
    model = Model(driver, HYBRID, memory=[100, 100, 60], host_memory=333_333)
    assert len(model.pool._storage._staged) > 2 * 16 * 512
    done, stats = play(model, seed=0, moves=150)
    assert done["resume"] and (stats.moved or contiguous)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fixed_split(seed, monkeypatch):
    driver = hal.select("cpu")
    monkeypatch.setattr(type(driver), "contiguous_parts", True)
    model = Model(driver, HYBRID, memory="400KiB", host_memory="300KiB", num_slots=5)
    assert all(x.is_contiguous() for parts in model.runtime.caches.values() for x in parts.values())
    assert "a fixed split" in model.pool.explain()
    done, stats = play(model, seed, 200)
    if seed == 0:
        assert done["out of cache"] and stats.hit_tokens and stats.evictions
