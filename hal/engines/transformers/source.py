"""Where an engine's model comes from: what is known before it runs, and how to get it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from hal import HalError
from hal.engines.transformers.library import import_transformers
from hal.engines.transformers.options import describe, rotary_limit
from hal.engines.transformers.text import end_of_turn

_log = logging.getLogger(__name__)

# Given none of these, transformers makes up an empty tokenizer instead of failing.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Source(ABC):
    """`name` is a folder or a name on the Hub, and is empty for a model that was never saved."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name, self._given_tokenizer = name, tokenizer
        self.library = import_transformers()
        if not isinstance(tokenizer, self.library.PreTrainedTokenizerBase | None):
            raise HalError(
                f"tokenizer is a {type(tokenizer).__name__}; it must be what "
                "AutoTokenizer.from_pretrained returns"
            )
        with self._reading("configuration"):
            self.config = self._read_config()
        describe(self.config)
        text = self.config.get_text_config()
        self.vocabulary: int = text.vocab_size
        limits = getattr(text, "max_position_embeddings", None), rotary_limit(self.config)
        self.context: int | None = min((limit for limit in limits if limit), default=None)

    @abstractmethod
    def _read_config(self) -> Any: ...

    @property
    @abstractmethod
    def generation_config(self) -> Any: ...

    @abstractmethod
    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """The model, ready to run."""

    @cached_property
    def tokenizer(self) -> Any:
        """The one that was given, or the checkpoint's, or None if it has none."""
        if self._given_tokenizer is not None or not self.name:
            return self._given_tokenizer
        with self._reading("tokenizer"):
            if not any(self._find(file) for file in _VOCABULARY_FILES):
                return None
            return self.library.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    @cached_property
    def output_tokenizer(self) -> Any:
        """The same, but None if it is damaged: prompts of token ids can do without it."""
        try:
            return self.tokenizer
        except HalError as error:
            _log.warning("the output has no text: %s", error)
            return None

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a sequence, by the generation config or else the model's."""
        for config in (self.generation_config, self.config, self.config.get_text_config()):
            if (stated := getattr(config, "eos_token_id", None)) is not None:
                ids = stated if isinstance(stated, list | tuple) else [stated]
                if not all(type(each) is int for each in ids):
                    raise HalError(
                        f"the eos_token_id of {self.name!r} is {stated!r}, and not a token id "
                        "or a list of them"
                    )
                return frozenset(ids)
        return frozenset()

    @cached_property
    def reply_end_tokens(self) -> frozenset[int]:
        """Those that also end a reply. Many chat models' configs name only the end of a text."""
        with self._reading("chat template"):
            return end_of_turn(self.tokenizer)

    def _find(self, file: str) -> str | None:
        """The local path of one of the checkpoint's files, downloaded if need be."""
        path: str | None = self.library.utils.cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False
        )
        return path

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """A damaged or absent file surfaces as almost any exception, from several libraries."""
        try:
            yield
        except HalError:
            raise
        except Exception as error:
            raise HalError(f"cannot load the {what} of {self.name!r}: {error}") from error


class LoadedModel(Source):
    """A model that the user has loaded. It runs as it is, where it is."""

    def __init__(self, model: Any, *, tokenizer: Any = None) -> None:
        if not (hasattr(model, "generation_config") and hasattr(model, "config")):
            raise HalError(
                f"model is a {type(model).__name__}; it must be a folder, a name on the Hub, or a "
                "transformers model that can generate"
            )
        self._model = model
        super().__init__(model.config.name_or_path, tokenizer)

    def _read_config(self) -> Any:
        return self._model.config

    @property
    def generation_config(self) -> Any:
        return self._model.generation_config

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        return self._model
