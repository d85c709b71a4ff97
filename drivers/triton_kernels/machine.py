"""What tile choices need to know of a device."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Machine(NamedTuple):
    capability: int  # 90 is sm_90
    processors: int
    shared: int  # bytes that one program may use


# Hopper's tiles, and few enough processors that small inputs are split as large ones are there.
EMULATED = Machine(90, 8, 227 * 1024)


@cache
def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return EMULATED
    found: Any = torch.cuda.get_device_properties(device)
    capability = found.major * 10 + found.minor
    return Machine(capability, found.multi_processor_count, found.shared_memory_per_block_optin)
