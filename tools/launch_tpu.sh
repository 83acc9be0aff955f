#!/usr/bin/env bash
# Sends this checkout's last commit to every host of a TPU VM or pod, installs it, and starts training.
# The run goes on when this script or its connection ends. Each host logs to ~/pdisco.log.
#
#   tools/launch_tpu.sh TPU_NAME ZONE --config=cub --workdir=gs://BUCKET/runs/cub
#
# On a pod, the work folder must be in a bucket, or on a file system that every host has mounted.
set -euo pipefail
name=$1 zone=$2
shift 2

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git -C "$(dirname "$0")/.." archive --format=tar --prefix=pdisco_jax/ --output="$archive" HEAD

gcloud compute tpus tpu-vm scp "$archive" "$name":pdisco_jax.tar --zone="$zone" --worker=all
gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="tar xf pdisco_jax.tar && EXTRA=tpu pdisco_jax/tools/setup.sh"
train=".venv/bin/pdisco train --distributed $(printf '%q ' "$@")"
gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="cd pdisco_jax && { nohup $train >>~/pdisco.log 2>&1 </dev/null & }"
echo "Started. To follow it: gcloud compute tpus tpu-vm ssh $name --zone=$zone --command='tail -f pdisco.log'"
