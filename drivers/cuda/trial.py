"""A few small steps on a library's kernel, before `open` accepts it.

They make the library compile and load what it needs, and show what no version number does: a build
without some feature, a missing compiler, or results that differ from the plain-torch kernels'.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import QUANTISED, Kernel, Setup, spans

from .joined import JOINED, halves

LAYER = "trial"
LIMITS = hal.Limits(rows=2, tokens=192, context=192, drafts=1)
STEPS = ([0, 0], [140, 21]), ([140, 21], [1, 1]), ([141, 22], [2, 1]), ([143, 23], [3, 40])
RAGGED_STEP = hal.Batch([0, 0], [70, 9], keys=[150, 9])
WINDOW = 37  # short enough to hide some of these steps' keys
TOP_K = 100  # and few enough for plain torch to be quick
TOLERANCE = 0.05  # relative for a token's output, absolute for an LSE: far above rounding
QUIET_SECONDS = 2.0  # before the user is told

_log = logging.getLogger(__name__)
_trying = ContextVar("trying", default=False)
_passed: WeakKeyDictionary[hal.Driver, set[tuple[Any, ...]]] = WeakKeyDictionary()


def failure(kernel: type[Kernel[Any]], setup: Setup[Any], *, joined: bool) -> str | None:
    """With `joined`, MLA's parts are bound as the halves of one tensor."""
    job = kernel, setup.spec, setup.dtype, setup.page_size
    passed = _passed.setdefault(setup.driver, set())
    if _trying.get() or job in passed:
        return None
    token = _trying.set(True)
    try:
        with _announced(kernel.name, setup.spec):
            found = _results(setup, [f"+{kernel.name}", "torch-*"], joined)
        expected = _results(setup, ["torch-*"], joined)
    except Exception as error:  # a library raises what it likes
        return f"its trial raised {type(error).__name__}: {' '.join(str(error).split()):.400}"
    finally:
        _trying.reset(token)
    for (out, lse), (want, want_lse) in zip(found, expected):
        size = want.flatten(1).norm(dim=1).clamp(min=1e-6)  # a token without keys gives 0 and -inf
        error_of_out = (out - want).flatten(1).norm(dim=1) / size
        error_of_lse = (lse - want_lse).abs().masked_fill(lse == want_lse, 0)
        for name, errors in ("output", error_of_out), ("LSE", error_of_lse):
            if not (worst := float(errors.max())) <= TOLERANCE:
                return f"in a trial its {name} was off by {worst:.2g}"
    passed.add(job)
    return None


@contextmanager
def _announced(name: str, spec: hal.Spec) -> Iterator[None]:
    message = "Preparing %s for %s. Its library may compile for minutes, and keeps the result."
    timer = threading.Timer(QUIET_SECONDS, _log.warning, (message, name, spec))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _indices(spec: Any, past: list[int], new: list[int], generator: torch.Generator) -> Tensor:
    """With repeats, with padding anywhere, and with nothing else for the last token."""
    visible = torch.from_numpy(spec.visible(spans(np.array(past), np.array(new))))[:, None]
    drawn = torch.rand(2, len(visible), spec.top_k, generator=generator, device="cpu")
    indices = (drawn[0] * visible).int().masked_fill((drawn[1] < 0.2) | (visible == 0), -1)
    indices[-1] = -1
    return indices


def _results(setup: Setup[Any], kernels: list[str], joined: bool) -> list[tuple[Tensor, Tensor]]:
    """(output, LSE) of each step. What the steps do not own holds NaN."""
    spec, generator = setup.spec, torch.Generator().manual_seed(0)
    if isinstance(spec, hal.Attention) and spec.window:
        spec = replace(spec, window=min(spec.window, WINDOW))
    if isinstance(spec, hal.SparseAttention) and spec.top_k:
        spec = replace(spec, top_k=min(spec.top_k, TOP_K))

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        drawn = torch.randn(shape, generator=generator, device="cpu") * scale
        return drawn.to(setup.driver.device, setup.dtype)

    def queries(tokens: int, width: int) -> Tensor:
        return normal(tokens, spec.heads, width, scale=width**-0.5 / spec.softmax_scale)

    options: dict[str, Any] = {"dtype": setup.dtype, "kernels": kernels, "fallbacks": True}
    if isinstance(spec, hal.RaggedAttention):
        step = setup.driver.open({LAYER: spec}, LIMITS, **options).plan(RAGGED_STEP)
        k, v = (normal(160, spec.kv_heads, width) for width in (spec.head_dim, spec.out_dim))
        k[-1] = v[-1] = torch.nan
        out, lse = step.ragged_attention(LAYER, queries(79, spec.head_dim), k, v, return_lse=True)
        return [(out.float(), lse)]

    pages = 2 * -(-LIMITS.context // setup.page_size)
    options |= {"page_size": setup.page_size, "context_chunk": LIMITS.context}
    if joined and JOINED not in setup.driver.layout(spec, LIMITS, setup.dtype, setup.page_size):
        runtime = setup.driver.open({LAYER: spec}, LIMITS, **options)
        shape = pages, setup.page_size, spec.latent_dim + spec.rope_dim
        whole = torch.empty(shape, dtype=setup.dtype, device=setup.driver.device)
        runtime.bind({LAYER: halves(whole, spec)})
    else:
        runtime = setup.driver.open({LAYER: spec}, LIMITS, num_pages=pages, **options)
    for part in runtime.caches[LAYER].values():
        part.view(torch.uint8).fill_(0xFF)
    tables, results = [range(1, pages, 2), range(0, pages, 2)], []
    for past, new in STEPS:
        step, tokens = runtime.plan(hal.Batch(past, new, tables)), sum(new)
        if isinstance(spec, hal.LatentAttention):
            rank = spec.latent_dim
            q = queries(tokens, spec.nope_dim), queries(tokens, spec.rope_dim)
            kv = normal(tokens, rank), normal(tokens, spec.rope_dim)
            up = (normal(spec.heads, n, rank) / rank**0.5 for n in (spec.nope_dim, spec.value_dim))
            out, lse = step.latent_attention(LAYER, *q, *kv, *up, return_lse=True)
        elif isinstance(spec, hal.SparseAttention):
            indices = _indices(spec, past, new, generator).to(setup.driver.device)
            sinks = normal(spec.heads) if spec.sinks else None
            stored = (normal(tokens, *shape) for shape in spec.vectors().values())
            out, lse = step.sparse_attention(
                LAYER,
                queries(tokens, spec.head_dim),
                *stored,
                indices=indices,
                sinks=sinks,
                return_lse=True,
            )
        else:
            k, v = (normal(tokens, spec.kv_heads, width) for width in (spec.head_dim, spec.out_dim))
            more: dict[str, Any] = {"sinks": normal(spec.heads) if spec.sinks else None}
            if spec.cache_dtype in QUANTISED:
                more |= {"k_scale": 0.5, "v_scale": 0.25}
            q_all = queries(tokens, spec.head_dim)
            out, lse = step.attention(LAYER, q_all, k, v, **more, return_lse=True)
        results.append((out.float(), lse))
    return results
