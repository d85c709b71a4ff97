"""A model engine that checks each step it runs. It names no driver and does not import pytest."""

from .catalogue import CACHED, CATALOGUE, ENTRIES, FAMILIES, LIMITS, PAGED, STATEFUL, WITH_A_CACHE
from .compare import assert_close, assert_lse_close, assert_names, assert_same_bits, refused
from .layers import Layer, Tokens
from .memory import MemoryImage, poison, poisoned
from .rig import Rig
from .sequences import PAD, Row, Sequence
from .work import Work

__all__ = [
    "CACHED",
    "CATALOGUE",
    "ENTRIES",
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
    "Sequence",
    "Tokens",
    "Work",
    "assert_close",
    "assert_lse_close",
    "assert_names",
    "assert_same_bits",
    "poison",
    "poisoned",
    "refused",
]
