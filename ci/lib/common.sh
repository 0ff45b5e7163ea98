# shellcheck shell=bash
# Sourced by the scripts in ci. Leaves the shell at the top of the source tree.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# Many container images set this, and every process would then compile torch's sources again.
unset PYTHONDONTWRITEBYTECODE

step() { printf '\n== %s (%d s in)\n' "$*" "$SECONDS"; }

die() {
  echo "$0: $*" >&2
  exit 1
}

require() {
  local program
  for program; do
    type -P "$program" >/dev/null || die "$program is not on PATH. Install it, and run this again."
  done
}

container_engine() { echo "${CONTAINER_ENGINE:-$(type -P podman || echo docker)}"; }

# nproc would take OMP_NUM_THREADS for the answer.
cores() { env -u OMP_NUM_THREADS nproc; }

find_conda() { type -P micromamba || type -P mamba || type -P conda; }

# Makes the environment $1 from conda-forge's packages.
conda_create() {
  local conda options=(--yes --quiet --override-channels --channel conda-forge)
  conda=$(find_conda) || die "this needs conda-forge's ${*:2}. Put micromamba or conda on PATH."
  [[ $conda != */micromamba ]] || options+=(--no-pyc) # most modules are never imported
  "$conda" create "${options[@]}" --prefix "$@" >&2 ||
    die "conda-forge cannot supply ${*:2}. Run the same without --quiet to see why."
}

# Runs `$2 $1 $3...` to fill the folder $1, unless the same command has already done so.
fill_once() {
  local stamp=$1.installed
  [[ -d $1 && -f $stamp && $(<"$stamp") == "${*:2}" ]] && return
  rm -rf "$1" "$stamp"
  "$2" "$1" "${@:3}"
  echo "${*:2}" >"$stamp"
}

# What outlives a checkout.
cache_home=${XDG_CACHE_HOME:-$HOME/.cache}/evoformer

# Only on request, since some checks must really compile. An empty value turns the cache off.
use_unit_cache() { export _EVOFORMER_UNIT_CACHE=${_EVOFORMER_UNIT_CACHE-$cache_home/units}; }

# Creates the virtual environment $1 unless it is whole, and puts it first on PATH.
enter_venv() {
  local python=${PYTHON:-python3}
  if ! "$1/bin/python" -m pip --version >/dev/null 2>&1; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
      die "$python is not Python 3.10 or later. Name one that is in PYTHON."
    "$python" -m venv --clear "$1" ||
      die "$python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
  fi
  PATH="$(cd "$1" && pwd)/bin:$PATH"
}

pip_install() { python -m pip install --quiet --disable-pip-version-check "$@"; }
pip_install_into() { pip_install --no-compile --no-warn-conflicts --target "$@"; }

# pyproject.toml is the one place that lists them.
install_build_requirements() {
  pip_install build
  local requirements
  mapfile -t requirements < <(
    python -I -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")'
  )
  pip_install "${requirements[@]}"
}

# Prints the path of the release's wheel for this machine.
release_wheel() {
  compgen -G "$PWD/dist/release/*_$(uname -m).whl" ||
    die "dist/release has no wheel for $(uname -m). Run ci/matrix first."
}

# The command must fail, and say $1.
expect_refusal() {
  local output
  if output=$("${@:2}" 2>&1); then die "\`${*:2}\` should have failed."; fi
  grep -F -- "$1" <<<"$output" || die "\`${*:2}\` did not say '$1': $output"
}

# Runs `prepare_check NAME` and `check_NAME` in a subshell, for each name given or all in $checks.
# shellcheck disable=SC2154 # the calling script sets it
run_checks() {
  local check
  (($#)) || set -- "${checks[@]}"
  for check; do
    [[ " ${checks[*]} " == *" $check "* ]] ||
      die "there is no check '$check'. Choose from: ${checks[*]}"
  done
  for check; do
    step "Check: $check"
    (
      prepare_check "$check"
      "check_$check"
    )
  done
  step "Passed: $*"
}
