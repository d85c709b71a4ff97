"""Comparisons: against a float64 reference token by token, and bit for bit."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import hal
from hal.utils.tensors import as_integers

# Relative error of one token's output. The 16-bit bounds are about four units of rounding.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_close(
    got: Tensor, want: Tensor, dtype: torch.dtype, what: str = "output", peers: Tensor | None = None
) -> None:
    """Bound the error of each entry along the first axis, so that one bad token cannot hide.

    Rounding follows the size of the terms and not of their sum, so an entry that cancels is
    measured against the median entry of `peers`, by default those of `want`. Integers are exact.
    Subnormal numbers are as far apart as the least normal ones, and are measured against those.
    """
    assert got.shape == want.shape, f"{what}: shape {tuple(got.shape)}, not {tuple(want.shape)}"
    if not want.numel():
        return
    if not want.is_floating_point():
        bad = (got.to(want.device) != want).reshape(len(want), -1).any(1).nonzero().flatten()
        assert not len(bad), (
            f"{what}: {len(bad)} of {len(want)} entries differ, first {int(bad[0])}: "
            f"{got[bad[0]].tolist()!s:.200}, not {want[bad[0]].tolist()!s:.200}"
        )
        return
    want = want.double().reshape(len(want), -1)
    least = max(torch.finfo(got.dtype).smallest_normal * want.shape[1] ** 0.5, 1e-30)
    got = got.to(want.device).double().reshape(want.shape)
    size = want.norm(dim=1)
    typical = (size if peers is None else peers.flatten(1).norm(dim=1)).median()
    error = (got - want).norm(dim=1) / size.maximum(typical).clamp(min=least)
    bad = (~(error <= TOLERANCE[dtype])).nonzero().flatten()
    assert not len(bad), (
        f"{what}: {len(bad)} of {len(want)} entries are off, first {bad[:6].tolist()} "
        f"by up to {error[bad].max():.2g}; {dtype} allows {TOLERANCE[dtype]}"
    )


def assert_lse_close(
    got: Tensor | None, want: Tensor | None, dtype: torch.dtype, what: str = "LSE"
) -> None:
    """An LSE is a logarithm, so its error is absolute; -inf must match exactly."""
    assert got is not None and want is not None, f"{what} is missing"
    assert got.dtype == torch.float32, f"{what} is {got.dtype}"
    assert got.shape == want.shape, f"{what}: shape {tuple(got.shape)}, not {tuple(want.shape)}"
    got, want = got.to(want.device).double(), want.double()
    bad = ~torch.isclose(got, want, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype] / 4)
    assert not bad.any(), (
        f"{what}: {bad.sum()} of {bad.numel()} entries are off, first {bad.nonzero()[0].tolist()}: "
        f"{got[bad][0]:.6g}, not {want[bad][0]:.6g}"
    )


def assert_same_bits(got: Any, want: Any, what: str = "values") -> None:
    """Compare tensors, or dicts, lists and tuples of them, with NaN equal to the same NaN."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), f"{what}: keys {list(got)}, not {list(want)}"
        for key in want:
            assert_same_bits(got[key], want[key], f"{what}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert_same_bits(dict(enumerate(got)), dict(enumerate(want)), what)
    elif isinstance(want, torch.Tensor):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: shape or dtype differs"
        assert torch.equal(as_integers(got).to(want.device), as_integers(want)), (
            f"{what}: bits differ"
        )
    else:
        assert got == want, f"{what}: {got!r}, not {want!r}"


def assert_names(error: object, *values: object) -> None:
    """The message holds each value as a whole word. Digit separators are ignored."""
    message = re.sub(r"(?<=\d),(?=\d{3})", "", str(error))
    for value in values:
        found = re.search(
            rf"(?<![\w.]){re.escape(str(value))}(?!\d)", message.replace("torch.", "")
        )
        assert found, f"{value} is missing from the refusal: {error}"


@contextlib.contextmanager
def refused(pattern: str = "", *, naming: Iterable[object] = ()) -> Iterator[None]:
    """The block raises a `HalError` that matches the pattern and names these values."""
    try:
        yield
    except hal.HalError as refusal:
        assert re.search(pattern, str(refusal)), f"the refusal lacks {pattern!r}: {refusal}"
        assert_names(refusal, *naming)
    else:
        raise AssertionError("this was accepted, and must be refused with a HalError")
