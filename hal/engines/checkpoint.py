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
from hal.engines.families import check_options, find_family

_log = logging.getLogger(__name__)

# Given none of these, transformers makes up an empty tokenizer instead of failing.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Checkpoint:
    """A folder or a name on the Hub that holds a supported model. Its own code is never run."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._library = _import_transformers()
        path = Path(self.name)
        if os.path.isdir(path):
            if not (path / "config.json").is_file():
                raise HalError(f"the model folder {self.name!r} has no config.json")
        elif os.path.exists(path) or path.is_absolute() or self.name.startswith("."):
            raise HalError(
                f"the model {self.name!r} is not a folder; give the one with config.json"
            )
        with self._reading("configuration"):
            # The raw file comes first, to refuse by name even what transformers has never seen.
            raw, _ = self._library.PreTrainedConfig.get_config_dict(self.name)
            find_family(raw.get("model_type"))
            self.config = self._library.AutoConfig.from_pretrained(
                self.name, trust_remote_code=False
            )
        # transformers reads some files as another type than they state.
        self.family = find_family(self.config.model_type)
        text = self.config.get_text_config()
        find_family(text.model_type)
        check_options(self.family, text)
        self.vocabulary: int = text.vocab_size
        self.context: int | None = getattr(text, "max_position_embeddings", None)

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or None if it has none."""
        if not any(self._has(file) for file in _VOCABULARY_FILES):
            return None
        with self._reading("tokenizer"):
            return self._library.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a sequence, by generation_config.json or else config.json."""
        sources = [self.config, self.config.get_text_config()]
        if self._has("generation_config.json"):
            with self._reading("generation_config.json"):
                sources.insert(0, self._library.GenerationConfig.from_pretrained(self.name))
        for source in sources:
            if (ids := getattr(source, "eos_token_id", None)) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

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
                    module = self._library.AutoModelForCausalLM.from_config(config, **options)
            if config.model_type == "gemma3":  # Prompts are text, so these never run.
                module.model.vision_tower = module.model.multi_modal_projector = None
            return module.to(device).eval().requires_grad_(False)

    def _stored(self, config: Any, options: dict[str, Any]) -> Any:
        # Newer releases would otherwise fetch kernels from the Hub, and put them in the layers.
        module, report = self._library.AutoModelForCausalLM.from_pretrained(
            self.name, config=config, output_loading_info=True, use_kernels=False, **options
        )
        # transformers fills these with random numbers and carries on.
        missing = sorted(set(report["missing_keys"]) & dict(module.named_parameters()).keys())
        if missing:
            raise HalError(
                f"{self.name!r} lacks {len(missing)} of the model's weights, such as {missing[0]}"
            )
        return module

    def _has(self, file: str) -> bool:
        try:
            return self._library.utils.cached_file(self.name, file) is not None
        except OSError:
            return False

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """A damaged or absent file surfaces as almost any exception, from several libraries."""
        try:
            yield
        except HalError:
            raise
        except Exception as error:
            raise HalError(f"cannot load the {what} of {self.name!r}: {error}") from error


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise HalError(
            f"generating needs transformers ({error}); "
            "install it with: pip install 'transformers>=5.17'"
        ) from error
    return transformers
