"""The quick paths of `plan` and of a call agree with the full ones."""

import numpy as np
import pytest
import torch

import hal
from hal.runtime import tensor_guards

SPEC = hal.Attention(2, 1, 4)
PAGES = 24


@pytest.fixture(scope="module")
def runtime():
    limits = hal.Limits(rows=3, tokens=16, context=16, drafts=3)
    options = {"dtype": torch.float32, "page_size": 4, "num_pages": PAGES}
    return hal.select("cpu").open({"a": SPEC}, limits, **options)


def outcome(runtime, batch):
    try:
        step = runtime.plan(batch)
    except hal.HalError as refusal:
        return str(refusal)
    for number, part in enumerate(runtime.caches["a"].values()):
        part.copy_(torch.randn(part.shape, generator=torch.Generator().manual_seed(number)))
    q = torch.arange(16 * 8.0).sin().view(16, 2, 4)
    return step.attention("a", q, q[:, :1], q[:, 1:]).tolist()


def test_an_array_of_pages_is_accepted_or_refused_as_lists_are(runtime):
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(600):
        past, new = rng.integers(0, 12, 3), rng.choice([0, 1, 1, 2, 4, 5], 3)
        pages = rng.permutation(PAGES)[:12].reshape(3, 4).astype(rng.choice([np.int32, np.int64]))
        for _ in range(rng.integers(3)):
            pages[rng.integers(3), rng.integers(4)] = rng.choice([-1, PAGES, *pages.ravel()])
        found = outcome(runtime, hal.Batch(past, new, pages))
        assert found == outcome(runtime, hal.Batch(past, new, pages.tolist()))
        refusals += isinstance(found, str)
    assert 60 < refusals < 300


def test_a_form_that_passed_is_refused_for_a_longer_step(runtime):
    q, k = torch.ones(2, 2, 4), torch.ones(2, 1, 4)
    runtime.plan(hal.Batch([0], [2], [[0]])).attention("a", q, k, k)
    with pytest.raises(hal.HalError, match="holds 2 tokens, and the step has 3"):
        runtime.plan(hal.Batch([0], [3], [[0]])).attention("a", q, k, k)


def test_an_out_of_a_known_form_may_still_overlap_an_input(runtime):
    step = runtime.plan(hal.Batch([0, 0], [6, 1], [[0, 1], [2, 0]]))
    memory, k = torch.randn(16, 2, 4), torch.randn(7, 1, 4)
    for first in (8, 0, 1, 6):
        q = memory[:7]
        expected = step.attention("a", q.clone(), k, k, out=torch.empty(7, 2, 4))
        assert torch.equal(step.attention("a", q, k, k, out=memory[first : first + 7]), expected)


def shifted(x):
    return torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)


CHANGES = {
    "longer": lambda x: torch.cat([x, x]),
    "shorter": lambda x: x[:1],
    "narrower": lambda x: x[..., :2],
    "an axis more": lambda x: x[..., None],
    "other strides": lambda x: torch.cat([x, x], -1)[..., :4],
    "other dtype": lambda x: x.to(torch.int32),
    "other device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "an array": lambda x: x.numpy(),
    "absent": lambda x: None,
    "unaligned": shifted,
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensors_are_alike_only_if_nothing_but_their_values_differs(change):
    first, second = ((torch.randn(3, 2, 4), None, torch.randn(3, 4)) for _ in range(2))
    alike = tensor_guards.guard_for(first, [True] * 3, 16)
    assert alike(second)
    assert not alike((CHANGES[change](second[0]), None, second[2]))
    assert not alike((second[0], None, CHANGES[change](second[2])))
    assert not alike((second[0], second[2], None))
    assert not alike((second[0], torch.ones(3, 4), second[2]))


def test_aligned_tensors_are_not_like_unaligned_ones():
    x = torch.ones(4)
    assert not tensor_guards.guard_for((shifted(x),), [True], 16)((x,))
    assert tensor_guards.guard_for((shifted(x),), [False], 16)((x,))


@pytest.mark.parametrize("guards", [tensor_guards._GUARDS, None], ids=["torch", "python"])
def test_a_tensor_that_changes_in_place_is_checked_again(runtime, monkeypatch, guards):
    monkeypatch.setattr(tensor_guards, "_GUARDS", guards)
    step = runtime.plan(hal.Batch([0], [2], [[0]]))
    q, k, v = (torch.randn(5 + bool(guards), heads, 4) for heads in (2, 1, 1))
    assert torch.equal(step.attention("a", q, k, v), step.attention("a", q, k, v))
    q.data = q.double()
    with pytest.raises(hal.HalError, match=r"q is torch\.float64"):
        step.attention("a", q, k, v)
