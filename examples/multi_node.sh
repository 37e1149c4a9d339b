#!/bin/sh
# Run this on each node, with the same arguments. The run's `save` must be on a file system that all nodes share.
#
#   NODES=2 NODE_RANK=0 HEAD=10.0.0.1 examples/multi_node.sh run.yaml zero_stage=1
#   srun --nodes 2 --ntasks-per-node 1 examples/multi_node.sh run.yaml zero_stage=1
#
# PER_NODE is the number of ranks on each node: by default, one for each GPU.
set -eu
NODES=${NODES:-${SLURM_NNODES:-1}}
NODE_RANK=${NODE_RANK:-${SLURM_NODEID:-0}}
if [ -z "${HEAD:-}" ] && [ -n "${SLURM_JOB_NODELIST:-}" ]; then
    HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
fi
exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "${PER_NODE:-gpu}" \
    --master-addr "${HEAD:-127.0.0.1}" --master-port "${PORT:-29500}" -m sat train "$@"
