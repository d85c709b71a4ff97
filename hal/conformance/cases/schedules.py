"""The property behind rules 1 to 6: any legal schedule equals one pass and stays in its memory."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from .harness import CACHED, CATALOGUE, WITH_A_CACHE, Rig
from .harness.schedules import Schedule


@pytest.mark.parametrize("name", WITH_A_CACHE)
def test_random_schedules_equal_one_pass(driver, dtype, name):
    if driver.emulated and name not in (*CACHED, "window", "mla-expand"):
        pytest.skip("too slow under emulation, where the plain layers stand for the variants")
    layers = {name: CATALOGUE[name]}
    options = {"num_pages": 128, "context_chunk": 48}
    steps = 5 if driver.emulated else 12

    @settings(
        max_examples=2 if driver.emulated else 8 if name in CACHED else 3,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a seed does not shrink
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32))
    def holds(seed):
        rig = Rig(driver, dtype, layers, **options)
        other = Rig(driver, dtype, layers, page_size=5, num_pages=400)
        Schedule(rig, other, random.Random(f"{name}/{dtype}/{seed}")).play(steps)

    holds()
