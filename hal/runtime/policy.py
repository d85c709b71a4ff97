"""Which kernels the user allows, forces and forbids."""

import os
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from hal.errors import HalError, require_names

_SWITCH = {"": True, "1": True, "0": False}


class Policy:
    """From `open`'s `kernels` and `fallbacks`, or else HAL_KERNELS and HAL_FALLBACKS."""

    def __init__(
        self, kernels: Sequence[str] | None, fallbacks: bool | None, names: Collection[str]
    ) -> None:
        """`names` are those of all the kernels that there are to choose from."""
        if kernels is None:
            text = os.environ.get("HAL_KERNELS", "")
            patterns, self._source = text.replace(",", " ").split(), f"HAL_KERNELS={text!r}"
        else:
            patterns = require_names("kernels", kernels)
            self._source = f"kernels={patterns}"
        self._named: dict[str, set[str]] = {}
        for pattern in patterns:
            sign = pattern[0] if pattern.startswith(("+", "!")) else ""
            found = {name for name in names if fnmatchcase(name, pattern.removeprefix(sign))}
            if not found:
                raise HalError(
                    f"{self._source}: no kernel matches {pattern!r}; there are {sorted(names)}"
                )
            self._named.setdefault(sign, set()).update(found)
        if kernels is not None and not patterns:
            self._named[""] = set()
        self._no_fallbacks = _no_fallbacks(fallbacks)

    def forces(self, name: str) -> bool:
        return name in self._named.get("+", ()) and name not in self._named.get("!", ())

    def objection(self, name: str, *, fallback: bool, implied: bool, rival: bool) -> str | None:
        """Why a kernel may not serve a job. `rival` is whether a forced one is made for it.

        An `implied` kernel only calls others, or converts a layout for them. So a list of the
        allowed ones need not name it.
        """
        if name in self._named.get("!", ()):
            return f"{self._source} forbids it"
        if self.forces(name):
            return self._no_fallbacks if fallback else None
        if rival:
            return f"{self._source} forces another"
        if not implied and name not in self._named.get("", (name,)):
            return f"{self._source} does not name it"
        return self._no_fallbacks if fallback else None


def _no_fallbacks(allowed: bool | None) -> str | None:
    if allowed is not None:
        if not isinstance(allowed, bool):
            raise HalError(f"fallbacks must be True or False, not {allowed!r:.80}")
        return None if allowed else "fallbacks=False forbids it"
    text = os.environ.get("HAL_FALLBACKS", "")
    if text not in _SWITCH:
        raise HalError(f"HAL_FALLBACKS is {text!r:.80}, and must be 0 or 1")
    return None if _SWITCH[text] else "HAL_FALLBACKS=0 forbids it"
