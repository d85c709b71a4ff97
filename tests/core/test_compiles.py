"""The interpreter accepts code that the compiler does not, so compile as well."""

from pathlib import Path

import pytest
from hal_drivers.triton_kernels.common.matrix_addresses import unaddressed
from hal_drivers.triton_kernels.common.program import GLUON_RELEASES, RELEASE

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compile_matrix.py"
KERNELS = """attend_entries attend_shares attend_tiles combine compress conv_decode conv_prefill
delta_chain delta_decode delta_prefill delta_prepare delta_verify gather join_splits keep_best merge
prepare prepare_conv scan_decode scan_prefill score_entries summarise write write_entries
write_quantised"""


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_model_sized_kernels_compile_and_fit(python, target):
    *lines, _ = python(SCRIPT, "--models", "--target", target, TRITON_INTERPRET=None).splitlines()
    expected = set(KERNELS.split())
    if target == "sm_90" and RELEASE in GLUON_RELEASES:
        expected |= {"delta_prefill_hopper", "attend_entries_hopper"}
    assert {line.split()[7] for line in lines} == expected


def test_an_address_from_one_arm_of_a_branch_is_found():
    address = "UIADD3.X UR19, URZ, -0x7fffffe0, URZ, UP1, !UPT"
    branch, use = "@P3 BRA 0x20", ["UMOV UR15, UR19", "HGMMA.64x64x16 R24, R124, gdesc[UR12], R24"]
    assert unaddressed([address, branch, *use, "EXIT"]) == []
    assert unaddressed([branch, address, *use, "EXIT"]) == [3]


def test_an_address_is_followed_through_vector_registers_and_a_swap():
    address = ["MOV R12, RZ", "IADD3.X R12, R12, 0x40000040, RZ, P1, !PT", "R2UR UR14, R12.reuse"]
    swap = [f"ULOP3.LUT UR{n}, UR15, UR14, URZ, 0x3c, !UPT" for n in (15, 14, 15)]
    use = ["HGMMA.64x64x16 R24, R124, gdesc[UR12], R24", "EXIT"]
    assert unaddressed([*address, *swap, *use]) == []
    assert unaddressed([*address, swap[0], *use]) == [4]
    assert unaddressed(["@P3 BRA 0x30", *address, *swap, *use]) == [7]


@pytest.mark.parametrize(("offset", "expected"), [("0xc0", []), ("0xc8", [6])])
def test_an_address_is_followed_through_a_spill(offset, expected):
    address = ["MOV R3, 0x40000040", "IMAD.X R3, RZ, RZ, R3, P1", "STL.64 [R1+0xc0], R2"]
    back = ["MOV R3, RZ", f"LDL.64 R18, [R1+{offset}]", "R2UR UR15, R19"]
    assert unaddressed([*address, *back, "HGMMA.64x64x16 R24, gdesc[UR12], R24"]) == expected
