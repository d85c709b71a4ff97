"""Refusing an index that its token cannot see, where the host may look at it."""

from typing import Any

from hal.batch import Live
from hal.cache.groups import Layer
from hal.errors import HalError
from hal.utils.fields import spans


def check_indices(layer: Layer, call: Any, live: Live) -> None:
    highest = call.indices[: live.tokens].amax(1).cpu().numpy()
    positions = spans(live.past, live.new)
    visible = (positions + 1) // layer.tokens_per_entry
    if (unseen := highest >= visible).any():
        at = unseen.argmax()
        raise HalError(
            f"row {live.rows.repeat(live.new)[at]}: the token at position {positions[at]} has the "
            f"index {highest[at]}, and sees only {visible[at]} entries"
        )
