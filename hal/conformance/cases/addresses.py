"""Rule 8: addresses are 64-bit. Strides fit in 32 bits here, and their products do not."""

from hal.conformance.case import case, each
from hal.conformance.harness import (
    CACHED,
    FAMILIES,
    Rig,
    Row,
    poison,
)
from hal.conformance.harness.allocators import Caches, Layouts, far_apart
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial


@case()
@each("name", CACHED)
def pages_and_slots_past_32_bits(trial: Trial, name: str) -> None:
    """Page 4 starts at element 2^31, and page 8 at 2^32, where an unsigned offset wraps to 0."""

    def allocate(layouts: Layouts) -> Caches:
        count, parts = layouts[name]
        shapes = [(part.shape, part.dtype) for part in parts.values()]
        return {name: dict(zip(parts, far_apart(shapes, count, 2**29, trial.driver.device)))}

    def run() -> None:
        rig = trial.open(name, allocate=allocate, num_pages=9, num_slots=9)
        [pool] = rig.pools.values()
        pool.free = list(range(9))
        sequence, _ = tour(rig)
        saved = rig.sequence()
        rig.run(Row(rig.fork(sequence), 1, snapshots={20: saved}))
        rig.run(Row(rig.receive(rig.export(saved), saved), 1))

    trial.open(name)  # compiles, before this test keeps the others waiting
    with trial.whole_device():
        run()


@case()
@each("name", [*FAMILIES, "mla-expand"])
def tokens_past_32_bits(trial: Trial, rig: Rig, name: str) -> None:
    """Token 32 starts at element 2^31 and token 64 at 2^32, in the inputs and in `out`."""

    def run() -> None:
        work = rig.prepare(Row(rig.sequence(), 66), Row(rig.sequence(2), 2), Row(rig.sequence(), 5))
        inputs = work.inputs[name]
        forms = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in inputs.values()]
        forms.append((rig.output_shape(name, work.tokens)[1:], rig.output_dtype(name)))
        *views, out = far_apart(forms, work.tokens, 2**26, rig.device)
        spread = {key: view.copy_(inputs[key]) for key, view in zip(inputs, views)}
        rig.verify(work, {name: rig.call(rig.plan(work.batch), name, spread, out=poison(out))})

    with trial.whole_device():
        run()
