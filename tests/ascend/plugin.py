"""Importing this loads the emulation, and a watch for fallbacks over all that then runs."""

import torch
from hal_drivers import torch_kernels
from hal_drivers.ascend import AscendDriver

import hal

if AscendDriver.unavailable():
    from . import emulation  # noqa: F401


def inside_the_limits(setup, call, cache):
    """Whether the vendor documents this job, stated apart from the driver's own checks."""
    spec, role, dtype = setup.spec, setup.role, setup.dtype
    if role == "merge":
        return True
    if cache and (setup.page_size % 128 or not all(p.is_contiguous() for p in cache.values())):
        return False
    if any(part.numel() >= 2**31 for part in cache.values()):
        return False
    if role in ("write", "gather"):
        movable = (p.element_size() <= 2 and p[0, 0].nbytes % 32 == 0 for p in cache.values())
        return all(movable) and getattr(call, "dense", True)
    if any(part.dtype != dtype for part in cache.values()) or setup.limits.rows > 4096:
        return False
    if isinstance(spec, hal.LatentAttention):
        sizes = spec.latent_dim, spec.rope_dim
        return dtype != torch.float32 and sizes == (512, 64) and setup.limits.drafts < 16
    if isinstance(spec, hal.Attention | hal.RaggedAttention):
        plain = not getattr(spec, "window", None) and not getattr(spec, "soft_cap", None)
        sizes = spec.head_dim, spec.out_dim
        plain = plain and spec.heads <= min(256, 64 * spec.kv_heads)
        return plain and dtype == torch.bfloat16 and sizes in [(128, 128), (192, 128)]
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
            assert not inside_the_limits(setup, call, cache), f"{kernel.name} ran {setup.spec}"
        run(kernel, plan, call, cache, workspace)

    return checked


AscendDriver.open = watched_open
for plain in torch_kernels.KERNELS:
    plain.run = watched(plain.run)
