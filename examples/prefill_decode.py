"""Prefill in one process and decode in another, with another page size and, if asked, driver.

    python examples/prefill_decode.py [--prefill DRIVER[@DEVICE]] [--decode DRIVER[@DEVICE]]

The cache travels over torch.distributed's gloo backend, on the loopback interface. The decoding
process then repeats the whole sequence alone, and fails if the log-probabilities differ.
"""

import argparse
import json
import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import hal

PREFILL, DECODE = 0, 1  # ranks
PROMPT = [(7 * index) % 50 for index in range(150)]
NEW_TOKENS = 8
TOLERANCE = 1e-3
VOCABULARY, HEADS, DIM = 50, 2, 32
WIDTH = HEADS * DIM
LAYERS: dict[str, hal.Spec] = {
    "conv": hal.CausalConv(channels=WIDTH, width=4),
    "ssm": hal.Mamba2(heads=HEADS, head_dim=DIM, state_size=DIM, groups=HEADS),
    "attn": hal.Attention(heads=HEADS, kv_heads=HEADS, head_dim=DIM),
    "mla": hal.LatentAttention(HEADS, latent_dim=WIDTH, nope_dim=DIM, rope_dim=DIM, value_dim=DIM),
}
LIMITS = hal.Limits(rows=1, tokens=256, context=256)


class Model:
    """A small hybrid with random weights, which every process draws alike."""

    def __init__(self, where: str, page_size: int, align: str | None = None) -> None:
        name, _, device = where.partition("@")
        self.driver = hal.select(name, device=device or None)
        self.pages = list(range(LIMITS.context // page_size))
        self.runtime = self.driver.open(
            LAYERS,
            LIMITS,
            dtype=torch.float32,
            page_size=page_size,
            num_pages=len(self.pages),
            align=align,
        )
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return (torch.randn(shape, generator=generator) / 8).to(self.driver.device)

        self.embedding, self.taps = 8 * draw(VOCABULARY, WIDTH), draw(WIDTH, 4)
        self.projections, self.decay = draw(3, 3, WIDTH, WIDTH), -draw(HEADS).abs()
        self.w_uk, self.w_uv = draw(2, HEADS, DIM, WIDTH)
        self.head = draw(WIDTH, VOCABULARY)

    def run(self, tokens: list[int], past: int) -> Tensor:
        """The log-probabilities of what follows each token."""
        step = self.runtime.plan(hal.Batch([past], [len(tokens)], [self.pages], [0]))
        x = self.embedding[tokens]
        x = x + step.causal_conv("conv", x, self.taps)
        v, b, c = self._project(x, 0)
        x = x + step.mamba2("ssm", v, x[:, :HEADS], self.decay, b, c).flatten(1).tanh()
        q, k, v = self._project(x, 1)
        x = x + step.attention("attn", q, k, v).flatten(1)
        q, q_rope, k = self._project(x, 2)
        y = step.latent_attention("mla", q, q_rope, x, k[:, 0], self.w_uk, self.w_uv)
        return ((x + y.flatten(1)) @ self.head).log_softmax(-1).cpu()

    def _project(self, x: Tensor, layer: int) -> Tensor:
        return (x @ self.projections[layer]).view(3, len(x), HEADS, DIM)


def send(data: dict[str, Tensor], rank: int) -> None:
    """A JSON list of names, shapes and dtypes, then each tensor as bytes: gloo has no float8."""
    entries = [(key, x.shape, str(x.dtype).removeprefix("torch.")) for key, x in data.items()]
    header = torch.tensor(list(json.dumps(entries).encode()), dtype=torch.uint8)
    for tensor in torch.tensor(len(header)), header, *data.values():
        if tensor.numel():
            dist.send(_as_bytes(tensor.cpu()), rank)


def receive(rank: int) -> dict[str, Tensor]:
    def fill(shape: list[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        if tensor.numel():
            dist.recv(_as_bytes(tensor), rank)
        return tensor

    header = fill([int(fill([], torch.int64))], torch.uint8)
    entries = json.loads(bytes(header.tolist()))
    return {key: fill(shape, getattr(torch, dtype)) for key, shape, dtype in entries}


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def prefill(where: str) -> None:
    model = Model(where, page_size=128)
    first = model.run(PROMPT, past=0)[-1].argmax()
    data = model.runtime.export_sequence(len(PROMPT), pages=model.pages, slot=0)
    size = sum(tensor.nbytes for tensor in data.values())
    print(f"prefill: {len(PROMPT)} tokens, {size} bytes, from the {model.driver}", flush=True)
    send(data | {"token": first}, DECODE)


def decode(where: str) -> None:
    model = Model(where, page_size=16)
    data = receive(PREFILL)
    first = int(data.pop("token"))
    model.runtime.import_sequence(data, pages=model.pages, slot=0)
    continue_and_compare(model, first)


def continue_and_compare(model: Model, first: int) -> None:
    """Decode from the prompt's cache and the token that follows it."""
    tokens, steps = [first], []
    for past in range(len(PROMPT), len(PROMPT) + NEW_TOKENS):
        steps.append(model.run(tokens[-1:], past)[0])
        tokens.append(int(steps[-1].argmax()))
    print(f"decode: {tokens}, on the {model.driver}")

    alone = model.run(PROMPT + tokens[:-1], past=0)[len(PROMPT) :]
    difference = float((torch.stack(steps) - alone).abs().max())
    print(f"largest difference from one process: {difference:.1e}")
    if not difference <= TOLERANCE:
        raise RuntimeError(f"the log-probabilities differ by more than {TOLERANCE}")


def work(rank: int, meeting: str, drivers: tuple[str, str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=meeting, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    (prefill if rank == PREFILL else decode)(drivers[rank])
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for side in "--prefill", "--decode":
        parser.add_argument(side, default="cpu", metavar="DRIVER[@DEVICE]", help="default: cpu")
    args = parser.parse_args()
    # The processes meet through a file, because torch's TCP store listens on every interface.
    interfaces = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if "lo0" in interfaces else "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(work, (Path(folder, "meeting").as_uri(), (args.prefill, args.decode)), nprocs=2)


if __name__ == "__main__":
    main()
