"""The fields of the kernels' tuple arguments.

A kernel's signature is made of these, so the kernel reads each field by its name. A launch passes
plain tuples in the same order, which the host builds far sooner. Strides count elements, and a
last axis that has none is dense.
"""

from typing import Any, NamedTuple


class Tokens(NamedTuple):
    """An activation [tokens, heads, width]."""

    base: Any
    token_stride: Any
    head_stride: Any


class Pages(NamedTuple):
    """A part of a paged cache [pages, tokens, heads, width]."""

    base: Any
    page_stride: Any
    token_stride: Any
    head_stride: Any


class Matrices(NamedTuple):
    """A part of a slot [slots, heads, rows, width]."""

    base: Any
    slot_stride: Any
    head_stride: Any
    row_stride: Any


class Counters(NamedTuple):
    """A part of a slot with an integer for each tile of the state [slots, heads, tiles]."""

    base: Any
    slot_stride: Any
    head_stride: Any


class RingParts(NamedTuple):
    state: Any
    position: Any
    ring_keys: Any
    ring_values: Any
    ring_decays: Any
    span: Any


class Vector(NamedTuple):
    """Floats of the type that `code` names, or none."""

    base: Any
    code: Any
    stride: Any


class HeadFloats(NamedTuple):
    """The same for [tokens, heads]."""

    base: Any
    code: Any
    token_stride: Any
    head_stride: Any


class Scalar(NamedTuple):
    """The same for one float, which is `constant` if the tensor is absent."""

    base: Any
    code: Any
    constant: Any


class RowTable(NamedTuple):
    base: Any  # of the step's metadata
    offset: Any  # of the first row's entry
    length: Any


class Checks(NamedTuple):
    fault: Any  # the call's cell for a refused row
    spanned: Any  # whether the layer is bound with its span
    linked: Any  # whether a row may continue a piece that an earlier launch refused
