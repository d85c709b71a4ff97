"""Finding config.json, and parsing it within bounds: it may come from anybody."""

import json
import os
import re
import stat
from typing import Any

from hal.errors import HalError
from hal.models.config.fields import shown

MOST_BYTES = 16 * 2**20
_FILE = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def load(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a file, in a folder's config.json, or in that of a model on the Hub."""
    path = os.fspath(source)
    if os.path.isdir(path):
        path = os.path.join(path, _FILE)
    elif isinstance(source, str) and _names_a_model(source):
        path = _download(source)
    try:
        return _parse(_read(path))
    except HalError as error:
        raise HalError(f"{path!r:.300} {error}") from None


def _names_a_model(text: str) -> bool:
    local = os.path.lexists(text) or text.lower().endswith(".json")
    return not local and bool(_HUB_NAME.fullmatch(text))


def _download(name: str) -> str:
    where = f"{name!r:.200} is no file or folder here, and"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise HalError(
            f"{where} fetching it from the Hub needs huggingface_hub: install that, or give the "
            f"path of a {_FILE}"
        ) from None
    try:
        return str(hf_hub_download(name, _FILE))
    except Exception as error:  # the library's own, and those of whichever HTTP client it uses
        cause = " ".join(str(error).split())
        raise HalError(f"{where} the Hub gave no {_FILE}: {cause:.500}") from None


def _read(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would wait for ever
            raise HalError("is not a regular file")
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise HalError(f"cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(data) > MOST_BYTES:
        raise HalError(f"is over {MOST_BYTES >> 20} MiB, which is the most for a {_FILE}")
    return data


def _parse(data: bytes) -> dict[str, Any]:
    # Every name and value that matters is ASCII, so a stray byte in a comment can do no harm.
    text = data.decode(json.detect_encoding(data), "replace")
    if not text.strip():
        raise HalError("is empty")
    try:
        found = json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise HalError("is nested too deeply") from None
    except ValueError as error:
        raise HalError(f"is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise HalError(f"must hold a JSON object, not {text.lstrip()[:40]!r}")
    return found


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise HalError(f"gives {shown(key)} twice, as {shown(found[key])} and {shown(value)}")
        found[key] = value
    return found
