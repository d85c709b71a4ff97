"""Draft tokens without a second model: guess that a sequence repeats itself."""

MOST_DRAFTS = 63  # that `hal.Limits` takes
LONGEST_MATCH = 3


class NgramDrafter:
    """Proposes what followed the last time that one growing sequence ended as it does now."""

    def __init__(self, longest_match: int = LONGEST_MATCH) -> None:
        self._longest_match = longest_match
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> position of the token after it
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Return `count` drafts, or none. `tokens` may only have grown since the last call."""
        for position in range(self._indexed, len(tokens)):
            for size in range(1, min(self._longest_match, position) + 1):
                self._follower[tuple(tokens[position - size : position])] = position
        self._indexed = len(tokens)
        for size in range(self._longest_match, 0, -1):
            if (start := self._follower.get(tuple(tokens[-size:]))) is not None:
                # A match close to the end is a short cycle, which goes round again.
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(count)]
        return []
