"""Run Hugging Face models through hal: with transformers' own `generate`, or with a small engine.

Importing this package does not import transformers. Opening a model does, and so does `generate`.
"""

from typing import TYPE_CHECKING, Any

from hal.engines.transformers import custom_generate
from hal.engines.transformers.engine import Engine
from hal.engines.transformers.results import Completion, GenerationError, Stats

if TYPE_CHECKING:
    from hal.engines.transformers.custom_generate import generate

__all__ = ["Completion", "Engine", "GenerationError", "Stats", "generate"]


def __getattr__(name: str) -> Any:
    if name != "generate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    custom_generate.pass_on_arguments()  # It must precede the call that the function is given to.
    return custom_generate.generate
