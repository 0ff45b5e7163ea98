"""The command that builds a Python package again, for the findings that it cures."""

import re
from dataclasses import replace

from evoformer.archs.gpus import Version
from evoformer.audit import names
from evoformer.audit.inventory import Inventory
from evoformer.audit.policy import Finding

_RULES = {"no-code", "partial", "unregistered", "empty-slice"}
_DISTRIBUTION = re.compile(r"(\w[\w.]*)-(\d[\w.]*)(?:\+[\w.]+)?(?P<wheel>-[\w.-]+\.whl)?", re.ASCII)
# The index has no source for these, or they have a build of their own.
_BUILT_OTHERWISE = re.compile(r"torch|triton|evoformer|(nvidia|jax|tensorflow|onnxruntime).*", re.I)


def with_command(finding: Finding, inventory: Inventory, gpus: tuple[Version, ...]) -> Finding:
    if finding.rule not in _RULES or not finding.gpus or not gpus:
        return finding
    found = _DISTRIBUTION.fullmatch(names.last_parts(finding.package))
    if not found or _BUILT_OTHERWISE.fullmatch(found[1]):
        return finding
    files = [binary.path for binary in inventory.binaries if binary.package == finding.package]
    # A distribution's files lie beside its name. A folder such as gromacs-2024.4 holds its own.
    is_installed = files and not any(path.startswith(finding.package) for path in files)
    if not (found["wheel"] or is_installed) or "Update the driver" in finding.message:
        return finding
    archs = ";".join(map(str, gpus))
    command = f"evoformer wheel {found[1]}=={found[2]} --archs '{archs}' --out dist"
    return replace(finding, message=f"{finding.message} Run `{command}` to build it from source.")
