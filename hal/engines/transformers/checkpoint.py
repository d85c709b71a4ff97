"""Read a Hugging Face checkpoint: the configuration and tokenizer first, the weights on request."""

import copy
import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from hal import HalError
from hal.engines.transformers.options import unsupported
from hal.engines.transformers.source import Source
from hal.engines.transformers.weights import TOWERS, check_loaded, check_stored

_log = logging.getLogger(__name__)


class Checkpoint(Source):
    """A folder or a name on the Hub that holds a supported model. Its own code is never run.

    With a seed as `random_weights`, its weights are drawn and not read.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        random_weights: int | None = None,
    ) -> None:
        name, path = os.fspath(name), Path(name)
        if os.path.isdir(path):
            if not (path / "config.json").is_file():
                raise HalError(f"the model folder {name!r} has no config.json")
        elif os.path.exists(path) or path.is_absolute() or name.startswith("."):
            raise HalError(f"the model {name!r} is not a folder; give the one with config.json")
        self._seed = random_weights
        super().__init__(name, tokenizer)

    @cached_property
    def generation_config(self) -> Any:
        """generation_config.json, or without that file the same settings in config.json."""
        kind = self.library.GenerationConfig
        with self._reading("generation config"):
            if self._find("generation_config.json"):
                return kind.from_pretrained(self.name)
            return kind.from_model_config(dict(self._raw_config))

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        config = copy.deepcopy(self.config)
        for each in (config, config.get_text_config()):
            if getattr(each, "quantization_config", None):
                if self._seed is None:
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

        kind = self._model_class
        options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
        with self._reading("weights"):
            if self._seed is None:
                module = self._stored(kind, config, options)
            else:
                # Drawn on the CPU, so that one seed is one model on every device.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(self._seed % 2**64)
                    module = kind.from_config(config, **options)
            for tower in TOWERS:  # Prompts are text, so these never run.
                if hasattr(module.base_model, tower):
                    setattr(module.base_model, tower, None)
            return module.to(device).eval().requires_grad_(False)

    @cached_property
    def _raw_config(self) -> dict[str, Any]:
        return dict(self.library.PreTrainedConfig.get_config_dict(self.name)[0])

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
        if type(self.config) in self.library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return self.library.AutoModelForImageTextToText
        raise unsupported(self.config, "transformers has no causal language model of this type")

    def _stored(self, kind: Any, config: Any, options: dict[str, Any]) -> Any:
        check_stored(self.name, config, self._find)
        # transformers would otherwise fetch kernels from the Hub, and put them in the layers.
        module, report = kind.from_pretrained(
            self.name, config=config, output_loading_info=True, use_kernels=False, **options
        )
        check_loaded(self.name, config, report)
        return module
