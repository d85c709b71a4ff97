"""Run a transformers model with its sequence mixers on a hal step.

The model sees one packed sequence, [1, T]. Projections, experts and rotary embedding stay its own.
It is changed only for the length of a forward pass, so between steps it is an ordinary model.
"""

import inspect
import threading
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal.engines.transformers import attention
from hal.engines.transformers.hooks import GLOBAL_HOOKS
from hal.engines.transformers.llama_layer import LlamaLayer, LlamaLayers, Rotation
from hal.engines.transformers.norms import norm_changes
from hal.engines.transformers.options import describe, unsupported
from hal.engines.transformers.probe import probe
from hal.engines.transformers.recurrent import RecurrentLayer, find_recurrent_layers
from hal.engines.transformers.sparse import find_sparse_layers
from hal.engines.transformers.sparse_layer import ForwardPass, SparseLayer

_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
_PLAIN, _TABLES = (bool, int, float, str), (dict, list, tuple, set)
_DENSE_ATTENTION = (hal.Attention, hal.LatentAttention)
_SET_BY_GENERATE = ("rope_deltas",)  # in each call, and not read once positions are given


def lock_of(module: Any) -> threading.RLock:
    """Held by the thread that runs this model on hal."""
    return _LOCKS.setdefault(module, threading.RLock())


def device_of(module: Any) -> torch.device:
    """The one device that holds a model's weights."""
    devices: set[torch.device] = {weight.device for weight in module.parameters()}
    if len(devices) != 1 or next(iter(devices)).type == "meta":
        places = ", ".join(sorted(map(str, devices)))
        raise hal.HalError(f"the model's weights are on {places}; load them all onto one device")
    return devices.pop()


def checked_driver(given: object) -> hal.Driver:
    if not isinstance(given, hal.Driver):
        raise hal.HalError(f"driver is {given!r:.80}; it must be what hal.select returns")
    return given


def driver_for(device: torch.device, given: hal.Driver | None) -> hal.Driver:
    """The driver for a model on that device."""
    if given is None:
        return hal.select(device=device)
    if checked_driver(given).device != device:
        raise hal.HalError(f"the driver runs on {given.device}, and the model is on {device}")
    return given


def fingerprint(module: Any) -> list[Any]:
    """Changes when a model's configuration, layers, hooks or attributes do, or a weight moves.

    A graph that was captured for a model holds only while this stays the same.
    """
    marks: list[Any] = [_mark(GLOBAL_HOOKS), _mark(module.config.to_dict())]
    for each in module.modules():
        marks.append(type(each).forward)
        for name, value in vars(each).items():
            # Most attributes of a module are empty tables of hooks.
            if (not isinstance(value, _TABLES) or value) and name not in _SET_BY_GENERATE:
                marks.append(_mark(value))
    return marks


def _mark(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, _TABLES):
        return tuple(map(_mark, value.values() if isinstance(value, dict) else value))
    return (value.data_ptr(), value.dtype) if isinstance(value, Tensor) else id(value)


def weight_versions(module: Any) -> list[int]:
    """Change when a weight is written in place, which cached prefixes do not survive."""
    return [0 if weight.is_inference() else weight._version for weight in module.parameters()]


class PackedModel:
    """A causal language model, as hal's layers. The caller keeps the module alive.

    Attributes:
        layers: The specs, by name, for `Driver.open`.
        shared: Which layers read another's cache.
        listed: Whether the specs come from the table of families, and not from a probe.
    """

    def __init__(self, module: Any, *, images: bool = False) -> None:
        self._module = weakref.ref(module)
        self.dtype: torch.dtype = module.dtype
        description = describe(module.config)
        self.listed = description is not None
        self.layers = description.specs(images=images) if description else probe(module)
        self.shared = description.shared() if description else {}
        self._attention_layers = [
            name for name, spec in self.layers.items() if isinstance(spec, _DENSE_ATTENTION)
        ]
        self._sparse_layers = find_sparse_layers(module, self.layers) if self.listed else []
        self._recurrent_layers = find_recurrent_layers(module, self.layers)
        self._llama_layers = LlamaLayers(module, self.layers)
        self._changes = attention.attention_changes(module, self.layers) + norm_changes(module)
        self._scaled_by_position = set(filter(attention.scales_by_position, module.modules()))
        own = module.get_base_model() if hasattr(module, "get_base_model") else module
        self._keeps_logits = "logits_to_keep" in inspect.signature(own.forward).parameters

    @property
    def bidirectional(self) -> bool:
        """Whether an image's tokens see each other in any layer."""
        return any(isinstance(x, hal.Attention) and x.bidirectional for x in self.layers.values())

    @property
    def module(self) -> Any:
        return self._module()

    def logits(
        self, step: hal.Step, *, runtime: hal.Runtime, keep: Tensor, **inputs: Any
    ) -> Tensor:
        """Run a step, and return the logits [len(keep), vocabulary] of the tokens that are kept.

        `inputs` are the model's own, such as `input_ids` and `position_ids`, each of one sequence.
        """
        module = self.module
        calls = _Calls(self, step, positions=inputs["position_ids"], keep=keep)
        forwards = [
            (layer.module, "forward", partial(calls.recurrent, layer))
            for layer in self._recurrent_layers
        ]
        run = ForwardPass(step, runtime, inputs["position_ids"])
        forwards += [
            (layer.module, layer.method, partial(calls.sparse, layer, run))
            for layer in self._sparse_layers
        ]
        forwards += [
            (layer.module, "forward", partial(calls.llama, layer))
            for layer in self._llama_layers.usable()
        ]
        if self._keeps_logits:
            inputs["logits_to_keep"] = keep
        with (
            lock_of(module),
            attention.attention_function(module, calls.attention),
            attention.replaced(self._changes + forwards),
        ):
            output = module(**inputs, use_cache=False, return_dict=True)
        # A mixer that was missed would blend the packed sequences without any error.
        found = calls.attention_calls + calls.recurrent_calls + calls.sparse_calls
        stand_ins = len(self._recurrent_layers) + len(self._sparse_layers)
        expected = len(self._attention_layers) + stand_ins
        if found != expected:
            raise unsupported(module.config, f"{found} of its {expected} mixers called hal")
        logits: Tensor = output.logits[0]
        return logits if self._keeps_logits else logits[keep]


class _Calls:
    """What the modules call in one forward pass. Attention layers are known by their order."""

    def __init__(
        self, model: PackedModel, step: hal.Step, *, positions: Tensor, keep: Tensor
    ) -> None:
        self._model, self._step, self._positions, self._keep = model, step, positions, keep
        self._rotation: Rotation | None = None
        self._thread = threading.get_ident()
        self.attention_calls = 0
        self.recurrent_calls = 0
        self.sparse_calls = 0

    def sparse(self, layer: SparseLayer, run: ForwardPass, /, *given: Any, **named: Any) -> Any:
        self._check_thread()
        self.sparse_calls += 1
        return layer.forward(run, *given, **named)

    def recurrent(self, layer: RecurrentLayer, hidden_states: Tensor, **_cache: Any) -> Any:
        self._check_thread()
        self.recurrent_calls += 1
        return layer.forward(self._step, hidden_states)

    def llama(
        self, layer: LlamaLayer, hidden_states: Tensor, *, position_embeddings: Any, **_cache: Any
    ) -> Tensor:
        self._check_thread()
        self.attention_calls += 1
        self._rotation = self._rotation or Rotation.of(*position_embeddings)
        return layer.forward(self._step, hidden_states, self._rotation, self._keep)

    def attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        """transformers' interface: tensors [1, H, T, D] in, and ([1, T, H, Dv], weights) out."""
        self._check_thread()
        model = self._model
        if attention_mask is not None:
            raise unsupported(model.module.config, "it builds an attention mask of its own")
        if self.attention_calls == len(model._attention_layers):
            raise unsupported(model.module.config, "it attends more often than it has layers")
        name = model._attention_layers[self.attention_calls]
        self.attention_calls += 1
        spec = model.layers[name]
        q = _as(query[0].transpose(0, 1), model.dtype)
        k = _as(key[0].transpose(0, 1), model.dtype)
        v = _as(value[0].transpose(0, 1), model.dtype)
        if module in model._scaled_by_position:
            q = attention.scaled_by_position(module, q, self._positions)
        if isinstance(spec, hal.LatentAttention):
            project = module.kv_b_proj
            out = attention.attend_latent(self._step, name, spec, project, q, k, v, keywords)
        else:
            assert isinstance(spec, hal.Attention)
            new_k, new_v = (None, None) if name in model.shared else (k, v)
            out = attention.attend(self._step, name, spec, q, new_k, new_v, keywords)
        return _as(out[None], value.dtype), None

    def _check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise hal.HalError("another thread is running this model on hal; take turns with it")


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast, or with norms kept in float32, a model mixes types."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
