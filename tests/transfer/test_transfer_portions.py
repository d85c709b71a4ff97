"""A sequence that travels in portions equals one that travels whole."""

import pytest
import torch

import hal
from hal.conformance.harness import CATALOGUE, assert_same_bits

LAYERS = {name: CATALOGUE[name] for name in ("conv", "delta", "attention-fp8", "window", "mla")}
PAGES = list(range(9, -1, -1))


def opened(driver, page_size, layers=LAYERS):
    specs = {name: layer.spec for name, layer in layers.items()}
    limits = hal.Limits(rows=1, tokens=64, context=64)
    return driver.open(specs, limits, dtype=torch.float32, num_pages=10, page_size=page_size)


def advance(runtime, past, new, layers=LAYERS):
    step = runtime.plan(hal.Batch([past], [new], [PAGES], [0]))
    for name, layer in layers.items():
        weights = layer.parameters(torch.Generator().manual_seed(0))
        layer.call(step, name, layer.tokens(torch.Generator().manual_seed(past), new) | weights)


def test_pages_follow_each_chunk_and_the_state_comes_last():
    sender, receiver = opened(hal.select("cpu"), 16), opened(hal.select("cpu"), 5)
    for start, end in (0, 19), (19, 22), (22, 22), (22, 45):
        advance(sender, start, end - start)
        portion = {"pages": PAGES, "start": start, "only": "pages"}
        data = sender.export_sequence(end, **portion)
        assert len(data["mla/latent"]) == end - start and "delta/state" not in data
        receiver.import_sequence(data, **portion)
    data = sender.export_sequence(45, slot=0, only="state")
    assert [key for key in data if "/" in key] == ["conv/state", "delta/state"]
    receiver.import_sequence(data, slot=0, only="state")
    assert_same_bits(*(x.export_sequence(45, pages=PAGES, slot=0) for x in (receiver, sender)))


def test_a_portion_may_start_inside_a_compressed_entry():
    layers = {name: CATALOGUE[name] for name in ("compressor", "indexer", "sparse-compressed")}
    sender, receiver = (opened(hal.select("cpu"), size, layers) for size in (16, 8))
    for start, end in (0, 19), (19, 22), (22, 23), (23, 45):
        advance(sender, start, end - start, layers)
        data = sender.export_sequence(end, pages=PAGES, start=start)
        assert len(data["sparse-compressed/k"]) == end // 4 - start // 4
        receiver.import_sequence(data, pages=PAGES, start=start)
    assert_same_bits(*(x.export_sequence(45, pages=PAGES) for x in (receiver, sender)))


@pytest.mark.parametrize(
    "exported, imported, message",
    [
        ({"start": 21}, {}, "start is 21, and must be at most 20"),
        ({"only": "keys"}, {}, "only is 'keys'"),
        ({"start": 4, "only": "state"}, {}, "a state has no range"),
        ({"start": 8}, {}, "give start=8"),
        ({"start": 8}, {"start": 7}, "needs those from 7 on"),
        ({"only": "state"}, {"only": "pages"}, "only the sequence's state"),
    ],
)
def test_a_portion_that_is_not_there_is_refused(exported, imported, message):
    runtime = opened(hal.select("cpu"), 16)
    advance(runtime, 0, 20)
    with pytest.raises(hal.HalError, match=message):
        data = runtime.export_sequence(20, pages=PAGES, slot=0, **exported)
        runtime.import_sequence(data, pages=PAGES, slot=0, **imported)
