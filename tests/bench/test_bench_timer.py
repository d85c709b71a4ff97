"""The timer's statistic and order of work, and the floor's arithmetic."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

import hal
from hal.bench import timer
from hal.bench.floor import Ceilings
from hal.bench.workloads import named


class SimulatedCuda:
    """Graphs and events on a clock. The host stays ahead only behind `lead` eviction reads."""

    def __init__(self, monkeypatch, lead):
        self.now, self.reads, self.lead = 0.0, 0, lead
        self.capturing, self.log = False, []
        graph = SimpleNamespace(replay=self.kernel)
        monkeypatch.setattr(torch, "ones", lambda *_, **__: SimpleNamespace(sum=self.evict))
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
        monkeypatch.setattr(torch.cuda, "graph", self.capture)
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        self.trial = timer.Trial(self.kernel, self.plan, lambda: self.log.append("after"))

    def plan(self):
        self.log.append("before")
        self.now, self.reads = self.now + 500, 0

    def evict(self):
        self.now, self.reads = self.now + 85, self.reads + 1

    def kernel(self):
        if not self.capturing:
            self.log.append("call")
            self.now += 7 if self.reads >= self.lead else 300

    @contextmanager
    def capture(self, _):
        self.capturing = True
        yield
        self.capturing = False

    def event(self, enable_timing):
        assert enable_timing
        event = SimpleNamespace(query=lambda: self.reads < self.lead)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.mark.parametrize("lead", [1, 10])
def test_replays_hold_no_host_time_and_each_has_its_own_plan(monkeypatch, lead):
    cuda = SimulatedCuda(monkeypatch, lead)
    assert timer.microseconds(cuda.trial, torch.device("cuda")) == pytest.approx(7)
    assert cuda.log == ["before", "call", "after"] * cuda.log.count("call")
    assert cuda.log.count("call") > timer.REPEATS


def test_a_host_that_never_gets_ahead_is_refused(monkeypatch):
    cuda = SimulatedCuda(monkeypatch, lead=1000)
    with pytest.raises(hal.HalError, match="ahead of the device"):
        timer.microseconds(cuda.trial, torch.device("cuda"))


def test_the_statistic_counts_rare_folds_but_not_a_single_stall():
    times = [10.0, 10.0, 10.0, 50.0] * 5
    times[0] = 9000.0
    assert timer.median_of_means(times, window=4) == 20


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        ("mamba2-prefill/8x2048", 222),
        ("mamba2-verify/b64x4", 180),
        ("conv-decode/b256", 14),
        ("lightning-prefill/64-ragged", 569),
        ("delta-prefill/8x2048", 145),
        ("mla-prefill/4x4096", 430),
        ("mla-context/4x512-on-8192", 215),
        ("mla-decode/b64-h128", 105),
        ("gqa-prefill/4x4096", 688),
        ("gqa-mixed/63+1x1024", 360),
    ],
)
def test_floors_at_an_h100s_rates(name, microseconds):
    h100 = Ceilings(flops=799e6, bytes=3.04e6)
    assert h100.floor(named(name)) == pytest.approx(
        microseconds, abs=0.5, rel=0.005
    )  # rounded rates
