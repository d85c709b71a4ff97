"""Triton's interpreter, for vLLM's kernels."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def install():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # only `debug` reads it
    splat = builder.create_splat

    def broadcast(kind, scalar):
        """It types the result of a comparison as its operands, and would broadcast it so."""
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(kind, scalar)

    builder.create_splat = broadcast
    # vLLM counts these to launch a compiled kernel again, and the interpreter returns none.
    interpreter.InterpretedFunction.constexprs = ()
