"""A hook that vLLM has renamed stops the start, where Python would ignore hal's override."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
from engines import started

import hal
import hal.engines.vllm as plugin
from hal.engines.vllm import overrides


def subclasses_of_vllm():
    for module in pkgutil.iter_modules(plugin.__path__, f"{plugin.__name__}."):
        if not module.name.endswith(".gpu"):  # which needs one, and adds nothing to HalPlatform
            for found in vars(importlib.import_module(module.name)).values():
                if isinstance(found, type) and found.__module__ == module.name:
                    yield found


def test_every_method_that_replaces_one_of_vllms_is_marked():
    from vllm.platforms import current_platform

    marked = 0
    for cls in (*subclasses_of_vllm(), type(current_platform)):
        theirs = [base for base in cls.__mro__ if base.__module__.startswith("vllm.")]
        for ours in (base for base in cls.__mro__ if base.__module__.startswith("hal.")):
            for name, member in vars(ours).items():
                own = name.startswith(("__", "_abc")) or name == "name"  # which registering sets
                if not own and any(hasattr(base, name) for base in theirs):
                    assert overrides.is_override(member), f"{ours.__name__}.{name}"
                    marked += 1
    assert marked > 40


def test_a_renamed_hook_stops_the_start(checkpoint):
    """With this one ignored, vLLM would cache a block that nobody writes."""
    script = f"""
from vllm import LLM
from vllm.model_executor.layers.mamba import abstract, mamba_mixer2
del abstract.MambaBase.get_cache_checkpoint_alignment
del mamba_mixer2.MambaMixer2.get_cache_checkpoint_alignment
LLM({str(checkpoint("mamba2"))!r}, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode
    assert "HalError: hal overrides MambaMixer2.get_cache_checkpoint_alignment" in done.stderr


def test_a_renamed_attribute_stops_the_start(checkpoint, monkeypatch):
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

    layer = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention

    def renamed(self, *arguments, original=layer.__init__, **options):
        original(self, *arguments, **options)
        del self._forward_method

    monkeypatch.setattr(layer, "__init__", renamed)
    with pytest.raises(hal.HalError, match="_forward_method"), started(checkpoint("qwen3_next")):
        pass
