"""Whole models in vLLM, with and without hal, side by side on one GPU.

    python -m benchmarks.serving MODEL ENGINE... [--drafts] [--only WORKLOAD...] [--profile]

It exits with 1 if hal's log-probabilities are much further from float32 than vLLM's own.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from .comparison import compare, table
from .setups import CHECKED, DRAFTS, ENGINES, MODELS, OPTIONS, WITH_DRAFTS, WORKLOADS

MOST_ERROR = 1.5  # hal's, over vLLM's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    which.add_argument("--drafts", action="store_true", help="speculate, on a workload of its own")
    parser.add_argument("--profile", action="store_true", help="add profiles to the engines' logs")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for every LLM(...)")
    parser.add_argument("--folder", type=Path, default=Path("build/serving"), help="needs 9 GB")
    args = parser.parse_args()

    model, folder = MODELS[args.model], args.folder / args.model
    options = OPTIONS | {"kv_cache_memory_bytes": int(model.cache_gib * 2**30)} | args.options
    workloads = {name: WORKLOADS[name] for name in args.only}
    logs = folder / "logs"
    if args.drafts:
        options, workloads = options | {"speculative_config": DRAFTS}, WITH_DRAFTS
        logs = folder / "logs-drafts"
    engines = {
        name: replace(ENGINES[name], options=options | ENGINES[name].options)
        for name in args.engines
    }
    print(f"The engines write to {logs}", flush=True)
    results = compare(model, engines, workloads, CHECKED, folder / "weights", logs, args.profile)
    print(f"{args.model}\n\n{table(results)}")
    if {"hal", "vllm"} <= results.keys():
        ratio = results["hal"].error / results["vllm"].error
        if not ratio <= MOST_ERROR:
            sys.exit(f"hal's error is {ratio:.2f} times vLLM's, and may be {MOST_ERROR} times")


if __name__ == "__main__":
    main()
