"""Prefill in one process and decode in another, which reads the cache directly through NIXL.

    python examples/nixl_prefill_decode.py [--driver DRIVER[@DEVICE]]

The model is that of prefill_decode.py, and so is the channel, which here carries only the offer.
Everything stays on the loopback interface. The decoding process then repeats the whole sequence
alone, and fails if the log-probabilities differ.
"""

import argparse
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from prefill_decode import DECODE, PREFILL, PROMPT, Model, continue_and_compare, receive, send
from torch.multiprocessing.spawn import spawn

from hal.nixl import Endpoint

IDENTITY = "the random hybrid of seed 0"


def prefill(model: Model, endpoint: Endpoint) -> None:
    first = model.run(PROMPT, past=0)[-1].argmax()
    offer = endpoint.offer(len(PROMPT), pages=model.pages, slot=0, identity=IDENTITY)
    print(f"prefill: {len(PROMPT)} tokens, offered by the {model.driver}", flush=True)
    send(offer | {"token": first}, DECODE)
    dist.barrier()  # until then, the pages and the slot must stay as they are


def decode(model: Model, endpoint: Endpoint) -> None:
    model.pages.reverse()  # each side has its own page numbers
    offer = receive(PREFILL)
    first = int(offer.pop("token"))
    endpoint.read(offer, pages=model.pages, slot=0, identity=IDENTITY)
    dist.barrier()
    continue_and_compare(model, first)


def work(rank: int, meeting: str, driver: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=meeting, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    model = Model(driver, page_size=16, align="2MiB")
    with Endpoint(model.runtime) as endpoint:
        (prefill if rank == PREFILL else decode)(model, endpoint)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--driver", default="cpu", metavar="DRIVER[@DEVICE]", help="default: cpu")
    driver = parser.parse_args().driver
    transports = "tcp,self" if driver.endswith("cpu") else "tcp,self,cuda"
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo", UCX_TLS=transports)
    with tempfile.TemporaryDirectory() as folder:
        spawn(work, (Path(folder, "meeting").as_uri(), driver), nprocs=2)


if __name__ == "__main__":
    main()
