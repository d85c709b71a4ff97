"""Lets FlashInfer's real wrappers run without CUDA.

It replaces private names, which releases 0.7.6.post1 and 0.7.8 share.
"""

import contextlib
import functools
import os
import sys
import tempfile
from importlib import import_module
from types import SimpleNamespace

import torch
from hal_drivers.cuda.tails import ClearTails
from hal_drivers.machine import EMULATED_PROCESSORS, KIB

from .device import RECORDING, STREAM, launch
from .flashinfer_modules import Latent, Prefill
from .trtllm import Trtllm

LOADED = []  # (generator, arguments) of each module, where FlashInfer would compile it
CHIP = SimpleNamespace(capability=(9, 0))
LATENT_BACKENDS = "flashinfer.mla._batch_mla._backends._fa_common"
TRTLLM_BACKEND = "flashinfer.mla._batch_mla._backends.trtllm_gen_backend"


class Torch:
    """torch, as FlashInfer's modules see it."""

    cuda = SimpleNamespace(
        device=lambda device: contextlib.nullcontext(),
        Event=lambda enable_timing: STREAM,
        current_stream=lambda device: STREAM,
        is_current_stream_capturing=lambda: bool(RECORDING),
    )

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *args, pin_memory=False, **options):
        return torch.empty(*args, **options)


def _generator(name, kind, *arguments):
    def build_and_load():
        LOADED.append((name, arguments))
        return kind(name, *arguments)

    return SimpleNamespace(build_and_load=build_and_load)


def _replace(module, **names):
    for name, value in names.items():
        assert hasattr(sys.modules[module], name), f"{module} has no {name}"
        setattr(sys.modules[module], name, value)


@functools.cache
def install():
    home = tempfile.TemporaryDirectory()
    os.environ.update(FLASHINFER_NO_DOWNLOAD="1", FLASHINFER_WORKSPACE_BASE=home.name)
    import_module("flashinfer")
    processors = {"get_device_sm_count": lambda device: EMULATED_PROCESSORS, "torch": Torch()}
    generators = (
        "gen_batch_prefill_module",
        "_gen_batch_prefill_primary_module",
        "_gen_batch_prefill_independent_paged_module",
    )
    _replace(
        "flashinfer.prefill",
        **processors,
        **{name: functools.partial(_generator, name, Prefill) for name in generators},
        get_trtllm_gen_fmha_module=Trtllm,
    )
    _replace("flashinfer.decode", **processors, get_trtllm_gen_fmha_module=Trtllm)
    _replace("flashinfer.mla._core", **processors)
    _replace(TRTLLM_BACKEND, get_trtllm_gen_fmha_module=Trtllm)
    ClearTails.run = launch(ClearTails.run)  # our own Triton kernel, which the interpreter runs
    _replace("flashinfer.jit.attention._lazy", torch=Torch())
    _replace(
        LATENT_BACKENDS,
        **processors,
        gen_batch_mla_module=functools.partial(_generator, "gen_batch_mla_module", Latent),
        get_compute_capability=lambda device: CHIP.capability,
        is_sm90a_supported=lambda device: CHIP.capability == (9, 0),
        _get_fa_shared_memory_limits=lambda device: (228 * KIB, 227 * KIB),
    )
    return home


def forget_modules():
    """As in a new process."""
    sys.modules["flashinfer.prefill"].get_batch_prefill_module.cache_clear()
    sys.modules[LATENT_BACKENDS].get_batch_mla_module.cache_clear()
    LOADED.clear()
