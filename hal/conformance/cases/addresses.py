"""Rule 8: addresses are 64-bit. Strides fit in 32 bits here, and their products do not."""

import pytest

from .harness import CACHED, FAMILIES, Row, poison
from .harness.allocators import far_apart
from .harness.schedules import tour


@pytest.mark.parametrize("name", CACHED)
def test_pages_and_slots_past_32_bits(open_rig, driver, name, whole_device):
    """Page 4 starts at element 2^31, and page 8 at 2^32, where an unsigned offset wraps to 0."""

    def allocate(layouts):
        count, parts = layouts[name]
        shapes = [(part.shape, part.dtype) for part in parts.values()]
        return {name: dict(zip(parts, far_apart(shapes, count, 2**29, driver.device)))}

    def run():
        rig = open_rig(name, allocate=allocate, num_pages=9, num_slots=9)
        [pool] = rig.pools.values()
        pool.free = list(range(9))
        sequence, _ = tour(rig)
        saved = rig.sequence()
        rig.run(Row(rig.fork(sequence), 1, snapshots={20: saved}))
        rig.run(Row(rig.receive(rig.export(saved), saved), 1))

    open_rig(name)  # compiles, before this test keeps the others waiting
    with whole_device():
        run()


@pytest.mark.parametrize("name", [*FAMILIES, "mla-expand"])
def test_tokens_past_32_bits(rig, name, whole_device):
    """Token 32 starts at element 2^31 and token 64 at 2^32, in the inputs and in `out`."""

    def run():
        work = rig.prepare(Row(rig.sequence(), 66), Row(rig.sequence(2), 2), Row(rig.sequence(), 5))
        inputs = work.inputs[name]
        shapes = [tensor.shape for tensor in inputs.values()] + [
            rig.output_shape(name, work.tokens)
        ]
        *views, out = far_apart(
            [(s[1:], rig.dtype) for s in shapes], work.tokens, 2**26, rig.device
        )
        spread = {key: view.copy_(inputs[key]) for key, view in zip(inputs, views)}
        rig.verify(work, {name: rig.call(rig.plan(work.batch), name, spread, out=poison(out))})

    with whole_device():
        run()
