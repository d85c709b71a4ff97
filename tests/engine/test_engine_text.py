"""Tokenizers: the forms of their output, long texts, ends of turns, and how a completion reads."""

import itertools
import json
import shutil

import pytest
import torch
from tiny_models import CONTEXT, assert_matches, saved, transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import hal
from hal.engines import Engine
from hal.engines.transformers.text import completion_text

PIECES = ["<unk>", "<s>", "</s>", "<end>", "▁", "a", "b", "c", "d", "e", "f", "▁a", "▁b"]
PIECES += ["<0xC3>", "<0xA9>", "</answer>"]
TEXTS = ["a b cab", "b"]
TEMPLATE = "{% for m in messages %}{{ m.content }}CLOSING\n{% endfor %}"


def sentencepiece(**options):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")], add_bos_token=True, **options
    )
    tokenizer.add_tokens([AddedToken("<end>", special=True), AddedToken("</answer>")])
    tokenizer.pad_token = "<unk>"
    return tokenizer


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture
def folder(tmp_path_factory, tmp_path):
    folder = shutil.copytree(saved(tmp_path_factory, "llama"), tmp_path / "model")
    sentencepiece().save_pretrained(folder)
    return folder


def run(folder, prompts, **options):
    engine = Engine(folder, driver=hal.select("cpu"))
    return engine.generate(prompts, **{"max_new_tokens": 4} | options)


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def always_say(folder, piece):
    configure(folder, sequence_bias=[[[PIECES.index(piece)], 100.0]])


@pytest.mark.parametrize(
    "form",
    [
        lambda tokenizer: tokenizer(TEXTS),
        lambda tokenizer: dict(tokenizer(TEXTS, return_attention_mask=False)),
        lambda tokenizer: tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt"),
        lambda tokenizer: tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="np"),
        lambda tokenizer: tokenizer(TEXTS, return_offsets_mapping=True, return_length=True),
        lambda tokenizer: [tokenizer(TEXTS[0]), tokenizer(TEXTS[1], return_tensors="pt")],
        lambda tokenizer: {text: tokenizer(text) for text in TEXTS},
        lambda tokenizer: tokenizer(TEXTS[0]),
        lambda tokenizer: tokenizer(TEXTS[0], padding="max_length", max_length=CONTEXT + 1),
    ],
)
def test_a_tokenizers_output_stands_for_its_texts(folder, form):
    tokenizer = sentencepiece()
    prompts = form(tokenizer)
    one_text = "input_ids" in prompts and isinstance(prompts["input_ids"][0], int)
    texts = TEXTS[:1] if one_text else TEXTS
    assert_matches(folder, [tokenizer.encode(text) for text in texts], run(folder, prompts))


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"input_ids": [1], "pixel_values": [0]}, "pixel_values"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "differ in shape"),
        ({"input_ids": 1}, "input_ids is 1"),
        ([{"input_ids": [[1], [2]]}], "prompt 1: .* holds 2 texts"),
        ({"role": "user", "content": "a"}, "is a chat message"),
        ([{"role": "user", "content": "a"}], "is one chat; put it in a list"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], "message 1 .* not text"),
        ([[{"role": "user", "content": "a"}, "b"]], "message 2 is 'b'"),
        ({"a", "b"}, "a list or a dict"),
        (None, "a list or a dict"),
    ],
)
def test_other_forms_of_prompts_are_refused(folder, prompts, message):
    with pytest.raises(hal.HalError, match=message):
        run(folder, prompts)


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_text_is_refused_from_its_start(folder, monkeypatch, chat):
    tokenizer = sentencepiece(chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    lengths, encode = [], type(tokenizer).encode

    def spy(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", spy)
    with pytest.raises(hal.HalError, match=f"context of {CONTEXT}"):
        run(folder, ["a b " * 2_500_000], chat=chat)
    assert 0 < sum(lengths) < 100_000


def test_endless_token_ids_are_refused(folder):
    with pytest.raises(hal.HalError, match=f"context of {CONTEXT}"):
        run(folder, [itertools.repeat(1)])


def test_a_long_text_of_few_tokens_runs(folder):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    text = ("a" * 5000 + " ") * (CONTEXT - 2) + "b"
    assert_matches(folder, [[0] * (CONTEXT - 2) + [1]], run(folder, [text]))


@pytest.mark.parametrize(
    ("template", "says", "stops"),
    [
        (TEMPLATE.replace("CLOSING", ""), "</s>", True),
        (TEMPLATE.replace("CLOSING", ""), "<end>", False),
        (TEMPLATE.replace("CLOSING", " <end>"), "<end>", True),
        (TEMPLATE.replace("CLOSING", "</answer>"), "</answer>", True),
        (TEMPLATE.replace("CLOSING", "</answer></s>"), "</answer>", False),
        ("a{{ raise_exception('one message') if messages[1] }}", "</s>", True),
    ],
)
def test_a_chat_stops_at_the_end_of_its_turn(folder, template, says, stops):
    sentencepiece(chat_template=template).save_pretrained(folder)
    always_say(folder, says)
    token = PIECES.index(says)
    [reply] = run(folder, ["a"], chat=True)
    assert (reply.tokens, reply.finish) == (([token], "eos") if stops else ([token] * 4, "length"))
    for options in {"chat": False}, {"chat": True, "ignore_eos": True}:
        assert run(folder, ["a"], **options)[0].tokens == [token] * 4


def test_stop_strings_end_a_sequence_where_transformers_does(folder):
    configure(folder, stop_strings=["b b"], sequence_bias=[[[PIECES.index("▁b")], 100.0]])
    tokenizer, model = sentencepiece(), transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.encode("a")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, tokenizer=tokenizer)
    [stopped] = run(folder, ["a"])
    assert (prompt + stopped.tokens, stopped.finish) == (expected[0].tolist(), "stop")
    assert stopped.text == " b b"
    assert run(folder, ["a"], ignore_eos=True)[0].finish == "length"


def test_a_calls_stop_strings_hold_beside_those_of_the_file(folder):
    configure(folder, stop_strings=["b b b"], sequence_bias=[[[PIECES.index("▁b")], 100.0]])
    for stop, ignore_eos, text in (
        ("b b", False, " b b"),
        (["c"], False, " b b b"),
        ("b b", True, " b b"),
    ):
        [stopped] = run(folder, ["a"], stop=stop, ignore_eos=ignore_eos)
        assert (stopped.text, stopped.finish) == (text, "stop")


def test_a_stop_string_may_be_a_character_of_several_tokens(folder):
    configure(folder, sequence_bias=[[[13], 50.0], [[13, 14], 100.0]])
    [stopped] = run(folder, ["a"], stop="é")
    assert (stopped.text, stopped.finish) == ("é", "stop")


def test_chats_are_the_tokens_that_the_template_gives(folder):
    template = (
        "{% for m in messages %}{{ m.role[1] | replace('y', 'c') | replace('s', 'd') }} "
        "{{ m.content }}<end>{% endfor %}{{ 'f' if add_generation_prompt }}"
    )
    tokenizer = sentencepiece(chat_template=template)
    tokenizer.save_pretrained(folder)
    system, user = {"role": "system", "content": "e"}, {"role": "user", "content": "a b"}
    reply, in_parts = {"role": "assistant", "content": "b"}, [{"type": "text", "text": "a b"}]
    for prompt, options, text in [
        ([user, reply, user], {}, "d a b<end>d b<end>d a b<end>f"),
        ([user | {"content": in_parts}], {"system": "e"}, "c e<end>d a b<end>f"),
        ("a b", {"system": "e"}, "c e<end>d a b<end>f"),
        ([system, user, reply], {}, "c e<end>d a b<end>d b"),
    ]:
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert_matches(folder, [expected], run(folder, [prompt], **options))
    with pytest.raises(hal.HalError, match="has a system message"):
        run(folder, [[system, user]], system="a")


def test_a_message_that_the_template_leaves_out_is_refused(folder):
    template = "{% for m in messages if m.role in ['user', 'notes'] %}{{ m.content }}{% endfor %}"
    tokenizer = sentencepiece(chat_template=template)
    tokenizer.save_pretrained(folder)
    chat = [{"role": "notes", "content": "a"}, {"role": "user", "content": "b"}]
    assert_matches(folder, [tokenizer.encode("ab", add_special_tokens=False)], run(folder, [chat]))
    with pytest.raises(hal.HalError, match="leaves out message 3, whose role is 'User'"):
        run(folder, [[*chat, {"role": "User", "content": "c"}]])
    with pytest.raises(hal.HalError, match="leaves out message 1, whose role is 'system'"):
        run(folder, [chat], system="c")


def test_streamed_text_adds_up_to_each_completion(folder):
    configure(
        folder, sequence_bias=[[[13], 4.0], [[13, 14], 100.0], [[14, 5], 100.0]]
    )  # often é, in two bytes
    events = []
    completions = run(
        folder,
        TEXTS,
        max_new_tokens=[30, 12],
        temperature=1,
        on_text=lambda index, text: events.append((index, text)),
        on_completion=lambda index, completion: events.append((index, None)),
    )
    assert [len(each.tokens) for each in completions] == [30, 12]
    assert "é" in completions[0].text
    for index, completion in enumerate(completions):
        *texts, last = [text for at, text in events if at == index]
        assert ("".join(texts), last) == (completion.text, None)
        assert len(texts) > 2


def test_prompt_and_completion_read_as_the_whole_sequence(folder):
    always_say(folder, "▁b")
    tokenizer = sentencepiece()
    prompts = [tokenizer.encode(text) for text in ("a", "a ", "aé")] + [[1], [11, 2]]
    for prompt, completion in zip(prompts, run(folder, prompts), strict=True):
        start, whole = tokenizer.decode(
            [prompt, prompt + completion.tokens], skip_special_tokens=True
        )
        assert start + completion.text == whole


@pytest.mark.parametrize("make", [sentencepiece, byte_level])
def test_characters_of_several_tokens(make):
    tokenizer = make()
    *start, first, second = tokenizer.encode("aé")
    assert completion_text(tokenizer, [*start, first], [second]) == "é"
    assert completion_text(tokenizer, [*start, first, second], [first, second]) == "é"
    assert completion_text(tokenizer, [*start, first, second], [first]) == "\ufffd"
