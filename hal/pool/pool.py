"""The pool as an engine sees it."""

import threading
from collections.abc import Iterable, Mapping
from typing import NoReturn

from torch import Tensor

from hal.batch import Batch
from hal.cache.budget import parse_bytes
from hal.cache.envelope import Only, length_of
from hal.errors import HalError, require_int, require_names
from hal.limits import Bucket, check_bucket
from hal.plugins.driver import free_host_memory
from hal.pool import handover
from hal.pool.allocator import Chunks
from hal.pool.layout import lay_out, least_memory
from hal.pool.manager import Manager, PoolStats, peak_units
from hal.pool.sequences import Sequence
from hal.pool.storage import Storage
from hal.pool.store import Store
from hal.pool.tokens import Row, read_tokens
from hal.runtime.runtime import Runtime
from hal.runtime.step import Step
from hal.utils.fields import Ints, as_ints, require_range


class Pool:
    """Hands out a runtime's pages and slots from one budget, and caches prefixes in the rest.

    It allocates and binds the caches. A call that raises has changed no sequence. Any thread may
    call it, on any stream.

    Args:
        memory: Bytes on the device, or a size such as "40GiB".
        host_memory: Pinned memory for suspended sequences and evicted prefixes.
        num_slots: Only for a driver whose split is fixed. By default states get half of `memory`,
            or four slots for each of `limits.rows` if that is less.
    """

    def __init__(
        self,
        runtime: Runtime,
        memory: int | str,
        *,
        host_memory: int | str | None = None,
        num_slots: int | None = None,
    ) -> None:
        _require_runtime(runtime)
        self.runtime, driver = runtime, runtime.driver
        layout = lay_out(
            runtime.groups,
            runtime.limits,
            memory=parse_bytes("memory", memory),
            contiguous=driver.contiguous_parts,
            num_slots=None if num_slots is None else require_int("num_slots", num_slots),
        )
        on_host = parse_bytes("host_memory", host_memory) if host_memory not in (None, 0) else 0
        if on_host and on_host > (free := free_host_memory()):
            raise HalError(f"host_memory is {on_host} bytes, and {free} are free")
        host = Chunks(on_host, layout)
        self._storage = storage = Storage(layout, host, driver)
        self._manager = Manager(
            Store(layout, host, storage),
            runtime.limits,
            close=lambda step: storage.mark(step.close()),
        )
        runtime.bind(storage.caches())
        self._regions = runtime.regions()
        self._lock = threading.RLock()

    def __reduce__(self) -> NoReturn:
        raise HalError("a pool cannot be copied or pickled: export its sequences")

    @staticmethod
    def memory_for(runtime: Runtime, lengths: Ints) -> int:
        """A budget, close to the least, in which sequences of these lengths all run together."""
        _require_runtime(runtime)
        groups, limits, each = runtime.groups, runtime.limits, as_ints("lengths", lengths)
        require_range("a length", each, limits.context, "limits.context", None)
        peaks = [peak_units(groups.values(), limits, length) for length in each.tolist()]
        counts = {group: sum(peak[group] for peak in peaks) for group in groups.values()}
        return least_memory(groups, limits, counts, runtime.driver.contiguous_parts)

    @property
    def stats(self) -> PoolStats:
        """Bytes by use, hits and evictions."""
        with self._lock:
            return self._manager.stats()

    def explain(self) -> str:
        """How the memory is divided, after what `Runtime.explain` says."""
        return f"{self.runtime.explain()}\n{self._manager.store.layout.explain()}"

    def admit(self, prompt: Ints, *, salt: bytes = b"", cache: bool = True) -> Sequence:
        """Start a sequence from the longest cached prefix of its token ids.

        Its `length` says how many tokens are there already; at least one is left to run.

        Args:
            salt: Only sequences with the same salt share. Put in it all that changes the caches
                and is not in the token ids, such as an adapter or a hash of the images.
            cache: False neither reads the prefix cache nor adds to it.
        """
        with self._lock:
            return self._bound().admit(prompt, salt, cache)

    def plan(
        self,
        rows: Iterable[Row],
        *,
        lane: int = 0,
        bucket: Bucket | None = None,
        after: Step | None = None,
        groups: Iterable[str] | None = None,
        check: bool = True,
        bidirectional: Iterable[tuple[int, int, int]] | None = None,
    ) -> Step:
        """Find memory for the rows, advance their lengths, and plan them as `Runtime.plan` does.

        A row is (sequence, new token ids) or (sequence, new token ids, drafts), where drafts is how
        many of its last tokens may be withdrawn. An id that the host does not know yet is None.
        Every layer with a cache must run on the step before its sequences are used again.
        `bidirectional` is as in `Batch`. Nothing from the start of such a range on is cached.
        """
        if groups is not None and set(require_names("groups", groups)) != set(self.runtime.groups):
            raise HalError(
                f"groups is {groups!r:.80}, and a pool's step must run every cache group, as a "
                "sequence has one length for all"
            )
        if bucket is not None:
            check_bucket(bucket, self.runtime.limits)

        def submit(batch: Batch) -> Step:
            self._storage.catch_up()
            return self.runtime.plan(batch, lane=lane, bucket=bucket, after=after, check=check)

        with self._lock:
            return self._bound().plan(
                rows, submit, lane=lane, after=after, bucket=bucket, bidirectional=bidirectional
            )

    def withdraw(self, sequence: Sequence, count: int) -> None:
        """Take back its last `count` tokens, which must be drafts."""
        with self._lock:
            self._manager.withdraw(sequence, count)

    def resolve(self, sequence: Sequence, tokens: Ints) -> None:
        """Give the ids of its first tokens that were planned as None, so they can be cached."""
        with self._lock:
            self._manager.resolve(sequence, tokens)

    def fork(self, sequence: Sequence) -> Sequence:
        """Another sequence with the same tokens, drafts and salt. They share their full pages."""
        with self._lock:
            return self._bound().fork(sequence)

    def suspend(self, sequence: Sequence) -> None:
        """Move it to the host's memory. This raises `OutOfCache` if that has no room."""
        with self._lock:
            self._bound().suspend(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Bring a suspended sequence back to the device."""
        with self._lock:
            self._bound().resume(sequence)

    def release(self, sequence: Sequence) -> None:
        """End it. All but its drafts stays cached until the memory is needed."""
        with self._lock:
            self._manager.release(sequence)

    def export_sequence(
        self, sequence: Sequence, *, start: int = 0, only: Only = None, identity: str | None = None
    ) -> dict[str, Tensor]:
        """Copy it out, as `Runtime.export_sequence` does. This waits for the device."""
        with self._lock:
            manager = self._bound()
            places = handover.places_of(manager.steps, manager.idle(sequence, "running"))
            with self._storage.in_order():
                return self.runtime.export_sequence(
                    sequence.length,
                    pages=places.pages,
                    slot=places.slot,
                    identity=identity,
                    start=start,
                    only=only,
                )

    def import_sequence(
        self,
        sequence: Sequence,
        data: Mapping[str, Tensor],
        tokens: Ints,
        *,
        identity: str | None = None,
    ) -> None:
        """Advance a sequence to the end of an export, which may start anywhere up to its `length`.

        `tokens` are all the ids of the exported sequence, from its first.
        """
        context = self.runtime.limits.context
        ids = read_tokens("tokens", tokens, context, "limits.context")
        if len(ids) != (length := length_of(data, context)):
            raise HalError(f"the export has a length of {length}, and there are {len(ids)} tokens")

        def write(places: handover.Places) -> None:
            with self._storage.in_order():
                self.runtime.import_sequence(
                    data,
                    pages=places.pages,
                    slot=places.slot,
                    identity=identity,
                    start=sequence.length,
                )

        with self._lock:
            manager = self._bound()
            record = manager.idle(sequence, "running")
            manager.steps.close_finished()
            handover.take_in(manager.steps, record, ids.tobytes(), write)

    def fits(self, lengths: Mapping[Sequence, int]) -> bool:
        """Whether these running sequences could all grow to these lengths, if no other grew."""
        with self._lock:
            return self._manager.fits(lengths)

    def clear(self) -> None:
        """Forget every prefix, as after new weights. Sequences go on, and are never cached."""
        with self._lock:
            self._manager.clear()

    def _bound(self) -> Manager:
        if self.runtime.regions() != self._regions:
            raise HalError("the pool's runtime has been bound to other caches: make a new pool")
        if failure := self._storage.failure:
            raise HalError(f"one of the pool's copies ended in {failure}: make a new pool")
        return self._manager


def _require_runtime(runtime: Runtime) -> None:
    if not isinstance(runtime, Runtime):
        raise HalError(f"a pool takes what driver.open returns, not {runtime!r:.80}")
