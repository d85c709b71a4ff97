"""Sizes are exact, known before anything runs, and inside the budget."""

import math
from dataclasses import replace

import pytest
import torch

import hal

from .harness import (
    CATALOGUE,
    FAMILIES,
    LIMITS,
    STATEFUL,
    WITH_A_CACHE,
    Row,
    assert_names,
    poisoned,
)

MIB = 2**20


def extents(runtime):
    """The first and one past the last byte of every cache tensor."""
    for parts in runtime.caches.values():
        for tensor in parts.values():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
            yield tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def storages(runtime):
    tensors = [tensor for parts in runtime.caches.values() for tensor in parts.values()]
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def open_hybrid(driver, pairs, **options):
    specs = {
        f"{index}.{name}": CATALOGUE[name].spec
        for index in range(pairs)
        for name in ("conv", "mamba2", "attention", "window")
    }
    return driver.open(specs, LIMITS, dtype=torch.float32, **options)


def test_keys_and_values_of_different_sizes_get_whole_bytes(driver):
    spec = hal.Attention(heads=1, kv_heads=1, head_dim=192, value_dim=128)
    parts = driver.layout(spec, LIMITS, torch.bfloat16, 128)
    assert (parts["k"].bytes, parts["v"].bytes) == (49_152, 32_768)
    assert type(parts["k"].bytes) is int


@pytest.mark.parametrize("name", WITH_A_CACHE)
def test_the_layout_is_what_open_allocates(rig, name):
    count, parts = rig.layouts()[name]
    assert rig.runtime.caches[name].keys() == parts.keys()
    for key, part in parts.items():
        tensor = rig.runtime.caches[name][key]
        assert (tensor.shape, tensor.dtype) == ((count, *part.shape), part.dtype)
        assert part.bytes == math.prod(part.shape) * part.dtype.itemsize
        assert tensor.data_ptr() % part.align == 0


@pytest.mark.parametrize("name", STATEFUL)
def test_a_state_does_not_grow_with_the_page(driver, name):
    small, large = (
        driver.layout(CATALOGUE[name].spec, LIMITS, torch.float32, n) for n in (16, 528)
    )
    assert small == large


@pytest.mark.parametrize(("pairs", "budget"), [(1, 6 * MIB), (20, 24 * MIB)])
def test_aligned_regions_cover_every_view_inside_the_budget(driver, pairs, budget):
    runtime = open_hybrid(driver, pairs, memory=budget, align=2 * MIB)
    [(address, size)] = runtime.regions()
    [(owned, owned_size)] = storages(runtime).items()
    assert address % (2 * MIB) == 0
    assert owned <= address < address + size <= owned + owned_size
    assert owned_size <= budget
    assert all(address <= start < end <= address + size for start, end in extents(runtime))


def test_a_budget_goes_to_slots_first_and_the_rest_to_pages(driver):
    runtime = open_hybrid(driver, 2, memory="8MiB")
    assert runtime.num_slots == LIMITS.rows
    used = sum(t.nbytes for parts in runtime.caches.values() for t in parts.values())
    assert used + runtime.workspace.nbytes > 0.95 * 8 * MIB
    assert sum(storages(runtime).values()) <= 8 * MIB


def test_a_budget_too_small_is_refused(driver):
    with pytest.raises(hal.HalError, match=r"1,?000\b"):
        open_hybrid(driver, 1, memory=1000)


@pytest.mark.parametrize("name", [*FAMILIES, "mla-expand"])
def test_the_declared_workspace_serves_the_largest_batches(open_rig, driver, name):
    limits = hal.Limits(rows=3, tokens=24, context=48, drafts=LIMITS.drafts)
    size, guard = open_rig(name, limits=limits).runtime.workspace.nbytes, 4096
    memory = poisoned(size + 2 * guard, torch.uint8, driver.device)
    rig = open_rig(name, limits=limits, workspace=memory[guard : guard + size])
    sequences = [rig.imagine(36) if rig.pools else rig.sequence() for _ in range(limits.rows)]
    for new in (8, 4):
        rig.run(*(Row(sequence, new) for sequence in sequences))
    assert (memory[:guard] == 0xFF).all()
    assert (memory[guard + size :] == 0xFF).all()


def test_a_workspace_one_byte_short_is_refused_with_both_sizes(open_rig, driver):
    names = ("attention", "mla-expand")
    limits = replace(LIMITS, lanes=2)
    size = open_rig(*names, limits=limits).runtime.workspace.nbytes
    short = torch.empty(size - 1, dtype=torch.uint8, device=driver.device)
    with pytest.raises(hal.HalError) as refusal:
        open_rig(*names, limits=limits, workspace=short)
    assert_names(refusal.value, size, size - 1)
