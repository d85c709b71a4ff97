"""Bounds on the steps of a runtime, and of one captured graph."""

from dataclasses import dataclass

from hal.errors import HalError, require_int, use_python_numbers

MOST_LANES = 64
MOST_DRAFTS = 63
MOST_ROWS = 65536
MOST_CONTEXT = 2**30  # positions are int32, with room to round up to a tile


@dataclass(frozen=True)
class Limits:
    """The most that any step may hold."""

    rows: int
    tokens: int
    context: int  # past + new of one row
    drafts: int = 0
    lanes: int = 1

    def __post_init__(self) -> None:
        use_python_numbers(self)

    @property
    def short(self) -> int:
        """The most new tokens of a row that decode kernels serve."""
        return 1 + self.drafts


@dataclass(frozen=True)
class Bucket:
    """Steps planned with the same lane and bucket make identical launches."""

    rows: int
    tokens: int
    max_new: int
    snapshots: int = 0  # in each cache group, and at most one on a row

    def __post_init__(self) -> None:
        use_python_numbers(self)


def check_limits(limits: Limits) -> None:
    if not isinstance(limits, Limits):
        raise HalError(f"limits must be a hal.Limits, not {limits!r}")
    require_int("limits.rows", limits.rows, most=MOST_ROWS)
    require_int("limits.tokens", limits.tokens, most=MOST_CONTEXT)
    require_int("limits.context", limits.context, most=MOST_CONTEXT)
    require_int("limits.drafts", limits.drafts, 0, MOST_DRAFTS)
    require_int("limits.lanes", limits.lanes, most=MOST_LANES)


def check_bucket(bucket: Bucket, limits: Limits) -> None:
    if not isinstance(bucket, Bucket):
        raise HalError(f"bucket must be a hal.Bucket, not {bucket!r}")
    require_int("bucket.rows", bucket.rows, most=limits.rows)
    require_int("bucket.tokens", bucket.tokens, most=limits.tokens)
    require_int("bucket.max_new", bucket.max_new, most=limits.tokens)
    require_int("bucket.snapshots", bucket.snapshots, 0, min(bucket.rows, bucket.tokens))
