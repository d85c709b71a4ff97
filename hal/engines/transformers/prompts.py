"""Read prompts from JSON Lines."""

import json
import logging
import re
import reprlib
from pathlib import Path
from typing import Any

from hal import HalError
from hal.engines.transformers.encoding import is_chat

_log = logging.getLogger(__name__)

# str.splitlines would also cut at U+2028 and others, which JSON allows inside a string.
_LINE_END = re.compile(r"\r\n|\r|\n")
_FORMS = 'a line is {"prompt": "text"}, {"messages": [messages]} or {"tokens": [ids]}'
_KINDS = {"prompt": str, "messages": list, "tokens": list}


def read_prompts(path: Path) -> dict[str, Any]:
    """Return a file's prompts in order, each under its place: "FILE, line N"."""
    prompts = {}
    unread: set[str] = set()
    for number, line in enumerate(_LINE_END.split(_read_text(path)), start=1):
        line = line.lstrip("\ufeff")  # Joined files have a byte-order mark at each seam.
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = _parse(line)
        except HalError as error:
            raise HalError(f"{place}: {error}") from None
        prompts[place] = record.pop(next(key for key in _KINDS if key in record))
        unread.update(record)
    if not prompts:
        raise HalError(f"{path} holds no prompts; {_FORMS}")
    if unread:
        _log.warning("these keys of the prompts file have no effect: %a", sorted(unread))
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise HalError(f"cannot read {path}: {error.strerror}") from error
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise HalError(
            f"{path}, line {number}: not valid {encoding.upper()}; save the file as UTF-8"
        ) from None


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except HalError:
        raise
    except json.JSONDecodeError as error:
        raise HalError(f"not JSON ({error.msg}: column {error.colno}); {_FORMS}") from None
    except (ValueError, RecursionError):
        raise HalError(f"a number is too long or the nesting too deep; {_FORMS}") from None
    if not isinstance(record, dict):
        raise HalError(f"{reprlib.repr(record)} is not an object; {_FORMS}")
    keys = [key for key in _KINDS if key in record]
    if not keys:
        raise HalError(f"the keys are {reprlib.repr(list(record))}; {_FORMS}")
    if len(keys) > 1:
        raise HalError(f'both "{keys[0]}" and "{keys[1]}" are given; {_FORMS}')
    [key], value = keys, record[keys[0]]
    if not isinstance(value, _KINDS[key]) or (value and is_chat(value) != (key == "messages")):
        raise HalError(f'"{key}" is {reprlib.repr(value)}; {_FORMS}')
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise HalError(f"the key {reprlib.repr(key)} is given twice")
        record[key] = value
    return record
