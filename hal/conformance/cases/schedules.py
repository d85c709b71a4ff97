"""The property behind rules 1 to 6: any legal schedule equals one pass and stays in its memory."""

import random

from hal.conformance.case import Declined, case, each
from hal.conformance.harness import CACHED, WITH_A_CACHE
from hal.conformance.harness.schedules import Schedule
from hal.conformance.trial import Trial

SEEDS = (0, 413408, 11670, 376, 15909, 29297, 253, 402)


@case(slow=True)
@each("name", WITH_A_CACHE)
def random_schedules_equal_one_pass(trial: Trial, name: str) -> None:
    emulated = trial.driver.emulated
    if emulated and name not in (*CACHED, "window", "mla-expand"):
        raise Declined("too slow under emulation, where the plain layers stand for the variants")
    for seed in SEEDS[: 2 if emulated else 8 if name in CACHED else 3]:
        rig = trial.open(name, num_pages=128, context_chunk=48)
        other = trial.open(name, page_size=trial.page_size(name, 5), num_pages=400)
        choices = random.Random(f"{name}/{trial.dtype}/{seed}")
        Schedule(rig, other, choices).play(5 if emulated else 12)
