#!/bin/bash
# Run this on every node: NODES=4 HEAD=first-node:29400 several_nodes.sh <train arguments>
# The run folder must be on storage that all nodes share. If a node dies, start it (or another) again, and the job
# carries on from its last checkpoint. If the head dies, start all nodes again.
set -euo pipefail
# With a shared store, torchrun never tells a node that joins later where rank 0 is.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nnodes "${NODES:?the number of nodes}" --nproc-per-node "${NPROC:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?host:port of the first node}" --rdzv-id "${JOB:-daliclip}" \
    --max-restarts "${RESTARTS:-3}" --no-python daliclip train "$@"
