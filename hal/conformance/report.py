"""The results of a run: as text, JSON and JUnit."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from hal.conformance.trace import Use

FORMAT = 1
NO_KERNEL = "none"
OUTCOMES = ("passed", "failed", "declined")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Result:
    id: str
    kernel: str  # the one that the case is most about
    outcome: str
    reason: str | None
    dtype: str | None
    kernels: list[Use]  # all that ran
    seconds: float
    # Of a failure:
    layers: list[str] | None = None
    batches: list[str] | None = None
    smallest: bool | None = None  # whether `batches` were shrunk, or are just where it failed
    command: str | None = None
    details: str | None = None

    @property
    def fallback(self) -> bool:
        return any(use.fallback for use in self.kernels)

    def as_dict(self) -> dict[str, Any]:
        entry = {name: value for name, value in asdict(self).items() if value is not None}
        kernels = [use._asdict() for use in self.kernels]
        seconds = round(self.seconds, 3)
        return entry | {"fallback": self.fallback, "kernels": kernels, "seconds": seconds}

    def failure(self, details: bool = False) -> str:
        lines = [textwrap.shorten(self.reason or "", 600)]
        if self.batches:
            title = "the smallest batch found to show it" if self.smallest else "its last batch"
            lines += [f"{title}, on {' and '.join(self.layers)}:" if self.layers else f"{title}:"]
            *before, last = self.batches
            lines += [*(f"  after {batch}" for batch in before), f"  {last}"]
        lines += [f"to repeat: {self.command}"]
        lines += [self.details] if details and self.details else []
        return f"FAILED {self.id} ({self.kernel})\n" + textwrap.indent("\n".join(lines), "  ")


@dataclass
class Report:
    facts: Mapping[str, Any]  # the driver, its device and evidence, versions and options
    cases: list[Result] = field(default_factory=list)
    complete: bool = False
    seconds: float = 0.0

    @property
    def objection(self) -> str | None:
        """Why the driver does not pass, if it does not."""
        counts = self.counts()
        if counts["failed"]:
            return f"{counts['failed']} of {len(self.cases)} cases failed"
        if not self.complete:
            return "the run was cut short"
        return None if counts["passed"] else "every case was declined"

    def counts(self) -> dict[str, int]:
        """The last three count passed cases. One that ran kernels of both kinds is in two."""
        outcomes = Counter(result.outcome for result in self.cases)
        passed = [result for result in self.cases if result.outcome == "passed"]
        fallback = sum(result.fallback for result in passed)
        idle = sum(not result.kernels for result in passed)
        return {outcome: outcomes[outcome] for outcome in OUTCOMES} | {
            "own_kernels": sum(any(not use.fallback for use in r.kernels) for r in passed),
            "fallback": fallback,
            "no_kernel": idle,
        }

    def by_kernel(self) -> dict[str, dict[str, Any]]:
        """The cases that each kernel ran in or declined, and its commonest reason to decline."""
        found: dict[str, dict[str, Any]] = {}
        for name in self.facts["kernels"]:
            ran = [r for r in self.cases if any(use.name == name for use in r.kernels)]
            reasons = Counter(
                r.reason for r in self.cases if (r.outcome, r.kernel) == ("declined", name)
            )
            found[name] = {
                "passed": sum(result.outcome == "passed" for result in ran),
                "failed": sum(result.outcome == "failed" for result in ran),
                "declined": reasons.total(),
                "fallback": any(u.fallback for r in ran for u in r.kernels if u.name == name),
                "reason": next((reason for reason, _ in reasons.most_common(1)), None),
            }
        return found

    def summary(self) -> str:
        counts, width = self.counts(), max(map(len, ["kernel", *self.facts["kernels"]]))
        lines = [f"{'kernel':{width}}  passed  failed  declined"]
        for name, row in self.by_kernel().items():
            if any(row[outcome] for outcome in OUTCOMES):
                idle = not row["passed"] + row["failed"]
                note = "fallback" if row["fallback"] else row["reason"] if idle else ""
                note = str(note).removeprefix(f"{name} declined: ")
                numbers = f"{row['passed']:6}  {row['failed']:6}  {row['declined']:8}"
                lines += [f"{name:{width}}  {numbers}  {note}".rstrip()]
        verdict = f"does not pass: {self.objection}" if self.objection else "passes"
        return "\n".join(
            [
                *lines,
                f"Of those that passed, {counts['own_kernels']} ran a kernel of the driver's own, "
                f"{counts['fallback']} a fallback, and {counts['no_kernel']} no kernel.",
                f"The {self.facts['description']} {verdict} ({self.seconds:.0f} s).",
                ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES),
            ]
        )

    def as_json(self) -> str:
        whole: dict[str, Any] = {"format": FORMAT, "passed": self.objection is None}
        whole["complete"] = self.complete
        whole |= {**self.facts, "seconds": round(self.seconds, 1), "counts": self.counts()}
        whole |= {"kernels": self.by_kernel(), "cases": [r.as_dict() for r in self.cases]}
        return json.dumps(whole, indent=1) + "\n"

    def as_junit(self) -> str:
        def add(parent: Any, tag: str, text: str | None = None, /, **attributes: object) -> Any:
            element = ElementTree.SubElement(parent, tag)
            element.attrib = {k: _NOT_XML.sub("\ufffd", str(v)) for k, v in attributes.items()}
            element.text = text and _NOT_XML.sub("\ufffd", text)
            return element

        root, counts = ElementTree.Element("testsuites"), self.counts()
        name, unfinished = f"hal.conformance.{self.facts['driver']}", not self.complete
        totals = {"tests": len(self.cases) + unfinished, "failures": counts["failed"]}
        totals |= {"errors": int(unfinished), "skipped": counts["declined"]}
        suite = add(root, "testsuite", name=name, time=f"{self.seconds:.1f}", **totals)
        properties = add(suite, "properties")
        facts = {key: self.facts[key] for key in ("device", "evidence")} | self.facts["versions"]
        for key, value in facts.items():
            add(properties, "property", name=key, value=value)
        for r in self.cases:
            case = add(suite, "testcase", classname=name, name=r.id, time=f"{r.seconds:.3f}")
            if r.outcome == "failed":
                add(case, "failure", r.failure(details=True), message=r.reason)
            elif r.outcome == "declined":
                add(case, "skipped", message=r.reason)
        if unfinished:
            add(add(suite, "testcase", classname=name, name="run"), "error", message="cut short")
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"
