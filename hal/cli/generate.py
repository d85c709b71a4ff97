"""`hal generate`: completions on standard output, and everything else on standard error."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Exit, Option

import hal
from hal.cache.budget import parse_bytes
from hal.cli.text import printable

if TYPE_CHECKING:
    from hal.engines import Completion, Engine, Stats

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
        Option(metavar="FILE", help='JSON Lines, each with "prompt", "messages" or "tokens".'),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send each text as a user's message.")] = False,
    system: Annotated[
        str | None,
        Option(metavar="TEXT", help="A system message for each chat. It implies --chat."),
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens per prompt.")] = 64,
    max_batch_tokens: Annotated[int, Option(min=1, help="The most tokens in one step.")] = 2048,
    drafts: Annotated[int, Option(min=0, help="N-gram drafts per sequence and step.")] = 0,
    micro_batches: Annotated[int, Option(min=1, help="Run each step in this many parts.")] = 1,
    eager: Annotated[bool, Option("--eager", help="Capture no graphs on a GPU.")] = False,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="The caches' budget, such as 8GiB.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16 or float16. Default: float32 on a CPU, else the model's."),
    ] = None,
    driver: Annotated[
        str | None, Option(metavar="NAME", help="See `hal drivers`. Default: the best present.")
    ] = None,
    device: Annotated[str | None, Option(metavar="DEV", help="Such as cuda:1.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float | None, Option(help="Sample among the likeliest tokens, up to this probability.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End at this text. Repeat it for more.")
    ] = None,
    seed: Annotated[int, Option(help="Fixes the samples, and random weights.")] = 0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Carry on past end tokens.")] = False,
    ignore_generation_config: Annotated[
        bool,
        Option(
            "--ignore-generation-config",
            help="Take only the end tokens from generation_config.json.",
        ),
    ] = False,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Draw the weights; only config.json is needed.")
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON line per prompt: tokens, logprobs and text.")
    ] = False,
) -> None:
    """Generate with a Hugging Face checkpoint whose attention and recurrences run on hal."""
    from hal.engines import Engine
    from hal.engines.transformers.prompts import read_prompts

    if bool(prompt) == (prompts_file is not None):
        raise hal.HalError("give either --prompt, once or more, or --prompts-file")
    results = sys.stdout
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
            memory=None if memory is None else parse_bytes("--memory", memory),
            random_weights=seed if random_weights else None,
        )
        where = f"driver {chosen.name} on {chosen.device}{' (emulated)' * chosen.emulated}"
        _note(f"{model}{' with random weights' * random_weights}: {where}")
        run = _Run(engine, prompts=len(prompts), results=results, as_json=as_json)
        streams = not as_json and results.isatty() and engine.tokenizer is not None
        try:
            with run.stopping_between_steps():
                engine.generate(
                    prompts,
                    max_new_tokens=max_new_tokens,
                    temperature=temperature,
                    seed=seed,
                    top_p=top_p,
                    top_k=top_k,
                    stop=stop or (),
                    chat=chat,
                    system=system,
                    ignore_eos=ignore_eos,
                    ignore_generation_config=ignore_generation_config,
                    progress=run.after_step,
                    on_text=run.stream if streams else None,
                    on_completion=run.write,
                )
        except KeyboardInterrupt:
            run.end_line()
            _note(f"interrupted; the output ends after {run.written} of {len(prompts)} prompts")
            raise Exit(128 + (run.signal or signal.SIGINT)) from None
    _note(f"{_summary(engine.stats, len(prompts))}; {where}")


class _Run:
    """Writes the completions and the progress of one call as they come."""

    def __init__(self, engine: "Engine", *, prompts: int, results: TextIO, as_json: bool) -> None:
        self._engine, self._prompts = engine, prompts
        self._results, self._as_json = results, as_json
        self._reported = 0.0
        self._texts: dict[int, str] = {}  # so far, of the prompts that are not written yet
        self._shown: int | None = None  # characters of the one whose turn it is, once it has begun
        self.written = 0
        self.signal: int | None = None

    def stream(self, index: int, text: str) -> None:
        """Show text as it comes. That of later prompts waits for their turn."""
        self._texts[index] = self._texts.get(index, "") + text
        if index == self.written:
            self._show(self._texts[index])

    def end_line(self) -> None:
        if self._shown is not None:
            self._print("\n")
            self._shown = None

    def write(self, index: int, completion: "Completion") -> None:
        if self._as_json:
            fields = {name: getattr(completion, name) for name in ("tokens", "logprobs", "text")}
            if completion.error:
                fields["error"] = completion.error
            self._print(json.dumps(fields, allow_nan=False) + "\n")
        else:
            ids = " ".join(map(str, completion.tokens))
            self._show(ids if completion.text is None else completion.text)
            self.end_line()
        self._texts.pop(index, None)
        self.written += 1
        if completion.error:
            _note(f"prompt {index + 1} failed: {completion.error}")
        elif completion.finish == "context":
            count = len(completion.tokens)
            _note(f"prompt {index + 1} filled the context after {count} new tokens")

    def after_step(self, stats: "Stats") -> None:
        if self.signal is not None:
            raise KeyboardInterrupt
        due = stats.seconds >= self._reported + _SECONDS_BETWEEN_REPORTS
        # A report would break into the text that is being streamed.
        if due and stats.finished < self._prompts and self._shown is None:
            self._reported = stats.seconds
            _note(_summary(stats, self._prompts))

    @contextmanager
    def stopping_between_steps(self) -> Iterator[None]:
        """Let a signal wait for the step's end, so that it never cuts the writing of a result."""
        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        for number, handler in before.items():
            if handler is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        repeated = self.signal is not None
        self.signal = number
        if repeated or not self._engine.stats.finished:
            raise KeyboardInterrupt

    def _show(self, text: str) -> None:
        """Print what is new in the text of the prompt whose turn it is."""
        heading = ""
        if self._shown is None and self._prompts > 1:
            heading = f"--- prompt {self.written + 1}\n"
        new, self._shown = text[self._shown or 0 :], len(text)
        encoding = self._results.encoding or "utf-8"
        self._print(heading + printable(new).encode(encoding, "backslashreplace").decode(encoding))

    def _print(self, text: str) -> None:
        self._results.write(text)
        self._results.flush()


def _summary(stats: "Stats", prompts: int) -> str:
    parts = [
        f"{stats.finished}/{prompts} prompts",
        f"{stats.generated} tokens in {stats.seconds:.2f} s",
        f"{stats.generated / stats.seconds:.1f} tokens/s",
    ]
    if stats.cached:
        parts.append(f"{stats.cached} tokens were cached")
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafts accepted")
    if stats.preempted:
        parts.append(f"{stats.preempted} recomputed for lack of memory")
    return ", ".join(parts)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _note(f"warning: {record.getMessage()}")


@contextmanager
def _notes_on_stderr() -> Iterator[None]:
    """Show the engine's warnings, and keep whatever a library prints out of the results."""
    log, handler = logging.getLogger("hal.engines"), _Warnings(logging.WARNING)
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*args: Any, **keywords: Any) -> logging.LogRecord:
        # transformers logs the names of a checkpoint's tensors and settings as they are.
        record = make_record(*args, **keywords)
        record.msg, record.args = printable(record.getMessage()), ()
        return record

    log.addHandler(handler)
    logging.setLogRecordFactory(make_printable_record)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.setLogRecordFactory(make_record)
        log.removeHandler(handler)
