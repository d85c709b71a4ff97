"""The plugin is off unless asked for, and refuses at the start what it cannot serve."""

import json
import os
import subprocess
import sys
from pkgutil import resolve_name

import pytest
from engines import started
from tiny_models import write_config

import hal
import hal.engines.vllm as plugin

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
OLMO = {
    "model_type": "olmo_hybrid",
    "architectures": ["OlmoHybridForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "pad_token_id": 0,
    "linear_allow_neg_eigval": False,
}
FILES = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"spec_name": "FSOffloadingSpec"},
}


def run(script, **changes):
    env = {name: value for name, value in (os.environ | changes).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_without_the_setting_vllm_is_as_it_was():
    script = """
import json, sys
from vllm.platforms import builtin_platform_plugins
builtin_platform_plugins.update(cuda=lambda: None, rocm=lambda: None)
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.model_executor.custom_op import op_registry_oot
load_general_plugins()
ours = [name for name in sys.modules if name.startswith(("hal.engines.vllm", "hal_drivers"))]
print(json.dumps([type(current_platform).__module__, ours, list(op_registry_oot)]))
"""
    platform, *rest = json.loads(run(script, HAL_VLLM=None))
    assert platform.startswith("vllm.platforms.")
    assert rest == [["hal.engines.vllm"], []]


def test_on_a_gpu_it_extends_vllms_cuda_platform():
    """Only as far as choosing classes, with a pretended GPU and without vLLM's CUDA operators."""
    script = """
import json, sys, types
sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("absent")
from vllm.platforms import builtin_platform_plugins
builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
from vllm.platforms import current_platform as platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.selector import AttentionSelectorConfig
load_general_plugins()
backend = platform.get_attn_backend_cls(None, AttentionSelectorConfig(64, None, "auto", 16))
print(json.dumps([platform.is_cuda(), backend, platform.worker]))
"""
    is_cuda, *names = json.loads(run(script, HAL_DRIVER=None))
    assert is_cuda
    assert [resolve_name(name).__name__ for name in names] == ["PagedBackend", "HalWorker"]


@pytest.mark.parametrize("other", ["0.33.0", "0.35.1", "0.360.0", "1.36.0"])
def test_another_version_is_refused(monkeypatch, other):
    monkeypatch.setattr(plugin, "version", lambda name: other)
    assert plugin.find_platform() is None
    with pytest.raises(hal.HalError, match=f"needs vLLM {plugin.SERIES}, and {other} is"):
        plugin.start()
    monkeypatch.delenv("HAL_VLLM")
    plugin.start()


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv("HAL_VLLM", "cuda")
    with pytest.raises(hal.HalError, match="must be 0 or 1; HAL_DRIVER names a driver"):
        plugin.start()


def test_vllm_stops_if_it_chose_another_platform():
    script = """
from vllm import LLM
try:
    LLM("nowhere")
except Exception as error:
    print(type(error).__name__, error)
"""
    assert "HalError HAL_VLLM=1, and vLLM chose CpuPlatform" in run(
        script, VLLM_TARGET_DEVICE="cpu"
    )


def assert_refused(model, reason, **options):
    with pytest.raises(Exception, match=reason) as refusal, started(model, **options):
        pass
    assert "Unset HAL_VLLM" in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"attention_backend": "TRITON_ATTN"}, "a choice of attention backend"),
        ("llama", {"worker_cls": "vllm.v1.worker.gpu_worker.Worker"}, "its own worker"),
        ("llama", {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype=int8_per_token_head"),
        ("llama", {"kv_transfer_config": NIXL}, "connector NixlConnector: it would hand blocks"),
        ("llama", {"kv_transfer_config": FILES}, "OffloadingConnector with FSOffloadingSpec"),
        ("llama", {"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "lmcache"),
        ("nemotron_h", {"use_replayssm": True}, "a ring of their own"),
        ("llama", {"kv_sharing_fast_prefill": True}, "kv_sharing_fast_prefill"),
        ("llama", {"hf_overrides": {"is_causal": False}}, "encoder_only attention"),
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}, "an fp8 cache for MLA"),
        ("deepseek_v3", {"enable_lora": True}, "LoRA with MLA"),
        ("bailing", {"dtype": "float16"}, "lightning attention in float16"),
        ("deepseek_v3", {"prefill_context_parallel_size": 2}, "prefill context parallelism"),
        (
            "mamba2",
            {
                "enable_prefix_caching": True,
                "block_size": 16,
                "mamba_block_size": 16,
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 16},
            },
            "16 drafts with prefix caching in units of 16 tokens",
        ),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_an_option_is_refused_with_its_reason(checkpoint, family, options, reason):
    assert_refused(checkpoint(family), reason, **options)


def test_batch_invariance_is_refused(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert_refused(checkpoint("llama"), "its rounding")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (OLMO, "which is a OlmoHybridGatedDeltaNetAttention"),
        ({"model_type": "bloom", "architectures": ["BloomForCausalLM"]}, "with alibi_slopes"),
    ],
    ids=["olmo-hybrid", "alibi"],
)
def test_a_model_is_refused_with_its_reason(tmp_path, fields, reason):
    model = write_config(tmp_path, "llama", **fields)
    assert_refused(model, reason, load_format="dummy", max_model_len=64)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("deepseek_v32", "DeepseekV32ForCausalLM"),
        ("glm_moe_dsa", "GlmMoeDsaForCausalLM"),
        ("deepseek_v4", "DeepseekV4ForCausalLM"),
        ("qwen4_exp_text", "Qwen4ExpForCausalLM"),
    ],
)
def test_a_sparse_model_is_refused_before_it_is_built(tmp_path, family, architecture):
    model = write_config(tmp_path, family, architectures=[architecture])
    assert_refused(model, "sparse attention", load_format="dummy", max_model_len=64)


def test_a_draft_model_with_state_is_refused(checkpoint):
    drafting = {"method": "draft_model", "model": str(checkpoint("mamba2"))}
    options = {"speculative_config": drafting | {"num_speculative_tokens": 2}}
    assert_refused(checkpoint("llama"), "a draft model's recurrent state", **options)


def test_a_driver_that_cannot_run_stops_the_start(checkpoint, monkeypatch):
    monkeypatch.setenv("HAL_DRIVER", "abacus")
    with pytest.raises(hal.HalError, match="no driver is named"), started(checkpoint("llama")):
        pass
