"""A pool with a model on it, whose every output is held to one float64 pass over its sequence."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import torch

import hal
from hal.conformance.harness import CATALOGUE, assert_close
from hal.conformance.harness.layers import Paged

VOCABULARY = 24
LIMITS = hal.Limits(rows=6, tokens=160, context=448, drafts=3, lanes=2)


def layers_of(*names):
    return {name: CATALOGUE[name] for name in names}


WINDOW = {"window": Paged(replace(CATALOGUE["window"].spec, window=21))}
HYBRID = layers_of("conv", "mamba2", "attention") | WINDOW


@dataclass(eq=False)
class Request:
    sequence: hal.Sequence
    source: bytes  # what its inputs depend on, beside its tokens
    tokens: list[int]
    outputs: list[dict] = field(default_factory=list)  # of its last tokens, by layer
    drafts: int = 0
    waiting: list[int] = field(default_factory=list)  # the rest of its prompt
    unresolved: int = 0  # of its last tokens


class Model:
    """A token's inputs depend on its id and the salt, so that wrong sharing gives wrong outputs."""

    def __init__(
        self, driver, layers, *, memory, host_memory=None, limits=LIMITS, dtype=None, **options
    ):
        self.layers, self.device, self.dtype = layers, driver.device, dtype or torch.float32
        self.shared = options.get("shared", {})
        specs = {name: layer.spec for name, layer in layers.items()}
        num_slots = options.pop("num_slots", None)
        self.runtime = driver.open(specs, limits, dtype=self.dtype, **options)
        if isinstance(memory, list):
            memory = hal.Pool.memory_for(self.runtime, memory)
        self.pool = hal.Pool(self.runtime, memory, host_memory=host_memory, num_slots=num_slots)
        generator = torch.Generator().manual_seed(0)
        self.parameters = {name: layer.parameters(generator) for name, layer in layers.items()}
        self._parameters = {
            name: {key: self._placed(key, value) for key, value in each.items()}
            for name, each in self.parameters.items()
        }
        self._tables, self._uncached = {}, 0

    def admit(self, prompt, salt=b"", cache=True):
        sequence = self.pool.admit(prompt, salt=salt, cache=cache)
        self._uncached += 1
        source = salt if cache else b"image %d" % self._uncached
        hit = sequence.length
        return Request(sequence, source, list(prompt[:hit]), waiting=list(prompt[hit:]))

    def serve(self, prompt, output=(), **options):
        """A whole request. Returns how many tokens of its prompt were cached."""
        request = self.admit(prompt, **options)
        hit, most = len(request.tokens), self.runtime.limits.tokens
        for start in range(hit, len(prompt), most):
            self.step([(request, prompt[start : start + most])])
        for token in output:
            self.step([(request, [token])])
        self.release(request)
        return hit

    def plan(self, rows, hidden=False, **options):
        """Rows are (request, tokens[, drafts]). `hidden` keeps the ids from the pool for now."""
        step = self.pool.plan(
            [(r.sequence, [None] * len(t) if hidden else t, *rest) for r, t, *rest in rows],
            **options,
        )
        for request, tokens, *drafts in rows:
            request.tokens += tokens
            request.drafts = sum(drafts)
            request.unresolved += len(tokens) * hidden
            assert request.sequence.length == len(request.tokens)
        return step

    def inputs(self, name, rows):
        found = [self._inputs(name, request.source, tokens) for request, tokens, *_ in rows]
        return {key: self._placed(key, torch.cat([x[key] for x in found])) for key in found[0]}

    def call(self, step, name, inputs):
        if name in self.shared:
            inputs = inputs | {"k": None, "v": None}
        if self.device.type == "cuda":  # so that work which does not wait for this comes first
            torch.cuda._sleep(1_000_000)
        return self.layers[name].call(step, name, inputs | self._parameters[name], lse=False)[0]

    def record(self, rows, outputs):
        at = 0
        for request, tokens, *_ in rows:
            for token in range(at, at + len(tokens)):
                request.outputs.append({name: (out, token) for name, out in outputs.items()})
            at += len(tokens)

    def run(self, step, rows):
        self.record(rows, {n: self.call(step, n, self.inputs(n, rows)) for n in self.layers})

    def step(self, rows, **options):
        self.run(self.plan(rows, **options), rows)

    def withdraw(self, request, count):
        self.pool.withdraw(request.sequence, count)
        request.drafts -= count
        request.unresolved = max(0, request.unresolved - count)
        if count:
            del request.tokens[-count:], request.outputs[-count:]
        assert request.sequence.length == len(request.tokens)

    def resolve(self, request):
        tokens = request.tokens[len(request.tokens) - request.unresolved :]
        self.pool.resolve(request.sequence, tokens)
        request.unresolved = 0

    def fork(self, request):
        return replace(
            request,
            sequence=self.pool.fork(request.sequence),
            tokens=list(request.tokens),
            outputs=request.outputs[len(request.outputs) - request.drafts :],
            waiting=list(request.waiting),
        )

    def take_in(self, request, other, sent):
        data = other.pool.export_sequence(sent.sequence, start=request.sequence.length)
        self.pool.import_sequence(request.sequence, data, sent.tokens)
        request.tokens, request.waiting = list(sent.tokens), list(sent.waiting)
        return data

    def release(self, request):
        self.pool.release(request.sequence)
        self.check(request)

    def check(self, request):
        count = len(request.outputs)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        for name, layer in self.layers.items() if count else ():
            history = self._inputs(name, request.source, request.tokens)
            want = layer.expected(history, self.parameters[name], len(request.tokens))[0]
            got = torch.stack([out[at] for out, at in (each[name] for each in request.outputs)])
            assert_close(got, want[-count:], layer.precision(self.dtype), name, peers=want)

    def poison_free_memory(self):
        """All bits set is NaN in every float type."""
        store, storage = self.pool._manager.store, self.pool._storage
        frames = store.frames
        for group, planes in storage._planes.items():
            units, unowned = frames.free[group].numbers, np.flatnonzero(frames.owners < 0)
            if len(unowned):
                units = np.concatenate([units, frames.units(group, unowned)])
            storage.claim(group, units)
            with storage.in_order():
                index = storage._upload(units)
                for plane in planes if len(units) else ():
                    plane.index_fill_(0, index, 255 if plane.dtype == torch.uint8 else -1)
        if self.device.type == "cpu":
            starts = np.cumsum([0, *store.host.slabs])
            free = store.host.free.numbers
            for slab, first, last in zip(storage._slabs, starts, starts[1:]):
                chunks = free[(free >= first) & (free < last)] - first
                slab.view(-1, store.host.size)[torch.from_numpy(chunks)] = 255

    def assert_nothing_leaked(self):
        """After every sequence was released."""
        stats = self.pool.stats
        assert (stats.pages, stats.states, stats.suspended, stats.sequences) == (0, 0, 0, 0)
        self.pool.clear()
        stats, manager = self.pool.stats, self.pool._manager
        assert (stats.free, stats.cached, stats.host_cached) == (stats.memory, 0, 0)
        assert not stats.prefixes and not manager.memory.prefixes.tree.roots
        frames = manager.store.frames
        for number, (group, grid) in enumerate(manager.store.layout.grids.items()):
            owned = np.flatnonzero(frames.owners == number)
            units = [*grid.own, *(frames.units(group, owned) if len(owned) else ())]
            assert sorted(frames.free[group].numbers) == sorted(units)
        assert sorted(manager.store.host.free.numbers) == list(range(manager.store.host.count))

    def _inputs(self, name, source, tokens):
        if (name, source) not in self._tables:
            seed = int.from_bytes(hashlib.sha256(name.encode() + source).digest()[:7])
            table = self.layers[name].tokens(torch.Generator().manual_seed(seed), VOCABULARY)
            self._tables[name, source] = {k: x.to(self.dtype).float() for k, x in table.items()}
        found = {key: x[list(tokens)] for key, x in self._tables[name, source].items()}
        if name in self.shared:
            owner = self._inputs(self.shared[name], source, tokens)
            found |= {"k": owner["k"], "v": owner["v"]}
        return found

    def _placed(self, key, value):
        if not isinstance(value, torch.Tensor):
            return value
        parameter = key in ("weight", "bias", "A", "D", "dt_bias", "slopes", "sinks")
        return value.to(self.device, torch.float32 if parameter else self.dtype)
