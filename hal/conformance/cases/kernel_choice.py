"""Which kernels serve a spec: `explain()`, and the plain-torch kernels on every driver's device."""

import contextlib
import itertools

import hal
from hal.conformance.case import DTYPES, Declined, case, each
from hal.conformance.cases.real_shapes import REAL
from hal.conformance.harness import CACHED, CATALOGUE, FAMILIES, LIMITS, Rig, Row
from hal.conformance.harness.catalogue import STAND_INS
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial


@case(one_dtype=True)
def the_driver_has_a_kernel_of_its_own(trial: Trial) -> None:
    """Or a driver that declines everything would pass on its fallbacks."""
    layers = [*CATALOGUE.values(), *STAND_INS.values(), *REAL.values()]
    for layer, dtype in itertools.product(layers, DTYPES.values()):
        with contextlib.suppress(hal.HalError, Declined):
            trial.driver.open({"layer": layer.spec}, LIMITS, dtype=dtype)
        if trial.watch.chosen:
            return
    reasons = "".join(f"; {name}: {why}" for name, why in trial.watch.reasons.items())
    raise AssertionError(f"the driver's own kernels decline everything{reasons}")


@case()
@each("name", [*FAMILIES, "window", "attention-odd", "mamba2-odd"])
def explain_names_the_layer(rig: Rig, name: str) -> None:
    assert name in rig.runtime.explain()


@case()
@each("name", [*FAMILIES, "mla-expand", "attention-fp8"])
def the_plain_torch_kernels_run_on_this_device(trial: Trial, name: str) -> None:
    rig = trial.open(name, kernels=trial.plain_kernels())
    assert rig.runtime.kernels(name)["long"].name.startswith(("torch-", "mla-"))
    tour(rig)


@case()
@each("name", CACHED)
def kernels_agree_on_what_a_cache_holds(trial: Trial, name: str) -> None:
    """The driver's own kernels and the plain-torch ones take turns on one sequence."""
    rig = trial.open(name)
    plain = trial.open(name, kernels=trial.plain_kernels()).runtime
    plain.bind(rig.runtime.caches)
    sequence, runtimes = rig.sequence(9, drafts=2), (plain, rig.runtime)
    for turn, new in enumerate([4, 4, 3, 7, 6, 2]):
        rig.runtime = runtimes[turn % 2]
        rig.run(Row(sequence.withdraw(1), new, drafts=3))
