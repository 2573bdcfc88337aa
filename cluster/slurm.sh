#!/usr/bin/env bash
# One study on a Ray cluster that lasts as long as the job. With tiltlab's environment active:
#   sbatch cluster/slurm.sh experiments/gpu-8b.yaml --out /shared/studies/gpu-8b
# The arguments are those of `tiltlab run`. Submitted again, or requeued, it resumes.
# Options before the script's name, such as --nodes=4, replace those below. Two minutes before the time limit,
# the study stops cleanly. Each job has its own Ray token, so other users cannot join it.
#
# The environment and the study must be on a filesystem that the nodes share, with `flock` between them, which on
# Lustre is a mount option. Where nodes have no internet, download the models and data with --dry-run on a login
# node, and submit with HF_HUB_OFFLINE=1.
#SBATCH --job-name=tiltlab
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS="${nodes[0]}:$port"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

# A Ray head asks cloud metadata addresses who hosts it unless its home has this file. So it gets a home of
# its own, which links to the caches and logins in yours.
home=$(mktemp -d)
echo '{}' >"$home/ray_bootstrap_config.yaml"
find "$HOME/" -mindepth 1 -maxdepth 1 ! -name ray_bootstrap_config.yaml -exec ln -s {} "$home" \;

on_node() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@:2}" &
}

wait_for_nodes() {
  timeout 600 python - "$1" <<'PYTHON' || { echo "Ray did not start on $1 nodes." >&2; exit 1; }
import sys, time
import ray

while not ray.is_initialized() or len(ray.nodes()) < int(sys.argv[1]):
    time.sleep(2)
    try:
        ray.init(ignore_reinit_error=True, logging_level="error")
    except ConnectionError:
        pass
PYTHON
}

on_node "${nodes[0]}" env HOME="$home" ray start --block --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  on_node "$node" ray start --block --address="$RAY_ADDRESS"
done
wait_for_nodes "${#nodes[@]}"

# In this shell's place, tiltlab gets Slurm's signal and gives the job its exit status. Slurm then ends the nodes.
exec tiltlab run "$@"
