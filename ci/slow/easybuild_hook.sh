# shellcheck shell=bash
# The check of EasyBuild's hook. Sourced by ci/slow/recipes.
# shellcheck disable=SC2154 # ci/slow/recipes sets the folders

# Builds ci/slow/fault.eb with nvcc's options $1. EasyBuild's own CUDA check is at its strictest.
install_fault() {
  NVCC_FLAGS=$1 offline eb fault.eb --rebuild \
    --cuda-sanity-check-error-on-failed-checks --cuda-sanity-check-strict "${@:2}"
}

check_easybuild_hook() {
  enter_easybuild
  pip_install lz4 zstandard
  install_apart cuobjdump nvidia-cuda-cuobjdump
  install_apart nvcc 'cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*'
  cp "$repository/ci/slow/fault.eb" "$repository/tests/audit/fault.cu" .
  mkdir modules/CUDA
  cat >modules/CUDA/13.0.0.lua <<END
setenv('EBROOTCUDA', '$site/nvcc/nvidia/cu13')
setenv('EBVERSIONCUDA', '13.0.0')
prepend_path('PATH', '$site/nvcc/nvidia/cu13/bin:$site/cuobjdump/nvidia/cu13/bin')
END
  export EVOFORMER_AUDIT_COMMAND="env PYTHONPATH=${repository@Q} python -m evoformer"
  local hook=--hooks=$repository/recipes/easybuild/evoformer_audit.py
  local turing=-gencode=arch=compute_75,code=sm_75
  local ampere='-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80'
  local module=$EASYBUILD_INSTALLPATH/modules/all/Fault/1.0.lua listed=(--cuda-compute-capabilities='7.5,8.0')

  step "EasyBuild alone accepts the fault in either order, and the hook refuses it"
  local rule flags
  for rule in unregistered empty-slice; do
    flags="$turing $ampere"
    [[ $rule == empty-slice ]] || flags="$ampere $turing"
    install_fault "$flags" "${listed[@]}" | grep 'Number of CUDA files checked: [1-9]'
    expect_refusal "[$rule]" install_fault "$flags" "${listed[@]}" "$hook"
    [[ ! -e $module ]] || die "the refused package has a module."
  done

  step "The easyconfig's own list counts, even with no sanity check"
  expect_refusal 'only empty slices for 7.5' install_fault "$flags" "$hook" --skip-sanity-check

  step "A waiver finishes the refused install, from a site's own hooks file"
  printf '%s\n' '[[waiver]]' 'package = "Fault"' 'gpus = "T4"' 'reason = "A100 users only"' >policy.toml
  cat >site_hooks.py <<END
import sys
sys.path.append("$repository/recipes/easybuild")
from evoformer_audit import audit_install
def post_sanitycheck_hook(self, *args, **kwargs):
    audit_install(self, policy="policy.toml")
END
  install_fault "$flags" --hooks=site_hooks.py | grep 'Reason: A100 users only'
  rm "$module"
  EVOFORMER_AUDIT_POLICY=policy.toml offline eb fault.eb "$hook" --module-only |
    grep 'Reason: A100 users only'
  [[ -e $module ]] || die "the waived package has no module."

  step "A sound build installs, but not if the audit cannot run"
  EVOFORMER_AUDIT_COMMAND=/absent expect_refusal 'could not run' install_fault "$flags -DSOUND" "$hook"
  install_fault "$ampere $turing -DSOUND" "${listed[@]}" "$hook" | grep 'audit: passed for 7.5, 8.0'
  [[ -e $module ]] || die "the sound package has no module."
}
