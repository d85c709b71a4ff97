"""Refusing an index that its token cannot see, where the host may look at it."""

from hal.batch import Live
from hal.errors import HalError
from hal.ops.sparse import SparseAttention, SparseCall
from hal.utils.fields import spans


def check_indices(spec: SparseAttention, call: SparseCall, live: Live) -> None:
    assert call.indices is not None
    highest = call.indices[: live.tokens].amax(1).cpu().numpy()
    positions = spans(live.past, live.new)
    visible = spec.visible(positions)
    if (unseen := highest >= visible).any():
        at = unseen.argmax()
        raise HalError(
            f"row {live.rows.repeat(live.new)[at]}: the token at position {positions[at]} has the "
            f"index {highest[at]}, and sees only {visible[at]} entries"
        )
