"""hal on an attention workload. These calls can be repeated, so one step serves every replay.

The peers only attend. So `call` leaves out the cache write and MLA's projections, and `whole`,
where there is more to a layer, has them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import hal
from hal.bench.check import ATTENTION_BOUND, Check, sampled_rows, worst_error
from hal.bench.draw import Draw
from hal.bench.floor import LATENT, ROPE
from hal.bench.mixers import LAYER
from hal.bench.timer import Trial
from hal.bench.workloads import Workload

NOPE = VALUE = 128  # MLA's head widths outside the cache


class Attending(ABC):
    runtime: hal.Runtime
    step: hal.Step
    out: Tensor
    lse: Tensor | None = None
    whole: Callable[[], None] | None = None

    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        self.workload, self.driver, self.kernels = w, driver, kernels
        self.draw = Draw(driver.device)
        self.limits = hal.Limits(rows=len(w.new), tokens=sum(w.new), context=max(w.keys))
        self.finite = torch.ones((), dtype=torch.bool, device=driver.device)

    @abstractmethod
    def call(self) -> None: ...

    @abstractmethod
    def check(self) -> Check: ...

    def _open(self, spec: hal.Spec) -> list[Tensor]:
        """Plan the step on shuffled pages. Gives the locations of each row's keys."""
        w, size = self.workload, self.workload.shape["page"]
        counts = [-(-keys // size) for keys in w.keys]
        self.runtime = self.driver.open(
            {LAYER: spec},
            self.limits,
            dtype=torch.bfloat16,
            page_size=size,
            num_pages=sum(counts) + 1,
            kernels=self.kernels,
        )
        tables = self.draw.shuffled(sum(counts)).long().split(counts)
        pages = [table.tolist() for table in tables]
        self.step = self.runtime.plan(hal.Batch(list(w.past), list(w.new), pages))
        offsets = torch.arange(size, device=self.driver.device)
        return [
            (table[:, None] * size + offsets).flatten()[:keys]
            for table, keys in zip(tables, w.keys, strict=True)
        ]

    def _new_tokens(self, x: Tensor) -> Tensor:
        """Of a tensor that has every row's keys or values."""
        w = self.workload
        return torch.cat([row[past:] for row, past in zip(x.split(w.keys), w.past, strict=True)])

    def trial(self) -> Trial:
        return Trial(self.call, self._spoil, self._inspect)

    def whole_trial(self) -> Trial | None:
        return self.whole and Trial(self.whole, self._spoil, self._inspect)

    def _spoil(self) -> None:
        self.out.fill_(torch.nan)

    def _inspect(self) -> None:
        self.finite &= self.out.isfinite().all()


class Dense(Attending):
    """Attention to all keys, of which a few heads are checked."""

    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        count = w.shape["heads"]
        self.heads = self.draw.ints(sorted({0, count // 3, count - 1})).long()

    @abstractmethod
    def reference(self, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """Output and LSE of one row's sampled heads."""

    def _open_paged(self, spec: hal.Attention | hal.LatentAttention, k: Tensor, v: Tensor) -> None:
        counts = self.workload.keys
        for row in zip(k.split(counts), v.split(counts), self._open(spec), strict=True):
            self.runtime.write(LAYER, *row)

    def check(self) -> Check:
        w = self.workload
        queries, keys = (list(accumulate(lengths, initial=0)) for lengths in (w.new, w.keys))
        outs, lses = [], []
        for row in sampled_rows(w):
            span = slice(queries[row], queries[row + 1])
            out, lse = self.reference(span, slice(keys[row], keys[row + 1]))
            outs.append((self.out[span, self.heads], out))
            if self.lse is not None:
                lses.append((self.lse[span, self.heads], lse))
        errors = {"output": worst_error(outs)} | ({"lse": worst_error(lses)} if lses else {})
        return Check(errors, ATTENTION_BOUND, bool(self.finite))


class Grouped(Dense):
    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        h, kv_heads, d = (w.shape[key] for key in ("heads", "kv_heads", "dim"))
        self.spec = hal.Attention(h, kv_heads, d)
        self.q = self.draw.normal(sum(w.new), h, d)
        self.k, self.v = (self.draw.normal(sum(w.keys), kv_heads, d) for _ in range(2))
        self.out = torch.empty_like(self.q)
        self.kv_heads = self.heads // (h // kv_heads)
        self._open_paged(self.spec, self.k, self.v)
        self.whole = partial(self.call, self._new_tokens(self.k), self._new_tokens(self.v))

    def call(self, k: Tensor | None = None, v: Tensor | None = None) -> None:
        self.step.attention(LAYER, self.q, k, v, out=self.out)

    def reference(self, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        k, v = self.k[keys, self.kv_heads], self.v[keys, self.kv_heads]
        return self.spec.reference(self.q[queries, self.heads], k, v)


class Expanded(Dense):
    """MLA with expanded heads: causal over the new tokens, or not causal over cached context."""

    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        h, qk, dv = (w.shape[key] for key in ("heads", "qk", "v"))
        self.spec = hal.RaggedAttention(h, h, qk, dv, causal=w.phase == "prefill")
        self.q = self.draw.normal(sum(w.new), h, qk)
        self.k, self.v = (self.draw.normal(sum(w.keys), h, width) for width in (qk, dv))
        self.out = self.q.new_empty(sum(w.new), h, dv)
        layers = {LAYER: self.spec}
        self.runtime = driver.open(layers, self.limits, dtype=torch.bfloat16, kernels=kernels)
        self.step = self.runtime.plan(hal.Batch([0] * len(w.new), list(w.new), keys=list(w.keys)))

    def call(self) -> None:
        _, self.lse = self.step.ragged_attention(
            LAYER, self.q, self.k, self.v, out=self.out, return_lse=True
        )

    def reference(self, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        k, v = self.k[keys, self.heads], self.v[keys, self.heads]
        return self.spec.reference(self.q[queries, self.heads], k, v)


class Absorbed(Dense):
    """MLA decode. Every call writes the same new token to the same place."""

    def __init__(self, w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> None:
        super().__init__(w, driver, kernels)
        h, rows, normal = w.shape["heads"], len(w.new), self.draw.normal
        self.spec = hal.LatentAttention(h, LATENT, NOPE, ROPE, VALUE)
        self.q_nope, self.q_rope = normal(rows, h, NOPE), normal(rows, h, ROPE)
        # Scaled so that the absorbed queries have unit variance, as the peers' queries do.
        self.w_uk = normal(h, NOPE, LATENT) * NOPE**-0.5
        self.w_uv = normal(h, VALUE, LATENT) * LATENT**-0.5
        self.latent, self.rope = normal(sum(w.keys), LATENT), normal(sum(w.keys), ROPE)
        self.out = self.q_nope.new_empty(rows, h, VALUE)
        self._open_paged(self.spec, self.latent, self.rope)
        # The new tokens differ from what the cache was filled with, so the check sees the write.
        self.new_latent, self.new_rope = normal(rows, LATENT), normal(rows, ROPE)
        last = self.draw.ints(accumulate(w.keys)).long() - 1
        self.latent[last], self.rope[last] = self.new_latent, self.new_rope
        self._inner = self._record_absorbed()
        self.whole = self.call if self._inner else None

    def call(self) -> None:
        inputs = self.q_nope, self.q_rope, self.new_latent, self.new_rope, self.w_uk, self.w_uv
        self.step.latent_attention(LAYER, *inputs, out=self.out)

    def _record_absorbed(self) -> "partial[None] | None":
        """The launch between the projections, which no public call makes alone."""
        chosen = self.runtime._context.layer_sets[LAYER].choice.all
        kernel: Any = next((k for k in chosen if k.setup.role == "absorbed"), None)
        if kernel is None:  # one kernel does it all
            return None
        launches = []
        kernel.run = lambda *args: launches.append(args)
        self.call()
        del kernel.run
        return partial(kernel.run, *launches[0])

    def trial(self) -> Trial:
        if self._inner is None:
            return super().trial()
        attended = self._inner.args[1].out

        def project() -> None:
            self.out.copy_(torch.einsum("thl,hvl->thv", attended, self.w_uv))
            self._inspect()

        return Trial(self._inner, lambda: attended.fill_(torch.nan), project)

    def reference(self, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        q_nope, q_rope = self.q_nope[queries, self.heads], self.q_rope[queries, self.heads]
        w_uk, w_uv = self.w_uk[self.heads], self.w_uv[self.heads]
        return self.spec.reference(q_nope, q_rope, self.latent[keys], self.rope[keys], w_uk, w_uv)


def attending(w: Workload, driver: hal.Driver, kernels: Sequence[str] | None) -> Attending:
    if w.layer == "gqa":
        return Grouped(w, driver, kernels)
    return Absorbed(w, driver, kernels) if w.phase == "decode" else Expanded(w, driver, kernels)
