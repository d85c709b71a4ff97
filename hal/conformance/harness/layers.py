"""One interface over the mixers: random inputs, the call on a step, and the expected result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

import hal

Tokens: TypeAlias = dict[str, Tensor]  # by argument, each with an entry per token
Arguments: TypeAlias = dict[str, Any]
Result: TypeAlias = tuple[Tensor, Tensor | None]  # output and LSE


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator)


def _storable(values: Tensor, cache_dtype: torch.dtype, scale: float | None) -> Tensor:
    """Values that a quantised cache holds exactly, so that its tests keep tight tolerances."""
    if scale is None:
        return values
    scaled = values / scale
    if cache_dtype == torch.int8:
        scaled = scaled.round().clamp(-127, 127)
    return scaled.to(cache_dtype).float() * scale


def last(tensor: Tensor, count: int) -> Tensor:
    return tensor[len(tensor) - count :]


@dataclass(frozen=True)
class Layer(ABC):
    """A spec with the choices that its calls make. Tensors travel in dicts, by argument name."""

    spec: Any

    method = ""
    has_lse = False
    any_float: ClassVar[tuple[str, ...]] = ()  # per-token arguments that may be of any float type

    @property
    def group(self) -> str | None:
        """The default cache group."""
        return None

    @property
    def window(self) -> int | None:
        return getattr(self.spec, "window", None)

    def first_seen(self, position: int) -> int:
        """The first key that a query at this position sees."""
        if chunk := getattr(self.spec, "chunk", None):
            return position - position % int(chunk)
        return max(position - self.window + 1, 0) if self.window else 0

    @abstractmethod
    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        """The arguments that have an entry per token."""

    def tokens_after(self, generator: torch.Generator, past: int, count: int) -> Tokens:
        """The same, for a layer whose legal inputs depend on their position."""
        return self.tokens(generator, count)

    def parameters(self, generator: torch.Generator) -> Arguments:
        """The arguments that stay the same from step to step."""
        return {}

    @abstractmethod
    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        """(output, LSE or None) of at least the last `new` tokens, from one pass."""

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        """What `export_sequence` holds for this layer, by part."""
        return {}

    def unpacked(self, parts: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """The numbers that exported parts stand for. `dtype` is the activations'."""
        return parts

    def precision(self, dtype: torch.dtype) -> torch.dtype:
        """The type whose rounding bounds this layer's error."""
        return dtype

    def call(self, step: hal.Step, name: str, arguments: Arguments, lse: bool = True) -> Result:
        method = getattr(step, self.method)
        if self.has_lse and lse:
            out, logarithms = method(name, **arguments, return_lse=True)
            return out, logarithms
        return method(name, **arguments), None

    def _reference(self, *tensors: Tensor, **options: Any) -> Result:
        out, lse = self.spec.reference(*tensors, **options)
        return out, lse


@dataclass(frozen=True)
class Ragged(Layer):
    """Each row attends to the tokens of its own step only."""

    method = "ragged_attention"
    has_lse = True

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        spec = self.spec
        return {
            "q": normal(generator, count, spec.heads, spec.head_dim),
            "k": normal(generator, count, spec.kv_heads, spec.head_dim),
            "v": normal(generator, count, spec.kv_heads, spec.value_dim or spec.head_dim),
        }

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        return self._reference(*(last(history[name], new) for name in "qkv"))


@dataclass(frozen=True)
class Paged(Ragged):
    k_scale: float | None = None
    v_scale: float | None = None

    method = "attention"

    @property
    def group(self) -> str:
        if self.spec.chunk:
            return f"chunk-{self.spec.chunk}"
        return f"window-{self.window}" if self.window else "full"

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        tokens = super().tokens(generator, count)
        tokens["k"] = _storable(tokens["k"], self.spec.cache_dtype, self.k_scale)
        tokens["v"] = _storable(tokens["v"], self.spec.cache_dtype, self.v_scale)
        return tokens

    def parameters(self, generator: torch.Generator) -> Arguments:
        scales = {"k_scale": self.k_scale, "v_scale": self.v_scale} if self.k_scale else {}
        sinks = {"sinks": 1 + normal(generator, self.spec.heads)} if self.spec.sinks else {}
        return scales | sinks

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        q, k, v = (history[name] for name in "qkv")
        return self._reference(last(q, new), k, v, sinks=parameters.get("sinks"))

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        length = len(history["k"])
        kept = length - self.first_seen(length)
        return {
            "k": last(history["k"], kept) / (self.k_scale or 1),
            "v": last(history["v"], kept) / (self.v_scale or 1),
        }


@dataclass(frozen=True)
class Latent(Layer):
    expand: bool = False
    latent_scale: float | None = None

    method = "latent_attention"
    has_lse = True

    @property
    def group(self) -> str:
        return "full"

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        spec = self.spec
        latent = normal(generator, count, spec.latent_dim)
        return {
            "q_nope": normal(generator, count, spec.heads, spec.nope_dim),
            "q_rope": normal(generator, count, spec.heads, spec.rope_dim),
            "latent": _storable(latent, spec.cache_dtype, self.latent_scale),
            "k_rope": normal(generator, count, spec.rope_dim),
        }

    def parameters(self, generator: torch.Generator) -> Arguments:
        spec = self.spec
        weights = {
            name: normal(generator, spec.heads, dim, spec.latent_dim) * spec.latent_dim**-0.5
            for name, dim in (("w_uk", spec.nope_dim), ("w_uv", spec.value_dim))
        }
        return weights | ({"latent_scale": self.latent_scale} if self.latent_scale else {})

    def call(self, step: hal.Step, name: str, arguments: Arguments, lse: bool = True) -> Result:
        def expand(latent: Tensor) -> Any:
            """One fused projection, split into views, as engines have it."""
            weight = torch.cat([arguments["w_uk"], arguments["w_uv"]], dim=1).to(latent.dtype)
            fused = torch.einsum("tl,hdl->thd", latent, weight)
            return fused.split([self.spec.nope_dim, self.spec.value_dim], dim=-1)

        extra = {"expand": expand} if self.expand else {}
        return super().call(step, name, extra | arguments, lse)

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        queries = (last(history[name], new) for name in ("q_nope", "q_rope"))
        weights = parameters["w_uk"], parameters["w_uv"]
        return self._reference(*queries, history["latent"], history["k_rope"], *weights)

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        return {"latent": history["latent"] / (self.latent_scale or 1), "rope": history["k_rope"]}


@dataclass(frozen=True)
class Recurrent(Layer):
    """A layer whose reference takes the call's own arguments and returns (output, state)."""

    @property
    def group(self) -> str:
        return "state"

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        return self.spec.reference(**history, **parameters)[0], None

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        return {"state": self.spec.reference(**history, **parameters)[1]}

    def precision(self, dtype: torch.dtype) -> torch.dtype:
        state_dtype = getattr(self.spec, "state_dtype", dtype)
        return max(dtype, state_dtype, key=lambda each: torch.finfo(each).eps)


@dataclass(frozen=True)
class Conv(Recurrent):
    bias: bool = True

    method = "causal_conv"

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        return {"x": normal(generator, count, self.spec.channels)}

    def parameters(self, generator: torch.Generator) -> Arguments:
        weight = {"weight": normal(generator, self.spec.channels, self.spec.width) / 2}
        return weight | ({"bias": normal(generator, self.spec.channels)} if self.bias else {})


@dataclass(frozen=True)
class Mamba(Recurrent):
    options: tuple[str, ...] = ("D", "dt_bias", "z")

    method = "mamba2"
    any_float = ("dt",)

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        spec = self.spec
        tokens = {
            "x": normal(generator, count, spec.heads, spec.head_dim),
            "dt": normal(generator, count, spec.heads) - 1,
            "B": normal(generator, count, spec.groups, spec.state_size),
            "C": normal(generator, count, spec.groups, spec.state_size),
        }
        if "z" in self.options:
            tokens["z"] = normal(generator, count, spec.heads, spec.head_dim)
        return tokens

    def parameters(self, generator: torch.Generator) -> Arguments:
        heads = self.spec.heads
        optional = {"D": normal(generator, heads), "dt_bias": normal(generator, heads) / 2}
        # The first head remembers hundreds of tokens, so a wrong state stays visible.
        decay = {"A": -torch.logspace(-2, 0, heads)}
        return decay | {name: value for name, value in optional.items() if name in self.options}


@dataclass(frozen=True)
class Linear(Recurrent):
    method = "linear_attention"

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        spec = self.spec
        return {
            "q": normal(generator, count, spec.heads, spec.key_dim),
            "k": normal(generator, count, spec.heads, spec.key_dim) * spec.key_dim**-0.5,
            "v": normal(generator, count, spec.heads, spec.value_dim),
        }

    def parameters(self, generator: torch.Generator) -> Arguments:
        return {"slopes": torch.logspace(-2.5, -0.3, self.spec.heads)}


@dataclass(frozen=True)
class Delta(Recurrent):
    method = "gated_delta"
    any_float = ("g", "beta")

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        spec = self.spec
        rates = torch.logspace(-2, 0, spec.heads)[:, None]
        decays = normal(generator, count, spec.heads, spec.key_dim if spec.per_channel else 1)
        g = -rates * torch.nn.functional.softplus(decays)
        return {
            "q": normal(generator, count, spec.key_heads, spec.key_dim),
            # Keys lean one way, as they do after SiLU, so each token corrects the ones before it.
            "k": normal(generator, count, spec.key_heads, spec.key_dim) + 0.5,
            "v": normal(generator, count, spec.heads, spec.value_dim),
            "g": g if spec.per_channel else g[..., 0],
            "beta": normal(generator, count, spec.heads).sigmoid(),
        }
