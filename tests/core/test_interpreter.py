"""The quicker launch in Triton's interpreter gives the plain one's bits, and leaves no trace."""

import os

import pytest
import torch

import hal

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs emulation")


def attend():
    runtime = hal.select("cuda", device="cpu").open(
        {"a": hal.Attention(2, 1, 16)}, hal.Limits(2, 8, 16), dtype=torch.float32, num_pages=2
    )
    q, k, v = torch.arange(7 * 64.0).sin().view(7, 4, 16).split([2, 1, 1], 1)
    return runtime.plan(hal.Batch([0, 0], [1, 6], [[0], [1]])).attention("a", q, k, v)


def test_it_changes_no_bit_and_nothing_of_triton(monkeypatch):
    import quick_interpreter
    from triton.runtime import interpreter

    def state():
        return dict(vars(interpreter)), interpreter.interpreter_builder.options

    assert interpreter.GridExecutor.__call__ is quick_interpreter.quick_launch
    before, quick = state(), attend()
    assert state() == before
    with pytest.raises(AttributeError):
        quick_interpreter.quick_launch(None)
    assert state() == before
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", quick_interpreter.plain_launch)
    assert torch.equal(attend(), quick)
