#!/usr/bin/env bash
# Keeps a run going on a Spot TPU slice: creates the slice, installs this checkout's last commit on every worker,
# launches the command, and does all that again after each preemption. Run it on a machine that stays up.
#
#   NAME=ripo ZONE=us-east5-b TYPE=v6e-16 RUNTIME=v2-alpha-tpuv6e \
#     scripts/keep_running.sh --config=configs/ripo_qwen.py --workdir=gs://bucket/run
#
# It deletes the slice when the run has finished. After three failures in a row that were no preemption it gives up,
# and leaves the slice, which still costs money, for you to look at.
set -euo pipefail
: "${NAME:?names the slice}" "${ZONE:?}" "${TYPE:?is the accelerator type}" "${RUNTIME:?is the runtime version}"
PAUSE=${PAUSE:-60}
[[ " $* " == *" --workdir=gs://"* ]] || { echo "Give --workdir=gs://..., since a slice's disks go with it." >&2; exit 2; }

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git -C "$(dirname "$0")/.." archive HEAD >"$archive"

tpus() { gcloud compute tpus "$@" --zone="$ZONE" --quiet; }
everywhere() { tpus tpu-vm ssh "$NAME" --worker=all --ssh-flag=-oServerAliveInterval=30 --command="$1"; }
state() { tpus queued-resources list --filter="name~/$NAME\$" --format="value(state.state)" || echo UNKNOWN; }

launch() {
  tpus tpu-vm scp "$archive" "$NAME:ripo.tar" --worker=all &&
    everywhere 'mkdir -p ripo && tar -xf ripo.tar -C ripo && cd ripo && python3 -m pip install --quiet --target .uv uv &&
      .uv/bin/uv venv --quiet --allow-existing --python 3.12 && .uv/bin/uv pip install --quiet -e ".[tpu]"' &&
    # A launch that lost its connection may still hold the chips.
    everywhere 'pkill -f "^.venv/bin/python main.py"; while pgrep -f "^.venv/bin/python main.py"; do sleep 5; done' &&
    everywhere "cd ripo && .venv/bin/python main.py $(printf '%q ' "$@")"
}

failures=0
while true; do
  case $(state) in
    "")
      tpus queued-resources create "$NAME" --node-id="$NAME" --accelerator-type="$TYPE" --runtime-version="$RUNTIME" --spot
      ;;
    SUSPENDED | FAILED)
      tpus queued-resources delete "$NAME" --force || true
      failures=0
      ;;
    ACTIVE)
      if ((failures >= 3)); then
        echo "The run failed three times on a healthy slice. $NAME is still up." >&2
        exit 1
      elif launch "$@"; then
        tpus queued-resources delete "$NAME" --force
        exit 0
      fi
      failures=$((failures + 1))
      ;;
  esac
  sleep "$PAUSE"
done
