"""Which kernels serve a spec: `explain()`, and the plain-torch kernels on every driver's device."""

from hal.conformance.case import case, each
from hal.conformance.harness import CACHED, FAMILIES, Rig, Row
from hal.conformance.harness.schedules import tour
from hal.conformance.trial import Trial


@case()
@each("name", [*FAMILIES, "window", "attention-odd", "mamba2-odd"])
def explain_names_the_layer(rig: Rig, name: str) -> None:
    assert name in rig.runtime.explain()


@case()
@each("name", [*FAMILIES, "mla-expand", "attention-fp8"])
def the_plain_torch_kernels_run_on_this_device(trial: Trial, name: str) -> None:
    rig = trial.open(name, kernels=["torch-*"])
    assert "torch-" in rig.runtime.explain()
    tour(rig)


@case()
@each("name", CACHED)
def kernels_agree_on_what_a_cache_holds(trial: Trial, name: str) -> None:
    """The driver's own kernels and the plain-torch ones take turns on one sequence."""
    rig = trial.open(name)
    plain = trial.open(name, kernels=["torch-*"]).runtime
    plain.bind(rig.runtime.caches)
    sequence, runtimes = rig.sequence(9, drafts=2), (plain, rig.runtime)
    for turn, new in enumerate([4, 4, 3, 7, 6, 2]):
        rig.runtime = runtimes[turn % 2]
        rig.run(Row(sequence.withdraw(1), new, drafts=3))
