"""A small engine that runs Hugging Face checkpoints through hal.

Importing this package does not import transformers; opening a checkpoint does.
"""

from hal.engines.transformers.engine import Engine
from hal.engines.transformers.results import Completion, GenerationError, Stats

__all__ = ["Completion", "Engine", "GenerationError", "Stats"]
