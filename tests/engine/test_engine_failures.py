"""A bad prompt or an interruption costs no other prompt its completion."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_matches, random_prompts, saved

import hal
from hal.engines import Engine, GenerationError

POISON = 15


def poisoned(tmp_path_factory, name):
    """A checkpoint that never says one token, and gives NaN once it reads it."""
    folder = shutil.copytree(saved(tmp_path_factory, name), tmp_path_factory.mktemp(name) / "model")
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    [embedding] = [key for key in tensors if "embed" in key]
    tensors[embedding][POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [POISON]}))
    return folder


def command(folder, prompts, *flags):
    file = folder / "prompts.jsonl"
    file.write_text("".join(json.dumps({"tokens": each}) + "\n" for each in prompts))
    arguments = ["--model", folder, "--driver", "cpu", "--prompts-file", file, "--json", *flags]
    return [sys.executable, "-m", "hal", "generate", *map(str, arguments)]


@pytest.mark.parametrize("name", ["llama", "nemotron_h", "minimax", "kimi_linear"])
def test_nan_reaches_neither_its_batch_nor_the_next_users_of_its_cache(
    tmp_path_factory, driver, name
):
    if driver.emulated:
        pytest.skip("the Triton interpreter is too slow for this")
    folder = poisoned(tmp_path_factory, name)
    good = [[token % POISON for token in each] for each in random_prompts(9, 3, 2, 18)]
    engine = Engine(folder, driver=driver, dtype="float32", max_sequences=2, drafts=2)
    with pytest.raises(
        GenerationError, match=r"1 of 5 .* prompt 1: .* 30 are not finite"
    ) as raised:
        engine.generate([[POISON] * 30, *good], max_new_tokens=5)
    failed, *others = raised.value.completions
    assert (failed.tokens, failed.finish) == ([], "error")
    assert [each.finish for each in others] == ["length"] * 4
    assert_matches(saved(tmp_path_factory, name), good, others, greedy=False)


def test_the_command_marks_a_failed_prompt_in_its_place(tmp_path_factory):
    folder = poisoned(tmp_path_factory, "llama")
    arguments = command(folder, [[1], [POISON], [1]], "--max-new-tokens", 3)
    done = subprocess.run(arguments, capture_output=True, text=True)
    first, failed, last = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1
    assert "not finite" in failed["error"]
    assert "line 2: " in done.stderr
    assert first.keys() == {"tokens", "logprobs", "text"}
    assert first["tokens"] == last["tokens"] != []


def test_a_tensors_name_stays_text_in_the_logs_of_libraries(tmp_path_factory, tmp_path):
    folder = shutil.copytree(saved(tmp_path_factory, "llama"), tmp_path / "model")
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"a\x1b[2J": torch.ones(1)}, folder / "model.safetensors")
    done = subprocess.run(command(folder, [[1]]), capture_output=True, text=True)
    assert r"does not take: a\x1b[2J" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interruption_hands_over_completions_that_wait_for_their_turn(tmp_path_factory, error):
    def interrupt(stats):
        if stats.finished == 2:
            raise error

    folder = saved(tmp_path_factory, "llama")
    prompts = random_prompts(127, 5, 126, 5)  # The context ends the long ones early.
    written = {}
    with pytest.raises(error):
        Engine(folder, driver=hal.select("cpu")).generate(
            prompts, progress=interrupt, on_completion=written.__setitem__
        )
    finishes = [(index, each.finish) for index, each in written.items()]
    assert finishes == [(0, "context"), (1, "error"), (2, "context")]
    assert_matches(folder, prompts[:3], written.values())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_whole_lines(tmp_path_factory, tmp_path, number):
    folder = shutil.copytree(saved(tmp_path_factory, "llama"), tmp_path / "model")
    with subprocess.Popen(
        command(folder, [[1, 2]] * 20_000, "--max-new-tokens", 2),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        lines = [process.stdout.readline()]
        process.send_signal(number)
        lines += process.stdout.readlines()
        notes = process.stderr.read()
    assert process.returncode == 128 + number
    assert f"ends after {len(lines)} of 20000" in notes
    assert len(lines) < 20_000
    assert {len(json.loads(line)["tokens"]) for line in lines} == {2}


def test_a_second_call_is_refused_while_one_runs(tmp_path_factory):
    folder, prompts = saved(tmp_path_factory, "llama"), random_prompts(5)
    engine = Engine(folder, driver=hal.select("cpu"))

    def call_again(stats):
        with pytest.raises(hal.HalError, match="in another call"):
            engine.generate([[1]])

    assert_matches(folder, prompts, engine.generate(prompts, max_new_tokens=3, progress=call_again))
