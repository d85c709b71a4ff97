"""Importing this package makes `hal.select("ascend", device="cpu")` work.

The schemas and the Meta kernels are the vendor's. The arithmetic, the limits that it asserts, and
the streams and graphs are a reading of the vendor's documents, and prove nothing about a device.
"""

from . import device, operators
from .operators import CALLS

device.install()

__all__ = ["CALLS", "device", "operators"]
