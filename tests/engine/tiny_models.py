"""A tiny random checkpoint of each family, and transformers' own answer for it."""

import functools
import json
import random
import re
import shutil
import sys

import pytest
import torch
from tiny_configs import CONFIGS, CONTEXT, VOCABULARY

from hal.engines.transformers.drafts import NgramDrafter

# If it finds these, transformers runs their GPU kernels even on a CPU, where the references are.
for package in "fla", "causal_conv1d", "mamba_ssm":
    sys.modules.setdefault(package, None)

transformers = pytest.importorskip("transformers")


def write_config(folder, name, **changes):
    """Make a folder that holds only a config.json, with the changes written as they are."""
    folder.mkdir(exist_ok=True)
    fields = {"model_type": name.split("-")[0], **CONFIGS[name], **changes}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def _auto(config):
    """The class that published checkpoints are saved from, which keeps a vision tower's names."""
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def saved(tmp_path_factory, name):
    """The folder of a family's checkpoint, whose weights are exact in every dtype."""
    folder = tmp_path_factory.getbasetemp() / f"tiny-{name}"
    if (folder / "model.safetensors").exists():
        return folder
    # transformers has Kimi K2 only under the name of its architecture.
    write_config(folder, name, **({"model_type": "deepseek_v3"} if name == "kimi_k2" else {}))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = _auto(config).from_config(config, attn_implementation="eager")
        for key, weight in model.named_parameters():
            # The usual initial weights are so small that a wrong mixer would hardly show.
            if key.endswith(("A_log", "dt_bias")):
                weight.normal_(-1.0, 1.0)
            elif key.endswith(("sinks", "conv1d.weight", "conv.weight")):
                weight.normal_(0.0, 1.0)
            elif weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.2)
            else:
                weight.normal_(0.0, 0.2)
            weight.copy_(weight.bfloat16().half())
        for key, table in model.named_buffers():
            if key.endswith("tid2eid"):
                table.random_(config.n_routed_experts)
    if config.get_text_config().eos_token_id is not None:
        model.generation_config.eos_token_id = VOCABULARY  # which is never generated
    model.save_pretrained(folder)
    if name == "kimi_k2":
        write_config(folder, name)
    return folder


def choosing_all(folder):
    """The same checkpoint, with room in any indexer's choice for the whole context."""
    text = (folder / "config.json").read_text()
    roomy = re.sub(r'"(index_topk|indexer_budget)": \d+', rf'"\1": {CONTEXT}', text)
    if roomy == text:
        return folder
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-all"), dirs_exist_ok=True)
    (copy / "config.json").write_text(roomy)
    return copy


def load(folder, **options):
    """The model as a user of transformers has it."""
    if str(folder).endswith("kimi_k2"):
        config = transformers.DeepseekV3Config(**CONFIGS["kimi_k2"])
        return transformers.DeepseekV3ForCausalLM.from_pretrained(folder, config=config, **options)
    auto = _auto(transformers.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, **options)


@functools.lru_cache(maxsize=2)
def _reference(folder, dtype):
    model = load(folder, dtype=dtype, attn_implementation="eager")
    for key, layer in model.named_modules():
        # In a float16 DeepSeek-V4, transformers loads these as float32 and then cannot run them.
        if ".compressor." in key and isinstance(layer, torch.nn.Linear):
            layer.to(dtype)
    return model


def oracle(folder, prompt, generated, dtype=torch.float32):
    """Log-probabilities [generated, vocabulary] from one uncached eager forward on the CPU."""
    ids = torch.tensor([prompt + generated[:-1]])
    with torch.no_grad():
        output = _reference(folder, dtype)(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            position_ids=torch.arange(ids.shape[1])[None],
            use_cache=False,
        )
    return output.logits[0, len(prompt) - 1 :].float().log_softmax(dim=-1)


def assert_matches(folder, prompts, completions, tolerance=1e-4, greedy=True):
    """Check every log-probability, and that each greedy token is the oracle's best."""
    worst = 0.0
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = oracle(folder, prompt, completion.tokens)
        chosen = expected.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        actual = torch.tensor(completion.logprobs)
        torch.testing.assert_close(actual, chosen, rtol=0, atol=tolerance)
        if greedy:  # Two tokens may each be off by the tolerance, and swap.
            torch.testing.assert_close(chosen, expected.amax(dim=1), rtol=0, atol=2 * tolerance)
        worst = max(worst, (actual - chosen).abs().max().item())
    print(f"worst difference {worst:.1e} of {tolerance:.1e}")  # Shown by pytest -rP.


def assert_matches_in_half_precision(folder, prompts, completions, dtype):
    """How far rounding grows depends on the weights, so the yardstick is transformers itself: its
    forward in this dtype against float32, over the five likeliest tokens at the same positions.
    The engine rounds about as often but at other places, and may be three times as far off."""
    own_error = 0.0
    for prompt, completion in zip(prompts, completions, strict=True):
        exact, likeliest = oracle(folder, prompt, completion.tokens).topk(5)
        rounded = oracle(folder, prompt, completion.tokens, dtype).gather(1, likeliest)
        own_error = max(own_error, (rounded - exact).abs().max().item())
    assert own_error < 100 * torch.finfo(dtype).eps, "the yardstick is too loose to mean anything"
    assert_matches(folder, prompts, completions, tolerance=3 * own_error)


def script_drafts(monkeypatch, prompts, completions, right):
    """From now on the first `right` drafts of every step are right, and the others wrong."""
    answers = [prompt + each.tokens for prompt, each in zip(prompts, completions, strict=True)]

    def propose(self, known, count):
        [answer] = [each for each in answers if each[: len(known)] == known]
        truth = answer[len(known) :][:count]
        return [token if index < right else token ^ 1 for index, token in enumerate(truth)]

    monkeypatch.setattr(NgramDrafter, "propose", propose)


def random_prompts(*lengths):
    draw = random.Random(0)
    return [draw.choices(range(VOCABULARY), k=length) for length in lengths]
