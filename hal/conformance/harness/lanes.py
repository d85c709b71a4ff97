"""Runs one step as micro-batches, a lane each, layer by layer."""

import contextlib
from collections.abc import Callable, Mapping

import torch

import hal

from .layers import Result
from .rig import Rig
from .sequences import Row
from .work import Work


def forward_split(
    rig: Rig,
    work: Work,
    count: int,
    *,
    cut_rows: bool = True,
    on_lane: Callable[[int], contextlib.AbstractContextManager[None]] | None = None,
) -> dict[str, list[Result]]:
    """Each layer's outputs from up to `count` parts. `on_lane(lane)` surrounds each call."""
    on_lane = on_lane or (lambda lane: contextlib.nullcontext())
    parts = work.batch.split(count, cut_rows=cut_rows)
    boundaries = {span.start for span in work.spans}
    steps: list[hal.Step] = []
    for lane, (batch, tokens) in enumerate(parts):
        after = None if tokens.start in boundaries else steps[-1]
        with on_lane(lane):
            steps.append(rig.runtime.plan(batch, lane=lane, after=after))
    results: dict[str, list[Result]] = {name: [] for name in rig.layers}
    for name in rig.layers:
        for lane, (step, (_, tokens)) in enumerate(zip(steps, parts)):
            inputs = {argument: tensor[tokens] for argument, tensor in work.inputs[name].items()}
            with on_lane(lane):
                results[name].append(rig.call(step, name, inputs))
    return results


def joined(results: Mapping[str, list[Result]]) -> dict[str, Result]:
    """The parts' outputs in packed order, as `Rig.verify` takes them."""
    whole = {}
    for name, parts in results.items():
        lses = [lse for _, lse in parts if lse is not None]
        whole[name] = torch.cat([out for out, _ in parts]), torch.cat(lses) if lses else None
    return whole


def run_split(rig: Rig, count: int, *rows: Row, cut_rows: bool = True) -> int:
    """Run and check one step in up to `count` parts. Returns how many there were."""
    work = rig.prepare(*rows)
    results = forward_split(rig, work, count, cut_rows=cut_rows)
    rig.verify(work, joined(results))
    return len(next(iter(results.values())))
