"""The conformance kit: what every driver owes, as cases that a vendor can run."""

from collections.abc import Callable

__all__ = ["suite"]


def suite(
    driver: str,
    *,
    device: str | None = None,
    quick: bool = False,
    one_dtype: bool = False,
    preload: str | None = None,
) -> Callable[..., None]:
    """The kit as a pytest test: `test_conformance = hal.conformance.suite("example")`.

    The arguments are the flags of `hal conformance`. A case fails if it does on any kernel, and is
    skipped if all decline it.
    """
    from hal.conformance.testing import as_test
    from hal.conformance.worker import Target

    return as_test(Target(driver, device, preload), quick, one_dtype or quick)
