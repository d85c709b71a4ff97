"""Importing this spares Triton's interpreter the work that it throws away, a third of its time.

Every change lasts for one launch, and none alters a result. The kit takes it with `--preload`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from triton.runtime import interpreter

plain_launch = interpreter.GridExecutor.__call__


def quick_launch(executor: Any, *args: Any, **named: Any) -> None:
    with ExitStack() as undo:

        def change(owner: object, name: str, how: Callable[[Any], Any]) -> None:
            old = getattr(owner, name)
            undo.callback(setattr, owner, name, old)
            setattr(owner, name, how(old))

        change(interpreter.interpreter_builder, "options", _without_unread_tests)
        change(interpreter, "_patch_lang", _once_a_module)
        change(interpreter, "_get_np_dtype", _once_a_scalar_type)
        plain_launch(executor, *args, **named)


def _without_unread_tests(options: Any) -> Any:
    """It tests each integer operation for overflow, and reads the answer only under `debug`."""
    return options if options.debug else replace(options, sanitize_overflow=False)


def _once_a_module(patch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It patches all of `tl` again for each call of `tl.zeros`, `tl.sum` and their like."""
    scopes: dict[int, Any] = {}

    def once(function: Any) -> Any:
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    return once


@cache
def _once_a_scalar_type(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It builds a table of all types for each operation."""
    remembered = cache(convert)
    return lambda dtype: (convert if dtype.is_block() or dtype.is_ptr() else remembered)(dtype)


interpreter.GridExecutor.__call__ = quick_launch
