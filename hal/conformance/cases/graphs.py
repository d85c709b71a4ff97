"""Buckets and captured graphs: one set of launches serves every batch that fits."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.harness import (
    CACHED,
    FAMILIES,
    PAD,
    STATEFUL,
    MemoryImage,
    Rig,
    Row,
    Work,
    poison,
    refused,
)
from hal.conformance.harness.layers import Result
from hal.conformance.trial import Trial

DECODE = hal.Bucket(rows=4, tokens=4, max_new=1)
VERIFY = hal.Bucket(rows=4, tokens=12, max_new=4)
MIXED = hal.Bucket(rows=4, tokens=24, max_new=20)


class Replay:
    """A captured forward pass over fixed input buffers, whose outputs hold NaN before a replay."""

    def __init__(self, rig: Rig, bucket: hal.Bucket, lane: int = 0) -> None:
        if not rig.runtime.can_capture(bucket):
            raise Declined(f"the driver cannot capture {bucket} for these layers")
        self.rig, self.bucket = rig, bucket
        self.outputs: dict[str, Result] = {}
        self.inputs = rig.prepare(spare=bucket.tokens).inputs
        image = MemoryImage(rig.runtime.caches)
        self.replay = rig.runtime.capture(
            lambda step: rig.forward(step, self.inputs), bucket, lane=lane
        )
        assert not image.changes(), "the warm-up of a capture wrote to a cache"

    def __call__(self, *rows: Row) -> None:
        work = self.rig.prepare(*rows, spare=self.bucket.tokens - sum(row.new for row in rows))
        self.rig.verify(work, self.run(work))

    def run(self, work: Work) -> dict[str, Result]:
        for name, inputs in work.inputs.items():
            for key, tensor in inputs.items():
                self.inputs[name][key].copy_(tensor)
        for out, _ in self.outputs.values():
            poison(out)
        poison(self.rig.runtime.workspace)
        self.outputs = self.replay(work.batch)
        return self.outputs


def bucketed(rig: Rig, bucket: hal.Bucket) -> Callable[..., None]:
    def run(*rows: Row) -> None:
        rig.run(*rows, spare=bucket.tokens - sum(row.new for row in rows), bucket=bucket)

    return run


SERVERS: dict[str, Callable[[Rig, hal.Bucket], Callable[..., None]]] = {
    "planned": bucketed,
    "captured": Replay,
}


@case()
@each("name", CACHED)
@each("serve", SERVERS)
def a_padding_row_replaces_a_live_one(trial: Trial, serve: str, name: str) -> None:
    """Slots 1 to 4, then padding that names slot 1, then slot -1: 0 and 4 keep their bytes."""
    rig = trial.open(name, num_pages=5, num_slots=5)
    [pool] = rig.pools.values()
    pool.free = [4, 3, 2, 1]
    run = SERVERS[serve](rig, DECODE)
    rows = [Row(rig.sequence(), 1) for _ in range(4)]
    run(*rows)
    run(*rows[:3], PAD)
    run(*rows[:2], PAD)
    run(rows[3])


@case()
@each("name", [*CACHED, "window"])
@each("serve", SERVERS)
def one_graph_serves_drafts_forks_and_folds(rig: Rig, serve: str) -> None:
    run = SERVERS[serve](rig, VERIFY)
    a, b = rig.sequence(13), rig.sequence()
    child = rig.fork(a)
    run(Row(child, 2, drafts=1), PAD, Row(b, 3))
    others = [] if rig.driver.emulated else [PAD, Row(child, 1), Row(b, 3)]
    for turn in range(24 if others else 4):
        run(*others[turn % 3 :], Row(a, 4, drafts=3))
        a.withdraw(turn // 2 % 4)


@case()
@each("name", [*FAMILIES, "mla-expand"])
@each("serve", SERVERS)
def rows_change_between_short_and_long(rig: Rig, serve: str) -> None:
    run = SERVERS[serve](rig, MIXED)
    a, b = rig.sequence(), rig.sequence()
    run(Row(a, 20, drafts=2), Row(b, 1))
    run(Row(a.withdraw(1), 1), PAD, Row(b, 17), Row(rig.sequence(), 6))
    run(PAD)


@case(on_device=True)
@each("name", [*CACHED, "attention-fp8"])
def graphs_and_eager_steps_take_turns(rig: Rig) -> None:
    """The context grows far beyond what any capture saw, and two graphs share a lane."""
    decode, verify, other_lane = Replay(rig, DECODE), Replay(rig, VERIFY), Replay(rig, DECODE, 1)
    a, b = rig.sequence(), rig.sequence()
    for new in (1, 100, 37, 250):
        rig.run(Row(a, new))
        decode(Row(b, 1), Row(a, 1))
        verify(Row(a, 4, drafts=3), PAD, Row(b, 2))
        other_lane(Row(a.withdraw(2), 1))


@case(on_device=True)
@each("name", ["conv", "attention"])
def an_old_graph_is_not_collected_during_a_capture(rig: Rig) -> None:
    forward, inputs, a = rig.forward, Replay(rig, DECODE).inputs, rig.sequence()
    old = [rig.runtime.capture(lambda step: forward(step, inputs), DECODE)]

    def littering(*arguments: Any) -> dict[str, Result]:
        if old and rig.runtime.driver.capturing():
            cycle: list[object] = [old.pop()]
            cycle.append(cycle)
            cycle = []  # first, or it would survive the collection and grow old
            cycle += [[] for _ in range(50_000)]  # enough new objects to start a collection
        return forward(*arguments)

    with mock.patch.object(rig, "forward", littering):
        decode = Replay(rig, DECODE)
    assert gc.isenabled(), "the capture left Python's collector off"
    rig.run(Row(a, 5))
    decode(Row(a, 1))


@case()
@each("name", STATEFUL)
@each("serve", SERVERS)
def a_decode_step_saves_states(rig: Rig, serve: str) -> None:
    """Before a row's tokens, among its drafts, and after them. Other steps save none."""
    run = SERVERS[serve](rig, replace(VERIFY, snapshots=2))
    a, b = rig.sequence(13), rig.sequence(5)
    before, among, after = rig.sequence(), rig.sequence(), rig.sequence()
    run(Row(a, 4, drafts=3, snapshots={15: among}), PAD, Row(b, 1, snapshots={5: before}))
    run(Row(a.withdraw(2), 1), Row(among, 2), Row(b, 2, snapshots={8: after}))
    run(Row(before, 1), Row(after, 3), Row(a, 1))


@case()
@each("name", STATEFUL)
@each("serve", SERVERS)
def a_mixed_step_saves_states(rig: Rig, serve: str) -> None:
    run = SERVERS[serve](rig, replace(MIXED, snapshots=3))
    a, b, c = rig.sequence(), rig.sequence(5), rig.sequence(3)
    saved = [rig.sequence() for _ in range(3)]
    run(
        Row(a, 12, snapshots={7: saved[0]}),
        Row(b, 9, drafts=3, snapshots={13: saved[1]}),
        Row(c, 1, snapshots={4: saved[2]}),
    )
    run(Row(a, 1), Row(b.withdraw(2), 7))
    run(*(Row(sequence, 2) for sequence in saved))


@case()
@each("name", ["linear"])
def a_bucket_refuses_snapshots_that_it_has_no_room_for(rig: Rig) -> None:
    batch = hal.Batch([0], [2], slots=[1], snapshots=[(0, 1, 2), (0, 2, 3)])
    with refused("2 snapshots, and bucket.snapshots is 0"):
        rig.plan(batch, bucket=VERIFY)
    with refused("row 0 has 2 snapshots"):
        rig.plan(batch, bucket=replace(VERIFY, snapshots=2))
