"""Rule 10: a refusal comes before anything is written or retired, and names value and limit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.harness import (
    CATALOGUE,
    FAMILIES,
    LIMITS,
    MemoryImage,
    Rig,
    Row,
    assert_names,
    assert_same_bits,
    poisoned,
)
from hal.conformance.trial import Trial

GOOD: dict[str, Any] = {"past": [20, 0], "new": [2, 6], "pages": [[11, 12], [13]], "slots": [5, 7]}
TEN_ROWS = {
    "past": [0] * 10,
    "new": [1] * 10,
    "pages": [[n] for n in range(10)],
    "slots": range(10),
}

Fault = tuple[dict[str, Any], list[Any]]

# Changes to GOOD, and what the refusal has to name. There are 48 pages of 16 and 14 slots.
BAD_BATCHES: dict[str, Fault] = {
    "page too high": ({"pages": [[11, 53], [13]]}, [53, 48]),
    "page one past the end": ({"pages": [[48, 12], [13]]}, [48]),
    "page negative": ({"pages": [[11, 12], [-3]]}, [-3]),
    "page that wraps in 32 bits": ({"pages": [[11, 12], [2**32 + 13]]}, [2**32 + 13, 48]),
    "too few pages": ({"pages": [[11], [13]]}, ["page"]),
    "no pages": ({"pages": None}, ["pages"]),
    "two rows write a page": ({"pages": [[11, 12], [12]]}, [12]),
    "a row writes a page twice": ({"new": [2, 20], "pages": [[11, 12], [13, 13]]}, [13]),
    "slot too high": ({"slots": [5, 19]}, [19, 14]),
    "slot negative": ({"slots": [-1, 7]}, [-1]),
    "no slots": ({"slots": None}, ["slots"]),
    "two rows write a slot": ({"slots": [7, 7]}, [7]),
    "source too high": ({"sources": [19, 7]}, [19, 14]),
    "source that another row writes": ({"sources": [7, 7]}, [7]),
    "snapshot into a row's slot": ({"snapshots": [(0, 21, 7)]}, [7]),
    "snapshot into a source": ({"sources": [9, 7], "snapshots": [(1, 3, 9)]}, [9]),
    "two snapshots into a slot": ({"snapshots": [(0, 21, 9), (1, 3, 9)]}, [9]),
    "snapshot slot too high": ({"snapshots": [(0, 21, 19)]}, [19, 14]),
    "snapshot before the step": ({"snapshots": [(0, 17, 9)]}, [17, 20]),
    "snapshot after the step": ({"snapshots": [(0, 25, 9)]}, [25, 22]),
    "snapshot of no row": ({"snapshots": [(4, 3, 9)]}, [4]),
    "too many drafts": ({"drafts": [0, 4]}, [4, 3]),
    "more drafts than tokens": ({"new": [2, 1], "drafts": [0, 3]}, [3]),
    "negative drafts": ({"drafts": [-2, 0]}, [-2]),
    "negative past": ({"past": [-4, 0]}, [-4]),
    "negative new": ({"new": [2, -6]}, [-6]),
    "fractional new": ({"new": [2, 5.5]}, ["new"]),
    "fields of unequal length": ({"slots": [5, 7, 9]}, ["slots", 3, 2]),
    "too many rows": (TEN_ROWS, [10, 9]),
    "too many tokens": ({"new": [2, 447], "pages": [[11, 12], range(13, 41)]}, [449, 448]),
    "past the context": ({"past": [450, 0], "pages": [range(14, 44), [13]]}, [452, 448]),
    "unknown group": ({"pages": {"fill": GOOD["pages"]}}, ["full"]),
}
BAD_PLANS: dict[str, Fault] = {
    "lane": ({"lane": 5}, [5, 2]),
    "group": ({"groups": ["fill"]}, ["fill"]),
    "bucket rows": ({"bucket": hal.Bucket(1, 16, 8)}, [2, 1]),
    "bucket tokens": ({"bucket": hal.Bucket(4, 7, 6)}, [8, 7]),
    "bucket row length": ({"bucket": hal.Bucket(4, 16, 5)}, [6, 5]),
    "bucket past the limits": ({"bucket": hal.Bucket(12, 16, 8)}, [12, 9]),
}
BAD_SPECS = [
    ("attention", {"heads": 7, "kv_heads": 3}, [7, 3]),
    ("attention", {"head_dim": -8}, ["head_dim", -8]),
    ("attention", {"window": 0}, ["window", 0]),
    ("attention", {"soft_cap": -2.5}, ["soft_cap", -2.5]),
    ("attention", {"cache_dtype": torch.int32}, ["int32"]),
    ("ragged", {"heads": 7, "kv_heads": 3}, [7, 3]),
    ("mla", {"latent_dim": 0}, ["latent_dim", 0]),
    ("conv", {"width": 0}, ["width", 0]),
    ("conv", {"activation": "gelu"}, ["gelu", "silu"]),
    ("mamba2", {"heads": 7, "groups": 3}, [7, 3]),
    ("mamba2", {"dt_limit": (0.5, 0.25)}, [0.5, 0.25]),
    ("delta", {"heads": 7, "key_heads": 3}, [7, 3]),
    ("linear", {"state_dtype": torch.int32}, ["int32"]),
    ("indexer", {"top_k": 0}, ["top_k", 0]),
    ("indexer", {"cache_dtype": torch.int8}, ["int8"]),
    ("sparse", {"window": 4}, ["window", "top_k"]),
    ("sparse", {"kv_heads": 2, "shared_kv": True}, ["kv_heads", 2]),
    ("sparse-fp8", {"scale_block": 24}, ["scale_block", 24]),
    ("compressor", {"ratio": -4}, ["ratio", -4]),
]
BAD_OPTIONS = [
    ({"dtype": torch.float64}, ["float64"]),
    ({"page_size": -16}, [-16]),
    ({"num_pages": -4}, [-4]),
    ({"limits": replace(LIMITS, rows=0)}, ["limits.rows", 0]),
    ({"limits": replace(LIMITS, drafts=-1)}, ["limits.drafts", -1]),
    ({"shared": {"attention": "absent"}}, ["absent"]),
    ({"shared": {"attention": "conv"}}, ["attention", "conv"]),
    ({"cache_groups": {"both": ["attention", "conv"]}}, ["both"]),
    ({"kernels": ["none-*"]}, ["none-*"]),
]


def refusal(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> hal.HalError:
    try:
        function(*arguments, **keywords)
    except hal.HalError as error:
        return error
    raise AssertionError("this was accepted, and must be refused with a HalError")


def open_hybrid(trial: Trial) -> Rig:
    return trial.open("attention", "conv", page_size=16, num_slots=14)


@case(one_dtype=True)
@each("fault", BAD_BATCHES)
def plan_refuses_a_batch(trial: Trial, fault: str) -> None:
    hybrid = open_hybrid(trial)
    changes, named = BAD_BATCHES[fault]
    hybrid.runtime.plan(hal.Batch(**GOOD))
    assert_names(refusal(hybrid.runtime.plan, hal.Batch(**GOOD | changes)), *named)


@case(one_dtype=True)
@each("fault", BAD_PLANS)
def plan_refuses_an_option(trial: Trial, fault: str) -> None:
    hybrid = open_hybrid(trial)
    options, named = BAD_PLANS[fault]
    assert_names(refusal(hybrid.runtime.plan, hal.Batch(**GOOD), **options), *named)


@case(one_dtype=True)
def refused_plans_leave_the_step_alive(trial: Trial) -> None:
    hybrid = open_hybrid(trial)
    work = hybrid.prepare(Row(hybrid.sequence(), 6), Row(hybrid.sequence(), 1))
    step = hybrid.plan(work.batch)
    for changes, _ in BAD_BATCHES.values():
        refusal(hybrid.runtime.plan, hal.Batch(**GOOD | changes))
    refusal(hybrid.runtime.plan, hal.Batch(**GOOD), bucket=hal.Bucket(1, 16, 8))
    assert not work.image.changes()
    hybrid.verify(work, hybrid.forward(step, work.inputs))


@case(one_dtype=True)
@each("name, changes, named", BAD_SPECS)
def open_and_layout_refuse_a_spec(
    trial: Trial, name: str, changes: dict[str, Any], named: list[Any]
) -> None:
    spec, dtype = replace(trial.layer(name).spec, **changes), torch.float32
    assert_names(refusal(trial.driver.open, {"layer": spec}, LIMITS, dtype=dtype), *named)
    assert_names(refusal(trial.driver.layout, spec, LIMITS, dtype, 16), *named)


@case(one_dtype=True)
@each("options, named", BAD_OPTIONS)
def open_refuses_an_option(trial: Trial, options: dict[str, Any], named: list[Any]) -> None:
    layers = trial.open("attention", "conv").layers
    assert_names(
        refusal(Rig, trial.driver, layers=layers, **{"dtype": torch.float32} | options), *named
    )


@case()
@each("name", [*FAMILIES, "window"])
def a_call_refuses_each_wrong_tensor_and_can_be_repeated(rig: Rig, name: str) -> None:
    work = rig.prepare(Row(rig.sequence(), 11), Row(rig.sequence(), 2))
    step, inputs = rig.plan(work.batch), work.inputs[name]
    out = poisoned(rig.output_shape(name, 13), rig.output_dtype(name), rig.device)
    other = torch.float16 if rig.dtype == torch.float32 else torch.float32

    def refusing(**wrong: Any) -> hal.HalError:
        return refusal(rig.call, step, name, inputs | {"out": out}, **wrong)

    for key, tensor in (inputs | rig.parameters[name] | {"out": out}).items():
        size = tensor.shape[-1]
        assert_names(refusing(**{key: torch.cat([tensor] * 3, -1)}), key, 3 * size, size)
        assert_names(refusing(**{key: tensor[None]}), key)
        assert_names(refusing(**{key: tensor.double()}), key, "float64")
        assert_names(refusing(**{key: tensor.to("meta")}), key, "meta")
        if key in inputs or key == "out":
            assert_names(refusing(**{key: tensor[:12]}), key, 12, 13)
        if key in inputs.keys() - rig.layers[name].any_float or key == "out":
            assert_names(
                refusing(**{key: tensor.to(other)}), key, str(other).removeprefix("torch.")
            )
    assert not work.image.changes()
    assert_same_bits(out, poisoned(out.shape, out.dtype, rig.device))
    rig.verify(work, rig.forward(step, work.inputs))


@case()
@each(
    "name, wrong, named",
    [
        ("attention", {"k_scale": 0.5}, "k_scale"),
        ("attention", {"v_scale": 0.5}, "v_scale"),
        ("attention", {"sinks": torch.zeros(4)}, "sinks"),
        ("attention", {"v": None}, "v"),
        ("attention-fp8", {"k_scale": torch.ones(2)}, "k_scale"),
        ("attention-fp8", {"v_scale": 0.0}, "v_scale"),
        ("window", {"sinks": None}, "sinks"),
        ("mla", {"latent_scale": 0.5}, "latent_scale"),
        ("sparse", {"indices": None}, "indices"),
        ("sparse", {"sinks": torch.zeros(4)}, "sinks"),
        ("sparse", {"v": None}, "v"),
        ("sparse-latent", {"v": torch.zeros(3, 1, 32)}, "v"),
        ("sparse-compressed", {"indices": torch.zeros(3, 8, dtype=torch.int32)}, "indices"),
        ("compressor", {"gates": None}, "gates"),
        ("compressor-mean", {"bias": torch.zeros(3, 24)}, "bias"),
    ],
)
def no_argument_is_ignored(trial: Trial, name: str, wrong: dict[str, Any], named: str) -> None:
    rig = trial.open(layers={name: CATALOGUE[name]})
    work = rig.prepare(Row(rig.sequence(), 3))
    wrong = {k: v.to(rig.device) if isinstance(v, torch.Tensor) else v for k, v in wrong.items()}
    assert_names(refusal(rig.call, rig.plan(work.batch), name, work.inputs[name], **wrong), named)
    assert not work.image.changes()


@case(one_dtype=True)
def a_call_refuses_the_wrong_layer(trial: Trial) -> None:
    hybrid = open_hybrid(trial)
    work = hybrid.prepare(Row(hybrid.sequence(), 3))
    step, inputs = hybrid.plan(work.batch), work.inputs["attention"]
    assert_names(refusal(step.attention, "absent", **inputs), "absent")
    assert_names(refusal(step.attention, "conv", **inputs), "conv")


@case()
def the_reader_of_a_shared_cache_may_not_write(trial: Trial) -> None:
    rig = trial.open(layers=dict.fromkeys("ab", trial.layer("attention")), shared={"b": "a"})
    work = rig.prepare(Row(rig.sequence(), 3))
    assert_names(refusal(rig.plan(work.batch).attention, "b", **work.inputs["b"]), "b")
    assert not work.image.changes()


@case(one_dtype=True)
@each("pairs, named", [([(1, 2), (3, 53)], [53, 48]), ([(-3, 2)], [-3]), ([(1, 9), (2, 9)], [9])])
def copy_pages_refuses_bad_pairs(
    trial: Trial, pairs: list[tuple[int, int]], named: list[Any]
) -> None:
    hybrid = open_hybrid(trial)
    for part in hybrid.runtime.caches["attention"].values():
        part[1].zero_()
    image = MemoryImage(hybrid.runtime.caches)
    assert_names(refusal(hybrid.runtime.copy_pages, pairs), *named)
    assert not image.changes()
