"""Holds `hal.distributed` to float64, in a group of three of four processes."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

import hal
from hal.distributed import Ranks

MEMBERS = [0, 2, 3]


def draw_parts(tokens, dtype):
    """Of every rank. Heads of 5 channels put the LSE at an odd address."""
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(3, tokens, 6, 5, generator=generator).to(dtype)
    lses = 1000 + torch.randn(3, tokens, 6, generator=generator)  # which 16 bits cannot tell apart
    lses[0, 1:2] = lses[:, 2:3] = -torch.inf  # one rank has no keys, and then none has
    outs[lses == -torch.inf] = torch.nan
    return outs, lses


def check(ranks, runtime, tokens, dtype):
    outs, lses = draw_parts(tokens, dtype)
    weights = lses.double().softmax(0)[..., None]
    want, want_lse = (weights * outs).nan_to_num(0).sum(0), lses.double().logsumexp(0)
    part = outs[ranks.shard.rank], lses[ranks.shard.rank]

    out, lse = ranks.merge(runtime, *part)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), want, atol=3e-4, rtol=torch.finfo(dtype).eps)
    torch.testing.assert_close(lse, want_lse.float())
    own, own_lse = ranks.merge_heads(runtime, *part)
    torch.testing.assert_close(ranks.gather_heads(own), out)
    torch.testing.assert_close(own_lse, lse.chunk(3, 1)[ranks.shard.rank])
    assert torch.equal(ranks.gather_heads(out), out.repeat(1, 3, 1))


def work(rank, meeting):
    dist.init_process_group(
        "gloo", init_method=meeting, rank=rank, world_size=4, timeout=timedelta(minutes=2)
    )
    group = dist.new_group(MEMBERS)
    if rank in MEMBERS:
        ranks, layers = Ranks(group, interleave=2), {"layer": hal.RaggedAttention(1, 1, 16)}
        assert ranks.shard == hal.Shard(MEMBERS.index(rank), 3, 2)
        runtime = hal.select("cpu").open(layers, hal.Limits(1, 1, 1), dtype=torch.float32)
        with pytest.raises(hal.HalError, match="float32 lse"):
            ranks.merge(runtime, torch.zeros(1, 3, 4), torch.zeros(1, 3).half())
        with pytest.raises(hal.HalError, match="number of heads"):
            ranks.merge_heads(runtime, torch.zeros(1, 4, 4), torch.zeros(1, 4))
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            for tokens in 0, 1, 7:
                check(ranks, runtime, tokens, dtype)
    else:
        with pytest.raises(hal.HalError, match="not in the group"):
            Ranks(group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(work, (Path(folder, "meeting").as_uri(),), nprocs=4, start_method="fork")
    print("checked")
