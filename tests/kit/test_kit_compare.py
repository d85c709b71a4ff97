"""The kit's measure of error."""

import pytest
import torch

from hal.conformance.harness import assert_close

SUBNORMAL = torch.linspace(-8e-6, 8e-6, 64, dtype=torch.float64)[None]  # in float16


def test_a_subnormal_output_passes_if_it_is_rounded_and_no_more():
    assert_close(SUBNORMAL.half(), SUBNORMAL, torch.float16)
    with pytest.raises(AssertionError, match="are off"):
        assert_close((SUBNORMAL + 3 * 2.0**-24).half(), SUBNORMAL, torch.float16)


def test_a_float32_state_of_that_size_is_still_held_to_the_relative_bound():
    with pytest.raises(AssertionError, match="are off"):
        assert_close(SUBNORMAL.half().float(), SUBNORMAL, torch.float16)
