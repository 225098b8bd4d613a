#!/bin/bash
# One run, on one node or several, requeued until it is complete. See docs/slurm.md.
#
#   sbatch --nodes 2 --gpus-per-node 8 train/slurm.sbatch [flags of plimsoll train]
#
#SBATCH --job-name=plimsoll
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

# The warning has no `B:`, so it goes to srun's tasks and not to this shell. So does a preemption's first SIGTERM.
# The shell gets one only when Slurm ends the job, and then stays to clear up.
trap : TERM

PLIMSOLL_SHARED_NOTES=$(mktemp -d "$PWD/.plimsoll-job-$SLURM_JOB_ID-XXXXXX") || exit
export PLIMSOLL_SHARED_NOTES
export MASTER_ADDR=${MASTER_ADDR:-$SLURMD_NODENAME}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Some versions of srun do not inherit --cpus-per-task. --wait ends the nodes that one has left without a word.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=300 plimsoll train "$@"
status=$?

# The note is there only if a signal has ended a launch that the same command would continue.
interruption=$(grep -rhs --include=interrupted.json SIG "$PLIMSOLL_SHARED_NOTES")
rm -rf "$PLIMSOLL_SHARED_NOTES"
job=$(scontrol show job "$SLURM_JOB_ID")

if [[ $job != *JobState=RUNNING* ]]; then
    # Slurm has requeued it already, or it was cancelled, and a requeue would bring it back.
    exit $status
elif [[ $job == *PreemptTime=[0-9]* ]] && [[ $interruption || $status -gt 128 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
elif [[ $interruption == *SIGUSR1* && $interruption == *'"has_trained": true'* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    if [[ $interruption == *SIGUSR1* ]]; then
        echo "error: The time was up before the first step, so the job is not requeued." >&2
        echo "Fix: Submit it again with a longer --time." >&2
    fi
    exit $status
fi
