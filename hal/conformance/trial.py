"""One case on one driver: what the case opens its layers through."""

import contextlib
import fcntl
import gc
import inspect
import itertools
import os
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import hal
from hal.conformance.case import DTYPES, Case, Declined, all_cases
from hal.conformance.harness import CATALOGUE, LIMITS, Layer, Rig
from hal.conformance.harness.allocators import Caches, Layouts
from hal.conformance.harness.catalogue import STAND_INS
from hal.conformance.harness.scenario import Journal, Scenario
from hal.conformance.trace import Ending, Offered, Phase, Played, Task
from hal.conformance.watch import Refused, Tell, Watch
from hal.ops.ring import RingSpec
from hal.plugins.discovery import describe
from hal.runtime.observer import observing

_RIGS = itertools.count()


class Trial:
    def __init__(
        self, driver: hal.Driver, case: Case, model_sized: bool = False, watch: Watch | None = None
    ) -> None:
        self.driver, self.case, self.model_sized = driver, case, model_sized
        self.dtype = DTYPES[case.dtype or "float32"]
        self.watch = watch or Watch(driver, None, lambda event: None)
        self.resizable = False  # whether it took a layer that has a model-sized form

    def run(self, scenario: Scenario | None = None) -> None:
        """Run the case, or play a scenario in its place."""
        if self.case.traits.on_device and self.driver.device.type == "cpu":
            raise Declined("it needs a real accelerator")
        given = {"trial": self, "driver": self.driver, "dtype": self.dtype, **self.case.arguments}
        wanted = inspect.signature(self.case.function).parameters
        with observing(self.watch):
            if scenario:
                scenario.play(self.open(layers=scenario.layers, **scenario.options))
                return
            if "rig" in wanted:
                given["rig"] = self.open(self.case.arguments["name"])
            self.case.function(**{name: given[name] for name in wanted})

    def layer(self, name: str) -> Layer:
        if name in STAND_INS:
            self.resizable = True
            self.watch.tell(Offered(repr(STAND_INS[name].spec)))
        return (CATALOGUE | STAND_INS if self.model_sized else CATALOGUE)[name]

    def page_size(self, name: str, wanted: int) -> int:
        """That size if the driver takes it for this layer, so that one of fixed pages is tested."""
        try:
            self.layout(self.layer(name).spec, LIMITS, self.dtype, wanted)
        except Refused:
            return self.driver.page_size
        return wanted

    def plain_kernels(self) -> list[str]:
        """What `kernels=` takes to choose only the plain-torch ones."""
        if not any(name.startswith("torch-") for name in self.watch.labels.values()):
            raise Declined("the driver does not list the plain-torch kernels")
        return ["torch-*"]

    def open(self, *names: str, layers: Mapping[str, Layer] | None = None, **options: Any) -> Rig:
        """A rig on layers of the catalogue, by name, or on others. Keywords go to `Rig`."""
        layers = layers or {name: self.layer(name) for name in names}
        for layer in layers.values():
            self._require(layer.spec, options.get("limits", LIMITS), options.get("page_size"))
        rig, journal = Rig(self.driver, self.dtype, layers, **options), Journal(layers, options)
        tell, number = self.watch.tell, next(_RIGS)
        rig.on_step = lambda rows, spare: tell(Played(number, journal.add(rows, spare)))
        return rig

    def open_bare(self, name: str) -> Rig:
        """A rig whose engine binds the layer's standard `state` alone."""
        spec = self.layer(name).spec
        assert isinstance(spec, RingSpec)
        kernels = self.runtime({name: spec}, LIMITS).kernels(name).values()
        own = self.has_own_layout(name)
        if own and not all(kernel.bare_state for kernel in kernels):
            raise Declined("its own layout's kernels take no bare state")
        state, device = spec.checkpoint(), self.driver.device

        def allocate(layouts: Layouts) -> Caches:
            shape = layouts[name][0], *state.shape
            return {name: {"state": torch.empty(shape, dtype=state.dtype, device=device)}}

        return self.open(name, allocate=allocate)

    def has_own_layout(self, name: str) -> bool:
        spec = self.layer(name).spec
        standard = hal.Driver.layout(self.driver, spec, LIMITS, self.dtype)
        return not spec.is_standard(self.layout(spec, LIMITS, self.dtype), standard)

    def runtime(
        self, specs: Mapping[str, hal.Spec], limits: hal.Limits, **options: Any
    ) -> hal.Runtime:
        """A bare runtime, for a case that needs no rig."""
        for spec in specs.values():
            self._require(spec, limits, options.get("page_size"))
        return self.driver.open(specs, limits, dtype=self.dtype, **options)

    def _require(self, spec: hal.Spec, limits: hal.Limits, page_size: Any) -> None:
        for size in page_size.values() if isinstance(page_size, dict) else [page_size]:
            self.layout(spec, limits, self.dtype, size)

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
            with self.watch.phase(Phase.QUEUEING):
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                gc.collect()
                torch.get_device_module(device).empty_cache()


def attempt(driver: hal.Driver, task: Task, tell: Tell) -> Ending:
    """Run a task: on small heads, or if those are refused, on the heads of real models."""
    case = all_cases()[task.case]
    try:
        trial = Trial(driver, case, False, Watch(driver, task.kernel, tell))
        try:
            trial.run(task.scenario)
        except Refused:
            if not trial.resizable:
                raise
            Trial(driver, case, True, Watch(driver, task.kernel, tell)).run()
        if driver.device.type != "cpu":  # so that its fault is not blamed on the next case
            torch.get_device_module(driver.device).synchronize(driver.device)
    except Declined as declined:
        return Ending("declined", str(declined), type(declined).__name__)
    except (Exception, SystemExit) as error:
        reason = describe(error)
        if isinstance(error, AssertionError):
            reason = str(error) or f"failed: {traceback.extract_tb(error.__traceback__)[-1].line}"
        details = "".join(traceback.format_exception(error)).strip()
        return Ending("failed", reason, type(error).__name__, details)
    return Ending("passed")
