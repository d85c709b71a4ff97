"""What the recurrences' tables of tile sizes share. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from ...machine import Machine


class PrefillTiles(NamedTuple):
    value_block: int
    chunk: int
    warps: int
    stages: int
    descriptors: bool = False


def has_matrix_unit(machine: Machine, dtype: torch.dtype) -> bool:
    """For the scans, whose operands in a float16 model are TF32."""
    return dtype == torch.bfloat16 or (dtype == torch.float16 and machine.nvidia)
