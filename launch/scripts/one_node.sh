#!/bin/bash
# Train on the GPUs in CUDA_VISIBLE_DEVICES, or on all of this node's: one_node.sh <train arguments>
# NPROC sets the number of ranks, and RESTARTS how often to carry on after a crash.
set -euo pipefail
count_gpus() {
    if [[ -v CUDA_VISIBLE_DEVICES ]]; then
        tr , '\n' <<< "$CUDA_VISIBLE_DEVICES" | sed '/^ *-/,$d' | grep -c '[^ ]' || true  # CUDA stops at a negative number
    else
        nvidia-smi --list-gpus | wc -l
    fi
}
if [[ -z ${NPROC:-} ]]; then
    gpus=$(count_gpus)
    NPROC=$((gpus > 0 ? gpus : 1))
fi
exec daliclip train "$@" --nproc "$NPROC" --max-restarts "${RESTARTS:-3}"
