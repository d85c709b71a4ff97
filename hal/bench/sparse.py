"""hal on the two parts of DeepSeek's sparse attention: selecting entries, and attending to them.

Both have an fp8 cache. As for dense attention, `call` leaves out the cache write, and `whole`
has it.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import hal
from hal.bench.attention import NOPE, Attending
from hal.bench.check import ATTENTION_BOUND, Check, sampled_rows, worst_error
from hal.bench.draw import Draw
from hal.bench.floor import LATENT, ROPE
from hal.bench.mixers import LAYER
from hal.bench.workloads import Workload
from hal.ops.entries import EntrySpec
from hal.ops.paged import Write

FP8 = torch.float8_e4m3fn
CHECKED_TOKENS = 8  # of a row
SELECTION_BOUND = 5e-3  # Hopper's 8-bit products keep about 14 bits of their sums


def chosen_entries(w: Workload, draw: Draw) -> Tensor:
    """int32 [T, top_k]: a random selection for each token, in the form that an indexer gives."""
    top_k, rows = w.shape["top_k"], []
    for new, past in zip(w.new, w.past, strict=True):
        visible = draw.ints(range(past + 1, past + new + 1))[:, None]
        entries = torch.arange(max(past + new, top_k), device=draw.device)
        luck = draw.uniform(new, len(entries)).masked_fill_(entries >= visible, -1)
        chosen = luck.topk(top_k, sorted=False).indices.sort().values.int()
        rows.append(chosen.masked_fill_(chosen >= visible, -1))
    return torch.cat(rows)


def sampled_tokens(w: Workload) -> Iterator[tuple[list[int], list[int], slice]]:
    """For each sampled row: some of its tokens, how many keys each sees, and the row's keys."""
    tokens, keys = (list(accumulate(lengths, initial=0)) for lengths in (w.new, w.keys))
    for row in sampled_rows(w):
        own = torch.linspace(0, w.new[row] - 1, CHECKED_TOKENS).long().unique()
        visible = w.past[row] + own + 1
        yield (tokens[row] + own).tolist(), visible.tolist(), slice(keys[row], keys[row + 1])


class IndexerInputs:
    """What hal and its peer both select from, and the check of what they select."""

    def __init__(self, w: Workload, draw: Draw) -> None:
        heads, dim, top_k = (w.shape[key] for key in ("heads", "dim", "top_k"))
        self.workload, self.spec = w, hal.Indexer(heads, dim, top_k, cache_dtype=FP8)
        self.q, self.k = draw.normal(sum(w.new), heads, dim), draw.normal(sum(w.keys), dim)
        self.weights = draw.normal(sum(w.new), heads, dtype=torch.float32)

    def error(self, chosen: Tensor) -> float:
        """How far the best score that was left out lies above the worst that was kept, in
        standard deviations of its token's scores. It is infinite for a malformed selection."""
        worst = 0.0
        for tokens, visible, keys in sampled_tokens(self.workload):
            scores = self.spec.scores(self.q[tokens], self.k[keys], self.weights[tokens])
            for token, count, own in zip(tokens, visible, scores, strict=True):
                worst = max(worst, _shortfall(chosen[token], own[:count]))
        return worst


def _shortfall(chosen: Tensor, scores: Tensor) -> float:
    kept = torch.isin(torch.arange(len(scores), device=scores.device), chosen)
    count = min(len(chosen), len(scores))
    if kept.sum() != count or (chosen == -1).sum() != len(chosen) - count:
        return math.inf
    return 0.0 if kept.all() else float((scores[~kept].max() - scores[kept].min()) / scores.std())


class SparseInputs:
    """The same for attention: MLA's absorbed form, over random entries."""

    def __init__(self, w: Workload, draw: Draw) -> None:
        heads, width = w.shape["heads"], LATENT + ROPE
        self.workload, self.indices = w, chosen_entries(w, draw)
        self.spec = hal.SparseAttention(
            heads,
            kv_heads=1,
            head_dim=width,
            value_dim=LATENT,
            scale=(NOPE + ROPE) ** -0.5,
            top_k=w.shape["top_k"],
            shared_kv=True,
            cache_dtype=FP8,
            rope_dim=ROPE,
        )
        self.q, self.k = draw.normal(sum(w.new), heads, width), draw.normal(sum(w.keys), 1, width)

    def error(self, out: Tensor) -> float:
        pairs = []
        for tokens, _, keys in sampled_tokens(self.workload):
            want, _ = self.spec.reference(
                self.q[tokens], self.k[keys], indices=self.indices[tokens]
            )
            pairs.append((out[tokens], want))
        return worst_error(pairs)


class _OverEntries(Attending):
    @abstractmethod
    def call(self, k: Tensor | None = None) -> None: ...

    def _open_entries(self, spec: EntrySpec, k: Tensor) -> None:
        """Write every row's keys to shuffled pages. No public call writes entries alone."""
        rows = zip(self._open(spec), k.split(self.workload.keys), strict=True)
        context = self.runtime._context
        cache, kernel = (
            context.layers[LAYER].cache,
            context.layer_sets[LAYER].choice.kernels["write"],
        )
        for locations, keys in rows:
            write = Write({"k": keys}, {"k": None}, locations.int(), dense=True)
            kernel.run(None, write, cache, self.runtime.workspace)
        self.whole = partial(self.call, self._new_tokens(k))


class Selecting(_OverEntries):
    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        self.inputs = IndexerInputs(w, self.draw)
        self.out = self.inputs.q.new_empty(sum(w.new), w.shape["top_k"], dtype=torch.int32)
        self._open_entries(self.inputs.spec, self.inputs.k)

    def call(self, k: Tensor | None = None) -> None:
        self.step.select(LAYER, self.inputs.q, k, self.inputs.weights, out=self.out)

    def _spoil(self) -> None:
        self.out.fill_(-2)

    def _inspect(self) -> None:
        self.finite &= (self.out >= -1).all()

    def check(self) -> Check:
        return Check({"output": self.inputs.error(self.out)}, SELECTION_BOUND, bool(self.finite))


class Sparse(_OverEntries):
    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        self.inputs = SparseInputs(w, self.draw)
        self.out = self.inputs.q.new_empty(sum(w.new), w.shape["heads"], LATENT)
        self._open_entries(self.inputs.spec, self.inputs.k)

    def call(self, k: Tensor | None = None) -> None:
        inputs = self.inputs
        self.step.sparse_attention(LAYER, inputs.q, k, indices=inputs.indices, out=self.out)

    def check(self) -> Check:
        return Check({"output": self.inputs.error(self.out)}, ATTENTION_BOUND, bool(self.finite))
