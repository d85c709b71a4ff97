"""The fixed workloads. Activations are bfloat16, recurrent state float32."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from hal import HalError


@dataclass(frozen=True)
class Workload:
    family: str
    name: str
    new: tuple[int, ...]  # tokens to compute, per row
    past: tuple[int, ...]  # tokens already cached, per row
    shape: dict[str, int]

    @property
    def id(self) -> str:
        return f"{self.family}/{self.name}"

    @property
    def layer(self) -> str:
        return self.family.partition("-")[0]

    @property
    def phase(self) -> str:
        return self.family.partition("-")[2]

    @property
    def recurrent(self) -> bool:
        return self.layer in ("mamba2", "lightning", "delta", "kda", "conv")

    @property
    def keys(self) -> tuple[int, ...]:
        """How many keys each row of an attention workload reads."""
        if self.family == "mla-context":
            return self.past
        return tuple(new + past for new, past in zip(self.new, self.past, strict=True))

    def reduced(self) -> "Workload":
        """The same kind of batch with few rows, tokens and heads, for a CPU."""
        count = max(1, len(self.new).bit_length() - 1)
        rows = [*range(count - 1), -1]  # a mixed batch has its long row last

        def shorter(lengths: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(min(lengths[row], 9), lengths[row] // 32) for row in rows)

        caps = {"heads": max(2, self.shape.get("heads", 0) // 32), "kv_heads": 1, "groups": 2}
        caps |= {"key_heads": 1, "channels": 320, "top_k": 32}
        shape = {key: min(size, caps.get(key, size)) for key, size in self.shape.items()}
        past = tuple(self.past[row] for row in rows) if self.recurrent else shorter(self.past)
        return replace(self, new=shorter(self.new), past=past, shape=shape)


def _spread(count: int, low: int, high: int) -> tuple[int, ...]:
    rng = random.Random(0)
    return tuple(rng.randint(low, high) for _ in range(count))


def _load(
    family: str, name: str, new: tuple[int, ...], past: int | tuple[int, ...], **shape: int
) -> Workload:
    return Workload(family, name, new, (past,) * len(new) if isinstance(past, int) else past, shape)


NEMOTRON = {"heads": 128, "dim": 64, "state": 128, "groups": 8}
MINIMAX = {"heads": 64, "dim": 128}
QWEN_NEXT = {"heads": 32, "key_heads": 16, "dim": 128}
KIMI = {"heads": 32, "key_heads": 32, "dim": 128}
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "page": 16}
INDEXER = {"heads": 64, "dim": 128, "top_k": 2048, "page": 64}  # DeepSeek-V3.2's, as the next is
SPARSE_MLA = {"heads": 128, "top_k": 2048, "page": 64}
LONG_CONTEXTS = [
    ("decode", "b32x65536", (1,) * 32, 65535),
    ("prefill", "1x2048", (2048,), 0),
    ("prefill", "1x2048-on-131072", (2048,), 131072),
]
PREFILLS = {"1x8192": (8192,), "8x2048": (2048,) * 8, "64-ragged": _spread(64, 16, 496)}

WORKLOADS = [
    *(_load("mamba2-prefill", name, new, 100, **NEMOTRON) for name, new in PREFILLS.items()),
    _load("mamba2-prefill", "1x8192-tp8", (8192,), 100, heads=16, dim=64, state=128, groups=1),
    *(_load("mamba2-decode", f"b{b}", (1,) * b, 100, **NEMOTRON) for b in (8, 64, 256)),
    _load("mamba2-verify", "b64x4", (4,) * 64, 100, **NEMOTRON),
    _load("conv-prefill", "8x2048", PREFILLS["8x2048"], 100, channels=10240, width=4),
    _load("conv-decode", "b256", (1,) * 256, 100, channels=10240, width=4),
    *(_load("lightning-prefill", name, new, 100, **MINIMAX) for name, new in PREFILLS.items()),
    *(_load("lightning-decode", f"b{b}", (1,) * b, 100, **MINIMAX) for b in (64, 256)),
    *(_load("delta-prefill", name, new, 100, **QWEN_NEXT) for name, new in PREFILLS.items()),
    *(_load("delta-decode", f"b{b}", (1,) * b, 100, **QWEN_NEXT) for b in (64, 256)),
    _load("delta-verify", "b64x4", (4,) * 64, 100, **QWEN_NEXT),
    _load("kda-prefill", "8x2048", PREFILLS["8x2048"], 100, **KIMI),
    _load("mla-prefill", "4x4096", (4096,) * 4, 0, heads=16, qk=192, v=128),
    _load("mla-prefill", "4x4096-d256", (4096,) * 4, 0, heads=8, qk=256, v=256),
    _load("mla-context", "4x512-on-8192", (512,) * 4, 8192, heads=16, qk=192, v=128),
    *(_load("mla-decode", f"b64-h{h}", (1,) * 64, 4095, heads=h, page=64) for h in (16, 128)),
    _load("mla-decode", "b32x65536", (1,) * 32, 65535, heads=128, page=64),
    _load("gqa-prefill", "4x4096", (4096,) * 4, 0, **LLAMA),
    _load("gqa-decode", "b64x4096", (1,) * 64, 4095, **LLAMA),
    _load("gqa-decode", "b1x32768", (1,), 32767, **LLAMA),
    _load("gqa-decode", "b64-skewed", (1,) * 64, (32767, *_spread(63, 64, 2048)), **LLAMA),
    _load("gqa-mixed", "63+1x1024", (1,) * 63 + (1024,), (4095,) * 63 + (3072,), **LLAMA),
    *(
        _load(f"select-{phase}", name, new, past, **INDEXER)
        for phase, name, new, past in LONG_CONTEXTS
    ),
    _load("select-prefill", "1x2048-on-8192", (2048,), 8192, **INDEXER),
    *(
        _load(f"sparse-{phase}", name, new, past, **SPARSE_MLA)
        for phase, name, new, past in LONG_CONTEXTS
    ),
]


def matching(patterns: Sequence[str], names: Iterable[str], noun: str) -> set[str]:
    """The names that match a shell pattern. A pattern that matches none is a typo, so refused."""
    names = list(names)
    found: set[str] = set()
    for pattern in patterns:
        hits = {name for name in names if fnmatchcase(name, pattern)}
        if not hits:
            raise HalError(f"no {noun} matches {pattern!r}; there are: {', '.join(names)}")
        found |= hits
    return found


def choose(patterns: Sequence[str]) -> list[Workload]:
    ids = matching(patterns, (w.id for w in WORKLOADS), "workload")
    return [w for w in WORKLOADS if w.id in ids]


def named(name: str) -> Workload:
    found = choose([name])
    if len(found) > 1:
        raise HalError(f"{name!r} matches {len(found)} workloads, and one is needed")
    return found[0]
