"""`hal generate`: its flags, its prompts file and its output."""

import json
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import pytest
from tiny_models import CONTEXT, VOCABULARY, saved, transformers, write_config

import hal
from hal.cli import main
from hal.engines import Engine
from hal.engines.transformers.prompts import read_prompts

# All that a model can say here is something that a terminal or Rich would obey.
WORDS = [f"[bold]\x1b[2J\x9b\ré{index}" for index in range(VOCABULARY - 3)]


class Terminal(StringIO):
    """Remembers each piece that is shown."""

    def __init__(self):
        super().__init__()
        self.pieces = []

    def isatty(self):
        return True

    def write(self, text):
        self.pieces.append(text)
        return super().write(text)


def generate(model, *arguments, output=None):
    command = ["generate", "--model", model, "--driver", "cpu", "--max-new-tokens", 5, *arguments]
    with (
        mock.patch("sys.argv", ["hal", *map(str, command)]),
        redirect_stdout(output or StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return SimpleNamespace(
        exit_code=ended.value.code, stdout=stdout.getvalue(), stderr=stderr.getvalue()
    )


def lines(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def llama(tmp_path_factory):
    return saved(tmp_path_factory, "llama")


@pytest.fixture
def talker(llama, tmp_path):
    """The tiny llama with a tokenizer: "a", "b" and "user" are ids 0, 1 and 2."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate(["a", "b", "user", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = (
        "{{ messages[0].role }} {{ messages[0].content }}{{ ' b' if add_generation_prompt }}"
    )
    folder = shutil.copytree(llama, tmp_path / "talker")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def file(tmp_path):
    return tmp_path / "prompts.jsonl"


def test_json_lines_hold_the_engines_results_in_input_order(llama, file):
    prompts = [[3, 4] * 9, [7], [1, 2, 3]]
    file.write_text("".join(json.dumps({"tokens": each}) + "\n" for each in prompts))
    flags = "--temperature 0.9 --seed 4 --max-batch-tokens 7 --drafts 2 --micro-batches 2"
    result = generate(llama, "--prompts-file", file, "--json", "--dtype", "float16", *flags.split())
    options = {"dtype": "float16", "max_batch_tokens": 7, "drafts": 2, "micro_batches": 2}
    engine = Engine(llama, driver=hal.select("cpu"), **options)
    expected = engine.generate(prompts, max_new_tokens=5, temperature=0.9, seed=4)
    assert lines(result) == [
        {"tokens": each.tokens, "logprobs": each.logprobs, "text": None} for each in expected
    ]
    assert "tokens/s" in result.stderr
    assert f"{engine.stats.accepted} of {engine.stats.drafted} drafts" in result.stderr
    assert "emulated" not in result.stderr


def test_text_and_chat_prompts_are_their_token_ids(talker, file):
    file.write_text('{"tokens": [1, 0]}\n{"tokens": [2, 1, 0, 1]}')
    plain, chat = lines(generate(talker, "--prompts-file", file, "--json"))
    for expected, flags in [(plain, []), (chat, ["--chat"])]:
        [actual] = lines(generate(talker, "--prompt", "b a", "--json", *flags))
        assert actual["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
        assert actual["text"] == expected["text"]


def test_a_models_text_stays_text(talker):
    shown = generate(talker, "--prompt", "a", "--prompt", "b").stdout
    assert r"[bold]\x1b[2J\x9b\ré" in shown
    assert shown.replace("\n", "").isprintable()
    assert shown.splitlines()[::2] == ["--- prompt 1", "--- prompt 2"]
    exact = generate(talker, "--prompt", "a", "--json")
    assert exact.stdout.isascii()
    assert "\x1b[2J\x9b\ré" in lines(exact)[0]["text"]


def test_a_terminal_gets_the_same_text_as_it_comes(talker):
    arguments, terminal = ["--prompt", "a", "--prompt", "b"], Terminal()
    shown = generate(talker, *arguments, output=terminal).stdout
    assert shown == generate(talker, *arguments).stdout
    first = terminal.pieces[: terminal.pieces.index("\n")]
    assert len([piece for piece in first if piece]) == 5


def test_messages_and_sampling_flags_reach_the_engine(talker, file):
    chat = [{"role": "user", "content": "b a"}]
    file.write_text(json.dumps({"messages": chat}))
    engine = Engine(talker, driver=hal.select("cpu"))
    plain = engine.generate([chat], max_new_tokens=5, temperature=3)[0]
    for flags, options in [
        (["--system", "a a"], {"system": "a a"}),
        (["--top-k", 2], {"top_k": 2}),
        (["--top-p", 0.1], {"top_p": 0.1}),
        (["--stop", "never", "--stop", "é"], {"stop": ["never", "é"]}),
    ]:
        [expected] = engine.generate([chat], max_new_tokens=5, temperature=3, **options)
        result = generate(talker, "--prompts-file", file, "--json", "--temperature", 3, *flags)
        assert lines(result)[0]["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)
        assert expected.logprobs != pytest.approx(plain.logprobs, abs=1e-2)


def test_a_broken_tokenizer_stops_only_text_prompts(talker, file):
    (talker / "tokenizer.json").write_text("{")
    file.write_text('{"tokens": [1]}')
    result = generate(talker, "--prompts-file", file, "--json")
    assert lines(result)[0]["text"] is None
    assert "the output has no text" in result.stderr
    assert "cannot load the tokenizer" in generate(talker, "--prompt", "a").stderr


def test_random_weights_and_end_tokens(tmp_path, file):
    folder = write_config(tmp_path / "model", "bamba", eos_token_id=list(range(VOCABULARY)))
    file.write_text('{"tokens": [1]}')
    arguments = ["--prompts-file", file, "--random-weights"]
    stopped = generate(folder, *arguments).stdout.split()
    ignoring = generate(folder, *arguments, "--ignore-eos").stdout.split()
    assert (len(ignoring), ignoring[:1]) == (5, stopped)
    assert generate(folder, *arguments, "--ignore-eos", "--seed", 1).stdout.split() != ignoring


def test_the_report_names_the_driver_and_any_emulation(llama, file, driver):
    file.write_text('{"tokens": [1]}')
    flags = ["--driver", driver.name, "--device", driver.device, "--max-new-tokens", 1, "--json"]
    result = generate(llama, "--prompts-file", file, *flags)
    assert len(lines(result)) == 1
    assert f"driver {driver.name} on {driver.device}" in result.stderr
    assert ("emulated" in result.stderr) == driver.emulated


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"hello", "not JSON"),
        (b'{"tokens": [1]', "not JSON"),
        (b"[1, 2]", "is not an object"),
        (b"[" * 100_000, "too deep"),
        (b'{"text": "a"}', "the keys are ['text']"),
        (b'{"prompt": "a", "tokens": [1]}', "both"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (b'{"messages": [1]}', '"messages" is [1]'),
        (b'{"tokens": [{"role": "user"}]}', '"tokens" is'),
        (b'{"messages": [{"role": "user", "content": 1}]}', "not text"),
        (b'{"prompt": [1]}', '"prompt" is [1]'),
        (b'{"tokens": "1"}', "\"tokens\" is '1'"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid Unicode"),
        (b'{"prompt": ""}', "empty"),
        (b'{"tokens": []}', "empty"),
        (b'{"prompt": "a"}', "no tokenizer"),
        (b'{"tokens": [1.5]}', "1.5 is not an integer"),
        (b'{"tokens": [true]}', "True is not an integer"),
        (b'{"tokens": ["\\u001b[2J"]}', r"'\x1b[2J' is not an integer"),
        (b'{"tokens": [-1]}', "unknown token id -1"),
        (b'{"tokens": [%d]}' % VOCABULARY, f"unknown token id {VOCABULARY}"),
        (json.dumps({"tokens": [1] * CONTEXT}).encode(), f"context of {CONTEXT}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_the_weights_load(tmp_path, file, line, message):
    weightless = write_config(tmp_path / "model", "llama")
    file.write_bytes(b'{"tokens": [1]}\r\n\r\n' + line + b'\n{"tokens": [2]}\n')
    result = generate(weightless, "--prompts-file", file, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "line 3: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_from_other_editors_read_the_same(file, encoding, newline):
    text = '{"prompt": " é\u2028中 "}\n\n \t\n\ufeff {"tokens": [1, 2]} \n\n'
    file.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_prompts(file) == {f"{file}, line 1": " é\u2028中 ", f"{file}, line 4": [1, 2]}


def test_other_keys_are_reported(llama, file):
    file.write_text('{"tokens": [1], "temperature": 2}')
    result = generate(llama, "--prompts-file", file, "--json")
    assert len(lines(result)) == 1
    assert "no effect: ['temperature']" in result.stderr


def test_mistakes_on_the_command_line(llama, file, tmp_path):
    file.write_text("\n")
    for result, message in [
        (generate(llama), "give either"),
        (generate(llama, "--prompt", "a", "--prompts-file", file), "give either"),
        (generate(llama, "--prompts-file", file), "holds no prompts"),
        (generate(llama, "--prompts-file", tmp_path / "absent"), "cannot read"),
        (generate(tmp_path / "absent", "--prompt", "a"), "is not a folder"),
        (generate(tmp_path, "--prompt", "a"), "has no config.json"),
        (generate(tmp_path, "--prompt", "a", "--memory", "lots"), "--memory is 'lots'"),
    ]:
        assert (result.exit_code, result.stdout) == (1, "")
        assert message in result.stderr


def test_without_transformers_the_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = generate(llama, "--prompt", "a")
    assert result.exit_code == 1
    assert "pip install 'transformers" in result.stderr
