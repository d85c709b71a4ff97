"""One cache split over several processes, for a model with attention and MLA.

    python examples/context_parallel.py [--ranks 2] [--interleave 1]

The processes talk over torch.distributed's gloo backend, on the loopback interface. The first then
repeats the work alone with a whole cache, and fails if the log-probabilities differ.
"""

import argparse
import os
import socket
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import hal
from hal.distributed import Ranks

VOCABULARY, HEADS, KV_HEADS, DIM = 50, 4, 2, 16
WIDTH = HEADS * DIM
ATTENTION = hal.Attention(HEADS, KV_HEADS, DIM, sinks=True)
MLA = hal.LatentAttention(HEADS, latent_dim=WIDTH, nope_dim=DIM, rope_dim=DIM, value_dim=DIM)
LIMITS = hal.Limits(rows=2, tokens=128, context=256)
PROMPTS = [[(7 * index) % 50 for index in range(150)], [3]]  # at first, only rank 0 holds the last
CHUNK, STEPS, TOLERANCE = 64, 12, 1e-4


class Model:
    """Random weights, which every process draws alike. Without `ranks` its cache is whole."""

    def __init__(self, ranks: Ranks | None) -> None:
        self.ranks, shard = ranks, ranks.shard if ranks else None
        layers = {"attn": replace(ATTENTION, shard=shard), "mla": replace(MLA, shard=shard)}
        self.runtime = hal.select("cpu").open(layers, LIMITS, dtype=torch.float32)
        self.pool = hal.Pool(self.runtime, "1MiB")
        torch.manual_seed(0)
        self.embedding, self.sinks = torch.randn(VOCABULARY, WIDTH), torch.randn(HEADS)
        self.projections = torch.randn(2, 3, WIDTH, WIDTH) / 8
        self.w_uk, self.w_uv = torch.randn(2, HEADS, DIM, WIDTH) / 8
        self.head = torch.randn(WIDTH, VOCABULARY) / 8

    def forward(self, step: hal.Step, tokens: list[int]) -> Tensor:
        x = self.embedding[tokens]
        q, k, v = (x @ self.projections[0]).view(3, len(x), HEADS, DIM)
        k, v = k[:, :KV_HEADS], v[:, :KV_HEADS]
        out, lse = step.attention("attn", q, k, v, sinks=self.sinks, return_lse=True)
        if self.ranks:  # every rank gets every head
            out, _ = self.ranks.merge(self.runtime, out, lse)
        x = x + out.flatten(1)

        q, q_rope, k = (x @ self.projections[1]).view(3, len(x), HEADS, DIM)
        out, lse = step.latent_attention(
            "mla", q, q_rope, x, k[:, 0], self.w_uk, self.w_uv, return_lse=True
        )
        if self.ranks:  # each gets its own heads, at which tensor parallelism would stop
            out, _ = self.ranks.merge_heads(self.runtime, out, lse)
            out = self.ranks.gather_heads(out)
        return ((x + out.flatten(1)) @ self.head).log_softmax(-1)

    def generate(self) -> tuple[Tensor, list[int]]:
        """Every step's log-probabilities, and how many of each text's tokens are stored here."""
        texts, steps = [list(prompt) for prompt in PROMPTS], []
        sequences = [self.pool.admit(text) for text in texts]
        for _ in range(STEPS):
            chunks = [text[each.length :][:CHUNK] for text, each in zip(texts, sequences)]
            step = self.pool.plan(list(zip(sequences, chunks)))
            steps.append(self.forward(step, [token for chunk in chunks for token in chunk]))
            rows = steps[-1].split([len(chunk) for chunk in chunks])
            for text, sequence, row in zip(texts, sequences, rows):
                if sequence.length == len(text):
                    text.append(int(row[-1].argmax()))
        stored = [len(self.pool.export_sequence(each)["mla/latent"]) for each in sequences]
        return torch.cat(steps), stored


def work(rank: int, count: int, interleave: int, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=meeting, rank=rank, world_size=count, timeout=timedelta(minutes=5)
    )
    model = Model(Ranks(interleave=interleave))
    together, stored = model.generate()
    for turn in range(count):
        if turn == rank:
            print(f"rank {rank}: {stored} tokens, {model.pool.stats.pages} bytes", flush=True)
        dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        model = Model(None)
        alone, stored = model.generate()
        print(f"alone: {stored} tokens, {model.pool.stats.pages} bytes")
        difference = float((together - alone).abs().max())
        print(f"largest difference from one process: {difference:.1e}")
        if not difference <= TOLERANCE:
            raise RuntimeError(f"the log-probabilities differ by more than {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, choices=(2, 4), default=2)
    parser.add_argument("--interleave", type=int, choices=(1, 2, 4, 8, 16), default=1)
    args = parser.parse_args()
    # The processes meet through a file, because torch's TCP store listens on every interface.
    interfaces = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if "lo0" in interfaces else "lo"
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "meeting").as_uri()
        spawn(work, (args.ranks, args.interleave, meeting), nprocs=args.ranks)


if __name__ == "__main__":
    main()
