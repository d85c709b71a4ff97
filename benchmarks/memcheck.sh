#!/usr/bin/env bash
# Runs small contract cases of each mixer under compute-sanitizer's memcheck, side by side.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 # or a stray address would land in the allocator's pool

check() {
    compute-sanitizer --tool memcheck --error-exitcode 1 \
        python -m hal conformance --driver cuda --workers 0 --only "$1*/$2*/bfloat16" 2>&1 |
        tail -n 2 | sed "s|^|$1, $2: |"
}

running=()
for file in forks rows; do
    for layer in mamba2 linear delta conv attention mla; do
        check "$file/" "$layer" &
        running+=($!)
    done
done
for cases in a_long_row sev; do
    check "sizes/$cases" "" &
    running+=($!)
done
check "hard_inputs/a_long_delta" "" & # on Hopper, these reach the Gluon kernel
running+=($!)
status=0
for job in "${running[@]}"; do
    wait "$job" || status=1
done
exit "$status"
