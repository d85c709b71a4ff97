"""Importing this package makes `hal.select("ascend", device="cpu")` work.

The schemas and the Meta kernels are the vendor's. The arithmetic, the limits that it asserts, and
the streams and graphs are a reading of the vendor's sources, and prove nothing about a device.
"""

from . import attention, device, operators
from .operators import CALLS

device.install()

__all__ = ["CALLS", "attention", "device", "operators"]
