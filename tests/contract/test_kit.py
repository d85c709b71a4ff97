"""The contract's tests are the conformance kit. Drivers with a device run, or `--driver`'s."""

import hal
from hal.conformance import suite


def where(name):
    """On its own device where there is one. Emulation is slow, so it takes one dtype."""
    ready = any(status.name == name and status.available for status in hal.drivers())
    return {} if ready else {"device": "cpu", "one_dtype": True}


test_cpu = suite("cpu")
test_cuda = suite("cuda", **where("cuda"))
test_rocm = suite("rocm", **where("rocm"))
test_ascend = suite("ascend", **where("ascend"), preload="ascend.plugin")
