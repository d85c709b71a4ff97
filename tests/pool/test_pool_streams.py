"""No two streams touch the same bytes without one waiting for the other.

A GPU shows such a race only by chance. Here work runs at once, and vector clocks show every one.
"""

import numpy as np
import pytest

import hal
from hal.pool.storage import Storage

from .model import HYBRID, Model
from .test_pool_property import SEEDS, Traffic

STREAMS, ASIDE, GRAIN = 4, 3, 256


class Stream:
    """`clock` says how much of each stream's work comes before its next."""

    def __init__(self, number, stack):
        self.number, self.stack, self.clock = number, stack, np.zeros(STREAMS, int)

    def __enter__(self):
        self.stack.append(self)

    def __exit__(self, *error):
        self.stack.pop()

    def tick(self):
        self.clock[self.number] += 1

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock = np.maximum(self.clock, event)

    def wait_stream(self, other):
        self.wait_event(other.clock)

    def synchronize(self):
        pass


class Watch:
    """For every piece of the device's memory, when each stream last read and wrote it."""

    def __init__(self, model, stack, monkeypatch):
        self.model, self.stack, self.batches = model, stack, {}
        [(self.start, size)] = model.runtime.regions()
        self.read, self.written = np.zeros((2, size // GRAIN + 1, STREAMS), int)
        plan, call = model.runtime.plan, model.call

        def planned(batch, **options):
            step = plan(batch, **options)
            self.batches[step] = batch
            return step

        def called(step, name, inputs):
            stack[-1].tick()
            out = call(step, name, inputs)
            self.note_call(name, self.batches[step])
            return out

        monkeypatch.setattr(model.runtime, "plan", planned)
        monkeypatch.setattr(model, "call", called)
        monkeypatch.setattr(model, "poison_free_memory", lambda: None)
        for name, accesses in {"copy": (False, True), "offload": (False,), "load": (True,)}.items():
            monkeypatch.setattr(Storage, name, self.copying(getattr(Storage, name), accesses))

    def copying(self, original, accesses):
        def copy(storage, group, *arguments):
            stream = self.stack[-1] if len(accesses) == 2 else storage._aside
            stream.tick()
            original(storage, group, *arguments)
            with stream:
                for units, writes in zip(arguments, accesses):
                    for layer in group.owners:
                        self.note(layer.name, units, writes)

        return copy

    def note_call(self, name, batch):
        [group] = [
            g for g in self.model.runtime.groups.values() if name in (x.name for x in g.layers)
        ]
        for row in np.flatnonzero(batch.new):
            if not group.paged:
                self.note(name, [batch.slots[group.name][row]], writes=True)
                continue
            table, past, size = batch.pages[group.name][row], batch.past[row], group.page_size
            self.note(name, table[group.first_reached(past) // size : past // size], writes=False)
            self.note(name, table[past // size : -(-(past + batch.new[row]) // size)], writes=True)
        if batch.snapshots and not group.paged:
            self.note(name, [slot for *_, slot in batch.snapshots[group.name]], writes=True)

    def note(self, layer, units, writes):
        stream = self.stack[-1]
        for part in self.model.runtime.caches[layer].values():
            for unit in units:
                first = (part[unit].data_ptr() - self.start) // GRAIN
                where = slice(first, first + max(1, part[unit].nbytes // GRAIN))
                assert (self.written[where] <= stream.clock).all(), "a race with a write"
                assert not writes or (self.read[where] <= stream.clock).all(), "a race with a read"
                times = self.written if writes else self.read
                times[where, stream.number] = stream.clock[stream.number]


def opened(monkeypatch, memory):
    stack, driver = [], hal.select("cpu")
    streams = [Stream(number, stack) for number in range(STREAMS)]
    stack.append(streams[0])
    monkeypatch.setattr(driver, "stream", lambda: stack[-1])
    model = Model(driver, HYBRID, memory=memory, host_memory="400KiB")
    model.pool._storage._aside = streams[ASIDE]
    Watch(model, stack, monkeypatch)
    return model, streams


def play(monkeypatch, seed):
    model, streams = opened(monkeypatch, memory=[100, 100, 60])
    traffic = Traffic(model, seed, longest=90)
    traffic.streams = [lambda: streams[1], lambda: streams[2]]
    traffic.play(200)
    assert streams[ASIDE].clock[ASIDE]


def test_a_step_does_not_wait_for_a_copy_of_memory_that_it_leaves_alone(monkeypatch):
    model, streams = opened(monkeypatch, memory="1MiB")
    leaving, staying = model.admit([1] * 100), model.admit([2] * 14)
    model.step([(leaving, leaving.waiting), (staying, staying.waiting)])
    model.pool.suspend(leaving.sequence)
    model.step([(staying, [3] * 4)])  # which takes new pages
    assert streams[ASIDE].clock[ASIDE] and not streams[0].clock[ASIDE]


@pytest.mark.parametrize("seed", SEEDS)
def test_streams_wait_for_each_other(monkeypatch, seed):
    play(monkeypatch, seed)


@pytest.mark.parametrize("left_out", ["mark", "claim"])
def test_the_clocks_see_a_pool_that_does_not_wait(monkeypatch, left_out):
    monkeypatch.setattr(Storage, left_out, lambda *arguments: None)
    with pytest.raises(AssertionError, match="a race"):
        play(monkeypatch, seed=0)
