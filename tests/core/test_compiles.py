"""The interpreter accepts code that the compiler does not, so compile as well."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compile_matrix.py"
KERNELS = """attend_shares attend_tiles combine conv_decode conv_prefill delta_decode
delta_prefill delta_prepare delta_verify gather merge prepare
prepare_conv scan_decode scan_prefill summarise write"""


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_model_sized_kernels_compile_and_fit(python, target):
    *lines, _ = python(SCRIPT, "--models", "--target", target, TRITON_INTERPRET=None).splitlines()
    assert sorted({line.split()[7] for line in lines}) == KERNELS.split()
