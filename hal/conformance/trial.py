"""One case on one driver: what the case opens its layers through."""

import contextlib
import fcntl
import gc
import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import hal
from hal.conformance.case import DTYPES, Case, Declined
from hal.conformance.harness import CATALOGUE, LIMITS, Layer, Rig
from hal.conformance.harness.catalogue import MODEL_SIZED


class Refused(Declined):
    """The driver itself declined: it has no layout or no kernel for a layer."""


class Trial:
    def __init__(self, driver: hal.Driver, case: Case, model_sized: bool = False) -> None:
        self.driver, self.case, self.model_sized = driver, case, model_sized
        self.dtype = DTYPES[case.dtype or "float32"]

    def run(self) -> None:
        if self.case.traits.on_device and self.driver.device.type == "cpu":
            raise Declined("it needs a real accelerator")
        given = {"trial": self, "driver": self.driver, "dtype": self.dtype, **self.case.arguments}
        wanted = inspect.signature(self.case.function).parameters
        if "rig" in wanted:
            given["rig"] = self.open(self.case.arguments["name"])
        self.case.function(**{name: given[name] for name in wanted})

    def layer(self, name: str) -> Layer:
        return (CATALOGUE | MODEL_SIZED if self.model_sized else CATALOGUE)[name]

    def open(self, *names: str, layers: Mapping[str, Layer] | None = None, **options: Any) -> Rig:
        """A rig on layers of the catalogue, by name, or on others. Keywords go to `Rig`."""
        layers = layers or {name: self.layer(name) for name in names}
        for layer in layers.values():
            self.layout(layer.spec, options.get("limits", LIMITS), self.dtype)
        return Rig(self.driver, self.dtype, layers, **options)

    def runtime(
        self, specs: Mapping[str, hal.Spec], limits: hal.Limits, **options: Any
    ) -> hal.Runtime:
        """A bare runtime, for a case that needs no rig."""
        for spec in specs.values():
            self.layout(spec, limits, self.dtype)
        return self.driver.open(specs, limits, dtype=self.dtype, **options)

    def layout(
        self, spec: hal.Spec, limits: hal.Limits, dtype: torch.dtype, page_size: int | None = None
    ) -> dict[str, hal.Part]:
        try:
            return self.driver.layout(spec, limits, dtype, page_size)
        except hal.HalError as refusal:
            raise Refused(str(refusal)) from refusal

    @contextlib.contextmanager
    def whole_device(self) -> Iterator[None]:
        """Entered by cases that take tens of GiB, so that parallel workers take turns."""
        device = self.driver.device
        if device.type == "cpu":
            yield
            return
        path = Path(tempfile.gettempdir(), f"hal-conformance-{os.getuid()}-{device}.lock")
        with path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                gc.collect()
                torch.get_device_module(device).empty_cache()
