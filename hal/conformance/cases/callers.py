"""What a caller's own habits must not change: NumPy numbers, autocast, reused buffers, splits."""

import os
from collections import deque
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.harness import (
    CACHED,
    CATALOGUE,
    Row,
    refused,
)
from hal.conformance.harness.layers import Latent
from hal.conformance.trial import Trial

LIMITS = hal.Limits(rows=4, tokens=32, context=64, drafts=3, lanes=2)
LAYERS = {"a": CATALOGUE["attention"].spec, "c": CATALOGUE["conv"].spec}


def opened(trial: Trial, layers: Any = None, **more: Any) -> hal.Runtime:
    return trial.runtime(layers or LAYERS, LIMITS, num_pages=4, num_slots=4, **more)


@case()
def numpy_integers_do_not_overflow(trial: Trial) -> None:
    sizes: Any = np.int32(4096), 64, np.int32(2**19), np.int64(3)
    limits, spec = hal.Limits(*sizes), hal.LatentAttention(*np.array([2, 32, 16, 16, 16], np.int32))
    rig = trial.open(layers={"mla": Latent(spec)}, limits=limits, page_size=64)
    rig.run(Row(rig.sequence(20), 9))


@case()
@each("name", CACHED)
def autocast_changes_no_bit(trial: Trial, name: str) -> None:
    def results(enabled: bool) -> list[Tensor]:
        rig = trial.open(name)
        sequence = rig.sequence(9, drafts=3)
        work = rig.prepare(Row(sequence, 2, drafts=1), Row(rig.sequence(), 20))
        with torch.autocast(trial.driver.device.type, torch.bfloat16, enabled=enabled):
            out, _ = rig.forward(rig.plan(work.batch), work.inputs)[name]
            pages: Any = work.batch.pages
            slots: Any = work.batch.slots
            data = rig.runtime.export_sequence(
                11, pages=pages and pages[0], slot=slots and slots[0]
            )
            return [out, *data.values()]

    assert all(map(torch.equal, results(True), results(False)))


@case(one_dtype=True)
def a_buffer_may_be_reused_once_it_is_planned(trial: Trial) -> None:
    past, ones = np.zeros(1, np.int64), torch.ones(32, 32, device=trial.driver.device)
    with mock.patch.dict(os.environ, HAL_CHECK="1"):
        runtime = opened(trial)
    step = runtime.plan(hal.Batch(past, [3], [deque([0])], [0]))
    past += 3
    y = step.causal_conv("c", ones[:3], ones[:, :4])
    expected, _ = LAYERS["c"].reference(ones[:3], ones[:, :4])
    assert torch.allclose(y.double(), expected)


@case(one_dtype=True)
def a_split_that_would_read_before_writing_is_refused(trial: Trial) -> None:
    runtime = opened(trial, page_size=16)
    reader_first = hal.Batch([16, 0], [2, 16], [[0, 1], [0]], [0, 1])
    runtime.plan(reader_first)
    with refused(r"row 0 reads page 0.*row 1 writes in a later part"):
        runtime.plan(reader_first.split(2)[0][0])
    for part, _ in hal.Batch([0, 16], [16, 2], [[0], [0, 1]], [0, 1]).split(2):
        runtime.plan(part)
    with refused(r"slot 1 .* written twice"):
        runtime.plan(hal.Batch([0, 0], [4, 4], [[0], [1]], [1, 1]).split(2)[0][0])


@case(one_dtype=True)
def a_replay_is_refused_more_keys_than_were_captured(trial: Trial) -> None:
    spec = trial.layer("ragged").spec
    runtime, bucket = opened(trial, {"r": spec}), hal.Bucket(2, 8, 8)
    if not runtime.can_capture(bucket):
        raise Declined("this driver's kernels cannot be captured")
    q, kv = (torch.ones(8, heads, spec.head_dim, device=trial.driver.device) for heads in (2, 1))
    replay = runtime.capture(lambda step: step.ragged_attention("r", q, kv, kv), bucket)
    assert torch.allclose(replay(hal.Batch([0], [1], keys=[8]))[0], q[0])
    with refused(r"9 keys.* 8"):
        replay(hal.Batch([0], [1], keys=[9]))


@case(one_dtype=True)
@each(
    "options, cause",
    [
        ({"shared": [("a", "c")]}, "shared must be a dict"),
        ({"cache_groups": {"g": 1}}, "must be a list of layers"),
        ({"kernels": [1]}, "kernels must be a list of names"),
        ({"limits": hal.Limits(1024, 64, 2**24, lanes=8)}, "table entries"),
    ],
)
def options_of_the_wrong_form_are_named(trial: Trial, options: dict[str, Any], cause: str) -> None:
    opened(trial)
    options = {"limits": LIMITS} | options
    with refused(cause):
        trial.driver.open(LAYERS, **options, dtype=trial.dtype, num_pages=4, num_slots=4)


@case(one_dtype=True)
def tensors_that_cannot_be_used_are_refused_before_the_write(trial: Trial) -> None:
    runtime = opened(trial)
    step = runtime.plan(hal.Batch([0], [2], [[0]], [0]))
    q, kv = (torch.ones(2, n, LAYERS["a"].head_dim, device=trial.driver.device) for n in (4, 2))
    with torch.inference_mode():
        frozen = torch.empty_like(q)
    with refused("inference mode"):
        step.attention("a", q, kv, kv, out=frozen)
    with refused("dense"):
        step.attention("a", q.to_sparse(), kv, kv)
    assert not any(part.any() for part in runtime.caches["a"].values())
    step.attention("a", q, kv, kv, k_scale=1.0)
    assert any(part.any() for part in runtime.caches["a"].values())
