"""The delta rule's prefill in one pass, with the preparation beside the serial chain.

A program owns 64 or 128 values of one segment of a row, for a few heads. Its warps form a pipeline:
loaders fetch batches of tokens, solvers prepare them, and the carrier takes the state through them,
while the mover fetches and stores its v, y and states. What a solver finds stays in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...common.language import SLOT, START, Args
from ..prefill_segments import own_segment
from . import channel_solver, solver
from .buffers import Work
from .carrier import carry
from .mover import allocate_values, move


@gluon.jit
def delta_prefill_hopper(
    q: Args, k: Args, v: Args, out: Args, g: Args, beta: Args, parts: Args, heads: gl.tensor,
    cuts: Args, rows: Args, checks: Args, S: gl.constexpr,
) -> None:  # fmt: skip
    segment = own_segment(rows, cuts, heads, S)
    start = gl.load(segment.entry + START).to(gl.int64) + segment.low
    if segment.idle | (gl.load(segment.entry + SLOT) < 0):
        return
    work = Work(start, segment.count, segment.head, heads, gl.cdiv(segment.count, 2 * S.chunk))
    if S.per_channel:
        buffers, inputs = channel_solver.allocate(g, S)
    else:
        buffers, inputs = solver.allocate(S)
    values = allocate_values(S)
    fence_async_shared()

    solving: gl.constexpr = S.solver_registers
    other: gl.constexpr = S.other_registers
    if S.per_channel:
        gl.warp_specialize(
            [
                (carry, (values, buffers, work, parts, segment, rows, checks, S)),
                (channel_solver.solve, (buffers, inputs, work, S)),
                (channel_solver.finish, (buffers, inputs, work, S)),
                (channel_solver.load, (q, k, g, beta, buffers, inputs, work, S)),
                (move, (v, out, parts.state, values, work, segment, S)),
            ],
            worker_num_warps=[4, 1, 1, 1],
            worker_num_regs=[solving, other, other, other],
        )
    elif S.solvers == 1:
        gl.warp_specialize(
            [
                (carry, (values, buffers, work, parts, segment, rows, checks, S)),
                (solver.solve, (buffers, inputs, work, 0, S)),
                (solver.load, (k, g, beta, buffers, inputs, work, 0, S)),
                (solver.load, (q, g, beta, buffers, inputs, work, 1, S)),
                (move, (v, out, parts.state, values, work, segment, S)),
            ],
            worker_num_warps=[4, 1, 1, 1],
            worker_num_regs=[solving, other, other, other],
        )
    else:
        gl.warp_specialize(
            [
                (carry, (values, buffers, work, parts, segment, rows, checks, S)),
                (solver.solve, (buffers, inputs, work, 0, S)),
                (solver.solve, (buffers, inputs, work, 1, S)),
                (solver.load, (k, g, beta, buffers, inputs, work, 0, S)),
                (solver.load, (q, g, beta, buffers, inputs, work, 1, S)),
                (move, (v, out, parts.state, values, work, segment, S)),
            ],
            worker_num_warps=[4, 4, 1, 1, 1],
            worker_num_regs=[solving, solving, other, other, other],
        )
