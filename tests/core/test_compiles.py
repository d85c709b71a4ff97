"""The interpreter accepts code that the compiler does not, so compile as well."""

from pathlib import Path

import pytest

KERNELS = (
    "attend combine conv gather merge prepare scan_decode scan_prefill summarise tabulate write"
)


@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (86, 99)])
def test_model_sized_kernels_compile_and_fit(python, capability, shared_kib):
    script = Path(__file__).with_name("compile_kernels.py")
    printed = python(script, capability, shared_kib, TRITON_INTERPRET=None)
    assert sorted(set(printed.split())) == KERNELS.split()
