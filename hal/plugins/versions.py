"""The versions that a report names."""

import platform
from importlib import metadata

import torch

from hal.plugins.discovery import DISTRIBUTION
from hal.plugins.hooks import GROUP, INTERFACE

LIBRARIES = ("numpy", "pluggy", "triton", "flashinfer-python", "torch-npu", "transformers", "vllm")


def versions() -> dict[str, str]:
    """Of Python, torch, the libraries that are installed and every plugin. None is imported."""
    found = {"python": platform.python_version(), "platform": platform.platform()}
    found |= {"torch": str(torch.__version__), "plugin interface": str(INTERFACE)}
    found |= {name: built for name in ("cuda", "hip") if (built := getattr(torch.version, name))}
    plugins = {point.dist.name for point in metadata.entry_points(group=GROUP) if point.dist}
    for name in DISTRIBUTION, *LIBRARIES, *sorted(plugins):
        if package := next(iter(metadata.distributions(name=name)), None):
            found["hal" if name == DISTRIBUTION else name] = package.version
    return found
