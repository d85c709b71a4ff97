"""Importing this loads the emulation, and a watch for fallbacks over all that then runs."""

import torch
from hal_drivers import torch_kernels
from hal_drivers.ascend import AscendDriver

import hal
from hal.plugins import EntrySpec

ON_A_CHIP = not AscendDriver.unavailable()
if not ON_A_CHIP:
    from . import emulation  # noqa: F401


def attention_is_taken(spec, role, stored, dtype):
    sizes = spec.head_dim, spec.out_dim
    if getattr(spec, "soft_cap", None) or spec.heads > min(256, 64 * spec.kv_heads):
        return False
    chunk = getattr(spec, "chunk", None) or 0
    if chunk % 128 or getattr(spec, "bidirectional", False):
        return False
    equal = sizes[0] == sizes[1] and sizes[0] % 16 == 0
    if stored <= {dtype} and (sizes == (192, 128) or (equal and sizes[0] <= 256)):
        return True
    if not stored or spec.window or chunk or not equal or sizes[0] > 512:
        return False
    return stored == {dtype} or (stored == {torch.int8} and role == "short" and sizes[0] % 32 == 0)


def inside_the_limits(setup, cache):
    """Whether the vendor's operators take this job, stated apart from the driver's own checks."""
    spec, role, dtype = setup.spec, setup.role, setup.dtype
    if role == "merge":
        return True
    if isinstance(spec, EntrySpec):
        return False
    if cache and (setup.page_size % 128 or not all(p.is_contiguous() for p in cache.values())):
        return False
    if any(part.numel() >= 2**31 for part in cache.values()):
        return False
    if role in ("write", "gather"):
        return all(p.element_size() <= 2 and p[0, 0].nbytes % 32 == 0 for p in cache.values())
    if getattr(spec, "shard", None):
        return False
    stored = {part.dtype for part in cache.values()}
    if dtype == torch.float32 or setup.limits.rows > 4096:
        return False
    if isinstance(spec, hal.LatentAttention):
        sizes = spec.latent_dim, spec.rope_dim
        return stored == {dtype} and sizes == (512, 64) and setup.limits.drafts < 16
    if isinstance(spec, hal.Attention | hal.RaggedAttention):
        return attention_is_taken(spec, role, stored, dtype)
    return False


def watched_open(driver, *args, **options):
    """Plain-torch kernels that were asked for by name are left alone."""
    runtime = hal.Driver.open(driver, *args, **options)
    for choice in runtime._merge, *(x.choice for x in runtime._context.layer_sets.values()):
        for decision in choice.decisions:
            decision.kernel.asked = bool(options.get("kernels"))
    return runtime


def watched(run):
    """Fails where a plain-torch kernel, unasked, does a job that an operator could."""

    def checked(kernel, plan, call, cache, workspace):
        setup = kernel.setup
        if isinstance(setup.driver, AscendDriver) and not getattr(kernel, "asked", False):
            assert not inside_the_limits(setup, cache), f"{kernel.name} ran {setup.spec}"
        run(kernel, plan, call, cache, workspace)

    return checked


AscendDriver.open = watched_open
for plain in torch_kernels.KERNELS:
    plain.run = watched(plain.run)
