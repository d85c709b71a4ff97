"""What a case has done so far, told event by event, so that the account outlives a crash."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, TypeAlias

from hal.conformance.harness.scenario import Scenario


class Task(NamedTuple):
    """One run of a case."""

    case: str
    kernel: str | None = None  # to choose before all others
    scenario: Scenario | None = None  # to play in the case's place

    @property
    def id(self) -> str:
        return f"{self.case}@{self.kernel}" if self.kernel else self.case


class Use(NamedTuple):
    """A kernel starts a job."""

    name: str
    spec: str
    role: str
    fallback: bool


class Rivals(NamedTuple):
    """The driver's other kernels that are made for a job which ran."""

    names: tuple[str, ...]


class Offered(NamedTuple):
    """All that a kernel is told of a job, or that a layer has a model-sized stand-in."""

    job: str


class Planned(NamedTuple):
    batch: str


class Played(NamedTuple):
    """A rig's scenario goes on with these steps."""

    rig: int
    more: Scenario


class Phase(Enum):
    """What the case is doing, which decides how long it may be silent."""

    RUNNING = "running"
    OPENING = "opening"  # where kernels may compile
    QUEUEING = "queueing"  # for another worker to release the device


class Ending(NamedTuple):
    outcome: str  # "passed", "failed" or "declined"
    reason: str | None = None
    kind: str | None = None  # "crash", "hang" or the name of an exception's class
    details: str | None = None


Event: TypeAlias = Use | Rivals | Offered | Planned | Played | Phase | Ending


@dataclass
class Trace:
    uses: dict[Use, None] = field(default_factory=dict)  # the latest last
    rivals: dict[str, None] = field(default_factory=dict)
    jobs: set[str] = field(default_factory=set)
    batches: list[str] = field(default_factory=list)
    phase: Phase = Phase.RUNNING
    scenarios: dict[int, Scenario] = field(default_factory=dict)  # by rig, the latest last
    ending: Ending | None = None

    def note(self, event: Event) -> None:
        if isinstance(event, Use):
            self.uses[event] = self.uses.pop(event, None)
        elif isinstance(event, Rivals):
            self.rivals.update(dict.fromkeys(event.names))
        elif isinstance(event, Offered):
            self.jobs.add(event.job)
        elif isinstance(event, Planned):
            self.batches.append(event.batch)
        elif isinstance(event, Phase):
            self.phase = event
        elif isinstance(event, Played):
            before = self.scenarios.pop(event.rig).steps if event.rig in self.scenarios else ()
            self.scenarios[event.rig] = replace(event.more, steps=before + event.more.steps)
        else:
            self.ending = event

    @property
    def scenario(self) -> Scenario | None:
        """That of the rig which took the last step."""
        return next(reversed(self.scenarios.values()), None)

    @property
    def latest(self) -> str | None:
        """The kernel that started last."""
        return next((use.name for use in reversed(self.uses)), None)
