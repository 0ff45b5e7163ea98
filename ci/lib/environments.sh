# shellcheck shell=bash
# An environment for each torch and each JAX in ci/matrix.toml, kept between runs. Source it after common.sh.

# shellcheck disable=SC2154 # common.sh sets it
environments=$cache_home/torch jaxes=$cache_home/jax

enter_venv .venv-torches
python -c 'import tomllib' 2>/dev/null ||
  die "this needs Python 3.11 or later. Delete .venv-torches, and name one in PYTHON."
[[ -x .venv-torches/bin/uv ]] || pip_install uv # several times faster than pip on a CUDA build

# By name: a version, or "newest". Each row is the Python, the build and the numpy.
declare -A rows
all_torches=() gate_torches=()
table=$(python -c '
from ci.release.matrix import load_matrix
for name, torch in load_matrix().torches.items():
    print(name, torch.gate, torch.python, torch.build, torch.numpy)')
while read -r name gate row; do
  rows[$name]=$row
  all_torches+=("$name")
  [[ $gate == False ]] || gate_torches+=("$name")
done <<<"$table"

# By name. Each row is the Python, and then the packages.
declare -A jax_rows
all_jaxes=() gate_jaxes=()
table=$(python -c '
from ci.release.matrix import load_matrix
for name, jax in load_matrix().jaxes.items():
    print(name, jax.gate, jax.python, *jax.packages)')
while read -r name gate row; do
  jax_rows[$name]=$row
  all_jaxes+=("$name")
  [[ $gate == False ]] || gate_jaxes+=("$name")
done <<<"$table"

newest_torch() {
  local pin
  pin=$(uv pip compile --quiet --no-deps --no-header --no-annotate --python python \
    --python-version "${rows[newest]%% *}" - <<<torch) || die "cannot ask PyPI for the newest torch."
  echo "${pin#torch==}"
}

# make_environment FOLDER TORCH PYTHON BUILD NUMPY
make_environment() {
  local from_conda=("python=$3") from_pypi=(hypothesis pytest setuptools)
  if [[ $4 == PyPI ]]; then
    from_pypi+=("torch==$2" "$5")
  else
    from_conda+=("pytorch=$2=$4*" "$5")
  fi
  conda_create "$1" "${from_conda[@]}"
  uv pip install --quiet --python "$1/bin/python" "${from_pypi[@]}"
}

install_torch() {
  local version=$1 row
  [[ ${rows[$1]:-} ]] || die "ci/matrix.toml has no torch '$1'. Choose from: ${all_torches[*]}"
  [[ $1 != newest ]] || version=$(newest_torch)
  read -ra row <<<"${rows[$1]}"
  mkdir -p "$environments"
  (
    flock 3 # other checkouts share the folder
    fill_once "$environments/$1" make_environment "$version" "${row[@]}"
  ) 3>"$environments/$1.lock"
}

# Makes $jaxes/NAME, or brings it up to date.
install_jax() {
  local row
  [[ ${jax_rows[$1]:-} ]] || die "ci/matrix.toml has no jax '$1'. Choose from: ${all_jaxes[*]}"
  read -ra row <<<"${jax_rows[$1]}"
  [[ $1 != newest ]] || row+=(--upgrade)
  mkdir -p "$jaxes"
  (
    flock 3
    fill_once "$jaxes/python${row[0]}" conda_create "python=${row[0]}"
    uv venv --quiet --allow-existing --python "$jaxes/python${row[0]}/bin/python" "$jaxes/$1"
    uv pip install --quiet --exact --python "$jaxes/$1/bin/python" hypothesis pytest "${row[@]:1}"
  ) 3>"$jaxes/lock"
}

# test_on_torch NAME PYTEST ARGUMENTS...
test_on_torch() {
  # conda-forge's torch finds its headers through CONDA_PREFIX.
  export CONDA_PREFIX=$environments/$1 OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
  # A graph that an earlier run compiled would hide a change to the ops' fake results.
  export TORCHINDUCTOR_FX_GRAPH_CACHE=0 TORCHINDUCTOR_AUTOGRAD_CACHE=0
  "$CONDA_PREFIX/bin/python" -c '
import platform, importlib.metadata, evoformer
print("Python", platform.python_version(), "torch", importlib.metadata.version("torch"), *evoformer.__path__)'
  # The emulated tests would take too long, so one in tests/versions stands for them.
  "$CONDA_PREFIX/bin/python" -m pytest -q -rfE --disable-warnings --show-capture=no \
    -p no:cacheprovider -m 'not gpu and not emulated' tests/versions/test_{eager,replay_or_not}.py "${@:2}"
}
