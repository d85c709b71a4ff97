"""Sizes are exact, known before anything runs, and inside the budget."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import (
    CATALOGUE,
    FAMILIES,
    LIMITS,
    STATEFUL,
    WITH_A_CACHE,
    Rig,
    Row,
    poisoned,
    refused,
)
from hal.conformance.harness.layers import Paged
from hal.conformance.trial import Trial

MIB = 2**20


def extents(runtime: hal.Runtime) -> Iterator[tuple[int, int]]:
    """The first and one past the last byte of every cache tensor."""
    for parts in runtime.caches.values():
        for tensor in parts.values():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
            yield tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def storages(runtime: hal.Runtime) -> dict[int, int]:
    tensors = [tensor for parts in runtime.caches.values() for tensor in parts.values()]
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def open_hybrid(trial: Trial, pairs: int, **options: Any) -> hal.Runtime:
    specs = {
        f"{index}.{name}": CATALOGUE[name].spec
        for index in range(pairs)
        for name in ("conv", "mamba2", "attention", "window")
    }
    return trial.runtime(specs, LIMITS, **options)


@case(one_dtype=True)
def keys_and_values_of_different_sizes_get_whole_bytes(trial: Trial) -> None:
    spec = hal.Attention(heads=1, kv_heads=1, head_dim=192, value_dim=128)
    sizes = [part.bytes for part in trial.layout(spec, LIMITS, torch.bfloat16, 128).values()]
    assert 49_152 + 32_768 <= sum(sizes) < 2 * 49_152  # v is not padded to the size of k
    assert all(type(size) is int for size in sizes)


@case()
@each("name", WITH_A_CACHE)
def the_layout_is_what_open_allocates(trial: Trial, name: str) -> None:
    count, spec = 5, trial.layer(name).spec
    runtime = trial.runtime({name: spec}, LIMITS, num_pages=count, num_slots=count)
    parts = trial.layout(spec, LIMITS, trial.dtype)
    assert runtime.caches[name].keys() == parts.keys()
    for key, part in parts.items():
        tensor = runtime.caches[name][key]
        assert (tensor.shape, tensor.dtype) == ((count, *part.shape), part.dtype)
        assert part.bytes == math.prod(part.shape) * part.dtype.itemsize
        assert tensor.data_ptr() % part.align == 0


@case(one_dtype=True)
@each("name", STATEFUL)
def a_state_does_not_grow_with_the_page(trial: Trial, name: str) -> None:
    small, large = (
        trial.layout(trial.layer(name).spec, LIMITS, torch.float32, n) for n in (16, 528)
    )
    assert small == large


@case(one_dtype=True)
@each("pairs, budget", [(1, 6 * MIB), (20, 24 * MIB)])
def aligned_regions_cover_every_view_inside_the_budget(
    trial: Trial, pairs: int, budget: int
) -> None:
    budget += trial.driver.aligns_every_part * pairs * 12 * 2 * MIB  # a pair has twelve parts
    runtime = open_hybrid(trial, pairs, memory=budget, align=2 * MIB)
    [(address, size)] = runtime.regions()
    [(owned, owned_size)] = storages(runtime).items()
    assert address % (2 * MIB) == 0
    assert owned <= address < address + size <= owned + owned_size
    assert owned_size <= budget
    assert all(address <= start < end <= address + size for start, end in extents(runtime))
    if trial.driver.aligns_every_part:
        assert all(start % (2 * MIB) == 0 for start, _ in extents(runtime))


@case(one_dtype=True)
def a_budget_goes_to_slots_first_and_the_rest_to_pages(trial: Trial) -> None:
    runtime = open_hybrid(trial, 2, memory="8MiB", page_size=16)
    assert runtime.num_slots == LIMITS.rows
    used = sum(t.nbytes for parts in runtime.caches.values() for t in parts.values())
    assert used + runtime.workspace.nbytes > 0.95 * 8 * MIB
    assert sum(storages(runtime).values()) <= 8 * MIB


@case(one_dtype=True)
def a_budget_too_small_is_refused(trial: Trial) -> None:
    open_hybrid(trial, 1)
    with refused(r"1,?000\b"):
        open_hybrid(trial, 1, memory=1000)


@case(one_dtype=True)
def pages_of_unequal_bytes_share_one_budget(trial: Trial) -> None:
    """A state of 1 MiB, and pages of 1 MiB and of 2 MiB in one table."""
    page_size = 4096
    specs = {
        "state": hal.LinearAttention(heads=16, key_dim=128, value_dim=128),
        "target": hal.Attention(heads=1, kv_heads=1, head_dim=32),
        "draft": hal.Attention(heads=4, kv_heads=2, head_dim=32),
    }
    sizes = {"page_size": page_size, "num_slots": 2, "memory": 19 * MIB}
    runtime = trial.runtime(specs, LIMITS, kernels=trial.plain_kernels(), **sizes)
    assert (runtime.page_size, runtime.num_pages) == (page_size, 5)
    ordered = sorted(extents(runtime))
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ordered))


@contextlib.contextmanager
def exact_workspace(trial: Trial, **options: Any) -> Iterator[Rig]:
    """A rig on exactly the workspace that it declares, which must not write past either end."""
    declared, guard = trial.open(**options).runtime.workspace, 4096
    memory = poisoned(len(declared) + 2 * guard, torch.uint8, declared.device)
    yield trial.open(**options, workspace=memory[guard:-guard])
    assert (memory[:guard] == 0xFF).all()
    assert (memory[-guard:] == 0xFF).all()


@case()
@each("name", [*FAMILIES, "mla-expand"])
def the_declared_workspace_serves_the_largest_batches(trial: Trial, name: str) -> None:
    rows, new, context = (3, 8, 48) if trial.driver.emulated else (9, 40, 448)
    limits = hal.Limits(rows, rows * new, context, drafts=LIMITS.drafts)
    options: dict[str, Any] = {"limits": limits, "num_pages": 256, "context_chunk": context}
    with exact_workspace(trial, layers={name: trial.layer(name)}, **options) as rig:
        sequences = [rig.imagine(context - new - 4) for _ in range(rows)]
        rig.run(*(Row(sequence, new) for sequence in sequences))
        rig.run(*(Row(sequence, 4) for sequence in sequences))


@case(on_device=True)
def the_declared_workspace_serves_a_bucket_of_512_rows(trial: Trial) -> None:
    layers = {"wide": Paged(hal.Attention(heads=32, kv_heads=2, head_dim=128))}
    limits, bucket = hal.Limits(512, 512, context=2048), hal.Bucket(512, 512, max_new=1)
    with exact_workspace(trial, layers=layers, limits=limits, num_pages=640) as rig:
        rows = [Row(rig.sequence(), 1) for _ in range(511)]
        rig.run(*rows, Row(rig.imagine(2047), 1), bucket=bucket)


@case()
def a_workspace_one_byte_short_is_refused_with_both_sizes(trial: Trial) -> None:
    names = ("attention", "mla-expand")
    limits = replace(LIMITS, lanes=2)
    size = trial.open(*names, limits=limits).runtime.workspace.nbytes
    short = torch.empty(size - 1, dtype=torch.uint8, device=trial.driver.device)
    with refused(naming=[size, size - 1]):
        trial.open(*names, limits=limits, workspace=short)
