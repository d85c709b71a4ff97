"""Runs one step as micro-batches, a lane each, layer by layer."""

import contextlib

import torch


def forward_split(rig, work, count, *, cut_rows=True, on_lane=None):
    """Each layer's outputs from up to `count` parts. `on_lane(lane)` surrounds each call."""
    on_lane = on_lane or (lambda lane: contextlib.nullcontext())
    parts = work.batch.split(count, cut_rows=cut_rows)
    boundaries = {span.start for span in work.spans}
    steps = []
    for lane, (batch, tokens) in enumerate(parts):
        after = None if tokens.start in boundaries else steps[-1]
        with on_lane(lane):
            steps.append(rig.runtime.plan(batch, lane=lane, after=after))
    results = {name: [] for name in rig.layers}
    for name in rig.layers:
        for lane, (step, (_, tokens)) in enumerate(zip(steps, parts)):
            inputs = {argument: tensor[tokens] for argument, tensor in work.inputs[name].items()}
            with on_lane(lane):
                results[name].append(rig.call(step, name, inputs))
    return results


def joined(results):
    """The parts' outputs in packed order, as `Rig.verify` takes them."""
    return {
        name: tuple(None if pieces[0] is None else torch.cat(pieces) for pieces in zip(*parts))
        for name, parts in results.items()
    }


def run_split(rig, count, *rows, cut_rows=True):
    """Run and check one step in up to `count` parts. Returns how many there were."""
    work = rig.prepare(*rows)
    results = forward_split(rig, work, count, cut_rows=cut_rows)
    rig.verify(work, joined(results))
    return len(next(iter(results.values())))
