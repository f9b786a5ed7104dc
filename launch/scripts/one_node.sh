#!/bin/bash
# Train on all GPUs of this node: one_node.sh <train arguments>
# NPROC sets the number of ranks, and RESTARTS how often to carry on after a crash.
set -euo pipefail
exec daliclip train "$@" --nproc "${NPROC:-$(nvidia-smi --list-gpus | wc -l)}" --max-restarts "${RESTARTS:-3}"
