"""EasyBuild hooks that refuse to install a package that lacks code for one of the site's GPUs.

    eb --hooks=evoformer_audit.py --cuda-compute-capabilities=7.0,8.0,9.0 ...

From an existing hooks file, call `audit_install(self)` in the two hooks at the end of this one.
It runs under EasyBuild's own Python, which may be 3.6, so evoformer is a separate process.
"""

import json
import os
import shlex
import subprocess

from easybuild.tools.build_log import EasyBuildError, print_msg, print_warning
from easybuild.tools.config import build_option
from easybuild.tools.environment import ORIG_OS_ENVIRON

_REFUSED = (
    "No module was made. Mend the build, or waive the finding in the file that "
    "EVOFORMER_AUDIT_POLICY names and run eb again with --module-only."
)


def audit_install(easyblock, *, command=None, policy=None, driver=None, strict=True):
    """Raises EasyBuildError unless the install passes. A second call for it does nothing.

    `command`, `policy` and `driver` default to EVOFORMER_AUDIT_COMMAND, _POLICY and _DRIVER.
    """
    if getattr(easyblock, "passed_evoformer_audit", False):
        return
    if easyblock.dry_run:
        easyblock.dry_run_msg("evoformer would audit %s", easyblock.installdir)
        return
    if not os.path.lexists(easyblock.installdir):  # as for a module that only names another
        print_warning(
            "evoformer audit: %s does not exist, so it was not read.", easyblock.installdir
        )
        return

    # The same order as EasyBuild's own, so these are the GPUs that the build was given.
    gpus = build_option("cuda_compute_capabilities") or easyblock.cfg["cuda_compute_capabilities"]
    options = {
        "--require": ";".join(gpus or ()),
        "--policy": policy or os.environ.get("EVOFORMER_AUDIT_POLICY"),
        "--driver": driver or os.environ.get("EVOFORMER_AUDIT_DRIVER"),
    }
    words = shlex.split(str(command or os.environ.get("EVOFORMER_AUDIT_COMMAND") or "evoformer"))
    words += ["audit", easyblock.installdir, "--json", "--allow-cpu-only"]
    words += ["--strict"] if strict else []
    words += [f"{name}={value}" for name, value in options.items() if value]
    report = _run(easyblock, words)

    if report["packages"] and not gpus:
        raise EasyBuildError(
            "evoformer audit: %s has device code, but no GPUs were named to check it against. "
            "Set --cuda-compute-capabilities.",
            easyblock.full_mod_name,
        )
    _act_on(easyblock, report, gpus)
    easyblock.passed_evoformer_audit = True


def _run(easyblock, words):
    shown = " ".join(map(shlex.quote, words))
    easyblock.log.info("Running %s", shown)
    try:
        # By now the build's modules are loaded, and their Python and libraries are not ours.
        done = subprocess.run(  # noqa: UP022 (Python 3.6 has no capture_output)
            words,
            env=ORIG_OS_ENVIRON,
            cwd=easyblock.orig_workdir,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise EasyBuildError(
            "evoformer audit could not run: %s. Put evoformer on PATH, or name it in "
            "EVOFORMER_AUDIT_COMMAND.",
            error,
        ) from None
    easyblock.log.info("evoformer audit gave status %s: %s", done.returncode, done.stdout)
    try:
        report = json.loads(done.stdout)
        if done.returncode == (0 if report["ok"] else 1):
            return report
    except (ValueError, KeyError, TypeError):
        pass
    raise EasyBuildError(
        "evoformer audit gave no verdict: `%s` ended with status %s. %s",
        shown,
        done.returncode,
        done.stderr.strip(),
    )


def _act_on(easyblock, report, gpus):
    errors = []
    for finding in report["findings"]:
        line = "[{rule}] {path}: {message}".format(**finding)
        if finding["rule"] == "unused-waiver":
            continue  # the policy is for the whole site, and this is one package
        if finding["severity"] == "error":
            errors.append(line)
        elif finding["severity"] == "warning":
            print_warning("evoformer audit: %s", line, log=easyblock.log)
        elif finding["waived"]:
            _say(easyblock, f"waived {line} Reason: {finding['waived']}")
        elif finding["rule"] == "run-time-compiler":
            _say(easyblock, line)
    if errors:
        raise EasyBuildError(
            "evoformer audit refuses %s:\n%s\n%s",
            easyblock.full_mod_name,
            "\n".join(errors),
            _REFUSED,
        )
    _say(easyblock, f"passed for {', '.join(gpus)}" if report["packages"] else "found no kernels")


def _say(easyblock, text):
    print_msg("evoformer audit: %s", text, log=easyblock.log, silent=easyblock.silent)


def post_sanitycheck_hook(self, *args, **kwargs):
    audit_install(self)


def pre_module_hook(self, *args, **kwargs):
    """An easyconfig or an option can skip the sanity check, and its hooks with it."""
    audit_install(self)
