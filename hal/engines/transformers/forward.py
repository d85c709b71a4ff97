"""Run one scheduled step: describe it to hal, replay it or cut it, and collect the logits."""

import torch
from torch import Tensor

import hal
from hal.engines.transformers import graphs
from hal.engines.transformers.model import PackedModel
from hal.engines.transformers.scheduler import Row


class Forward:
    """A model on one runtime. Each of the runtime's lanes takes a micro-batch."""

    def __init__(self, model: PackedModel, runtime: hal.Runtime, eager: bool) -> None:
        self.runtime, self._model = runtime, model
        replays = runtime.limits.lanes == 1 and not eager
        self._graphs = graphs.Graphs(model, runtime) if replays else None

    def __call__(self, rows: list[Row]) -> Tensor:
        """Return the logits of each row's last `samples` tokens, in row order."""
        new = [len(row.tokens) for row in rows]
        batch = hal.Batch(
            past=[row.request.past for row in rows],
            new=new,
            pages={name: [row.lease.pages[name] for row in rows] for name in rows[0].lease.pages}
            or None,
            slots=[row.lease.slot for row in rows] if self.runtime.num_slots else None,
            drafts=[row.drafts for row in rows],
        )
        tokens: list[int] = []
        positions: list[int] = []
        sampled: list[int] = []
        for row in rows:
            tokens += row.tokens
            positions += range(row.request.past, row.request.past + len(row.tokens))
            sampled += range(len(tokens) - row.samples, len(tokens))
        inputs, device = torch.tensor([tokens, positions]), self.runtime.driver.device

        if (
            self._graphs
            and (every := self._graphs.logits(batch, max_new=max(new), inputs=inputs)) is not None
        ):
            return every if len(sampled) == len(tokens) else every[sampled]
        logits = []
        step = None
        for lane, (part, span) in enumerate(batch.split(self.runtime.limits.lanes)):
            step = self.runtime.plan(part, lane=lane, after=step)
            keep = [index - span.start for index in sampled if span.start <= index < span.stop]
            ids, places = inputs[:, None, span].to(device)
            kept = torch.tensor(keep, dtype=torch.long, device=device)
            logits.append(self._model.logits(step, keep=kept, input_ids=ids, position_ids=places))
        return torch.cat(logits)
