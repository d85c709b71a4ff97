"""What a shard does not allow. The kit's `shards/` cases check its results."""

import pytest
import torch

import hal

LIMITS = hal.Limits(rows=1, tokens=64, context=256)
SHARD = hal.Shard(0, ranks=2)


def opened(*shards, page_size=16):
    layers = {str(i): hal.Attention(2, 1, 16, shard=shard) for i, shard in enumerate(shards)}
    return hal.select("cpu").open(
        layers, LIMITS, dtype=torch.float32, page_size=page_size, num_pages=4
    )


@pytest.mark.parametrize(
    ("shards", "reason"),
    [
        ([(0, 2)], "must be a hal.Shard"),
        ([hal.Shard(2, 2)], "shard.rank"),
        ([hal.Shard(-1, 2)], "shard.rank"),
        ([hal.Shard(0, 0)], "shard.ranks"),
        ([hal.Shard(0, 2.0)], "shard.ranks"),
        ([hal.Shard(0, 2, interleave=0)], "shard.interleave"),
        ([hal.Shard(0, 2, interleave=3)], "page_size.*shard.interleave"),
        ([SHARD, None], "one page table"),
        ([SHARD, hal.Shard(1, 2)], "one page table"),
    ],
)
def test_a_bad_shard_is_refused_by_name(shards, reason):
    with pytest.raises(hal.HalError, match=reason):
        opened(*shards)


def test_an_entry_of_a_table_covers_a_page_of_each_rank():
    runtime = opened(SHARD)
    runtime.plan(hal.Batch([0], [32], [[0]]))
    with pytest.raises(hal.HalError, match="33 tokens need 2 pages of 32"):
        runtime.plan(hal.Batch([0], [33], [[0]]))


@pytest.mark.parametrize("other", [None, hal.Shard(1, 2), hal.Shard(0, 2, interleave=2)])
def test_an_export_opens_only_on_the_same_shard(other):
    """Of 8 tokens each of these shards holds 4, so the shapes would fit."""
    data = opened(SHARD).export_sequence(8, pages=[0])
    opened(SHARD, page_size=2).import_sequence(data, pages=[3, 1])
    with pytest.raises(hal.HalError, match="has 'shard' = "):
        opened(other).import_sequence(data, pages=[0])
