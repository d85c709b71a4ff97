"""`hal generate`: completions on standard output, and everything else on standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import hal
from hal.cli.text import printable

if TYPE_CHECKING:
    from hal.engines import Completion, Stats

_SECONDS_BETWEEN_REPORTS = 2.0


def generate(
    model: Annotated[
        str, Option(metavar="NAME_OR_DIR", help="A checkpoint: a folder, or a name on the Hub.")
    ],
    prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Text to continue. Repeat it for more.")
    ] = None,
    prompts_file: Annotated[
        Path | None,
        Option(metavar="FILE", help='JSON Lines, each with "prompt" (text) or "tokens" (ids).'),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send each text as a user's message.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens per prompt.")] = 64,
    max_batch_tokens: Annotated[int, Option(min=1, help="The most tokens in one step.")] = 2048,
    drafts: Annotated[int, Option(min=0, help="N-gram drafts per sequence and step.")] = 0,
    micro_batches: Annotated[int, Option(min=1, help="Run each step in this many parts.")] = 1,
    eager: Annotated[bool, Option("--eager", help="Capture no graphs on a GPU.")] = False,
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16 or float16. Default: float32 on a CPU, else the model's."),
    ] = None,
    driver: Annotated[
        str | None, Option(metavar="NAME", help="See `hal drivers`. Default: the best present.")
    ] = None,
    device: Annotated[str | None, Option(metavar="DEV", help="Such as cuda:1.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, Option(help="Fixes the samples, and random weights.")] = 0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Carry on past end tokens.")] = False,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Draw the weights; only config.json is needed.")
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON line per prompt: tokens, logprobs and text.")
    ] = False,
) -> None:
    """Generate with a Hugging Face checkpoint whose attention and recurrences run on hal."""
    from hal.engines import Engine
    from hal.engines.prompts import read_prompts

    if bool(prompt) == (prompts_file is not None):
        raise hal.HalError("give either --prompt, once or more, or --prompts-file")
    with _notes_on_stderr():
        prompts = read_prompts(prompts_file) if prompts_file is not None else prompt or []
        chosen = hal.select(driver, device=device)
        engine = Engine(
            model,
            driver=chosen,
            dtype=dtype,
            max_batch_tokens=max_batch_tokens,
            drafts=drafts,
            micro_batches=micro_batches,
            eager=eager,
            random_weights=seed if random_weights else None,
        )
        where = f"driver {chosen.name} on {chosen.device}{' (emulated)' * chosen.emulated}"
        _note(f"{model}{' with random weights' * random_weights}: {where}")
        completions = engine.generate(
            prompts,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            chat=chat,
            ignore_eos=ignore_eos,
            progress=_Progress(len(prompts)),
        )

    for number, completion in enumerate(completions, start=1):
        if as_json:
            fields = {name: getattr(completion, name) for name in ("tokens", "logprobs", "text")}
            print(json.dumps(fields, allow_nan=False))
        else:
            _show(completion, heading=f"--- prompt {number}" if len(completions) > 1 else None)
        if completion.finish == "context":
            _note(f"prompt {number} filled the context after {len(completion.tokens)} new tokens")
    sys.stdout.flush()
    _note(f"{_summary(engine.stats, len(prompts))}; {where}")


def _show(completion: "Completion", heading: str | None) -> None:
    if heading:
        print(heading)
    text = " ".join(map(str, completion.tokens)) if completion.text is None else completion.text
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def _summary(stats: "Stats", prompts: int) -> str:
    parts = [
        f"{stats.finished}/{prompts} prompts",
        f"{stats.generated} tokens in {stats.seconds:.2f} s",
        f"{stats.generated / stats.seconds:.1f} tokens/s",
    ]
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafts accepted")
    if stats.preempted:
        parts.append(f"{stats.preempted} recomputed for lack of memory")
    return ", ".join(parts)


class _Progress:
    def __init__(self, prompts: int) -> None:
        self.prompts = prompts
        self.reported = 0.0

    def __call__(self, stats: "Stats") -> None:
        due = stats.seconds >= self.reported + _SECONDS_BETWEEN_REPORTS
        if due and stats.finished < self.prompts:
            self.reported = stats.seconds
            _note(_summary(stats, self.prompts))


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _note(f"warning: {record.getMessage()}")


@contextmanager
def _notes_on_stderr() -> Iterator[None]:
    """Show the engine's warnings, and keep whatever a library prints out of the results."""
    log, handler = logging.getLogger("hal.engines"), _Warnings(logging.WARNING)
    log.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        log.removeHandler(handler)
