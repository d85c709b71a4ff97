"""`hal plan`"""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from typer import Argument, Option

import hal
from hal.cli.text import printable

_RATES = {
    "kv_bytes_per_token": "KV per token",
    "kv_sliding_bytes_per_token": "  of which in windows or chunks",
    "indexer_bytes_per_token": "Indexer keys per token",
    "compressor_bytes_per_token": "Compressor inputs per token in windows",
    "state_bytes_per_sequence": "State per sequence",
    "ring_bytes_per_sequence": "Rings per sequence",
}
_TOTALS = {
    "cache_bytes": "Caches",
    "padding_bytes": "Padding and alignment",
    "total_bytes": "Total",
    "memory": "Budget",
}


def plan(
    config: Annotated[
        str,
        Argument(
            metavar="CONFIG_OR_DIR_OR_HUB_NAME", help="A config.json, its folder, or owner/name."
        ),
    ],
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="One rank's budget for caches, such as 40GiB.")
    ] = None,
    driver: Annotated[
        str | None, Option(metavar="NAME", help="Its chip may be absent. Default: the best here.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. Default: the model's.")
    ] = None,
    cache_dtype: Annotated[
        str | None, Option(help="Of keys and values, such as float8_e4m3fn or int8.")
    ] = None,
    context: Annotated[
        int | None, Option(help="Tokens in a sequence. Default: the model's most, if that fits.")
    ] = None,
    sequences: Annotated[
        int | None, Option(help="Default: as many as fit, or one without --memory.")
    ] = None,
    drafts: Annotated[int, Option(help="Draft tokens per sequence and step.")] = 0,
    tensor_parallel: Annotated[int, Option(help="Ranks that share the heads.")] = 1,
    page_size: Annotated[
        int | None, Option(help="Tokens in a page. Default: the driver's.")
    ] = None,
    align: Annotated[
        str | None, Option(metavar="SIZE", help="Align memory for transfers, such as 2MiB.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Size a model's caches from its config.json, without weights or the device."""
    report = hal.plan_cache(
        config,
        memory=memory,
        driver=driver,
        dtype=dtype,
        cache_dtype=cache_dtype,
        context=context,
        sequences=sequences,
        drafts=drafts,
        tensor_parallel=tensor_parallel,
        page_size=page_size,
        align=align,
    ).report
    print(json.dumps(report, allow_nan=False) if as_json else printable("\n".join(_text(report))))


def _text(report: dict[str, Any]) -> Iterator[str]:
    ranks = report["tensor_parallel"]
    yield (
        f"{report['model_type']} in {report['dtype']} on {report['driver']}"
        + (f", for each of {ranks} ranks" if ranks > 1 else "")
    )
    for entry in report["layers"]:
        yield ""
        yield from _layers(entry, report["groups"][entry["group"]]["unit"])
    yield ""
    groups = [("group", "unit", "bytes", "per sequence", "count")]
    for name, group in report["groups"].items():
        unit = f"page of {group['page_size']}" if group["page_size"] else "slot"
        groups.append((name, unit, group["bytes"], group["per_sequence"], group["count"]))
    yield from _table(groups, left=2)
    yield ""
    shown = [(label, report[key]) for key, label in (_RATES | _TOTALS).items() if report[key]]
    yield from _table([(label, f"{size:,} B", _rounded(size)) for label, size in shown], left=1)
    yield ""
    yield _capacity(report)
    if pool := report["pool"]:
        yield f"A hal.Pool of {pool['memory']:,} B holds {pool['sequences']:,}."
    yield from (f"Note: {note}" for note in report["notes"])


def _layers(entry: dict[str, Any], unit: str) -> Iterator[str]:
    names, spec = entry["names"], dict(entry["spec"])
    kind = spec.pop("kind")
    fields = (
        f"{name}={_value(value)}"
        for name, value in spec.items()
        if value is not None and (value is not False or getattr(getattr(hal, kind), name, False))
    )  # an option that is off is shown only if it is on by default
    yield f"{len(names)} x {kind}({', '.join(fields)})"
    yield f"  layers {', '.join(names if len(names) < 5 else [*names[:3], '...', names[-1]])}"
    if entry["shares"]:
        yield f"  share the cache of {entry['shares']}"
        return
    rows = [("  part", "shape", "dtype", f"bytes per {unit}", "aligned to")]
    for name, part in entry["parts"].items():
        rows.append((f"  {name}", str(part["shape"]), part["dtype"], part["bytes"], part["align"]))
    yield from _table(rows, left=3)


def _capacity(report: dict[str, Any]) -> str:
    count, context, tokens = report["sequences"], report["context"], report["tokens"]
    if count is None:
        return "The model states no max_position_embeddings: give --context or --memory for totals."
    load = f"Holds {count:,} sequence{'s' * (count > 1)}"
    if tokens is None:
        return f"{load} of any length."
    return f"{load} of {context:,} tokens; the pages hold {tokens:,} tokens in all."


def _table(rows: Sequence[Sequence[object]], left: int) -> Iterator[str]:
    """The first `left` columns align left. Cells are never wrapped or cut, whatever the width."""
    cells = [
        ["-" if x is None else f"{x:,}" if isinstance(x, int) else str(x) for x in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (x.ljust(widths[i]) if i < left else x.rjust(widths[i]) for i, x in enumerate(row))
        yield "  ".join(padded).rstrip()


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"({', '.join('inf' if x is None else _value(x) for x in value)})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _rounded(size: int) -> str:
    power = min(4, (size.bit_length() - 1) // 10)
    return f"{size / 1024**power:,.2f} {'KMGT'[power - 1]}iB" if power else ""
