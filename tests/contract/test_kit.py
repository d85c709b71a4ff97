"""The contract's tests are the conformance kit."""

import pytest

from hal.conformance.case import Declined, all_cases
from hal.conformance.trial import Refused, Trial


def pytest_generate_tests(metafunc):
    metafunc.parametrize("case", all_cases().values(), ids=all_cases())


def test_conformance(driver, case, pytestconfig):
    try:
        Trial(driver, case, pytestconfig.getoption("model_sized")).run()
    except Refused as refusal:
        assert "cannot convert torch.float8" in str(refusal)
        pytest.skip(f"the {driver.name} driver refuses 8-bit floats")
    except Declined as reason:
        pytest.skip(str(reason))
