# shellcheck shell=bash
# Background jobs whose output is kept apart, and whose failure fails the script.
# Source it after common.sh. It takes the EXIT trap, and removes the folder $scratch there.

scratch=$(mktemp -d)
job_names=()

# start NAME COMMAND...
start() {
  local record=$scratch/job-${#job_names[@]}
  job_names+=("$1")
  echo "Started: $1"
  set -m # a process group of its own, so that its children can be stopped with it
  (
    "${@:2}"
    touch "$record.passed"
  ) </dev/null >"$record.log" 2>&1 &
  set +m
}

# Returns once fewer jobs are running than there are cores.
await_a_core() {
  while (($(jobs -pr | wc -l) >= $(cores))); do sleep 0.5; done
}

# Waits for every job and prints its output. Ends the script if any failed.
finish() {
  local index failed=
  wait
  for index in "${!job_names[@]}"; do
    step "${job_names[index]}"
    cat "$scratch/job-$index.log"
    rm "$scratch/job-$index.passed" 2>/dev/null || failed+="${failed:+, }${job_names[index]}"
  done
  job_names=()
  [[ -z $failed ]] || die "these failed, and their output is above: $failed."
}

stop_jobs() {
  local group
  for group in $(jobs -pr); do kill -- "-$group" 2>/dev/null || true; done
  wait
  rm -rf "$scratch"
}
trap stop_jobs EXIT
