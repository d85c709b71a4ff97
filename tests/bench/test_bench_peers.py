"""A peer's time counts only if its results are right. Here the reference stands in for a peer."""

from itertools import accumulate

import pytest
import torch

from hal.bench.draw import Draw
from hal.bench.mixers import mixer_for
from hal.bench.peers.slots import Slots
from hal.bench.workloads import named


@pytest.mark.parametrize(
    ("fault", "reported"),
    [(None, []), ("transposed", ["output", "state"]), ("stores nothing", ["state"])],
)
def test_a_peer_is_held_to_the_reference(fault, reported):
    w = named("kda-prefill/8x2048").reduced()
    mixer = mixer_for(w, Draw(torch.device("cpu")))
    mixer.tokens[3] /= 100  # so that the first state still shows in the outputs
    rows = Slots(w, mixer, transposed=fault == "transposed")

    def call():
        outs = []
        for slot, end, new in zip(rows.slots, accumulate(w.new), w.new):
            v, q, k, g, beta = (x[end - new : end] for x in mixer.tokens)
            out, state = mixer.spec.reference(q, k, v, g, beta, state=rows.pool[slot])
            outs.append(out)
            if fault != "stores nothing":
                rows.pool[slot] = state
        return outs

    peer = rows.repeating(call)
    peer.trial.once()
    assert [text.split()[0] for text in peer.check().faults] == reported
