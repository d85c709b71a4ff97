"""Size the caches for one set of requests: what they can use, within the memory that is free."""

from dataclasses import dataclass, replace

import hal
from hal.engines.transformers.model import PackedModel
from hal.engines.transformers.pool import PageGroup

# Of the free memory. The rest is left to activations, logits and the runtime's workspace.
_CACHE_SHARE = 0.7
_STATE = "state"


@dataclass(frozen=True)
class Sizes:
    """The arguments of `Driver.open` that depend on the requests."""

    limits: hal.Limits
    pages: dict[str, int]

    def cover(self, other: "Sizes") -> bool:
        """Whether a runtime of these sizes also serves the other's requests."""
        return all(
            getattr(self.limits, name) >= getattr(other.limits, name)
            for name in ("rows", "tokens", "context")
        ) and all(self.pages[name] >= count for name, count in other.pages.items())


class Caches:
    """A model's layers in cache groups: one per window, and one for all recurrent state."""

    def __init__(self, model: PackedModel, driver: hal.Driver) -> None:
        self._layers = layers = model.layers
        self._shared = model.shared
        self._driver = driver
        self._dtype = model.dtype
        self._members: dict[str, list[str]] = {}
        self.groups: dict[str, PageGroup] = {}
        for layer, spec in layers.items():
            name = _STATE
            if isinstance(spec, hal.Attention | hal.LatentAttention):
                window = getattr(spec, "window", None)
                name = "full" if window is None else f"window-{window}"
                self.groups[name] = PageGroup(driver.page_size, window)
            self._members.setdefault(name, []).append(layer)
        self.has_state = _STATE in self._members

    def wanted(self, limits: hal.Limits, lengths: list[int], cache_tokens: int | None) -> Sizes:
        """Sizes at which the longest sequences all run together, up to the user's cap."""
        longest = sorted(lengths, reverse=True)[: limits.rows]
        pages = {}
        for name, group in self.groups.items():
            peaks = [group.peak(length, limits.tokens) for length in longest]
            pages[name] = sum(peaks)
            if cache_tokens is not None:
                pages[name] = min(pages[name], group.span(cache_tokens))
                if pages[name] < peaks[0]:
                    raise hal.HalError(
                        f"cache_tokens is {cache_tokens}, and the longest sequence alone needs "
                        f"{peaks[0] * group.page_size}"
                    )
        return Sizes(limits, pages)

    def affordable(self, wanted: Sizes) -> Sizes:
        """Shrink every group alike until they fit, but never below the longest sequence."""
        limits = wanted.limits
        most = {_STATE: limits.rows} | wanted.pages
        least = {_STATE: 1} | {
            name: group.peak(limits.context, limits.tokens) for name, group in self.groups.items()
        }
        floor, ceiling = self._bytes(least, limits), self._bytes(most, limits)
        budget = int(self._driver.free_memory() * _CACHE_SHARE)
        if ceiling <= budget:
            return wanted
        if floor > budget:
            raise hal.HalError(
                f"a sequence of {limits.context} tokens needs {floor / 2**20:,.1f} MiB of cache, "
                f"and {self._driver.device} has {budget / 2**20:,.1f} MiB to spare; "
                "shorten the prompt or generate fewer tokens"
            )
        counts = {
            name: least[name] + (most[name] - least[name]) * (budget - floor) // (ceiling - floor)
            for name in most
        }
        rows = counts.pop(_STATE)
        return Sizes(replace(limits, rows=rows) if self.has_state else limits, counts)

    def open(self, sizes: Sizes) -> hal.Runtime:
        """Allocate the caches and compile the kernels."""
        return self._driver.open(
            self._layers,
            sizes.limits,
            dtype=self._dtype,
            shared=self._shared,
            cache_groups=self._members,
            num_pages=sizes.pages or None,
            num_slots=sizes.limits.rows if self.has_state else None,
        )

    def _bytes(self, counts: dict[str, int], limits: hal.Limits) -> int:
        return sum(
            counts[name] * part.bytes
            for name, layers in self._members.items()
            for layer in layers
            if layer not in self._shared
            for part in self._driver.layout(self._layers[layer], limits, self._dtype).values()
        )
