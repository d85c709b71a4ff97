"""Turn the prompts of a call, in any of their forms, into checked token ids."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from numbers import Integral
from typing import Any

from hal import HalError
from hal.engines.transformers.source import Source

# A long text is counted a piece at a time, since tokenising takes 300 bytes for each character.
_PIECE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 128  # Far more than a cut through a word adds.
_TURN_ROLES = ("user", "assistant", "tool")  # A template may shorten or drop these on purpose.

# The other keys of a tokenizer's output, which only describe the ids.
_DESCRIPTIVE_KEYS = {
    "assistant_masks",
    "length",
    "offset_mapping",
    "special_tokens_mask",
    "token_type_ids",
}


def name_prompts(prompts: Any) -> Mapping[str, object]:
    """Return the prompts in order, each under the name that messages call it by."""
    if isinstance(prompts, str):
        raise HalError("prompts is one string; put it in a list")
    if _is_tokenizer_output(prompts):
        prompts = _unpadded(prompts)
    elif isinstance(prompts, Mapping):
        if prompts.keys() == {"role", "content"}:
            raise HalError("prompts is a chat message; give a list of chats, as [[message]]")
        return prompts
    elif is_chat(prompts):
        raise HalError("prompts is one chat; put it in a list")
    elif not isinstance(prompts, Iterable) or isinstance(prompts, bytes | Set):
        raise HalError(f"prompts is a list or a dict, not {reprlib.repr(prompts)}")
    return {f"prompt {number}": each for number, each in enumerate(prompts, start=1)}


def is_chat(prompt: object) -> bool:
    """Whether a prompt is a list of messages."""
    return isinstance(prompt, list | tuple) and bool(prompt) and _is_message(prompt[0])


def encode(source: Source, prompt: Any, *, place: str, chat: bool, system: str | None) -> list[int]:
    """Return a prompt's token ids, or refuse it with a message that starts with its place."""
    try:
        if chat and prompt and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if is_chat(prompt):
            text = _rendered(source, _messages(prompt, system))
            # A template writes its own start token.
            return _checked(source, _tokenised(source, text, add_special_tokens=False))
        if isinstance(prompt, str):
            return _checked(source, _tokenised(source, prompt, add_special_tokens=True))
        tokens = _given_ids(prompt)
        if chat:
            raise HalError("the chat template applies to text, and this prompt is token ids")
        return _checked(source, tokens)
    except HalError as error:
        raise HalError(f"{place}: {error}") from error.__cause__


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _messages(given: Iterable[Any], system: str | None) -> list[dict[str, Any]]:
    messages = []
    for number, message in enumerate(given, start=1):
        if not _is_message(message) or not isinstance(message["role"], str):
            raise HalError(f'message {number} is {reprlib.repr(message)}, and needs a "role"')
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise HalError(
                f'the "content" of message {number} is {reprlib.repr(content)}, not text'
            )
        messages.append({**message, "content": content})
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise HalError("the chat has a system message, and another is given for all prompts")
    return [{"role": "system", "content": system}, *messages]


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _rendered(source: Source, messages: list[dict[str, Any]]) -> str:
    """The chat up to where the model goes on: a new reply, or one that was left unfinished."""
    tokenizer = _tokenizer(source)
    if not tokenizer.chat_template:
        raise HalError(f"{source.name!r} has no chat template")
    text = _through_template(tokenizer, messages)
    # Many templates skip a role that they do not know, such as "User" or "human".
    for index, message in enumerate(messages):
        if message["role"] not in _TURN_ROLES and message["content"]:
            altered = list(messages)
            altered[index] = message | {"content": message["content"] + "."}
            if _through_template(tokenizer, altered) == text:
                raise HalError(
                    f"the chat template leaves out message {index + 1}, whose role is "
                    f"{reprlib.repr(message['role'])}"
                )
    return text


def _through_template(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    unfinished = messages[-1]["role"] == "assistant"
    try:
        text: str = tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=not unfinished,
            continue_final_message=unfinished,
            tokenize=False,
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise HalError(f"the chat template failed: {error}") from error
    return text


def _tokenizer(source: Source) -> Any:
    if source.tokenizer is None:
        raise HalError(f'the model {source.name!r} has no tokenizer; give the prompt as "tokens"')
    return source.tokenizer


def _is_tokenizer_output(value: object) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _unpadded(output: Mapping[str, Any]) -> list[list[Any]]:
    """The ids of each text in a tokenizer's output, whether it was given one text or several."""
    if others := output.keys() - _DESCRIPTIVE_KEYS - {"input_ids", "attention_mask"}:
        raise HalError(
            f"the tokenizer's output has {sorted(map(str, others))}, "
            "and the engine takes only input_ids and attention_mask"
        )
    rows = _rows(output, "input_ids")
    if "attention_mask" not in output:
        return rows
    masks = _rows(output, "attention_mask")
    if [len(row) for row in rows] != [len(mask) for mask in masks]:
        raise HalError("input_ids and attention_mask differ in shape")
    return [[token for token, kept in zip(row, mask) if kept] for row, mask in zip(rows, masks)]


def _rows(output: Mapping[str, Any], key: str) -> list[list[Any]]:
    values = plain(output[key])
    if not isinstance(values, list | tuple):
        raise HalError(f"{key} is {reprlib.repr(values)}, and not a list, an array or a tensor")
    if values and isinstance(plain(values[0]), list | tuple):
        return [list(_given_ids(row)) for row in values]
    return [list(values)]


def plain(value: Any) -> Any:
    """An array or a tensor as lists of Python's numbers; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _given_ids(prompt: Any) -> Iterator[Any]:
    if _is_tokenizer_output(prompt):
        rows = _unpadded(prompt)
        if len(rows) != 1:
            raise HalError(f"this tokenizer's output holds {len(rows)} texts; give it as prompts")
        return iter(rows[0])
    prompt = plain(prompt)
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | bytearray | Mapping | Set):
        raise HalError(
            f"a prompt is text or a list of token ids or messages, not {reprlib.repr(prompt)}"
        )
    return iter(prompt)


def _tokenised(source: Source, text: str, *, add_special_tokens: bool) -> list[int]:
    if not text:
        return []
    if broken := re.search("[\ud800-\udfff]", text):
        raise HalError(f"character {broken.start() + 1} of the prompt is not valid Unicode")
    tokenizer = _tokenizer(source)
    if source.context is not None and len(text) > _PIECE_CHARACTERS:
        _check_in_pieces(tokenizer, text, source.context)
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _check_in_pieces(tokenizer: Any, text: str, context: int) -> None:
    """Refuse a text as soon as its start alone overflows the context."""
    fewest = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        fewest += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        fewest -= _TOKENS_PER_CUT
        if fewest >= context:
            raise _too_long(context)


def _checked(source: Source, given: Iterable[Any]) -> list[int]:
    tokens = list(islice(given, source.context))
    if not tokens:
        raise HalError("the prompt is empty")
    if len(tokens) == source.context:
        raise _too_long(len(tokens))
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise HalError(f"token id {reprlib.repr(token)} is not an integer")
        if not 0 <= int(token) < source.vocabulary:
            raise HalError(
                f"unknown token id {reprlib.repr(token)}; "
                f"the model's ids are 0 to {source.vocabulary - 1}"
            )
    return [int(token) for token in tokens]


def _too_long(context: int) -> HalError:
    return HalError(
        f"the prompt has more than {context - 1} tokens, and the model's context of {context} "
        "must hold it and at least one more"
    )
