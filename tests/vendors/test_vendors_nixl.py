"""Direct transfers through the real NIXL, between host buffers, on the loopback interface."""

import contextlib
import sys
from dataclasses import replace

import pytest
import torch
from core.transposed import Transposed

import hal
from hal.conformance.harness import CATALOGUE, Rig, Row
from hal.conformance.harness.allocators import Interleaved, heads_first, separate
from hal.conformance.harness.catalogue import LIMITS
from hal.conformance.harness.memory import MemoryImage
from hal.nixl import Endpoint

CPU = torch.device("cpu")
NAMES = "attention-fp8", "window", "mla", "conv", "mamba2", "linear", "delta"
HYBRID = {name: CATALOGUE[name] for name in NAMES}
SMALL = {name: CATALOGUE[name] for name in ("attention-fp8", "mamba2")}


@pytest.fixture
def side(monkeypatch):
    """Makes a rig, whose free memory holds NaN, with an endpoint."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")

    def make(layers=SMALL, driver=None, **options):
        rig = Rig(driver or hal.select("cpu"), torch.float32, layers, **options)
        rig.endpoint = stack.enter_context(Endpoint(rig.runtime))
        return rig

    with contextlib.ExitStack() as stack:
        yield make


def places(rig, sequence):
    pages = {g: sequence.places[g] for g, pool in rig.pools.items() if pool.page_size}
    return {"pages": pages, "slot": sequence.places["state"][0]}


def room_for(rig, sent):
    """A sequence with that one's history, whose caches are still to come."""
    rig.sequence()  # so that the two sides' numbers differ
    received = rig.sequence()
    received.become(sent, sent.length)
    for group, pool in rig.pools.items():
        pool.free.reverse()
        pool.grow(received.places[group], sent.length)
    return received


def test_two_processes_give_the_log_probabilities_of_one(python, pytestconfig):
    lines = python(pytestconfig.rootpath / "examples" / "nixl_prefill_decode.py").splitlines()
    assert any(line.startswith("prefill: 150 tokens") for line in lines)
    [compared] = [line for line in lines if line.startswith("largest difference")]
    assert float(compared.split()[-1]) < 1e-4


@pytest.mark.parametrize("options", [{"align": "2MiB"}, {"allocate": Interleaved(CPU, gap=8)}])
def test_every_kind_of_layer_continues_and_nothing_else_changes(side, options):
    sender, receiver = side(HYBRID, align="2MiB"), side(dict(reversed(HYBRID.items())), **options)
    for length in 37, 32:
        sent = sender.sequence(length + 1, drafts=3).withdraw(1)
        received, before = room_for(receiver, sent), MemoryImage(receiver.runtime.caches)
        offer = sender.endpoint.offer(length, **places(sender, sent), identity="weights")
        found = receiver.endpoint.read(offer, **places(receiver, received), identity="weights")
        owned = {n: received.places[g] for g, pool in receiver.pools.items() for n in pool.layers}
        assert found == length and not before.changes(owned)
        receiver.run(Row(received, 1))
        receiver.run(Row(received, 9))


def test_a_start_leaves_the_earlier_pages_alone(side):
    sender, receiver = side(), side()
    sent = sender.sequence(40)
    received, before = room_for(receiver, sent), MemoryImage(receiver.runtime.caches)
    offer = sender.endpoint.offer(40, **places(sender, sent), start=16)
    receiver.endpoint.read(offer, **places(receiver, received), start=16)
    assert before.changes()["attention-fp8/k"] == sorted(received.places["full"][1:])
    here, there = (
        rig.runtime.export_sequence(40, **places(rig, sequence), start=16)
        for rig, sequence in ((receiver, received), (sender, sent))
    )
    assert here["checksum"] == there["checksum"]


def changed(name, **fields):
    layer = SMALL[name]
    return {"layers": SMALL | {name: replace(layer, spec=replace(layer.spec, **fields))}}


RESCALED = SMALL | {"attention-fp8": replace(SMALL["attention-fp8"], k_scale=0.5)}


@pytest.mark.parametrize(
    "options, arguments, reason",
    [
        ({"page_size": 32}, {}, "'page_size' = 16 there, and 32 here"),
        ({"limits": replace(LIMITS, drafts=2)}, {}, "'limits.drafts' = 3 there, and 2 here"),
        (changed("mamba2", state_dtype=torch.bfloat16), {}, "'part state' = 'torch.float32"),
        (changed("attention-fp8", scale=0.9), {}, "another model"),
        ({"layers": SMALL | {"more": CATALOGUE["conv"]}}, {}, "only one side .* 'more'"),
        ({"driver": Transposed(CPU)}, {}, "'layout' = 'standard' there"),
        ({"layers": RESCALED}, {}, "k_scale is 0.75, and the cache was written with 0.5"),
        ({}, {"identity": "other weights"}, "identity is None"),
        ({}, {"start": 16}, "the offer has start=0"),
        ({}, {"start": 3}, "must begin a page"),
        ({}, {"pages": [1]}, "20 tokens need 2 pages"),
        ({}, {"pages": [1, 1]}, "named twice"),
        ({}, {"pages": [1, 48]}, "from 0 to 47"),
        ({}, {"slot": None}, "needs slot="),
        ({}, {"timeout": 0}, "timeout"),
    ],
)
def test_a_mismatch_is_refused_before_anything_is_written(side, options, arguments, reason):
    sender, receiver = side(), side(**options)
    offer = sender.endpoint.offer(20, **places(sender, sender.sequence(20)))
    receiver.sequence(1)  # which settles its scales
    before = MemoryImage(receiver.runtime.caches)
    with pytest.raises(hal.HalError, match=reason):
        receiver.endpoint.read(offer, **{"pages": [1, 2], "slot": 3} | arguments)
    assert not before.changes()


def test_the_receiver_is_held_to_the_scales_that_came_with_the_pages(side):
    sender, receiver = side(), side(RESCALED)
    offer = sender.endpoint.offer(20, **places(sender, sender.sequence(20)))
    receiver.endpoint.read(offer, pages=[1, 2], slot=3)
    with pytest.raises(hal.HalError, match=r"written with 0\.75"):
        receiver.sequence(1)


def test_misuse_is_refused(side):
    sender, receiver = side(), side()
    where = places(sender, sender.sequence(20))
    offer = sender.endpoint.offer(20, **where)
    with pytest.raises(hal.HalError, match="the slot holds 20 to 20 tokens"):
        sender.endpoint.offer(19, **where)
    with pytest.raises(hal.HalError, match="checksum is wrong"):
        receiver.endpoint.read(offer | {"pieces": offer["pieces"].flip(0)}, **where)
    with pytest.raises(hal.HalError, match=r"from Endpoint\.offer"):
        receiver.endpoint.read(sender.runtime.export_sequence(20, **where), **where)
    receiver.runtime.bind(separate(CPU)(receiver.layouts()))
    with pytest.raises(hal.HalError, match="bound to other caches"):
        receiver.endpoint.read(offer, **where)
    sender.endpoint.close()
    with pytest.raises(hal.HalError, match="closed"):
        sender.endpoint.offer(20, **where)
    with pytest.raises(hal.HalError, match="not one run of bytes"):
        side({"attention": CATALOGUE["attention"]}, allocate=heads_first(CPU))


def test_a_read_that_never_ends_is_given_up(side, monkeypatch):
    sender, receiver = side(), side()
    where = places(sender, sender.sequence(20))
    monkeypatch.setattr("nixl.nixl_agent.transfer", lambda *_: "PROC")
    monkeypatch.setattr("nixl.nixl_agent.check_xfer_state", lambda *_: "PROC")
    with pytest.raises(hal.HalError, match=r"more than 0\.01 seconds"):
        receiver.endpoint.read(sender.endpoint.offer(20, **where), **where, timeout=0.01)


def test_without_nixl_the_extra_is_named(side, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(hal.HalError, match=r"the extra \[nixl\]"):
        side()
