"""A pool takes in what another exported, and only what it lacks."""

import pytest
import torch

import hal

from .model import HYBRID, Model, layers_of
from .test_pool_prefixes import text

PROMPT = text(1, 40) + text(2, 35)


def pair(layers=HYBRID, memory="1MiB"):
    sender = Model(hal.select("cpu"), layers, memory="1MiB", page_size=32)
    sent = sender.admit(PROMPT)
    sender.step([(sent, PROMPT)])
    return sender, sent, Model(hal.select("cpu"), layers, memory=memory, page_size=8)


@pytest.mark.parametrize(
    "layers", [HYBRID, layers_of("attention", "mla-fp8")], ids=["hybrid", "paged"]
)
@pytest.mark.parametrize("has", [0, 24, 64])
def test_only_the_missing_tokens_travel(layers, has):
    sender, sent, receiver = pair(layers)
    if has:
        receiver.serve(PROMPT[:has])
    request = receiver.admit(PROMPT)
    receiver.poison_free_memory()
    data = receiver.take_in(request, sender, sent)
    assert len(data["attention/k"]) == 75 - has
    assert "window" not in layers or len(data["window/k"]) == min(20, 75 - has)
    receiver.step([(request, [1, 2, 3])])
    receiver.release(request)
    assert receiver.serve([*PROMPT, 1, 2, 3, 4]) >= 72
    receiver.assert_nothing_leaked()


def test_a_whole_export_does_not_write_the_shared_prefix():
    sender, sent, receiver = pair(layers_of("attention"))
    receiver.serve(PROMPT[:40])
    request, data = receiver.admit(PROMPT), sender.pool.export_sequence(sent.sequence)
    del data["checksum"]
    data["format"], data["attention/k"][:40] = torch.tensor(1), torch.nan
    receiver.pool.import_sequence(request.sequence, data, PROMPT)
    request.tokens = list(PROMPT)
    receiver.step([(request, [1])])
    receiver.release(request)


@pytest.mark.parametrize(
    "options, tokens, message",
    [
        ({"start": 48}, PROMPT, "starts at token 48.*from 24"),
        ({"only": "pages"}, PROMPT, "only the sequence's pages"),
        ({"only": "state"}, PROMPT, "only the sequence's state"),
        ({"identity": "other"}, PROMPT, "identity"),
        ({}, PROMPT[:-1], "length of 75, and there are 74"),
        ({}, PROMPT[::-1], "do not begin with the 24"),
    ],
)
def test_a_refused_import_changes_nothing(options, tokens, message):
    sender, sent, receiver = pair()
    receiver.serve(PROMPT[:24])
    request, data = receiver.admit(PROMPT), sender.pool.export_sequence(sent.sequence, **options)
    before = receiver.pool.stats
    with pytest.raises(hal.HalError, match=message):
        receiver.pool.import_sequence(request.sequence, data, tokens)
    assert receiver.pool.stats == before
    receiver.step([(request, request.waiting)])
    receiver.release(request)


def test_an_import_that_does_not_fit_is_out_of_cache():
    sender, sent, receiver = pair(layers_of("attention"), memory=[40])
    request = receiver.admit(PROMPT)
    with pytest.raises(hal.OutOfCache):
        receiver.take_in(request, sender, sent)
    assert request.sequence.length == 0
