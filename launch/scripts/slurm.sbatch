#!/bin/bash
# sbatch slurm.sbatch RUN <other train arguments>
# A template to edit. `daliclip submit` writes such a script for you.
# Keep the tasks and the GPUs of a node equal in number. Do not use --gpus-per-task or --gpu-bind: where SLURM's cgroups
# hide the other tasks' GPUs, NCCL cannot connect them.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
run=${1:?the run folder}
shift
trap 'cancelled=1' TERM
srun --wait=120 --cpus-per-task="$SLURM_CPUS_PER_TASK" daliclip train "$@" --output "$run"
status=$?
# 75 means stopped and saved. Requeue, unless somebody stopped it or three tries brought no checkpoint.
if [[ $status == 75 && -z $cancelled ]] && python -P -m launch.requeue "$run" 3; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
