"""Mistakes that would give plausible numbers are refused. The kit has those of each driver."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import hal
from hal.conformance.case import all_cases
from hal.conformance.trial import Trial
from hal.runtime.dispatch import Dispatcher
from hal.runtime.faults import Faults
from hal.runtime.planning import device_fields
from hal.runtime.span_check import SpanCheck
from hal.utils.deferred import Deferred

CPU = hal.select("cpu")
LIMITS = hal.Limits(2, 32, 64, lanes=2)
ATTENTION = hal.Attention(2, 1, 8)
REFUSED_ON_A_DEVICE = "a_past_that", "a_refused_row", "drafting_a", "a_slot_that"


def opened(layers, limits=LIMITS, **options):
    return CPU.open(layers, limits, dtype=torch.float32, **{"num_pages": 8, **options})


def attend(runtime, past, new, layer="a", **scales):
    q, k, v = torch.randn(3, new, 1, 8)
    step = runtime.plan(hal.Batch([past], [new], [[0, 1]]))
    return step.attention(layer, q.repeat(1, 2, 1), k, v, **scales)


def history_cases(*names):
    prefixes = tuple(f"history/{name}" for name in names)
    found = (case for case in all_cases().values() if case.id.startswith(prefixes))
    return [case for case in found if case.dtype == "float32"]


def reported_by_the_device(driver, case):
    """Whether a `plan` found a fault while the case ran, which only a device reports."""
    found, original = [], Faults.raise_any

    def noting(faults):
        found.append(faults._values.any())
        original(faults)

    with patch.object(Faults, "raise_any", noting):
        Trial(driver, case).run()
    return any(found)


@pytest.mark.parametrize("case", history_cases(*REFUSED_ON_A_DEVICE), ids=lambda case: case.id)
def test_the_core_refuses_a_row_for_a_kernel_that_checks_nothing(case):
    """As on an accelerator, where the host does not look at the spans."""

    def blind(*arguments, on_device, original=Dispatcher.__init__, **options):
        original(*arguments, on_device=True, **options)

    with patch.object(Dispatcher, "__init__", blind):
        assert reported_by_the_device(CPU, case)


@pytest.mark.parametrize("case", history_cases("a_graph_refuses"), ids=lambda case: case.id)
def test_triton_kernels_refuse_a_row_themselves(case):
    driver = hal.select("cuda", device=None if torch.cuda.device_count() else "cpu")
    assert reported_by_the_device(driver, case)


def test_a_step_that_is_retried_after_one_layer_ran_is_refused():
    spec, slopes = hal.LinearAttention(1, 8, 8), torch.zeros(1)
    runtime, x = opened({"a": spec, "b": spec}), torch.randn(3, 4, 1, 8)

    def run(past, second):
        step = runtime.plan(hal.Batch([past], [4], slots=[0]))
        step.linear_attention("a", *x, slopes)
        step.linear_attention("b", *second, slopes)

    run(0, x)
    with pytest.raises(hal.HalError, match="layer 'b'"):
        run(4, x.half())
    with pytest.raises(hal.HalError, match="layer 'a', slot 0: past is 4, and the slot holds 8"):
        run(4, x)


def test_a_span_wraps_around_at_very_long_lengths():
    spec, length = hal.CausalConv(8, 2), 2**26 - 1
    runtime = opened({"a": spec}, hal.Limits(1, 4, 2**27, drafts=2))
    data = {"format": torch.tensor(1), "length": torch.tensor(length), "a/state": torch.ones(1, 8)}
    runtime.import_sequence(data | {"model": runtime.export_sequence(0, slot=0)["model"]}, slot=0)

    def run(past, new, drafts):
        step = runtime.plan(hal.Batch([past], [new], slots=[0], drafts=[drafts]))
        return step.causal_conv("a", torch.ones(new, 8), torch.ones(8, 2))

    run(length, 3, 2)
    with pytest.raises(hal.HalError, match=f"past is {length},"):
        run(length, 1, 0)
    assert run(length + 1, 1, 0).isfinite().all()


def test_a_lane_serves_one_thread_at_a_time():
    runtime = opened({"a": hal.LatentAttention(1, 8, 8, 8, 8)})
    inside, go_on = threading.Event(), threading.Event()
    x, weights = torch.randn(4, 1, 8), torch.randn(1, 8, 8)

    def expand(latent):
        inside.set()
        assert go_on.wait(30)
        return latent[:, None], latent[:, None]

    def run(lane, page, **options):
        step = runtime.plan(hal.Batch([0], [4], [[page]]), lane=lane)
        return step.latent_attention("a", x, x, x[:, 0], x[:, 0], weights, weights, **options)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, 0, 0, expand=expand)
        try:
            assert inside.wait(30)
            with pytest.raises(hal.HalError, match="another thread is using lane 0"):
                run(0, 1)
            run(1, 1)
        finally:
            go_on.set()
        assert torch.equal(first.result(), run(0, 2, expand=expand))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_runtime_and_a_step_are_not_copied(duplicate):
    runtime = opened({"a": ATTENTION})
    for original in runtime, runtime.plan(hal.Batch([0], [1], [[0]])):
        with pytest.raises(hal.HalError, match="cannot be copied"):
            duplicate(original)


def test_each_kind_of_copy_refuses_the_other_kind_of_group():
    runtime = opened({"a": ATTENTION, "c": hal.CausalConv(8, 2)})
    keys = runtime.caches["a"]["k"]
    keys[0] = 1
    with pytest.raises(hal.HalError, match="'state' has slots: use copy_slots"):
        runtime.copy_pages({"full": [(0, 1)], "state": [(0, 1)]})
    assert not keys[1].any()
    with pytest.raises(hal.HalError, match="'full' has pages: use copy_pages"):
        runtime.copy_slots({"full": [(0, 1)]})
    with pytest.raises(hal.HalError, match="no cache group has pages"):
        opened({"c": hal.CausalConv(8, 2)}).copy_pages([(0, 1)])
    with pytest.raises(hal.HalError, match="a slot is 2"):
        runtime.copy_slots([(0, 2)])


def test_every_way_into_a_quantised_cache_keeps_to_one_scale():
    spec, scales = hal.Attention(2, 1, 8, cache_dtype=torch.int8), {"k_scale": 0.1, "v_scale": 0.2}
    runtime, k = opened({"a": spec, "reader": spec}, shared={"reader": "a"}), torch.ones(1, 1, 8)
    with pytest.raises(hal.HalError, match="an int8 cache needs v_scale"):
        runtime.write("a", k, k, [0], k_scale=0.5)
    runtime.write("a", k, k, [0], **scales)
    attend(runtime, 1, 2, k_scale=torch.tensor([0.1]), v_scale=0.2)
    step = runtime.plan(hal.Batch([2], [1], [[0]]))
    with pytest.raises(hal.HalError, match=r"layer 'reader': v_scale is 0\.1, .* with 0\.2"):
        step.attention("reader", k.repeat(1, 2, 1), None, None, k_scale=0.1, v_scale=0.1)
    with pytest.raises(hal.HalError, match=r"k_scale is 0\.2, .* with 0\.1"):
        runtime.write("a", k, k, [3], k_scale=0.2, v_scale=0.2)
    runtime.bind({"a": runtime.caches["a"]})
    attend(runtime, 0, 2, k_scale=0.5, v_scale=0.5)


def test_a_deferred_check_runs_once_its_values_have_arrived():
    event = SimpleNamespace(query=lambda: False)
    deferred, stream = Deferred(CPU.device), SimpleNamespace(record_event=lambda: event)

    def check():
        raise hal.HalError("a page is 9")

    with patch("torch.accelerator.current_stream", return_value=stream):
        deferred.add(check)
    deferred.run()
    event.query = lambda: True
    with pytest.raises(hal.HalError, match="an earlier step's results are wrong: a page is 9"):
        deferred.run()
    deferred.run()


def test_a_deferred_batch_is_as_it_was_planned():
    runtime, new = opened({"a": ATTENTION}), [1, 17]
    batch = hal.Batch(torch.tensor([15, 0]), new, torch.arange(8).view(2, 4), max_past=15)
    later = device_fields.downloading(batch, CPU.device, runtime._groups)
    new[0] = 5
    assert (later.new, later.pages.tolist()) == ([1, 17], [[0, 1], [4, 5]])


@pytest.mark.parametrize("memory", ["1MiB", "64MiB"])
def test_a_window_takes_only_the_pages_that_it_can_use(memory):
    windowed = hal.Attention(2, 1, 64, window=40)
    layers = {"full": hal.Attention(2, 1, 64), **{f"w{n}": windowed for n in range(5)}}
    limits = hal.Limits(rows=3, tokens=100, context=4096, drafts=2)
    runtime = opened(layers, limits, num_pages=None, memory=memory)
    [(_, size)], page = runtime.regions(), 16 * 64 * 4 * 2
    assert size > int(memory[:-3]) * 2**20 - 2 * page

    def reached(past, new):
        return (past + new - 1) // 16 - (past - 39) // 16 + 1

    cuts = ((a, b, 100 - a - b) for a in range(1, 99) for b in range(1, 100 - a))
    worst = {new: max(reached(past, new) for past in range(64, 80)) for new in range(1, 99)}
    most = max(sum(worst[new] for new in cut) for cut in cuts)
    assert most <= runtime.num_pages["window-40"] <= most + 4


def test_a_step_of_padding_writes_no_span():
    """Writing slot 0's again would race with another thread."""
    runtime = opened({"a": hal.CausalConv(8, 2)})
    step = runtime.plan(hal.Batch([0], [0]), bucket=hal.Bucket(2, 2, 1))
    with patch.object(SpanCheck, "record") as record:
        step.causal_conv("a", torch.ones(2, 8), torch.ones(8, 2))
    record.assert_not_called()
