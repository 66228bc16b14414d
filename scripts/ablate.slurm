#!/usr/bin/env bash
# sbatch [--array=0-7] scripts/ablate.slurm STUDY [key=value ...], with captionrl on the PATH.
# Every task of the array runs the same command, and takes whichever stage is ready. The last one writes the report.
#SBATCH --job-name=captionrl-ablate
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

captionrl ablate "$@" &
study=$!
# Five minutes before the time limit, the running stage saves and this task goes back into the queue.
trap 'out_of_time=yes; kill -TERM "$study"' USR1
trap 'kill -TERM "$study"' TERM

while kill -0 "$study" 2>/dev/null; do wait "$study"; done # a signal interrupts wait
wait "$study"
status=$?
if [ "${out_of_time:-}" ] && [ "$status" -eq 143 ]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
