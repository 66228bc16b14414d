#!/usr/bin/env bash
# sbatch [--nodes=2] scripts/train.slurm RECIPE [key=value ...], with captionrl on the PATH.
# Five minutes before the time limit the training saves, and the job goes back into the queue to continue.
#SBATCH --job-name=captionrl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

out_of_time=false
# Without --batch, scancel signals the training and not this script.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On pre-emption SLURM requeues the job itself, and after scancel nobody should. Either way, wait for the save.
trap : TERM

srun --kill-on-bad-exit=1 captionrl train "$@" \
  trainer.devices="$SLURM_NTASKS_PER_NODE" trainer.num_nodes="$SLURM_NNODES" &
training=$!
while kill -0 "$training" 2>/dev/null; do wait "$training"; done # a signal interrupts wait
wait "$training"
status=$?

if $out_of_time && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
