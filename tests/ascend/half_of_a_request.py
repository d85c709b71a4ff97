"""One process's share of a request, on a tiny checkpoint.

python -m ascend.half_of_a_request prefill|decode CHECKPOINT FOLDER
"""

import random
import sys
from pathlib import Path

import torch

import hal
from hal.engines.transformers.checkpoint import Checkpoint
from hal.engines.transformers.model import PackedModel

TOKENS = random.Random(0).choices(range(16), k=306)
PREFILL = [(0, 170), (170, 300)]
DECODE = [(300, 301), (301, 302), (302, 306)]


class Server:
    def __init__(self, checkpoint, driver, page_size, dtype=torch.bfloat16):
        self.module = Checkpoint(checkpoint).load(dtype, driver.device)
        self.model = PackedModel(self.module)
        count = -(-len(TOKENS) // page_size)
        self.place = {"pages": random.Random(1).sample(range(count), count), "slot": 1}
        self.runtime = driver.open(
            self.model.layers,
            hal.Limits(rows=1, tokens=170, context=len(TOKENS), drafts=3),
            dtype=dtype,
            page_size=page_size,
            num_pages=count,
            num_slots=2,
            align="2MiB",
            context_chunk=100,
        )

    @torch.no_grad()
    def logprobs(self, steps):
        found, device = [], self.runtime.driver.device
        for start, end in steps:
            batch = hal.Batch([start], [end - start], [self.place["pages"]], [self.place["slot"]])
            tokens = torch.tensor(TOKENS[start:end], device=device)
            positions = torch.arange(start, end, device=device)
            step = self.runtime.plan(batch)
            inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
            keep = positions - start
            found.append(self.model.logits(step, runtime=self.runtime, keep=keep, **inputs))
        return torch.cat(found).float().log_softmax(-1).cpu()


def prefill(checkpoint, folder):
    from .emulation import CALLS

    server = Server(checkpoint, hal.select("ascend", device="cpu"), page_size=128)
    logprobs = server.logprobs(PREFILL)
    torch.save(server.runtime.export_sequence(PREFILL[-1][1], **server.place), folder / "cache.pt")
    report = {"logprobs": logprobs, "calls": dict(CALLS), "explain": server.runtime.explain()}
    torch.save(report, folder / "prefill.pt")


def decode(checkpoint, folder):
    server = Server(checkpoint, hal.select("cpu"), page_size=24)
    server.runtime.import_sequence(torch.load(folder / "cache.pt"), **server.place)
    torch.save(server.logprobs(DECODE), folder / "decode.pt")
    assert "ascend.emulation" not in sys.modules


if __name__ == "__main__":
    {"prefill": prefill, "decode": decode}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
