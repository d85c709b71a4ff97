"""Turn the prompts of a call, in any of their forms, into checked token ids."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from numbers import Integral
from typing import Any

from hal import HalError
from hal.engines.transformers.checkpoint import Checkpoint

# A long text is counted a piece at a time, since tokenising takes 300 bytes for each character.
_PIECE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 128  # Far more than a cut through a word adds.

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
            raise HalError("prompts is a chat message; give its content in a list, with chat=True")
        return prompts
    elif not isinstance(prompts, Iterable) or isinstance(prompts, bytes | Set):
        raise HalError(f"prompts is a list or a dict, not {reprlib.repr(prompts)}")
    return {f"prompt {number}": each for number, each in enumerate(prompts, start=1)}


def encode(checkpoint: Checkpoint, prompt: object, place: str, chat: bool) -> list[int]:
    """Return a prompt's token ids, or refuse it with a message that starts with its place."""
    try:
        if isinstance(prompt, str):
            return _checked(checkpoint, _tokenised(checkpoint, prompt, chat))
        tokens = _given_ids(prompt)
        if chat:
            raise HalError("the chat template applies to text, and this prompt is token ids")
        return _checked(checkpoint, tokens)
    except HalError as error:
        raise HalError(f"{place}: {error}") from error.__cause__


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
    values = _plain(output[key])
    if not isinstance(values, list | tuple):
        raise HalError(f"{key} is {reprlib.repr(values)}, and not a list, an array or a tensor")
    if values and isinstance(_plain(values[0]), list | tuple):
        return [list(_given_ids(row)) for row in values]
    return [list(values)]


def _plain(value: Any) -> Any:
    """An array or a tensor as lists of Python's numbers; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _given_ids(prompt: Any) -> Iterator[Any]:
    if _is_tokenizer_output(prompt):
        rows = _unpadded(prompt)
        if len(rows) != 1:
            raise HalError(f"this tokenizer's output holds {len(rows)} texts; give it as prompts")
        return iter(rows[0])
    prompt = _plain(prompt)
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | bytearray | Mapping | Set):
        raise HalError(f"a prompt is text or a list of token ids, not {reprlib.repr(prompt)}")
    return iter(prompt)


def _tokenised(checkpoint: Checkpoint, text: str, chat: bool) -> list[int]:
    if not text:
        return []
    if broken := re.search("[\ud800-\udfff]", text):
        raise HalError(f"character {broken.start() + 1} of the prompt is not valid Unicode")
    tokenizer = checkpoint.tokenizer
    if tokenizer is None:
        raise HalError(f'{checkpoint.name!r} has no tokenizer; give the prompt as "tokens"')
    if chat:
        if not tokenizer.chat_template:
            raise HalError(f"{checkpoint.name!r} has no chat template")
        try:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise HalError(f"the chat template failed: {error}") from error
    if checkpoint.context is not None and len(text) > _PIECE_CHARACTERS:
        _check_in_pieces(tokenizer, text, checkpoint.context)
    # A template writes its own start token.
    return list(tokenizer.encode(text, add_special_tokens=not chat, verbose=False))


def _check_in_pieces(tokenizer: Any, text: str, context: int) -> None:
    """Refuse a text as soon as its start alone overflows the context."""
    fewest = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        fewest += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        fewest -= _TOKENS_PER_CUT
        if fewest >= context:
            raise _too_long(context)


def _checked(checkpoint: Checkpoint, given: Iterable[Any]) -> list[int]:
    tokens = list(islice(given, checkpoint.context))
    if not tokens:
        raise HalError("the prompt is empty")
    if len(tokens) == checkpoint.context:
        raise _too_long(len(tokens))
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise HalError(f"token id {reprlib.repr(token)} is not an integer")
        if not 0 <= int(token) < checkpoint.vocabulary:
            raise HalError(
                f"unknown token id {reprlib.repr(token)}; "
                f"the model's ids are 0 to {checkpoint.vocabulary - 1}"
            )
    return [int(token) for token in tokens]


def _too_long(context: int) -> HalError:
    return HalError(
        f"the prompt has more than {context - 1} tokens, and the model's context of {context} "
        "must hold it and at least one more"
    )
