"""Which kernels serve a spec: `explain()`, and the plain-torch kernels on every driver's device."""

import pytest

from .harness import CACHED, FAMILIES, Row
from .harness.schedules import tour


@pytest.mark.parametrize("name", [*FAMILIES, "window", "attention-odd", "mamba2-odd"])
def test_no_plain_layer_needs_a_fallback(rig, name, left_to_torch):
    report = rig.runtime.explain()
    assert name in report
    assert ("fallback" in report) == (name in left_to_torch)


@pytest.mark.parametrize("name", [*FAMILIES, "mla-expand", "attention-fp8"])
def test_the_plain_torch_kernels_run_on_this_device(open_rig, name):
    rig = open_rig(name, kernels=["torch-*"])
    assert "torch-" in rig.runtime.explain()
    tour(rig)


@pytest.mark.parametrize("name", CACHED)
def test_kernels_agree_on_what_a_cache_holds(open_rig, name):
    """The driver's own kernels and the plain-torch ones take turns on one sequence."""
    rig = open_rig(name)
    plain = open_rig(name, kernels=["torch-*"]).runtime
    plain.bind(rig.runtime.caches)
    sequence, runtimes = rig.sequence(9, drafts=2), (plain, rig.runtime)
    for turn, new in enumerate([4, 4, 3, 7, 6, 2]):
        rig.runtime = runtimes[turn % 2]
        rig.run(Row(sequence.withdraw(1), new, drafts=3))
