"""transformers' side: a checkpoint of random weights, and what float32 makes of it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .turns import turn

STEP_SIZES = 1e-3, 1e-1  # the range that Mamba2 and the delta rule start training with


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    likeliest: list[dict[int, float]]  # for each of the tokens, the top log-probabilities


def write_checkpoint(config: Mapping[str, Any], folder: Path) -> None:
    """In bfloat16, at the scale that training starts from. States last for hundreds of tokens."""
    with turn(alone=False):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        torch.manual_seed(0)
        with torch.device(_device()), torch.no_grad():
            read = AutoConfig.from_pretrained(folder)
            model = AutoModelForCausalLM.from_config(read, dtype=torch.bfloat16)
            for name, weight in model.named_parameters():
                if name.endswith("dt_bias"):
                    steps = torch.empty(weight.shape).uniform_(*map(math.log, STEP_SIZES)).exp()
                    weight.copy_(steps.expm1().log())
                elif name.endswith("A_log"):
                    weight.copy_(torch.empty(weight.shape).uniform_(1, 16).log())
                elif name.endswith("conv1d.weight"):
                    weight.uniform_(-0.5, 0.5)
        model.save_pretrained(folder)


def errors(folder: Path, answers: Mapping[str, Sequence[Answer]]) -> dict[str, float]:
    """For each engine, the root mean square distance of its log-probabilities from those of one
    float32 forward over the same text."""
    with turn(alone=False):
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
        model = model.to(_device()).float()

        @torch.no_grad()
        def gaps(answer: Answer) -> list[float]:
            text = torch.tensor([answer.prompt + answer.tokens[:-1]], device=model.device)
            logits = model(text, use_cache=False, logits_to_keep=len(answer.tokens)).logits[0]
            found = []
            for exact, top in zip(logits.log_softmax(-1).cpu(), answer.likeliest, strict=True):
                found += (exact[list(top)] - torch.tensor(list(top.values()))).tolist()
            return found

        distances = {}
        for engine, own in answers.items():
            every = torch.tensor([gap for answer in own for gap in gaps(answer)])
            distances[engine] = every.square().mean().sqrt().item()
        return distances


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"
