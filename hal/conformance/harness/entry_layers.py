"""The layers for long contexts: the indexer, sparse attention and the compressor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layers import Arguments, Layer, Result, Tokens, last, normal

PADDING = (-1, -1, -7, -(2**31))


@dataclass(frozen=True)
class Entries(Layer):
    """A layer whose cache holds the vectors of each token that completes an entry."""

    @property
    def group(self) -> str:
        return f"window-{self.window}" if self.window else "full"

    @property
    def window(self) -> int | None:
        reach: int | None = self.spec.reach
        return reach

    def exported(self, history: Tokens, parameters: Arguments) -> dict[str, Tensor]:
        ratio, length = self.spec.tokens_per_entry, len(next(iter(history.values())))
        kept = slice(self.first_seen(length) + ratio - 1, None, ratio)
        return dict(self.spec.encode({name: history[name][kept] for name in self.spec.vectors()}))

    def unpacked(self, parts: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return dict(self.spec.decode(parts, dtype))


@dataclass(frozen=True)
class Select(Entries):
    """Its inputs are small whole numbers. Scores are then exact in every type, and often equal."""

    method = "select"
    any_float = ("weights",)

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        def whole(most: int, *shape: int) -> Tensor:
            return torch.randint(-most, most + 1, (count, *shape), generator=generator).float()

        spec = self.spec
        return {
            "q": whole(2, spec.heads, spec.head_dim),
            "k": whole(2, spec.head_dim),
            "weights": (whole(2, spec.heads) + 1) / 4,
        }

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        q, weights = (last(history[name], new) for name in ("q", "weights"))
        return self.spec.reference(q, history["k"], weights), None


@dataclass(frozen=True)
class Sparse(Entries):
    """Its indices come in any order, with repeats, and with padding among them."""

    method = "sparse_attention"
    has_lse = True

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        return self.tokens_after(generator, 0, count)

    def tokens_after(self, generator: torch.Generator, past: int, count: int) -> Tokens:
        spec = self.spec
        shapes = {"q": (spec.heads, spec.head_dim), **spec.vectors()}
        tokens = {name: normal(generator, count, *shape) for name, shape in shapes.items()}
        if spec.top_k:
            visible = spec.visible(torch.arange(past, past + count))[:, None]
            drawn = torch.randint(1 << 30, (3, count, spec.top_k), generator=generator)
            padding = torch.tensor(PADDING)[drawn[0] % len(PADDING)]
            is_padding = (drawn[1] % 5 == 0) | (visible == 0)
            tokens["indices"] = padding.where(is_padding, drawn[2] % visible.clamp(min=1)).int()
        return tokens

    def parameters(self, generator: torch.Generator) -> Arguments:
        return {"sinks": 1 + normal(generator, self.spec.heads)} if self.spec.sinks else {}

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        indices = {"indices": last(history["indices"], new)} if self.spec.top_k else {}
        stored = (history[name] for name in self.spec.vectors())
        return self._reference(last(history["q"], new), *stored, **indices, **parameters)


@dataclass(frozen=True)
class Compress(Entries):
    method = "compress"

    def tokens(self, generator: torch.Generator, count: int) -> Tokens:
        return {name: normal(generator, count, *x) for name, x in self.spec.vectors().items()}

    def parameters(self, generator: torch.Generator) -> Arguments:
        spec = self.spec
        return {"bias": normal(generator, spec.ratio, spec.width)} if spec.gated else {}

    def expected(self, history: Tokens, parameters: Arguments, new: int) -> Result:
        return self.spec.reference(**history, **parameters), None
