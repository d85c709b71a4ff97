"""Replay a trace of requests, one after another, and count the prompt tokens that hit.

    python -m benchmarks.pool.trace TRACE.jsonl --results hits.json --managers hal
    python -m benchmarks.pool.trace TRACE.jsonl --results hits.json --managers vLLM "vLLM, tuned"
    python -m benchmarks.pool.trace TRACE.jsonl --results hits.json --plot docs/pool.png

The trace is FAST25-release/traces/conversation_trace.jsonl of github.com/kvcache-ai/Mooncake
(Apache-2.0). It has an id for each 512 tokens of a prompt and no text, so prompts are cut to whole
blocks, and answers are left out. Results add up in one file, as vLLM may have its own environment.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hal.plugins import Array

from .books import GIB, MODELS, open_books, serve

BLOCK = 512
COMPARED = ["Nemotron-H 8B", "Qwen3.5 27B"]
UNLIMITED = 10_000  # GiB, in which hal evicts nothing
Results = dict[str, dict[str, dict[str, float]]]  # by model, manager and GiB: the share that hits


def prompts(trace: Path) -> Iterator[Array]:
    for line in trace.read_text().splitlines():
        request = json.loads(line)
        if blocks := request["hash_ids"][: request["input_length"] // BLOCK]:
            yield np.repeat(blocks, BLOCK)


def replay_hal(trace: Path, model: str, budgets: list[int]) -> list[int]:
    hits = []
    for budget in budgets:
        books = open_books(MODELS[model].layers, budget * GIB)
        for prompt in prompts(trace):
            serve(books, prompt)
        assert budget < UNLIMITED or not books.stats().evictions
        hits.append(books.stats().hit_tokens)
    return hits


def replay_vllm(trace: Path, model: str, budgets: list[int], setting: str) -> list[int]:
    from .vllm_books import VllmBooks

    books = VllmBooks(MODELS[model], [budget * GIB for budget in budgets], setting)
    print(f"{model}: {setting} has blocks of {books.block_size} tokens")
    for prompt in prompts(trace):
        books.serve(prompt.tolist())
    return books.hits


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(results), 3.2), layout="constrained")
    axes = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axis, (model, managers) in zip(axes, results.items()):
        for manager, shares in sorted(managers.items()):
            budgets = sorted(map(int, shares))
            axis.plot(budgets, [100 * shares[str(each)] for each in budgets], "o-", label=manager)
        labels = ["no limit" if each == UNLIMITED else str(each) for each in budgets]
        axis.set(title=model, xlabel="Cache, GiB", xscale="log", ylim=(0, 40))
        axis.set_xticks(budgets, labels)
        axis.minorticks_off()
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("Prompt tokens that hit, %")
    axes[0].legend()
    figure.supxlabel("Trace: Mooncake conversations (kvcache-ai, Apache-2.0)", fontsize="x-small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--managers", nargs="+", default=[], choices=["hal", "vLLM", "vLLM, tuned"])
    parser.add_argument("--models", nargs="+", default=COMPARED, choices=list(MODELS))
    parser.add_argument("--gib", nargs="+", type=int, default=[40, 130, 400, UNLIMITED])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    results: Results = json.loads(args.results.read_text()) if args.results.exists() else {}
    total = sum(map(len, prompts(args.trace)))
    for model in args.models:
        for manager in args.managers:
            if manager == "hal":
                hits = replay_hal(args.trace, model, args.gib)
            else:
                hits = replay_vllm(args.trace, model, args.gib, manager)
            shares = {str(budget): count / total for budget, count in zip(args.gib, hits)}
            results.setdefault(model, {}).setdefault(manager, {}).update(shares)
            args.results.write_text(json.dumps(results, indent=1))
            print(model, manager, *(f"{gib} GiB: {share:.1%}" for gib, share in shares.items()))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
