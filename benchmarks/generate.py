"""Time transformers' `generate` with and without `custom_generate=hal.engines.generate`.

    python -m benchmarks.generate smollm2                       # on a CPU, with trained weights
    python -m benchmarks.generate qwen3.5-4b nemotron-h-4b      # on a GPU, with random ones

Both sides run the same loaded model, greedily, in turns. A time is the best of the repeats of a
whole call, with its prefill. hal's first call is shown apart, since it compiles kernels and
captures graphs. The log-probabilities of each side's first call are checked.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import random
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import hal
import hal.engines

from .serving.setups import MODELS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = ("hal", "plain")
WORST_ERROR_RATIO = 1.5  # of hal's to plain `generate`'s, where rounding to bfloat16 sets both
# With these, transformers runs compiled convolutions and recurrences in place of plain torch.
KERNEL_PACKAGES = ("causal_conv1d", "mamba_ssm", "fla")
# For --tiny, which tries this script without a GPU.
TINY: dict[str, Any] = {
    "vocab_size": 64,
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
TINY_MIXERS: dict[str, dict[str, Any]] = {
    "qwen3.5-4b": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "nemotron-h-4b": {
        "hybrid_override_pattern": "M-*-",
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 1,
    },
}


@dataclass(frozen=True)
class Workload:
    prompts: int
    shortest: int
    longest: int
    new: int

    def __str__(self) -> str:
        lengths = f"{self.shortest} to " * (self.shortest < self.longest) + str(self.longest)
        return f"{self.prompts} x {lengths} tokens, {self.new} new"

    def inputs(self, vocabulary: int, device: torch.device) -> dict[str, Tensor]:
        """Random tokens, padded on the left. The lengths are evenly spread."""
        lengths = torch.linspace(self.longest, self.shortest, self.prompts).round()
        mask = (torch.arange(self.longest) >= self.longest - lengths[:, None]).long()
        ids = torch.tensor(random.Random(0).choices(range(vocabulary), k=mask.numel()))
        return {
            "input_ids": (ids.view_as(mask) * mask).to(device),
            "attention_mask": mask.to(device),
        }


ON_A_CPU = [
    Workload(1, 32, 32, new=64),
    Workload(1, 2000, 2000, new=32),
    Workload(16, 16, 256, new=32),
]
ON_A_GPU = [Workload(1, 64, 64, new=96), Workload(32, 32, 128, new=96)]
WITH_TINY = [Workload(1, 5, 5, new=3), Workload(2, 2, 5, new=3)]


def build(name: str, *, tiny: bool, device: torch.device, checkpoint: str) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if name == "smollm2":
        model = auto.from_pretrained(checkpoint, dtype=torch.float32).to(device)
    else:
        fields = MODELS[name].config | (TINY | TINY_MIXERS[name] if tiny else {})
        torch.manual_seed(0)
        with device:  # The weights are drawn there.
            model = auto.from_config(
                transformers.AutoConfig.for_model(**fields), dtype=torch.bfloat16
            )
    # No end token, so that every row generates as many tokens as it is asked for.
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.eval()


def baseline_kernels(model: Any) -> str:
    found = [
        f"{name} {'installed' if importlib.util.find_spec(name) else 'absent'}"
        for name in KERNEL_PACKAGES
    ]
    attention = model.config._attn_implementation
    return f"{attention} attention, no Hub kernels, no torch.compile; {', '.join(found)}"


class InFloat32(torch.overrides.TorchFunctionMode):
    """Widens each weight as it is used, so a model needs no second copy."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            narrow = isinstance(value, Tensor) and value.dtype == torch.bfloat16
            return value.float() if narrow else value

        named = {name: widen(value) for name, value in (kwargs or {}).items()}
        return function(*map(widen, args), **named)


def error(model: Any, inputs: dict[str, Tensor], output: Any) -> float:
    """The root mean square error of log-probabilities, against an uncached float32 forward of each
    of the first and the last row alone, on the tokens that were generated."""
    differences = []
    for row in sorted({0, len(output.sequences) - 1}):
        logprobs = torch.stack([step[row] for step in output.logits]).log_softmax(-1)
        padding = int((inputs["attention_mask"][row] == 0).sum())
        ids = output.sequences[row, padding:-1][None]
        with torch.no_grad(), InFloat32():
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(logprobs)).logits
        differences.append(logprobs - logits[0].log_softmax(-1))
    return float(torch.cat(differences).square().mean().sqrt())


class Comparison:
    """One workload on one model, with and without hal."""

    def __init__(
        self, model: Any, workload: Workload, *, driver: hal.Driver, clock: Callable[[], float]
    ) -> None:
        self._model, self._workload, self._clock = model, workload, clock
        self._inputs = workload.inputs(model.config.vocab_size, driver.device)
        ours = {"custom_generate": hal.engines.generate, "driver": driver}
        self._arguments: dict[str, dict[str, Any]] = {"hal": ours, "plain": {}}
        self._found: dict[str, dict[str, Any]] = {side: {"seconds": []} for side in SIDES}

    def check(self, side: str) -> None:
        """This also warms it up."""
        seconds, output = self._call(side, output_logits=True, return_dict_in_generate=True)
        self._found[side].update(first_call=seconds, error=error(self._model, self._inputs, output))

    def time(self, side: str) -> None:
        seconds, tokens = self._call(side)
        workload = self._workload
        assert tokens.shape == (workload.prompts, workload.longest + workload.new)
        self._found[side]["seconds"].append(seconds)

    def report(self) -> dict[str, Any]:
        ours, plain = self._found["hal"], self._found["plain"]
        speed_up = min(plain["seconds"]) / min(ours["seconds"])
        agrees = ours["error"] <= max(1e-4, WORST_ERROR_RATIO * plain["error"])
        print(
            f"  {self._workload}: plain {min(plain['seconds']):.3f} s, "
            f"hal {min(ours['seconds']):.3f} s, {speed_up:.2f} times as fast; "
            f"hal's first call {ours['first_call']:.1f} s; error {ours['error']:.1e}, "
            f"plain's {plain['error']:.1e}{'' if agrees else ': WRONG'}",
            flush=True,
        )
        return {
            "workload": str(self._workload),
            "speed_up": speed_up,
            "agrees": agrees,
        } | self._found

    def _call(self, side: str, **options: Any) -> tuple[float, Any]:
        start = self._now()
        output = self._model.generate(
            **self._inputs, max_new_tokens=self._workload.new, **self._arguments[side], **options
        )
        return self._now() - start, output

    def _now(self) -> float:
        if not self._inputs["input_ids"].is_cpu:
            torch.accelerator.synchronize()
        return self._clock()


def compare(
    model: Any, workload: Workload, *, driver: hal.Driver, repeats: int, clock: Callable[[], float]
) -> dict[str, Any]:
    comparison = Comparison(model, workload, driver=driver, clock=clock)
    for side in SIDES:
        comparison.check(side)
    for side in SIDES * repeats:
        comparison.time(side)
    return comparison.report()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=["smollm2", *TINY_MIXERS])
    parser.add_argument("--checkpoint", default=SMOLLM2, help="a local copy of SmolLM2")
    parser.add_argument("--driver")
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the workloads")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine; one thread")
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    if args.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if args.cpu_time else time.perf_counter
    driver = hal.select(args.driver, device=args.device)
    on_cpu = driver.device.type == "cpu"
    place = f"{torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    print(f"{driver}, {place}, {versions}", flush=True)

    workloads = WITH_TINY if args.tiny else ON_A_CPU if on_cpu else ON_A_GPU
    report: dict[str, Any] = {"driver": str(driver), "device": place, "versions": versions}
    good = True
    for name in args.models:
        model = build(name, tiny=args.tiny, device=driver.device, checkpoint=args.checkpoint)
        report[name] = {"baseline": baseline_kernels(model), "results": []}
        print(f"{name} in {model.dtype}. The baseline has {baseline_kernels(model)}", flush=True)
        for workload in workloads:
            try:
                result = compare(model, workload, driver=driver, repeats=args.repeats, clock=clock)
            except Exception:  # The other workloads may still run.
                traceback.print_exc()
                result = {"workload": str(workload), "agrees": False}
            good &= result["agrees"]
            report[name]["results"].append(result)
            if args.json:
                args.json.write_text(json.dumps(report, indent=1))
        del model
    return 0 if good else 1


if __name__ == "__main__":
    raise SystemExit(main())
