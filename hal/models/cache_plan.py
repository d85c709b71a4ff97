"""Sizing a model's caches from its config.json, without its weights or the device."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hal.cache.budget import Alignment, parse_bytes
from hal.cache.describe import dtype_name
from hal.cache.groups import arrange
from hal.errors import HalError, require_int
from hal.limits import MOST_CONTEXT, MOST_DRAFTS, Limits
from hal.models import report
from hal.models.capacity import Capacity
from hal.models.config.fields import parse_dtype
from hal.models.config.source import load
from hal.models.description import Description
from hal.ops.base import FLOATS, Spec
from hal.ops.paged import QUANTISED
from hal.plugins.driver import Driver
from hal.plugins.selection import for_layout


@dataclass(frozen=True)
class CachePlan:
    """One rank's caches. `driver.open(plan.layers, limits, **plan.options)` allocates them."""

    layers: dict[str, Spec]
    options: dict[str, Any]
    report: dict[str, Any]
    """What `hal plan --json` prints."""


def plan_cache(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    memory: int | str | None = None,
    driver: str | Driver | None = None,
    dtype: torch.dtype | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    context: int | None = None,
    sequences: int | None = None,
    drafts: int = 0,
    tensor_parallel: int = 1,
    page_size: int | None = None,
    align: int | str | None = None,
) -> CachePlan:
    """Plan one rank's caches. Nothing is allocated, and no device is touched.

    Args:
        config: A config.json, its folder, a model's name on the Hub, or the parsed object.
        memory: One rank's budget for caches, such as "40GiB".
        driver: Whose layout to use, present or not. By default, the one `hal.select` would take.
        dtype: Of activations. By default the model's, or bfloat16 if it states none.
        cache_dtype: Of keys and values, or of MLA's latent. By default `dtype`.
        context: Tokens in a sequence. By default the model's most, or less if that does not fit.
        sequences: By default as many as fit in `memory`, or one without it.
        drafts: `Limits.drafts`, which sizes the rings.
        tensor_parallel: Ranks that share the heads.
        page_size, align: As in `Driver.open`.
    """
    budget = None if memory is None else parse_bytes("memory", memory)
    drafts = require_int("drafts", drafts, 0, MOST_DRAFTS)
    ranks = require_int("tensor_parallel", tensor_parallel)
    context = None if context is None else require_int("context", context, most=MOST_CONTEXT)
    sequences = None if sequences is None else require_int("sequences", sequences)
    chosen = driver if isinstance(driver, Driver) else for_layout(driver)
    stored = None
    if cache_dtype == "fp8" and chosen.fp8_dtype:
        stored = chosen.fp8_dtype
    elif cache_dtype is not None:
        stored = parse_dtype("cache_dtype", cache_dtype, FLOATS + QUANTISED)
    if not isinstance(config, str | os.PathLike | Mapping):
        raise HalError(f"config must be a path, a name on the Hub or a dict, not {config!r:.80}")

    model = Description.read(config if isinstance(config, Mapping) else load(config))
    stated = model.dtype if dtype is None else parse_dtype("dtype", dtype)
    working = stated or torch.bfloat16
    specs = model.specs(ranks=ranks, cache_dtype=None if stored == working else stored)
    shared = model.shared()
    most = context or min(model.context or MOST_CONTEXT, MOST_CONTEXT)
    limits = Limits(rows=1, tokens=1 + drafts, context=most, drafts=drafts)
    _, groups = arrange(
        specs,
        driver=chosen,
        limits=limits,
        dtype=working,
        shared=shared,
        regrouped={},
        page_size=page_size,
    )
    alignment = Alignment.asked(align, chosen.aligns_every_part)
    capacity = Capacity(groups=groups, align=alignment, drafts=drafts)
    widest = capacity.widest

    length, counts = most, None
    if budget is not None:
        length = context or max(1, capacity.longest(budget, sequences or 1, most))
        capacity.require(budget, sequences or 1, length)
        sequences = sequences or capacity.most_sequences(budget, length)
    known = bool(context or model.context or (budget and widest))
    if known or not widest:
        sequences = sequences or 1
        counts = capacity.counts(sequences, length, budget)
    elif sequences:
        raise HalError("the configuration lacks max_position_embeddings: give a context")

    pool = None
    if counts and sequences:
        pool = capacity.pool(
            limits,
            contiguous=chosen.contiguous_parts,
            memory=budget,
            sequences=sequences,
            context=length,
        )

    notes = list(_notes(model, capacity, None if context or not known else length))
    if stated is None:
        notes.append("The configuration lacks dtype and torch_dtype, so this plan is for bfloat16.")
    if not widest and (stored or page_size):
        notes.append("This model has no paged cache for a cache dtype or page size to apply to.")
    figures = {
        "model_type": model.model_type,
        "driver": chosen.name,
        "dtype": dtype_name(working),
        "tensor_parallel": ranks,
        "drafts": drafts,
        **report.rates(groups, working),
        "memory": budget,
        "context": length if known else None,
        "sequences": sequences,
        "tokens": counts[widest.name] * widest.page_size if counts and widest else None,
        "align": capacity.align.whole,
        **report.totals(groups, counts, capacity.align),
        "pool": pool,
        "groups": {
            name: {
                "unit": group.unit,
                "page_size": group.page_size if group.paged else None,
                "window": None if group.chunk else group.window,
                "chunk": group.chunk,
                "bytes": report.group_bytes(group),
                "per_sequence": capacity.units(group, length) if counts else None,
                "count": counts[name] if counts else None,
            }
            for name, group in groups.items()
        },
        "layers": report.alike_layers(groups, working, capacity.align),
        "runnable": True,
        "notes": notes,
    }
    paged = [name for name, group in groups.items() if group.paged]
    options = {
        "dtype": working,
        "shared": shared,
        "page_size": {name: groups[name].page_size for name in paged},
        "num_pages": counts and {name: counts[name] for name in paged},
        "num_slots": sequences,
        "memory": budget,
        "align": align,
    }
    return CachePlan(layers=specs, options=options, report=figures)


def _notes(model: Description, capacity: Capacity, chosen: int | None) -> Iterator[str]:
    """`chosen` is the context, if the planner chose one."""
    if count := model.prediction_layers:
        yield f"Multi-token prediction layers are left out: the model has {count}."
    if chosen and chosen != model.context:
        own = f"the model's is {model.context}" if model.context else "the model states none"
        yield f"The context is the longest that fits; {own}."
    if any(group.window for group in capacity.groups.values()):
        yield "Windows and chunks are sized for decode. Prefill needs pages for its new tokens too."
