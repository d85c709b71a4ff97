"""Real models' layers, and a pool's bookkeeping for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

import hal
from hal.cache.groups import arrange
from hal.plugins import Array
from hal.pool.allocator import Chunks
from hal.pool.layout import lay_out
from hal.pool.manager import Manager
from hal.pool.store import Copier, Store
from hal.pool.tokens import Row

GIB, PAGE = 2**30, 16
LIMITS = hal.Limits(rows=256, tokens=8192, context=131072)


@dataclass(frozen=True)
class Hybrid:
    """In bfloat16, with states in float32."""

    attention: hal.Attention
    attention_layers: int
    conv: hal.CausalConv
    state: hal.Mamba2 | hal.GatedDelta
    state_layers: int

    @property
    def layers(self) -> dict[str, hal.Spec]:
        layers: dict[str, hal.Spec] = {}
        for number in range(self.state_layers):
            layers |= {f"{number}.conv": self.conv, f"{number}.state": self.state}
        return layers | {
            f"{number}.attn": self.attention for number in range(self.attention_layers)
        }


MODELS = {
    "Nemotron-H 8B": Hybrid(
        attention=hal.Attention(heads=32, kv_heads=8, head_dim=128),
        attention_layers=4,
        conv=hal.CausalConv(channels=10240, width=4),
        state=hal.Mamba2(heads=128, head_dim=64, state_size=128, groups=8),
        state_layers=24,
    ),
    "Qwen3.5 4B": Hybrid(
        attention=hal.Attention(heads=16, kv_heads=4, head_dim=256),
        attention_layers=8,
        conv=hal.CausalConv(channels=8192, width=4),
        state=hal.GatedDelta(heads=32, key_heads=16, key_dim=128, value_dim=128),
        state_layers=24,
    ),
    "Qwen3.5 27B": Hybrid(
        attention=hal.Attention(heads=24, kv_heads=4, head_dim=256),
        attention_layers=16,
        conv=hal.CausalConv(channels=10240, width=4),
        state=hal.GatedDelta(heads=48, key_heads=16, key_dim=128, value_dim=128),
        state_layers=48,
    ),
}


@dataclass
class Finished:
    """Stands for a step that every layer has run."""

    layers_left: list[str] = field(default_factory=list)


def open_books(layers: Mapping[str, hal.Spec], memory: int, limits: hal.Limits = LIMITS) -> Manager:
    _, groups = arrange(
        layers,
        driver=hal.select("cpu"),
        limits=limits,
        dtype=torch.bfloat16,
        shared={},
        regrouped={},
        page_size=PAGE,
    )
    layout = lay_out(groups, limits, memory, contiguous=False)
    return Manager(Store(layout, Chunks(0, layout), Copier()), limits, close=lambda step: None)


def step(books: Manager, rows: Iterable[Row]) -> None:
    books.plan(rows, submit=lambda batch: Finished())


def prefill(books: Manager, sequence: hal.Sequence, prompt: Array) -> None:
    while sequence.length < len(prompt):
        step(books, [(sequence, prompt[sequence.length :][: LIMITS.tokens])])


def serve(books: Manager, prompt: Array) -> None:
    sequence = books.admit(prompt)
    prefill(books, sequence, prompt)
    books.release(sequence)
