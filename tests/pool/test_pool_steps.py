"""Graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal.conformance.harness.catalogue import MODEL_SIZED

from .model import HYBRID, LIMITS, Model, layers_of
from .test_pool_prefixes import text


def test_a_graph_stays_valid_while_memory_changes_hands(driver):
    layers, options, page = HYBRID, {}, driver.page_size
    if driver.name == "ascend":
        layers, options = {"attention": MODEL_SIZED["attention"]}, {"dtype": torch.bfloat16}
    model = Model(driver, layers, memory=[70, page + 24], **options)
    bucket = hal.Bucket(rows=2, tokens=8, max_new=LIMITS.short)
    if not model.runtime.can_capture(bucket):
        pytest.skip("its kernels cannot be captured")
    request = model.admit(text(1, 30))
    fixed = {name: model.inputs(name, [(request, [0] * 8)]) for name in layers}
    replay = model.runtime.capture(
        lambda step: {name: model.call(step, name, fixed[name]) for name in layers}, bucket
    )
    model.step([(request, text(1, 30))])
    for turn in range(3):
        rows = [(request, text(turn, 4), 3)]
        for name in layers:
            for key, values in model.inputs(name, rows).items():
                fixed[name][key][:4] = values
        step = model.plan(rows, bucket=bucket)
        model.record(rows, {name: out.clone() for name, out in replay(step).items()})
        with pytest.raises(hal.HalError, match="already run"):
            replay(step)
        model.withdraw(request, turn)
        model.serve(text(10 + turn, page + 24))
        model.poison_free_memory()
    with pytest.raises(hal.HalError, match="this graph replays steps of"):
        replay(model.pool.plan([]))
    model.release(request)
    assert model.pool.stats.evictions
    assert model.serve([*request.tokens, 1]) == (0 if driver.name == "ascend" else 38)


@pytest.mark.parametrize("snapshots, hits", [(0, [0, 0, 0, 0]), (1, [0, 0, 32, 32])])
def test_a_step_with_a_bucket_keeps_the_states_that_it_has_room_for(snapshots, hits):
    model, bucket = (
        Model(hal.select("cpu"), HYBRID, memory="1MiB"),
        hal.Bucket(1, 64, 64, snapshots),
    )
    for number, hit in enumerate(hits):
        request = model.admit(text(0, 40) + text(number + 1, 20))
        assert request.sequence.length == hit
        model.step([(request, request.waiting)], bucket=bucket)
        model.release(request)


def test_an_engine_with_its_own_graph_marks_the_step():
    model = Model(hal.select("cpu"), layers_of("conv"), memory="1MiB")
    sequence = model.pool.admit([1])
    step = model.pool.plan([(sequence, [1])])
    assert step.layers_left == ["conv"]
    step.mark_run()
    model.pool.plan([(sequence, [2])])
    assert (sequence.status, sequence.length) == ("running", 2)


def test_two_threads_share_a_pool():
    model = Model(hal.select("cpu"), HYBRID, memory=[120] * 4, host_memory="200KiB")

    def work(lane):
        for turn in range(8):
            prompt = text(0, 40) + text(10 * lane + turn, 50)
            request = model.admit(prompt)
            for tokens in (request.waiting, [1], [2]):
                model.step([(request, tokens)], lane=lane)
            model.release(request)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    assert model.pool.stats.hit_tokens and model.pool.stats.evictions
    model.assert_nothing_leaked()
