"""Decode and verify through buckets: real graphs on a GPU, and their padded steps elsewhere."""

import contextlib

import pytest
import torch
from tiny_models import CONFIGS, assert_matches, random_prompts, saved, script_drafts
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from hal.engines import Engine
from hal.engines.transformers import graphs, llama_layer

PROMPTS = random_prompts(9, 1, 3)
WAITS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


class WaitsForbidden(TorchDispatchMode):
    """Stands in for torch's debug mode, which only a GPU has."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in WAITS:
            raise RuntimeError("called a synchronizing operation")
        return function(*args, **(kwargs or {}))


@pytest.fixture
def replays(driver, monkeypatch):
    """The bucket of each replay."""
    if driver.name == "cpu":
        pytest.skip("the plain-torch kernels cannot be captured")
    if driver.emulated:
        monkeypatch.setattr(graphs, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(llama_layer, "_PLAIN_CLASSES", ())  # it stands in only on a CPU
        monkeypatch.setattr(graphs, "_waits_forbidden", lambda device: WaitsForbidden())
    seen, capture = [], hal.Runtime.capture

    def spy(runtime, function, bucket):
        replay = capture(runtime, function, bucket)
        return lambda step: seen.append(bucket) or replay(step)

    monkeypatch.setattr(hal.Runtime, "capture", spy)
    return seen


def generate(folder, driver, new=5, **options):
    engine = Engine(folder, driver=driver, dtype=torch.float32, **options)
    return engine, engine.generate(PROMPTS, max_new_tokens=new)


@pytest.mark.parametrize("name", ["bamba", "deepseek_v4"])
def test_decode_and_verify_are_replayed(tmp_path_factory, driver, replays, monkeypatch, name):
    folder = saved(tmp_path_factory, name)
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "DEVICE_TYPES", ())
        _, plain = generate(folder, hal.select("cpu"))
    script_drafts(monkeypatch, PROMPTS, plain, right=1)
    engine, completions = generate(folder, driver, drafts=2, max_batch_tokens=7)
    assert_matches(folder, PROMPTS, completions)
    assert 0 < engine.stats.accepted < engine.stats.drafted
    assert {bucket.max_new for bucket in replays} == {1, 3}


@pytest.mark.parametrize("options", [{"eager": True}, {"micro_batches": 2}], ids=str)
def test_eager_and_cut_steps_are_not(tmp_path_factory, driver, replays, options):
    generate(saved(tmp_path_factory, "llama"), driver, new=2, **options)
    assert not replays


def test_a_model_that_waits_runs_eagerly_and_says_so(
    tmp_path_factory, driver, replays, caplog, monkeypatch
):
    folder, embed = saved(tmp_path_factory, "llama"), torch.nn.Embedding.forward

    def wait(module, ids):
        ids.sum().item()
        return embed(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", wait)
    _, completions = generate(folder, driver, new=3)
    assert_matches(folder, PROMPTS, completions)
    assert not replays
    assert caplog.text.count("decoding without graphs: the model's own code waits") == 1


def test_a_hook_that_is_added_between_steps_is_called(tmp_path_factory, driver, replays, caplog):
    engine = Engine(saved(tmp_path_factory, "llama"), driver=driver, dtype=torch.float32)
    called = []
    with contextlib.ExitStack() as hooks:

        def add_hook(stats):
            if stats.generated == 2:
                register = torch.nn.modules.module.register_module_forward_hook
                hooks.enter_context(register(lambda module, *_: called.append(type(module))))

        engine.generate(PROMPTS[:1], max_new_tokens=4, progress=add_hook)
    assert len(replays) == 1
    assert called.count(torch.nn.Embedding) == 2
    assert caplog.text.count("decoding without graphs: the model has forward hooks") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_is_replayed_or_says_why_not(tmp_path_factory, driver, replays, caplog, name):
    folder = saved(tmp_path_factory, name)
    _, completions = generate(folder, driver, new=40, drafts=3)
    assert_matches(folder, PROMPTS, completions)
    assert bool(replays) != ("decoding without graphs" in caplog.text)
