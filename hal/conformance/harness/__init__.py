"""A model engine that checks each step it runs. It names no driver and does not import pytest."""

from .catalogue import CACHED, CATALOGUE, FAMILIES, LIMITS, PAGED, STATEFUL, WITH_A_CACHE
from .compare import assert_close, assert_lse_close, assert_names, assert_same_bits
from .layers import Layer
from .memory import MemoryImage, poison, poisoned
from .rig import Rig
from .sequences import PAD, Row

__all__ = [
    "CACHED",
    "CATALOGUE",
    "FAMILIES",
    "LIMITS",
    "PAD",
    "PAGED",
    "STATEFUL",
    "WITH_A_CACHE",
    "Layer",
    "MemoryImage",
    "Rig",
    "Row",
    "assert_close",
    "assert_lse_close",
    "assert_names",
    "assert_same_bits",
    "poison",
    "poisoned",
]
