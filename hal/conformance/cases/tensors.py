"""What a call accepts: views into fused projections, `out=`, and parameters of any float type."""

from typing import Any

import torch

from hal.conformance.case import case, each
from hal.conformance.harness import (
    FAMILIES,
    PAD,
    STATEFUL,
    Rig,
    Row,
    Work,
    assert_same_bits,
    poison,
    poisoned,
)
from hal.conformance.harness.views import LAYOUTS, widen_heads
from hal.utils.tensors import as_integers

EVERY_CALL = [*FAMILIES, "mla-expand"]


def mixed_work(rig: Rig, spare: int = 0) -> Work:
    return rig.prepare(Row(rig.sequence(), 7), PAD, Row(rig.sequence(3), 2), spare=spare)


@case()
@each("name", EVERY_CALL)
@each("layout", LAYOUTS)
def views_into_a_fused_projection(rig: Rig, name: str, layout: str) -> None:
    work = mixed_work(rig)
    rig.verify(
        work, {name: rig.call(rig.plan(work.batch), name, LAYOUTS[layout](work.inputs[name]))}
    )


@case()
@each("name", ["mla", "conv", "mamba2", "linear", "window", "sparse-window", "compressor"])
def parameters_may_be_views(rig: Rig, name: str) -> None:
    """MLA's weights are slices of one matrix, and transposed in some engines."""
    views: dict[str, Any] = {
        key: widen_heads(value, 3) if value.dim() < 3 else widen_heads(value.mT).mT
        for key, value in rig.parameters[name].items()
    }
    work = mixed_work(rig)
    rig.verify(work, {name: rig.call(rig.plan(work.batch), name, work.inputs[name], **views)})


@case()
@each("name", EVERY_CALL)
@each("margin", [0, 3])
def out_is_filled_and_nothing_around_it(rig: Rig, name: str, margin: int) -> None:
    work = mixed_work(rig, spare=2)
    shape, dtype = rig.output_shape(name, work.tokens + 2), rig.output_dtype(name)
    memory = poisoned((shape[0] + 2, *shape[1:-1], shape[-1] + 2 * margin), dtype, rig.device)
    out = memory[1:-1, ..., margin : margin + shape[-1]]
    result, _ = rig.call(rig.plan(work.batch), name, work.inputs[name], lse=False, out=out)
    assert (result.data_ptr(), result.shape) == (out.data_ptr(), out.shape)
    tail = out[work.tokens :]
    assert ((as_integers(tail) == -1) | (tail == 0)).all()
    tail.zero_()
    rig.verify(work, {name: (out, None)})
    poison(out)
    assert_same_bits(memory, poisoned(memory.shape, dtype, rig.device))


@case()
@each("name", ["window", "mla", *STATEFUL, "delta-channel", "indexer", "sparse-odd", "compressor"])
@each("other", [0, 1])
def parameters_in_the_other_float_types(rig: Rig, other: int) -> None:
    types = [each for each in (torch.float32, torch.bfloat16, torch.float16) if each != rig.dtype]
    rig.draw_parameters(types[other])
    rig.run(Row(rig.sequence(2), 1), Row(rig.sequence(), 6))


@case()
@each("name", FAMILIES)
def parameters_that_require_gradients_are_accepted(rig: Rig, name: str) -> None:
    """Modules hand over `nn.Parameter`s, and serve under inference mode."""
    for key, value in rig.parameters[name].items():
        rig.parameters[name][key] = torch.nn.Parameter(value)
    with torch.inference_mode():
        rig.run(Row(rig.sequence(), 6), Row(rig.sequence(), 1))


@case()
@each("name", FAMILIES)
def outputs_outlive_later_steps(rig: Rig) -> None:
    sequence = rig.sequence()
    work = rig.prepare(Row(sequence, 6), Row(rig.sequence(), 1))
    outputs = rig.forward(rig.plan(work.batch), work.inputs)
    rig.run(Row(sequence, 6), Row(rig.sequence(), 1))
    rig.check_outputs(work, outputs)
