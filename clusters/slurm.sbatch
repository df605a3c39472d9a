#!/usr/bin/env bash
# Runs a study inside a Slurm allocation. From the top of the checkout, with .venv activated:
#
#   sbatch clusters/slurm.sbatch studies/ablation_affines.py --preset paper
#   sbatch --nodes=4 clusters/slurm.sbatch studies/ablation_affines.py --preset paper
#
# If the job is cut short, submit it again: the study goes on from the store.
#
#SBATCH --job-name=fsray
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "Error: name a study: sbatch clusters/slurm.sbatch STUDY.py [options]" >&2
    exit 2
fi

# Any Ray that the submitting shell knew is outside this allocation.
unset FSRAY_ADDRESS RAY_ADDRESS RAY_AUTH_TOKEN_PATH
# Not every site hides a node's GPUs from a job that asked for none.
[[ -n ${SLURM_JOB_GPUS-}${SLURM_GPUS_ON_NODE-} ]] || export CUDA_VISIBLE_DEVICES=

if ((SLURM_JOB_NUM_NODES == 1)); then
    exec python "$@"
fi

if [[ ! -f clusters/slurm_ray.py ]]; then
    echo "Error: submit a job of several nodes from the top of fsray's checkout." >&2
    exit 2
fi
exec python clusters/slurm_ray.py run "$@"
