"""A driver may lay out pages and slots as it likes, and all else still works."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hal_drivers.cpu import CpuDriver
from transposed import TRANSPOSED, Gather, Transposed, Write

import hal
from hal.conformance.case import all_cases
from hal.conformance.cases.graphs import Replay
from hal.conformance.harness import CATALOGUE, LIMITS, PAD, STATEFUL, Rig, Row
from hal.conformance.harness.layers import Paged
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial
from hal.runtime import converted

CPU = hal.select("cpu")
HYBRID = ["attention", "window", "attention-fp8", "mla", "conv", "mamba2", "linear", "delta"]
FAMILIES = "cuts/every_variant", "forks/", "rollback/", "history/", "quantised/", "engine_caches/"
FAMILIES += "entries/", "shards/the_merged", "shards/a_rank_may", "shards/an_export"
CASES = [
    name
    for name, case in all_cases().items()
    if name.startswith(FAMILIES)
    and case.dtype in (None, "bfloat16")
    and not (case.traits.slow or case.traits.on_device)
    and not any(word in name for word in ("no_tile", "last_axis", "a_graph"))
]


def open_rig(driver, names, dtype=torch.float32, **options):
    return Rig(driver, dtype, {name: CATALOGUE[name] for name in names}, **options)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "vendor-driver")
    from hal_example import ExampleDriver

    yield ExampleDriver(torch.device("cpu"))
    for name in [name for name in sys.modules if name.startswith("hal_example")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", CASES)
def test_the_fallbacks_keep_the_contract_on_a_transposed_cache(name):
    Trial(TRANSPOSED, all_cases()[name]).run()


@pytest.mark.parametrize("vendor", ["example", "transposed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sequence_goes_to_cpu_and_back(example, vendor, dtype):
    driver = example if vendor == "example" else TRANSPOSED
    theirs, ours = open_rig(driver, HYBRID, dtype), open_rig(CPU, HYBRID, dtype, page_size=5)
    sequence = theirs.sequence(41, drafts=2)
    sent = theirs.export(sequence, back=1)
    there = ours.receive(sent, sequence)
    for key, tensor in ours.export(there).items():
        assert torch.equal(tensor.float(), sent[key].float()), key
    ours.run(Row(there, 7))
    back = theirs.receive(ours.export(there), there)
    theirs.run(Row(back, 1))
    theirs.run(Row(back, 9))


def test_the_example_serves_decode_itself_and_the_rest_on_a_copy(example):
    runtime = open_rig(example, ["attention", "window"]).runtime
    assert list(runtime.caches["attention"]) == ["v", "k_blocks", "k_sums"]
    served = [runtime.kernels(name)["short"].name for name in ("attention", "window")]
    assert served == ["example-decode", "torch-attention"]
    assert "torch-attention runs on a copy in the standard layout" in runtime.explain()


@pytest.mark.parametrize("name", ["attention", "window", "mla", "conv", "delta"])
def test_rows_go_through_the_copy_in_groups(monkeypatch, name):
    monkeypatch.setattr(converted, "GROUP_BYTES", 1)
    rig = open_rig(TRANSPOSED, [name], limits=replace(LIMITS, context=48, tokens=64))
    sequences = [rig.sequence(length) for length in (40, 3, 33, 20)]
    rig.run(*(Row(sequence, new) for sequence, new in zip(sequences, (1, 30, 4, 2))))
    rig.run(Row(rig.fork(sequences[0]), 2), Row(rig.fork(sequences[0]), 6), Row(sequences[1], 1))


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("group_bytes", [1, 20_000, 1 << 25])
def test_a_graph_converts_slots_with_lengths_on_the_device(monkeypatch, name, group_bytes):
    """As on a chip, where the plain-torch kernels read nothing on the host."""
    monkeypatch.setattr(converted, "GROUP_BYTES", group_bytes)
    chip = type("Chip", (Transposed,), {"device_type": "xpu"})(CPU.device)
    rig = open_rig(chip, [name], limits=replace(LIMITS, lanes=1), device_lengths=True)
    a, b = rig.sequence(13), rig.sequence(5)
    run = Replay(rig, hal.Bucket(rows=6, tokens=16, max_new=4))
    rig.restate = lambda batch: replace(batch, past=torch.tensor(batch.past), max_past=64)
    assert not rig.runtime.kernels(name)["short"].host_lengths
    run(Row(rig.fork(a), 2, drafts=1), PAD, Row(b, 3))
    for turn in range(6):
        run(*[Row(b, 1), Row(rig.sequence(), 2)][: turn % 3], Row(a, 4, drafts=3))
        a.withdraw(turn % 4)
    run(PAD)


def test_the_default_page_size_is_not_read_from_a_shape():
    assert open_rig(TRANSPOSED, ["attention"]).runtime.page_size == TRANSPOSED.page_size


def test_a_driver_may_have_another_default_page_size_for_a_spec():
    class Coarse(CpuDriver):
        def layout(self, spec, limits, dtype, page_size=None):
            return super().layout(spec, limits, dtype, page_size or 48)

    assert open_rig(Coarse(CPU.device), ["mla"]).runtime.page_size == 48


def test_a_transposed_page_of_the_standard_shape_is_still_converted():
    rig = Rig(TRANSPOSED, torch.float32, {"a": Paged(hal.Attention(4, 2, 16))})
    assert rig.runtime.caches["a"]["k"].shape[1:] == (16, 2, 16)
    sequence, _ = tour(rig)
    rig.export(sequence)


@pytest.mark.parametrize(("kernels", "lacking"), [([Write], "gather"), ([Gather], "write")])
def test_a_layout_that_nothing_converts_is_refused(kernels, lacking):
    driver = type("Lacking", (Transposed,), {"kernels": lambda self: kernels})(CPU.device)
    with pytest.raises(hal.HalError, match=f"no '{lacking}' kernel .* that has own_layout"):
        open_rig(driver, ["attention"])


def test_a_standard_slot_may_have_more_cells_and_more_parts():
    class Roomy(CpuDriver):
        def layout(self, spec, limits, dtype, page_size=None):
            parts = super().layout(spec, limits, dtype, page_size)
            parts["state"] = replace(parts["state"], shape=(16, spec.channels))
            return parts | {"spare": hal.Part((3,), torch.int8)}

    rig = open_rig(Roomy(CPU.device), ["conv"])
    sequence, _ = tour(rig)
    rig.run(Row(rig.receive(rig.export(sequence), sequence), 1))


def test_bare_and_whole_slots_of_one_spec_are_refused_together():
    spec = CATALOGUE["linear"].spec
    runtime = TRANSPOSED.open({"a": spec, "b": spec}, LIMITS, dtype=torch.float32, num_slots=2)
    bare = {"state": torch.zeros(2, *spec.checkpoint().shape)}
    with pytest.raises(hal.HalError, match="'b' is bound to a bare state, and so must be all"):
        runtime.bind(runtime.caches | {"b": bare})
    runtime.plan(hal.Batch([0], [1], slots=[0]))
