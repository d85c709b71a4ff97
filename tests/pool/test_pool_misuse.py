"""Each mistake gets an error that names it, and changes nothing."""

import copy
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

import hal
from hal.conformance.harness import CATALOGUE

from .model import HYBRID, LIMITS, Model

PROMPT = list(range(20))


def opened(**options):
    return Model(hal.select("cpu"), HYBRID, **{"memory": [150, 60, 30]} | options)


def gone(model):
    request = model.admit([1, 2])
    model.release(request)
    return request.sequence


MISTAKES = {
    "belongs to another pool": lambda m, s: m.pool.plan([(opened().pool.admit([1]), [1])]),
    "has been released": lambda m, s: m.pool.plan([(s, [1]), (gone(m), [1])]),
    "sequence has been released": lambda m, s: m.pool.release(gone(m)),
    "what admit or fork returns": lambda m, s: m.pool.plan([([1], s.length * [1])]),
    "admit or fork returns, not None": lambda m, s: m.pool.fork(None),
    "is not suspended": lambda m, s: m.pool.resume(s),
    "cannot withdraw 3 tokens: the sequence has 2 drafts": lambda m, s: m.pool.withdraw(s, 3),
    "count is -1": lambda m, s: m.pool.withdraw(s, -1),
    "rows 0 and 1 are the same": lambda m, s: m.pool.plan([(s, [1]), (s, [2])]),
    "7 rows, and limits.rows is 6": lambda m, s: m.pool.plan([(s, [1])] * 7),
    "161 tokens, and limits.tokens is 160": lambda m, s: m.pool.plan([(s, [1] * 161)]),
    "drafts is 4.*limits.drafts": lambda m, s: m.pool.plan([(s, [1] * 5, 4)]),
    "drafts is -1": lambda m, s: m.pool.plan([(s, [1], -1)]),
    "drafts must be an integer": lambda m, s: m.pool.plan([(s, [1], [2, 3])]),
    "a row is": lambda m, s: m.pool.plan((s, [1])),
    "not 4 values": lambda m, s: m.pool.plan([(s, [1], 0, 0)]),
    "row 0 must be a list": lambda m, s: m.pool.plan([(s, 7)]),
    "must hold integers": lambda m, s: m.pool.plan([(s, [1.5])]),
    "token id of row 0 is -1": lambda m, s: m.pool.plan([(s, [-1])]),
    "token id of row 0 is 2147483648": lambda m, s: m.pool.plan([(s, [2**31])]),
    "must be on the host": lambda m, s: m.pool.plan([(s, torch.ones(1, device="meta").long())]),
    "every cache group": lambda m, s: m.pool.plan([(s, [1])], groups=["full"]),
    "lane is 2": lambda m, s: m.pool.plan([(s, [1])], lane=2),
    "after must be a step": lambda m, s: m.pool.plan([(s, [1] * 30)], after=1),
    "bucket.tokens is 8": lambda m, s: m.pool.plan([(s, [1] * 30)], bucket=hal.Bucket(1, 8, 8)),
    "prompt has no tokens": lambda m, s: m.pool.admit([]),
    "449 tokens.*limits.context": lambda m, s: m.pool.admit([1] * 449),
    "1000000000 tokens": lambda m, s: m.pool.admit(range(10**9)),
    "prompt must be a list": lambda m, s: m.pool.admit("hello"),
    "must have 1 axes": lambda m, s: m.pool.admit(np.ones((1, 5), int)),
    "salt must be bytes": lambda m, s: m.pool.admit([1], salt="tenant"),
    "planned as None": lambda m, s: m.pool.resolve(s, [1]),
    "host_memory is 0": lambda m, s: m.pool.suspend(s),
    "cannot be copied": lambda m, s: copy.deepcopy(s),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_changes_nothing(message):
    model = opened()
    request = model.admit(PROMPT)
    model.step([(request, [*PROMPT, 1, 2], 2)])
    before = model.pool.stats
    with pytest.raises(hal.HalError, match=message):
        MISTAKES[message](model, request.sequence)
    assert dataclasses.replace(model.pool.stats, prompt_tokens=before.prompt_tokens) == before
    model.withdraw(request, 1)
    model.step([(request, [3])])
    model.release(request)
    model.assert_nothing_leaked()


def test_a_row_past_the_context_or_with_settled_drafts_is_refused():
    model = opened(limits=dataclasses.replace(LIMITS, context=21), memory="1MiB")
    request = model.admit(PROMPT)
    model.step([(request, PROMPT)])
    with pytest.raises(hal.HalError, match=r"row 1: its length is 22.*limits\.context"):
        model.pool.plan([(model.pool.admit([1]), []), (request.sequence, [1, 2])])
    with pytest.raises(hal.HalError, match="drafts is 2, and only 1 of its tokens"):
        model.pool.plan([(request.sequence, [1], 2)])


def test_running_out_evicts_nothing_and_changes_no_sequence():
    model = opened(memory=[60, 30])
    model.serve(PROMPT[::-1])
    requests = [model.admit(PROMPT), model.admit(PROMPT)]
    before = model.pool.stats
    assert before.cached and not model.pool.fits({requests[0].sequence: 150})
    with pytest.raises(hal.OutOfCache, match="more pages of 'full'"):
        model.pool.plan([(requests[1].sequence, [1]), (requests[0].sequence, [1] * 150)])
    assert model.pool.stats == before
    assert model.pool.fits({requests[0].sequence: 60, requests[1].sequence: 30})
    model.step([(requests[0], PROMPT * 3), (requests[1], PROMPT)])
    for request in requests:
        model.release(request)


def test_a_step_that_a_layer_never_ran_fails_its_sequences():
    model = opened()
    request, other = model.admit(PROMPT), model.admit([1])
    rows = [(request, PROMPT)]
    step = model.plan(rows)
    model.call(step, "conv", model.inputs("conv", rows))
    sequence, pool = request.sequence, model.pool
    for use in (
        pool.fork,
        pool.suspend,
        lambda s: pool.withdraw(s, 0),
        lambda s: pool.plan([(s, [1])]),
    ):
        with pytest.raises(hal.HalError, match="layer 'mamba2' has not run"):
            use(sequence)
    model.step([(other, [1])])  # takes the lane
    assert sequence.status == "failed"
    with pytest.raises(hal.HalError, match="layer 'mamba2' never ran"):
        pool.plan([(sequence, [1])])
    pool.release(sequence)
    model.release(other)
    assert model.serve(PROMPT) == 0
    model.assert_nothing_leaked()


def test_a_sequence_released_in_mid_step_keeps_its_memory_until_the_step_ends():
    model = opened()
    rows = [(model.admit(PROMPT), PROMPT), (model.admit(PROMPT[::-1]), PROMPT[::-1])]
    step = model.plan(rows)
    held = model.pool.stats.pages
    model.pool.release(rows[0][0].sequence)
    assert model.pool.stats.pages == held
    model.run(step, rows)
    model.release(rows[1][0])
    assert model.serve([*PROMPT, 5]) == 20
    with pytest.raises(hal.HalError, match="retired|closed"):  # noqa: RUF043
        model.call(step, "attention", model.inputs("attention", rows))


def test_a_step_cannot_write_again_once_its_pages_may_be_shared():
    model = opened()
    rows = [(model.admit(PROMPT), PROMPT)]
    step = model.plan(rows)
    model.run(step, rows)
    model.release(rows[0][0])
    with pytest.raises(hal.HalError, match="closed"):
        model.call(step, "attention", model.inputs("attention", rows))


def test_a_pool_whose_runtime_was_bound_again_refuses():
    model = opened()
    sequence = model.pool.admit(PROMPT)
    hal.Pool(model.runtime, "1MiB")
    with pytest.raises(hal.HalError, match="bound to other caches"):
        model.pool.plan([(sequence, PROMPT)])


def test_a_pool_whose_copy_was_interrupted_refuses(monkeypatch):
    model = opened()
    model.serve(PROMPT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, "copy_", mock.Mock(side_effect=KeyboardInterrupt))
        model.pool.admit(PROMPT)
    with pytest.raises(hal.HalError, match="ended in KeyboardInterrupt"):
        model.pool.admit(PROMPT)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"memory": 1000}, "memory is 1000 bytes, and the least is"),
        ({"memory": "lots"}, "a size such as"),
        ({"memory": "900TiB"}, "cannot hold"),
        ({"host_memory": "900TiB"}, "host_memory is .* are free"),
        ({"num_slots": 4}, "num_slots is for"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(hal.HalError, match=message):
        opened(**options)


def test_layers_without_a_cache_need_no_pool():
    with pytest.raises(hal.HalError, match="needs a layer with a cache"):
        Model(hal.select("cpu"), {"ragged": CATALOGUE["ragged"]}, memory="1MiB")
