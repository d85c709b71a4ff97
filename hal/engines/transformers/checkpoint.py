"""Read a Hugging Face checkpoint: the configuration and tokenizer first, the weights on request."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from hal import HalError
from hal.engines.transformers.library import import_transformers
from hal.engines.transformers.options import describe, rotary_limit
from hal.engines.transformers.text import end_of_turn
from hal.engines.transformers.weights import TOWERS, check_loaded, check_stored

_log = logging.getLogger(__name__)

# Given none of these, transformers makes up an empty tokenizer instead of failing.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Checkpoint:
    """A folder or a name on the Hub that holds a supported model. Its own code is never run."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.library = import_transformers()
        path = Path(self.name)
        if os.path.isdir(path):
            if not (path / "config.json").is_file():
                raise HalError(f"the model folder {self.name!r} has no config.json")
        elif os.path.exists(path) or path.is_absolute() or self.name.startswith("."):
            raise HalError(
                f"the model {self.name!r} is not a folder; give the one with config.json"
            )
        with self._reading("configuration"):
            self._raw_config, _ = self.library.PreTrainedConfig.get_config_dict(self.name)
            self.config = self._read_config()
        describe(self.config)
        text = self.config.get_text_config()
        self.vocabulary: int = text.vocab_size
        limits = getattr(text, "max_position_embeddings", None), rotary_limit(self.config)
        self.context: int | None = min((limit for limit in limits if limit), default=None)

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or None if it has none."""
        with self._reading("tokenizer"):
            if not any(self._find(file) for file in _VOCABULARY_FILES):
                return None
            return self.library.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    @cached_property
    def generation_config(self) -> Any:
        """generation_config.json, or without that file the same settings in config.json."""
        kind = self.library.GenerationConfig
        with self._reading("generation config"):
            if self._find("generation_config.json"):
                return kind.from_pretrained(self.name)
            return kind.from_model_config(dict(self._raw_config))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a sequence, by generation_config.json or else config.json."""
        for source in (self.generation_config, self.config, self.config.get_text_config()):
            if (stated := getattr(source, "eos_token_id", None)) is not None:
                ids = stated if isinstance(stated, list | tuple) else [stated]
                if not all(type(each) is int for each in ids):
                    raise HalError(
                        f"the eos_token_id of {self.name!r} is {stated!r}, and not a token id "
                        "or a list of them"
                    )
                return frozenset(ids)
        return frozenset()

    @cached_property
    def chat_end_tokens(self) -> frozenset[int]:
        """The ids that end a reply. The configs of many chat models name only the end of a text."""
        with self._reading("chat template"):
            return self.end_tokens | end_of_turn(self.tokenizer)

    def load(self, dtype: torch.dtype, device: torch.device, random_seed: int | None) -> Any:
        """Build the model with its stored weights, or with random ones if given a seed."""
        config = copy.deepcopy(self.config)
        for each in (config, config.get_text_config()):
            if getattr(each, "quantization_config", None):
                if random_seed is None:
                    method = each.quantization_config.get("quant_method", "unnamed")
                    raise HalError(
                        f"quantization_config ({method}) is not supported; "
                        "use a float32, bfloat16 or float16 checkpoint"
                    )
                _log.warning("random weights are not quantised, whatever quantization_config says")
                del each.quantization_config
            for extra in ("output_attentions", "output_hidden_states", "output_router_logits"):
                if getattr(each, extra, False):
                    setattr(each, extra, False)

        options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
        with self._reading("weights"):
            if random_seed is None:
                module = self._stored(config, options)
            else:
                # Drawn on the CPU, so that one seed is one model on every device.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(random_seed % 2**64)
                    module = self._model_class.from_config(config, **options)
            for tower in TOWERS:  # Prompts are text, so these never run.
                if hasattr(module.base_model, tower):
                    setattr(module.base_model, tower, None)
            return module.to(device).eval().requires_grad_(False)

    def _read_config(self) -> Any:
        stated = self._raw_config.get("model_type")
        if stated == "kimi_k2":  # transformers has it only under the name of its architecture
            return self.library.DeepseekV3Config.from_dict(
                self._raw_config | {"model_type": "deepseek_v3"}
            )
        if not isinstance(stated, str) or stated not in self.library.CONFIG_MAPPING:
            raise HalError(
                f"model_type {stated!r:.80} is not supported: transformers "
                f"{self.library.__version__} lacks it, and a checkpoint's own code is never run"
            )
        return self.library.AutoConfig.from_pretrained(self.name, trust_remote_code=False)

    @property
    def _model_class(self) -> Any:
        if type(self.config) in self.library.MODEL_FOR_CAUSAL_LM_MAPPING:
            return self.library.AutoModelForCausalLM
        return self.library.AutoModelForImageTextToText

    def _stored(self, config: Any, options: dict[str, Any]) -> Any:
        check_stored(self.name, config, self._find)
        # transformers would otherwise fetch kernels from the Hub, and put them in the layers.
        module, report = self._model_class.from_pretrained(
            self.name, config=config, output_loading_info=True, use_kernels=False, **options
        )
        check_loaded(self.name, config, report)
        return module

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
