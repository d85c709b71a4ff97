"""One engine's process. It imports vLLM only when its environment is set."""

import cProfile
import os
import pstats
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .reference import Answer
from .setups import Engine, Workload
from .turns import turn

RUNS = 2  # of a workload, each with other tokens; the fastest counts
TOP = 10  # log-probabilities that are checked at each position
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Measured:
    seconds: dict[str, float]  # by workload
    answers: list[Answer]


def measure(
    checkpoint: Path,
    engine: Engine,
    workloads: Mapping[str, Workload],
    checked: Workload,
    log: Path,
    profile: bool,
) -> Measured:
    """vLLM's output goes to `log`, and so do the profiles."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(ENVIRONMENT | engine.environment)
    with turn(alone=False):
        from vllm import LLM

        llm = LLM(str(checkpoint), **engine.options)
        for workload in workloads.values():
            _generate(llm, workload, seed=0, new=min(4, workload.new))
        answers = _answers(llm, checked)
    with turn(alone=True):
        seconds = {}
        for name, workload in workloads.items():
            runs = [_generate(llm, workload, seed, workload.new) for seed in range(1, RUNS + 1)]
            seconds[name] = min(took for took, _ in runs)
            hits = sum(output.num_cached_tokens for output in runs[-1][1])
            times = ", ".join(f"{took:.3f}" for took, _ in runs)
            print(f"## {name}: {times} s, {hits} tokens from the prefix cache", flush=True)
            if profile:
                _profile(partial(_generate, llm, workload, new=min(32, workload.new)))
    return Measured(seconds, answers)


def _generate(
    llm: Any, workload: Workload, seed: int, new: int, logprobs: int | None = None
) -> tuple[float, list[Any]]:
    from vllm import SamplingParams

    prompts = workload.prompts(seed, llm.model_config.get_vocab_size())
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, logprobs=logprobs
    )
    start = time.perf_counter()
    outputs = llm.generate(inputs, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    if any(len(output.outputs[0].token_ids) != new for output in outputs):
        raise RuntimeError(f"a request did not get its {new} tokens")
    return seconds, outputs


def _answers(llm: Any, workload: Workload) -> list[Answer]:
    answers = []
    for output in _generate(llm, workload, seed=0, new=workload.new, logprobs=TOP)[1]:
        (own,) = output.outputs
        tops = [{token: each.logprob for token, each in top.items()} for top in own.logprobs]
        answers.append(Answer(list(output.prompt_token_ids), list(own.token_ids), tops))
    return answers


def _profile(run: Callable[[int], tuple[float, Any]]) -> None:
    """Print where the device's time goes in one run, and the host's in another."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        seconds, _ = run(RUNS + 1)
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy = sum(kernel.device_time_total for kernel in kernels) / 1e6
    print(f"kernels took {busy:.3f} s of {seconds:.3f} s")
    for kernel in kernels[:30]:
        print(f"{kernel.device_time_total / 1e3:9.2f} ms {kernel.count:6} {kernel.key[:90]}")
    with cProfile.Profile() as host:
        run(RUNS + 2)
    pstats.Stats(host).sort_stats("cumulative").print_stats(80)
