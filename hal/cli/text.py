"""Text from users, models and plugins stays text in a terminal."""

import unicodedata


def printable(text: str) -> str:
    """The text with control characters, other than line ends and tabs, spelt out."""
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t"
        else c
        for c in text
    )
