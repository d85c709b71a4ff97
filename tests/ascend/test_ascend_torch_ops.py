"""Plain torch on an NPU: an operation without a kernel there runs on the CPU, and only warns."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hal
from hal.conformance.cases.graphs import VERIFY, Replay
from hal.conformance.harness import CATALOGUE, PAD, STATEFUL, Row
from hal.conformance.harness.catalogue import MODEL_SIZED
from hal.conformance.harness.layers import Paged
from hal.plugins import to_device

DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.bool}
DTYPES |= {torch.int64, torch.int32, torch.int8, torch.uint8}
# Many of CANN's operators, such as its negation, take no int16. These do; the last two are
# there for the harness and the emulation, which poison and refill a graph's tensors.
TAKE_INT16 = {"index", "index_add_", "sub", "mul_", "copy_", "fill_"}
MOST_AXES = 8  # of a tensor that an operator takes
INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default)
SLOTS = 13  # and pages

LAYERS = {name: layer for name, layer in (CATALOGUE | MODEL_SIZED).items() if "fp8" not in name}
for name, scale in ("attention", "k_scale"), ("mla", "latent_scale"):
    spec = replace(LAYERS[name].spec, cache_dtype=torch.int8)
    scales = {scale: 2**-5} | ({"v_scale": 2**-5} if name == "attention" else {})
    LAYERS[f"{name}-int8"] = replace(LAYERS[name], spec=spec, **scales)
LAYERS["wide"] = Paged(hal.Attention(2, 1, 512))


def has_kernel(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def runs_on_an_npu(operator):
    """The wheel has a kernel for it or for its out= form, or torch builds it from others."""
    name = operator.name()
    if has_kernel(name, "PrivateUse1") or has_kernel(name, "CompositeImplicitAutograd"):
        return True
    if has_kernel(name, "CPU"):  # a kernel for each backend; torch generates only the out= wrapper
        packet = getattr(torch.ops.aten, operator.overloadpacket.__name__.rstrip("_"))
        outs = [getattr(packet, each).name() for each in packet.overloads() if "out" in each]
        generated = has_kernel(name, "CompositeExplicitAutogradNonFunctional")
        return generated and any(has_kernel(out, "PrivateUse1") for out in outs)
    return has_kernel(name, "CompositeExplicitAutograd")


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.faults = set(), set()
        self.caches = None  # the address of their pool

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen.add(operator)
        if not runs_on_an_npu(operator):
            self.faults.add(f"{operator} has no kernel")
        if operator is torch.ops.aten._local_scalar_dense.default:
            self.faults.add("a value is read back")
        if operator in INDEXING and not args[0].is_contiguous():
            cached = args[0].untyped_storage().data_ptr() == self.caches
            if cached and len(args[0]) == SLOTS:
                self.faults.add(f"{operator} takes a strided view of a whole cache")
        takes_int16 = operator.is_view or operator.overloadpacket.__name__ in TAKE_INT16
        dtypes = DTYPES | {torch.int16} if takes_int16 else DTYPES
        for tensor in tree_leaves((args, kwargs, result)):
            if isinstance(tensor, torch.Tensor) and tensor.dtype not in dtypes:
                self.faults.add(f"{operator} has {tensor.dtype}")
            if isinstance(tensor, torch.Tensor) and tensor.dim() > MOST_AXES:
                self.faults.add(f"{operator} has {tensor.dim()} axes")
        return result


def test_the_watch_sees_each_kind_of_fault():
    with Watch() as watch:
        torch.special.bessel_j0(torch.ones(2)).double().sum().item()
        torch.ones(2).short().neg()
    assert {
        "aten.special_bessel_j0.default has no kernel",
        "aten.sum.default has torch.float64",
        "aten.neg.default has torch.int16",
        "a value is read back",
    } <= watch.faults


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kernels", [None, ["torch-*"]], ids=["chosen", "plain"])
def test_steps_use_only_what_an_npu_has(open_rig, monkeypatch, name, kernels):
    """Only hal's own work is watched: the harness computes its references in float64."""
    watch = Watch()

    def watched(owner, method):
        original = getattr(owner, method)

        def inside(*args, **kwargs):
            with torch._C.DisableTorchFunction(), watch:  # or the harness poisons allocations
                return original(*args, **kwargs)

        monkeypatch.setattr(owner, method, inside)

    watched(hal.Step, LAYERS[name].method)
    for method in "plan", "copy_pages", "export_sequence":
        watched(hal.Runtime, method)
    rig = open_rig(
        layers={name: LAYERS[name]},
        kernels=kernels,
        context_chunk=32,
        num_pages=SLOTS,
        num_slots=SLOTS,
    )
    for part in rig.runtime.caches[name].values():
        watch.caches = part.untyped_storage().data_ptr()
    a, b, saved = rig.sequence(), rig.sequence(), rig.sequence()
    rig.run(Row(a, 70, drafts=2, snapshots={9: saved}), Row(b, 1))
    rig.run(Row(a.withdraw(1), 6), PAD, Row(b, 4, drafts=3), Row(saved, 9), spare=2)
    rig.run(Row(rig.fork(a), 1), Row(b.withdraw(2), 1), bucket=hal.Bucket(4, 4, 1))
    rig.export(a)
    assert len(watch.seen) > 5
    assert not watch.faults


@pytest.mark.parametrize("name", ["window", "wide", *STATEFUL, "delta-channel"])
def test_graphs_hold_only_what_an_npu_has(open_rig, monkeypatch, calls, name):
    """A graph also checks the slots' spans on the device, which a step on a CPU does not."""
    watch, replay = Watch(), torch.npu.NPUGraph.replay

    def watched(graph):
        with watch:
            replay(graph)

    monkeypatch.setattr(torch.npu.NPUGraph, "replay", watched)
    rig = open_rig(layers={name: LAYERS[name]}, num_pages=SLOTS, num_slots=SLOTS)
    for part in rig.runtime.caches[name].values():
        watch.caches = part.untyped_storage().data_ptr()
    Replay(rig, VERIFY)(Row(rig.sequence(9), 4, drafts=3), PAD, Row(rig.sequence(), 1))
    assert len(watch.seen) > 5
    assert not watch.faults


def test_indices_are_pinned_for_a_device_that_would_otherwise_wait(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x.tolist()) or x)
    assert to_device(np.arange(3), torch.device("meta")).is_meta
    assert to_device(np.arange(2), torch.device("cpu")).tolist() == [0, 1]
    assert pinned == [[0, 1, 2]]
