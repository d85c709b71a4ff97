"""Buckets and captured graphs: one set of launches serves every batch that fits."""

import pytest

import hal

from .harness import CACHED, FAMILIES, PAD, MemoryImage, Row, poison

DECODE = hal.Bucket(rows=4, tokens=4, max_new=1)
VERIFY = hal.Bucket(rows=4, tokens=12, max_new=4)
MIXED = hal.Bucket(rows=4, tokens=24, max_new=20)


class Replay:
    """A captured forward pass over fixed input buffers, whose outputs hold NaN before a replay."""

    def __init__(self, rig, bucket, lane=0):
        if not rig.runtime.can_capture(bucket):
            pytest.skip(f"the driver cannot capture {bucket} for these layers")
        self.rig, self.bucket, self.outputs = rig, bucket, {}
        self.inputs = rig.prepare(spare=bucket.tokens).inputs
        image = MemoryImage(rig.runtime.caches)
        self.replay = rig.runtime.capture(
            lambda step: rig.forward(step, self.inputs), bucket, lane=lane
        )
        assert not image.changes(), "the warm-up of a capture wrote to a cache"

    def __call__(self, *rows):
        work = self.rig.prepare(*rows, spare=self.bucket.tokens - sum(row.new for row in rows))
        for name, inputs in work.inputs.items():
            for key, tensor in inputs.items():
                self.inputs[name][key].copy_(tensor)
        for out, _ in self.outputs.values():
            poison(out)
        poison(self.rig.runtime.workspace)
        self.outputs = self.replay(work.batch)
        self.rig.verify(work, self.outputs)


def bucketed(rig, bucket):
    def run(*rows):
        rig.run(*rows, spare=bucket.tokens - sum(row.new for row in rows), bucket=bucket)

    return run


@pytest.fixture(params=["planned", "captured"])
def serve(request):
    """(rig, bucket) -> a function that runs and checks a step of that bucket."""
    return bucketed if request.param == "planned" else Replay


@pytest.mark.parametrize("name", CACHED)
def test_a_padding_row_replaces_a_live_one(open_rig, serve, name):
    """Slots 1 to 4, then padding that names slot 1, then slot -1: 0 and 4 keep their bytes."""
    rig = open_rig(name, num_pages=5, num_slots=5)
    [pool] = rig.pools.values()
    pool.free = [4, 3, 2, 1]
    run = serve(rig, DECODE)
    rows = [Row(rig.sequence(), 1) for _ in range(4)]
    run(*rows)
    run(*rows[:3], PAD)
    run(*rows[:2], PAD)
    run(rows[3])


@pytest.mark.parametrize("name", [*CACHED, "window"])
def test_one_graph_serves_drafts_forks_and_folds(rig, serve):
    run = serve(rig, VERIFY)
    a, b = rig.sequence(13), rig.sequence()
    child = rig.fork(a)
    run(Row(child, 2, drafts=1), PAD, Row(b, 3))
    others = [] if rig.driver.emulated else [PAD, Row(child, 1), Row(b, 3)]
    for turn in range(24 if others else 4):
        run(*others[turn % 3 :], Row(a, 4, drafts=3))
        a.withdraw(turn // 2 % 4)


@pytest.mark.parametrize("name", [*FAMILIES, "mla-expand"])
def test_rows_change_between_short_and_long(rig, serve):
    run = serve(rig, MIXED)
    a, b = rig.sequence(), rig.sequence()
    run(Row(a, 20, drafts=2), Row(b, 1))
    run(Row(a.withdraw(1), 1), PAD, Row(b, 17), Row(rig.sequence(), 6))
    run(PAD)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CACHED, "attention-fp8"])
def test_graphs_and_eager_steps_take_turns(rig):
    """The context grows far beyond what any capture saw, and two graphs share a lane."""
    decode, verify, other_lane = Replay(rig, DECODE), Replay(rig, VERIFY), Replay(rig, DECODE, 1)
    a, b = rig.sequence(), rig.sequence()
    for new in (1, 100, 37, 250):
        rig.run(Row(a, new))
        decode(Row(b, 1), Row(a, 1))
        verify(Row(a, 4, drafts=3), PAD, Row(b, 2))
        other_lane(Row(a.withdraw(2), 1))


@pytest.mark.gpu
def test_an_accelerator_captures_decode_for_every_family(open_rig):
    runtime = open_rig(*CACHED).runtime
    assert runtime.can_capture(DECODE)
    assert runtime.can_capture(VERIFY)


@pytest.mark.parametrize("name", ["linear"])
def test_a_bucket_refuses_snapshots(rig):
    with pytest.raises(hal.HalError, match="snapshot"):
        rig.plan(hal.Batch([0], [2], slots=[1], snapshots=[(0, 1, 2)]), bucket=VERIFY)
