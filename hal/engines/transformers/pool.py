"""Hand out pages and state slots, and take them back."""

from dataclasses import dataclass, field

# Stands in a page table for a page that has left the window. hal never reads that entry.
_GONE = -1


@dataclass(frozen=True)
class PageGroup:
    """Layers that share a page table."""

    page_size: int
    window: int | None

    def span(self, tokens: int) -> int:
        """The pages that cover a sequence's first `tokens`."""
        return -(-tokens // self.page_size)

    def peak(self, length: int, step_tokens: int) -> int:
        """The most pages that a sequence holds on its way to `length`, in steps of that size."""
        if self.window is None:
            return self.span(length)
        return min(self.span(length), self.span(self.window - 1 + step_tokens) + 1)


@dataclass
class Lease:
    """The memory of one running sequence."""

    slot: int
    pages: dict[str, list[int]] = field(default_factory=dict)


class Pool:
    """Free lists for the slots and for each group's pages."""

    def __init__(self, groups: dict[str, PageGroup], pages: dict[str, int], slots: int) -> None:
        self.groups = groups
        self._pages = {name: list(range(pages[name])) for name in groups}
        self._slots = list(range(slots))

    def admit(self, length: int, step_tokens: int) -> Lease | None:
        """Start a lease if a whole prompt would fit now, so that its prefill is seldom wasted."""
        if not self._slots or any(
            group.peak(length, step_tokens) > len(self._pages[name])
            for name, group in self.groups.items()
        ):
            return None
        return Lease(self._slots.pop(), {name: [] for name in self.groups})

    def grow(self, lease: Lease, length: int) -> bool:
        """Cover `length` tokens in every group, or change nothing and return False."""
        short = {
            name: group.span(length) - len(lease.pages[name]) for name, group in self.groups.items()
        }
        if any(count > len(self._pages[name]) for name, count in short.items()):
            return False
        for name, count in short.items():
            lease.pages[name].extend(self._pages[name].pop() for _ in range(count))
        return True

    def trim(self, lease: Lease, past: int) -> None:
        """Free the pages that held only withdrawn drafts, and those behind the window."""
        for name, group in self.groups.items():
            table, free = lease.pages[name], self._pages[name]
            while len(table) > group.span(past):
                free.append(table.pop())
            if group.window is not None:
                for index in reversed(range((past + 1 - group.window) // group.page_size)):
                    if table[index] == _GONE:
                        break
                    free.append(table[index])
                    table[index] = _GONE

    def release(self, lease: Lease) -> None:
        """Take back everything that a lease holds."""
        self._slots.append(lease.slot)
        for name, table in lease.pages.items():
            self._pages[name].extend(page for page in table if page != _GONE)
