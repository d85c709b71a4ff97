"""What a tokenizer says about the output: where a chat's turn ends, and how a completion reads."""

from os.path import commonprefix
from typing import Any

_REPLY = "A reply that marks its place"
_CONTEXT_TOKENS = 16  # of a prompt: more than can change how the next token reads


def end_of_turn(tokenizer: Any) -> frozenset[int]:
    """The tokenizer's end token, and the token with which its chat template closes a reply."""
    from jinja2 import TemplateError

    ends = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
    try:
        written = tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError:  # A template that takes no reply closes none.
        return frozenset(ends)
    closing = written.partition(_REPLY)[2].strip()
    for token_id, token in tokenizer.added_tokens_decoder.items():
        # An ordinary added token, such as </answer>, may be followed by the real end.
        closes = closing.startswith(token.content) if token.special else closing == token.content
        if closes:
            ends.add(token_id)
    return frozenset(ends)


def completion_text(tokenizer: Any, prompt: list[int], tokens: list[int]) -> str:
    """What the tokens add to the prompt's text. Decoded alone, they may lose a leading space."""
    before: str = tokenizer.decode(prompt, skip_special_tokens=True)
    whole: str = tokenizer.decode(prompt + tokens, skip_special_tokens=True)
    # A prompt of token ids may end inside a character, which then belongs to the completion.
    if whole.startswith(before.rstrip("\ufffd")):
        return whole[len(commonprefix([before, whole])) :]  # noqa: RUF071 (text, not paths)
    # The tokens changed how the prompt reads, as a stray byte does to the bytes before it.
    alone: str = tokenizer.decode(tokens, skip_special_tokens=True)
    return alone


def settled_text(tokenizer: Any, prompt: list[int], tokens: list[int]) -> str:
    """The start of an unfinished completion's text that no further token will change."""
    # A character may be incomplete, and some tokenizers remove the space before punctuation.
    text = completion_text(tokenizer, prompt[-_CONTEXT_TOKENS:], tokens).rstrip("\ufffd")
    return text.rpartition(" ")[0] if tokenizer.clean_up_tokenization_spaces else text


def ends_with_any(
    tokenizer: Any, tokens: list[int], *, prompt_length: int, texts: list[str]
) -> bool:
    """Whether one of the texts is in what the last few generated tokens spell out."""
    start = max(
        prompt_length, len(tokens) - max(len(text.encode(errors="replace")) for text in texts)
    )
    before = tokens[max(0, start - _CONTEXT_TOKENS) : start]
    lead, whole = tokenizer.decode([before, before + tokens[start:]])
    added = whole[len(commonprefix([lead, whole])) :]  # noqa: RUF071 (text, not paths)
    return any(text in added for text in texts)
