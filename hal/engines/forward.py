"""Run one scheduled step: describe it to hal, cut it into micro-batches, collect the logits."""

import torch
from torch import Tensor

import hal
from hal.engines.mixers import Model
from hal.engines.scheduler import Row


def forward(
    model: Model, runtime: hal.Runtime, rows: list[Row], parts: int, has_state: bool
) -> Tensor:
    """Return the logits of each row's last `samples` tokens, in row order."""
    batch = hal.Batch(
        past=[row.request.past for row in rows],
        new=[len(row.tokens) for row in rows],
        pages={name: [row.lease.pages[name] for row in rows] for name in rows[0].lease.pages}
        or None,
        slots=[row.lease.slot for row in rows] if has_state else None,
        drafts=[row.drafts for row in rows],
    )
    tokens: list[int] = []
    positions: list[int] = []
    sampled: list[int] = []
    for row in rows:
        tokens += row.tokens
        positions += range(row.request.past, row.request.past + len(row.tokens))
        sampled += range(len(tokens) - row.samples, len(tokens))

    def upload(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=model.module.device)

    logits = []
    step = None
    for lane, (part, span) in enumerate(batch.split(parts)):
        step = runtime.plan(part, lane=lane, after=step)
        keep = [index - span.start for index in sampled if span.start <= index < span.stop]
        logits.append(
            model.logits(step, upload(tokens[span]), upload(positions[span]), upload(keep))
        )
    return torch.cat(logits)
