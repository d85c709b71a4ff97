"""Caches that the engine allocates, shares between layers or groups in its own way."""

from dataclasses import replace
from typing import Any

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.harness import (
    CACHED,
    LIMITS,
    PAGED,
    MemoryImage,
    Row,
    assert_close,
    assert_names,
    poison,
    refused,
)
from hal.conformance.harness.allocators import Interleaved, heads_first, separate
from hal.conformance.harness.lanes import run_split
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial


@case()
@each("name", [*CACHED, "attention-fp8", "indexer-fp8", "sparse-fp8"])
def parts_interleaved_at_an_odd_page_stride(trial: Trial, name: str) -> None:
    allocator = Interleaved(trial.driver.device, gap=3)
    rig = trial.open(name, allocate=allocator)
    sequence, _ = tour(rig)
    rig.run(Row(rig.fork(sequence), 1))
    rig.receive(rig.export(sequence), sequence)
    assert allocator.gaps_are_intact()


@case()
@each("name", ["attention", "attention-odd", "mla"])
def parts_that_share_a_last_axis(trial: Trial, name: str) -> None:
    if trial.has_own_layout(name):
        raise Declined("it has a layout of its own")
    rig = trial.open(name, allocate=heads_first(trial.driver.device))
    sequence, _ = tour(rig)
    rig.run(Row(rig.receive(rig.export(sequence), sequence), 1))


@case()
@each("name", ["mamba2", "linear", "delta"])
def a_bare_state_is_current_after_every_step(trial: Trial, name: str) -> None:
    rig = trial.open_bare(name)
    sequence, saved = rig.sequence(), rig.sequence()
    for new in (1, 9, 1, 3):
        rig.run(Row(sequence, new))
        want = rig.layers[name].exported(sequence.history[name], rig.home_parameters[name])["state"]
        assert_close(
            rig.runtime.caches[name]["state"][sequence.places["state"][0]], want, rig.dtype
        )
    rig.run(Row(rig.fork(sequence), 2, snapshots={15: saved}))
    rig.run(Row(rig.receive(rig.export(saved), saved), 1))
    with refused("draft"):
        rig.plan(hal.Batch([0], [4], slots=[1], drafts=[1]))


@case()
@each("name", CACHED)
def binding_again_moves_to_the_new_tensors(trial: Trial, name: str) -> None:
    allocate = separate(trial.driver.device)
    rig = trial.open(name, allocate=allocate, num_pages=3, num_slots=2)
    rig.sequence(5)
    old = MemoryImage(rig.runtime.caches)
    rig.runtime.bind(allocate({name: (40, rig.layouts()[name][1])}))
    rig.fill_caches(poison)
    [pool] = rig.pools.values()
    pool.free = list(range(40))
    tour(rig)
    assert not old.changes()


@case()
@each("name", CACHED)
@each("fault", ["missing", "shape", "dtype", "stride"])
def bind_refuses_a_wrong_part_and_keeps_the_old_ones(trial: Trial, name: str, fault: str) -> None:
    rig = trial.open(name, allocate=separate(trial.driver.device))
    caches = separate(trial.driver.device)(rig.layouts())
    part, tensor = next(iter(caches[name].items()))
    caches[name][part] = {
        "missing": tensor,
        "shape": tensor[..., :-1],
        "dtype": tensor.double(),
        "stride": tensor.repeat_interleave(2, -1)[..., ::2],
    }[fault]
    if fault == "missing":
        del caches[name][part]
    bound = rig.runtime.caches[name][part].data_ptr()
    with refused(part):
        rig.runtime.bind(caches)
    assert rig.runtime.caches[name][part].data_ptr() == bound


@case(one_dtype=True)
def a_runtime_without_caches_refuses_to_run(trial: Trial) -> None:
    runtime = trial.runtime({"a": trial.layer("attention").spec}, LIMITS)
    with refused("bind"):
        runtime.plan(hal.Batch([0], [1], [[0]]))


@case()
@each("name", ["attention", "window", "attention-fp8", "indexer-fp8", "sparse"])
def a_shared_cache_is_written_once_and_read_twice(trial: Trial, name: str) -> None:
    rig = trial.open(
        layers=dict.fromkeys(["first", "second"], trial.layer(name)), shared={"second": "first"}
    )
    sequence, _ = tour(rig)
    caches = rig.runtime.caches
    for part, tensor in caches["first"].items():
        assert caches["second"][part].data_ptr() == tensor.data_ptr()
    rig.run(Row(rig.receive(rig.export(sequence), sequence), 1))


@case()
@each("name", CACHED)
def layers_with_equal_specs_keep_their_own_caches(trial: Trial, name: str) -> None:
    rig = trial.open(layers=dict.fromkeys(["first", "second"], trial.layer(name)))
    rig.run(Row(rig.sequence(6), 1))


@case()
def groups_have_their_own_tables_and_sizes(trial: Trial) -> None:
    sizes: dict[str, Any] = {
        "page_size": {"coarse": 16, "fine": 5},
        "num_pages": {"coarse": 11, "fine": 40},
        "num_slots": {"few": 6, "many": 13},
    }
    layers = {"a": "attention", "b": "attention", "c": "conv", "d": "conv"}
    rig = trial.open(
        layers={name: trial.layer(entry) for name, entry in layers.items()},
        cache_groups={"coarse": ["a"], "fine": ["b"], "few": ["c"], "many": ["d"]},
        **sizes,
    )
    assert {key: getattr(rig.runtime, key) for key in sizes} == sizes
    sequence, saved = rig.sequence(18), rig.sequence()
    run_split(rig, 2, Row(rig.fork(sequence), 3, snapshots={20: saved}))
    rig.run(Row(rig.receive(rig.export(saved), saved), 1))


@case()
def a_step_for_some_groups_needs_only_their_fields(trial: Trial) -> None:
    rig = trial.open("attention", "conv")
    work = rig.prepare(Row(rig.sequence(), 6))
    step = rig.plan(replace(work.batch, pages=None), groups=["state"])
    with refused("attention"):
        rig.call(step, "attention", work.inputs["attention"])
    rig.verify(work, {"conv": rig.call(step, "conv", work.inputs["conv"])})


@case()
@each("name", PAGED)
@each("page_size, length", [(1, 19), (5, 41), (528, 529), (544, 545)])
def no_tile_reads_into_the_next_page(trial: Trial, name: str, page_size: int, length: int) -> None:
    """The context is imported, so that only the tokens around the page's end are computed."""
    limits = replace(LIMITS, tokens=600, context=600)
    spec, own = trial.layer(name).spec, trial.driver.page_size
    trial.layout(spec, limits, trial.dtype)
    try:
        trial.driver.layout(spec, limits, trial.dtype, page_size)
    except hal.HalError as refusal:  # kernels with pages of their own need not split others
        assert_names(refusal, page_size, own)
    rig = trial.open(name, limits=limits, page_size=page_size, num_pages=5 + 30 // page_size * 2)
    assert rig.runtime.page_size == page_size
    sequence = rig.imagine(length - 3)
    rig.run(Row(sequence, 3, drafts=3))
    rig.run(Row(sequence.withdraw(3), 6))
