"""Plans against what `open` allocates, and the command."""

import json
import re
import sys

import pytest
import torch
from planner_configs import CONFIGS, SPARSE, config

import hal
from hal.cli import main
from hal.plugins import selection
from hal.plugins.discovery import Offer

CPU = hal.select("cpu")


class Absent(type(CPU)):
    """A chip that this machine lacks, with its own page size and rule of alignment."""

    name, device_type, aligns_every_part = "absent", "xpu", True

    @classmethod
    def unavailable(cls):
        return "there is none"

    def layout(self, spec, limits, dtype, page_size=None):
        return super().layout(spec, limits, dtype, page_size or 128)


def allocated(runtime):
    parts = [part for cache in runtime.caches.values() for part in cache.values()]
    [size] = {part.untyped_storage().nbytes() for part in parts}
    return size, sum({part.data_ptr(): part.nbytes for part in parts}.values())


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - SPARSE))
@pytest.mark.parametrize(
    ("chip", "options"),
    [
        (CPU, {"memory": 1_000_003}),
        (CPU, {"sequences": 3, "context": 50, "page_size": 7, "dtype": "float32"}),
        (CPU, {"memory": "1MB", "sequences": 2, "cache_dtype": "int8", "tensor_parallel": 2}),
        (Absent(torch.device("cpu")), {"memory": "4MiB", "align": "64KiB", "drafts": 5}),
    ],
)
def test_allocated_bytes_are_the_planned_ones_within_the_budget(name, chip, options):
    plan = hal.plan_cache(config(name), driver=chip, **options)
    report = plan.report
    runtime = chip.open(plan.layers, hal.Limits(1, 8, 64, report["drafts"]), **plan.options)
    assert allocated(runtime) == (report["total_bytes"], report["cache_bytes"])
    assert report["total_bytes"] <= (report["memory"] or report["total_bytes"])
    for group in report["groups"].values():
        assert group["count"] >= report["sequences"] * group["per_sequence"]
    for entry in report["layers"]:
        for part, planned in entry["parts"].items():
            tensor = runtime.caches[entry["names"][-1]][part]
            assert tensor.data_ptr() % planned["align"] == 0
            assert len(tensor) == report["groups"][entry["group"]]["count"]
            assert (list(tensor.shape[1:]), tensor[0].nbytes) == (
                planned["shape"],
                planned["bytes"],
            )


def test_open_and_the_plan_both_take_the_drivers_page_size():
    chip = Absent(torch.device("cpu"))
    plan = hal.plan_cache(config("bamba"), driver=chip, memory="1MiB", sequences=2)
    runtime = chip.open(plan.layers, hal.Limits(2, 8, 64), dtype=torch.bfloat16, memory="1MiB")
    assert runtime.page_size == plan.report["groups"]["full"]["page_size"] == 128
    assert runtime.num_pages * 128 == plan.report["tokens"]
    assert allocated(runtime)[0] == plan.report["total_bytes"]


def test_a_driver_is_found_by_name_without_its_chip(monkeypatch):
    offers = [Offer("absent", Absent), Offer("broken", fault="it did not load")]
    assert hal.plan_cache(config("llama"), driver="cuda").report["driver"] == "cuda"
    monkeypatch.setattr(selection, "offers", lambda: offers)
    monkeypatch.setenv("HAL_DRIVER", "absent")
    assert hal.plan_cache(config("llama")).options["page_size"] == {"full": 128}
    for name, cause in ("broken", "did not load"), ("other", "no driver is named 'other'"):
        with pytest.raises(hal.HalError, match=cause):
            hal.plan_cache(config("llama"), driver=name)


@pytest.mark.parametrize("name", ["llama", "mamba2", "gpt_oss", "bamba", "kimi_linear"])
@pytest.mark.parametrize("load", [{}, {"context": 200}, {"context": 200, "sequences": 3}])
def test_the_least_budget_is_exact(name, load):
    def plan(memory):
        return hal.plan_cache(config(name), driver=CPU, memory=memory, align=4096, **load)

    with pytest.raises(hal.HalError) as refusal:
        plan(1000)
    least = int(re.search(r"the least is (\d+)", str(refusal.value))[1])
    assert plan(least).report["total_bytes"] == least
    with pytest.raises(hal.HalError, match=f"the least is {least}"):
        plan(least - 1)


@pytest.mark.parametrize("name", ["llama", "mamba2", "gpt_oss", "bamba"])
def test_one_more_sequence_would_not_fit(name):
    options = {"driver": CPU, "memory": "3MB", "context": 100}
    most = hal.plan_cache(config(name), **options).report["sequences"]
    with pytest.raises(hal.HalError, match=f"for {most + 1} sequences"):
        hal.plan_cache(config(name), sequences=most + 1, **options)


def test_the_context_shrinks_only_when_none_was_asked_for():
    memory = 3 * 16 * 384 + 256
    report = hal.plan_cache(config("llama"), memory=memory, driver=CPU).report
    assert (report["context"], report["sequences"], report["tokens"]) == (48, 1, 48)
    assert "longest that fits; the model's is 256" in report["notes"][0]
    with pytest.raises(hal.HalError, match="a context of 48 would fit"):
        hal.plan_cache(config("llama"), memory=memory, driver=CPU, context=49)


@pytest.mark.parametrize(("window", "drafts"), [(1, 0), (8, 0), (9, 0), (10, 0), (8, 2), (300, 0)])
def test_a_window_gets_the_most_pages_that_a_decode_step_touches(window, drafts):
    source = config("mistral", sliding_window=window)
    [group] = hal.plan_cache(source, page_size=8, drafts=drafts).report["groups"].values()
    steps = (range(max(0, past - window + 1), past + 1 + drafts) for past in range(256 - drafts))
    assert group["per_sequence"] == max(len({t // 8 for t in step}) for step in steps)


def test_ranks_share_heads_and_repeat_what_cannot_be_shared():
    layers = hal.plan_cache(config("bamba"), tensor_parallel=4).layers
    assert layers["1.attn"] == hal.Attention(1, 1, 12)
    assert layers["0.ssm"] == hal.Mamba2(2, 12, 16, 1)
    assert layers["0.conv"] == hal.CausalConv(2 * 12 + 2 * 16, 4)
    latent = hal.plan_cache(config("kimi_k2"), tensor_parallel=2, cache_dtype="fp8")
    assert latent.layers["0.attn"].heads == 2
    assert latent.report["kv_bytes_per_token"] == 4 * (24 + 8 * 2)
    with pytest.raises(hal.HalError, match="num_attention_heads is 4, which 3 tensor-parallel"):
        hal.plan_cache(config("llama"), tensor_parallel=3)


@pytest.mark.parametrize(
    "bad",
    [
        *({"memory": value} for value in (0, "lots", "-1GiB")),
        *({name: 0} for name in ("context", "sequences", "tensor_parallel", "page_size", "align")),
        {"drafts": 64},
        {"dtype": "int8"},
        {"cache_dtype": "fp4"},
    ],
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(hal.HalError, match=f"^{next(iter(bad))} is"):
        hal.plan_cache(config("llama"), **bad)


def test_a_load_beyond_the_addresses_of_a_group_is_refused():
    with pytest.raises(hal.HalError, match=r"10000000 sequences of 256 tokens need .* at most"):
        hal.plan_cache(config("llama"), sequences=10**7)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(source, *args):
        (tmp_path / "config.json").write_text(json.dumps(source))
        monkeypatch.setattr(sys, "argv", ["hal", "plan", str(tmp_path), *args])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_an_option_that_is_off_is_shown_if_it_is_on_by_default(command):
    _, out, _ = command(config("qwen4_exp_text"))
    assert "gated=False" in out and "overlap=False" not in out


def test_the_command_passes_every_option(command):
    options = {"memory": "9MiB", "driver": "cuda", "dtype": "fp32", "cache_dtype": "int8"}
    options |= {"context": 99, "sequences": 2, "drafts": 3, "tensor_parallel": 2}
    options |= {"page_size": 32, "align": "2MiB"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    code, out, _ = command(config("bamba"), "--json", *flags)
    assert (code, json.loads(out)) == (0, hal.plan_cache(config("bamba"), **options).report)


@pytest.mark.parametrize("name", ["mamba2", "gemma4_text", "kimi_linear"])
def test_the_text_has_the_figures_and_notes(command, name):
    code, out, _ = command(config(name), "--memory", "1GiB")
    report = hal.plan_cache(config(name), memory="1GiB").report
    assert code == 0
    for text in f"{report['total_bytes']:,} B", f"{report['sequences']:,} seq", *report["notes"]:
        assert text in out


def test_text_from_the_file_stays_text(command):
    code, out, err = command({"model_type": "\x1b]0;[red]\x07\n\u202e"})
    assert (code, out) == (1, "")
    assert r"'\x1b]0;[red]\x07\n\u202e' is unknown" in err and err[:-1].isprintable()


@pytest.mark.parametrize(
    ("name", "stored"), [("rocm", torch.float8_e4m3fnuz), ("cuda", torch.float8_e4m3fn)]
)
def test_fp8_means_the_drivers_own_encoding(name, stored):
    plan = hal.plan_cache(config("llama"), driver=name, cache_dtype="fp8")
    assert {spec.cache_dtype for spec in plan.layers.values()} == {stored}
