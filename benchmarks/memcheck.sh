#!/usr/bin/env bash
# Runs small contract cases of each mixer under compute-sanitizer's memcheck, side by side.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 # or a stray address would land in the allocator's pool

sanitize() {
    compute-sanitizer --tool memcheck --error-exitcode 1 python "${@:2}" 2>&1 |
        tail -n 2 | sed "s|^|$1: |"
}

check() {
    sanitize "$1, $2" -m hal conformance --driver cuda --workers 0 --only "$1*/$2*/bfloat16"
}

# The kit has such a case, but under the sanitizer its reference takes many minutes.
CUT_ROW='
import torch, hal
for per_channel in False, True:
    spec, limits = hal.GatedDelta(2, 2, 128, 128, per_channel), hal.Limits(2, 4109, 4109)
    runtime = hal.select("cuda").open({"delta": spec}, limits, dtype=torch.bfloat16, num_slots=2)
    q, k, v, g = torch.rand(4, 4109, 2, 128, device="cuda").bfloat16()
    step = runtime.plan(hal.Batch(past=[0, 0], new=[9, 4100], slots=[1, 0]))
    out = step.gated_delta("delta", q, k, v, -g if per_channel else -g[..., 0], g[..., 1])
    assert out.isfinite().all()
'

running=()
for file in forks rows; do
    for layer in mamba2 linear delta conv attention mla indexer sparse compressor; do
        check "$file/" "$layer" &
        running+=($!)
    done
done
for cases in a_long_row sev; do
    check "sizes/$cases" "" &
    running+=($!)
done
sanitize "a cut row of the delta rule" -c "$CUT_ROW" &
running+=($!)
status=0
for job in "${running[@]}"; do
    wait "$job" || status=1
done
exit "$status"
