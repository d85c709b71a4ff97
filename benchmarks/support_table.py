"""Writes docs/support.md from reports of `hal conformance --json`.

    python benchmarks/support_table.py [REPORT]...

Each report replaces its own column. docs/support.json keeps the others, whose chips may be
elsewhere.
"""

import argparse
import json
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
JOBS = {
    "Attention long": "Attention, prefill",
    "Attention short": "Attention, decode",
    "Attention write": "Attention, cache write",
    "RaggedAttention long": "Ragged attention, MLA prefill",
    "RaggedShard long": "MLA prefill, on a shard",
    "LatentAttention absorbed": "MLA, decode",
    "LatentAttention write": "MLA, cache write",
    "LatentAttention gather": "MLA, gather",
    "Merge merge": "Merge",
    "Indexer write": "Indexer, cache write",
    "SparseAttention write": "Sparse attention, cache write",
    "Compressor write": "Compressor, cache write",
    **{
        f"{spec} {role}": f"{family}, {phase}"
        for spec, family in [
            ("Indexer", "Indexer"),
            ("SparseAttention", "Sparse attention"),
            ("Compressor", "Compressor"),
            ("CausalConv", "Convolution"),
            ("Mamba2", "Mamba2"),
            ("LinearAttention", "Linear attention"),
            ("GatedDelta", "Gated delta"),
        ]
        for role, phase in [("long", "prefill"), ("short", "decode")]
    },
}
HEAD = """# Support

`make support` writes this page from reports of [the conformance kit](conformance.md). A cell lists
the dtypes in which a kernel of the driver's own ran and passed. "Fallback" means that only plain
torch did the job. A kernel may still decline some shapes: `explain()` says which, and why.
Emulated runs show arithmetic and addresses, and nothing of races or speed.
"""
Column = dict[str, Any]


def summarise(report: dict[str, Any]) -> tuple[str, Column]:
    """The report's column, and its title."""
    if not report["complete"] or report["options"]["only"]:
        raise SystemExit(f"the report on {report['driver']} is not of a whole run")
    found: dict[str, set[str]] = {}
    for case in report["cases"]:
        for use in case["kernels"]:
            mark = "fallback" if use["fallback"] else case.get("dtype", "float32")
            blamed = case["outcome"] == "failed" and use["name"] == case["kernel"]
            if blamed or case["outcome"] == "passed":
                found.setdefault(f"{use['spec']} {use['role']}", set()).add(
                    "failed" if blamed else mark
                )
    where = ", emulated" if report["evidence"] == "emulated" else ""
    title = report["driver"] + (f" on {report['chip']}" if report["chip"] else where)
    scope = next((f"--{x}" for x in ("quick", "one_dtype") if report["options"][x]), "full")
    libraries = ("torch", "triton", "flashinfer-python", "torch-npu")
    return title, {
        "jobs": {job: _cell(marks) for job, marks in sorted(found.items())},
        "run": scope.replace("_", "-"),
        "counts": report["counts"],
        "versions": {x: report["versions"][x] for x in libraries if x in report["versions"]},
        "kernels": {
            name: "failed" if row["failed"] else "passed" if row["passed"] else "never ran"
            for name, row in report["kernels"].items()
            if not row["fallback"] and (row["passed"] or row["failed"] or row["declined"])
        },
    }


def _cell(marks: set[str]) -> str:
    if "failed" in marks:
        return "**failed**"
    return " ".join(short for dtype, short in SHORT.items() if dtype in marks) or "fallback"


def _table(*rows: list[Any]) -> str:
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body]) + "\n"


def render(known: dict[str, Column]) -> str:
    columns = dict(sorted(known.items(), key=lambda item: (item[0].startswith("ex"), item[0])))
    jobs = JOBS | {job: job for c in known.values() for job in c["jobs"] if job not in JOBS}
    cells = [
        [label, *(c["jobs"].get(job, "not run") for c in columns.values())]
        for job, label in jobs.items()
    ]
    runs, kernels = [], []
    for title, column in columns.items():
        counts = (
            column["counts"][x]
            for x in ("own_kernels", "fallback", "no_kernel", "declined", "failed")
        )
        versions = ", ".join(f"{name} {version}" for name, version in column["versions"].items())
        runs.append([title, column["run"], *counts, versions])
        names = (
            ", ".join(f"`{name}`" for name, own in column["kernels"].items() if own == state)
            for state in ("passed", "never ran", "failed")
        )
        kernels.append([title, *names])
    outcomes = [
        "Passed on own kernels",
        "With a fallback",
        "Without a kernel",
        "Declined",
        "Failed",
    ]
    return "\n".join(
        [
            HEAD,
            _table(["Job", *columns], *cells),
            "## Kernels\n",
            _table(["Driver", "Passed", "Declined every case", "Failed"], *kernels),
            "## Cases\n",
            _table(["Driver", "Run", *outcomes, "Versions"], *runs),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT")
    store = DOCS / "support.json"
    columns = json.loads(store.read_text()) if store.exists() else {}
    columns |= dict(summarise(json.loads(x.read_text())) for x in parser.parse_args().reports)
    store.write_text(json.dumps(columns, indent=1) + "\n")
    (DOCS / "support.md").write_text(render(columns))


if __name__ == "__main__":
    main()
