"""From a batch's bidirectional ranges to how far ahead each token sees."""

import numpy as np

from hal.batch import Batch, Live, bidirectional_ranges
from hal.errors import HalError
from hal.utils.fields import Array


def tokens_ahead(batch: Batch, live: Live, *, served: bool) -> Array | None:
    """By packed token, how many later tokens it sees. None if no range has a token of this step.

    `served` says whether the runtime has a bidirectional layer.
    """
    ranges = bidirectional_ranges(batch, live.total).tolist()
    if ranges and not served:
        raise HalError("the batch has bidirectional ranges, and no layer has bidirectional=True")
    ahead = None
    index_of = {row: at for at, row in enumerate(live.rows.tolist())}
    previous: tuple[int, int] | None = None  # row and end
    for row, start, end in sorted(ranges):
        if (at := index_of.get(row)) is None:
            continue
        where = f"row {row}: the bidirectional range from {start} to {end}"
        if not 0 <= start < end:
            raise HalError(f"{where} must start at 0 or later, and before its end")
        if previous is not None and previous[0] == row and previous[1] > start:
            raise HalError(f"{where} overlaps another")
        previous = row, end
        past, new, drafts = int(live.past[at]), int(live.new[at]), int(live.drafts[at])
        if end <= past or start >= past + new:
            continue
        if end > past + new:
            raise HalError(f"{where} is cut by the step's end, {past + new}: run its rest too")
        if end > past + new - drafts:
            raise HalError(f"{where} holds drafts, which its earlier tokens would have seen")
        if ahead is None:
            ahead = np.zeros(live.tokens, np.int64)
        count, stop = end - max(start, past), int(live.start[at]) + end - past
        ahead[stop - count : stop] = np.arange(count - 1, -1, -1)
    return ahead
