"""Tokens per second of hal's small engine and of transformers' `generate`, on one hybrid model.

    python benchmarks/serving.py [--prompts N] [--new N] [--tiny]

The model has the shape of Nemotron-H 8B and random weights, which both share. Each is warmed up
and then timed once, prefill included. It exits with 1 if hal's log-probabilities are off.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import transformers

import hal
from hal.engines import Completion, Engine
from hal.engines.checkpoint import Checkpoint

T = TypeVar("T")
FULL: dict[str, Any] = {
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "vocab_size": 131072,
}
TINY: dict[str, Any] = FULL | {
    "hybrid_override_pattern": "M-*-",
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "vocab_size": 256,
}
LENGTHS = 32, 512  # of a prompt; a sixteenth of that for the tiny model
FUSED = [name for name in ("mamba_ssm", "causal_conv1d") if find_spec(name)]
# Without those, transformers scans in plain torch, at 8 MiB a token. Short pieces of the prompts
# let it decode many more of them at a time.
PREFILL_PIECE = None if FUSED else 128
WARM_UP = None if FUSED else 2 * 128  # tokens of each prompt


def timed(function: Callable[[], T], device: torch.device) -> tuple[float, T]:
    module = torch.get_device_module(device)
    module.synchronize(device)
    start, result = time.perf_counter(), function()
    module.synchronize(device)
    return time.perf_counter() - start, result


def build(shape: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        config = transformers.NemotronHConfig(**shape)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def serve(
    model: Any, driver: hal.Driver, prompts: list[list[int]], new: int
) -> tuple[float, list[Completion]]:
    """The engine would draw its weights on the CPU, which takes minutes at this size."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Checkpoint, "load", lambda *_: model),
    ):
        model.config.save_pretrained(folder)
        engine = Engine(folder, driver=driver, dtype=torch.bfloat16, max_batch_tokens=8192)
        run = partial(engine.generate, prompts, max_new_tokens=new, ignore_eos=True)
        run()
        return timed(run, driver.device)


def generate(model: Any, prompts: list[list[int]], new: int, size: int) -> None:
    """In batches of similar lengths, the longest first."""
    prompts = sorted(prompts, key=len, reverse=True)
    for low in range(0, len(prompts), size):
        batch = [[0] * (len(prompts[low]) - len(each)) + each for each in prompts[low : low + size]]
        ids = torch.tensor(batch, device=model.device)
        options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None}
        options |= {"pad_token_id": 0, "prefill_chunk_size": PREFILL_PIECE}
        made = model.generate(ids, attention_mask=(ids > 0).long(), **options)
        assert made.shape[1] == ids.shape[1] + new


def largest_batch(model: Any, prompts: list[list[int]]) -> int:
    """Halves until one fits the device, which also warms it up."""
    size = len(prompts)
    while True:
        try:
            generate(model, [each[:WARM_UP] for each in sorted(prompts, key=len)[-size:]], 2, size)
            return size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size //= 2


def logprobs(model: Any, prompt: list[int], made: list[int]) -> torch.Tensor:
    """Of `made`, from one uncached forward."""
    ids = torch.tensor([prompt + made], device=model.device)
    logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits.float(), -1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new", type=int, default=128, help="tokens to generate for each")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can run")
    args = parser.parse_args()
    driver, rng = hal.select(), random.Random(0)
    shape = TINY if args.tiny else FULL
    prompts = [
        rng.choices(range(1, shape["vocab_size"]), k=rng.randint(*LENGTHS) // (1 + 15 * args.tiny))
        for _ in range(args.prompts)
    ]
    print(f"{len(prompts)} prompts of {sum(map(len, prompts))} tokens, and {args.new} new for each")
    seconds, made = serve(build(shape, driver.device), driver, prompts, args.new)
    print(f"hal: {len(prompts) * args.new / seconds:.0f} tokens/s, on the {driver}")

    gc.collect()  # the baseline gets the whole device
    model = build(shape, driver.device)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")
    size = largest_batch(model, prompts)
    theirs, _ = timed(lambda: generate(model, prompts, args.new, size), driver.device)
    fused = ", ".join(FUSED) or "no fused Mamba2 kernels"
    print(
        f"transformers {transformers.__version__}: {len(prompts) * args.new / theirs:.0f} tokens/s,"
        f" in batches of {size}, with {model.config._attn_implementation} attention and {fused}"
    )
    print(f"speed-up: {theirs / seconds:.2f}")

    pairs = list(zip(prompts, made))[:4]
    rounded = torch.cat([logprobs(model, prompt, each.tokens) for prompt, each in pairs])
    exact = torch.cat([logprobs(model.float(), prompt, each.tokens) for prompt, each in pairs])
    got = torch.tensor([logprob for _, each in pairs for logprob in each.logprobs])
    error, usual = (float((x - exact).square().mean().sqrt()) for x in (got, rounded))
    print(f"RMS log-probability error against float32: hal {error:.2g}, transformers {usual:.2g}")
    sys.exit(not error <= 3 * usual)


if __name__ == "__main__":
    main()
