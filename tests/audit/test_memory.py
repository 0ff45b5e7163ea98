"""A small wheel can hold more PTX than a login node lets one process map."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.audit.made_up import ptx
from tests.released import stored
from tests.standin.compiler import ROOT

MIB = 1 << 20

# Leaves room for the text once, but not twice, as 1.5 GB does for 900 MB.
AUDIT_IN_LITTLE_MEMORY = f"""
import resource, sys
from evoformer.cli import main
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + {150 * MIB},) * 2)
sys.exit(main(["audit", "--json", "--require=8.0", sys.argv[1]]))
"""


@pytest.mark.parametrize(
    ("name", "rule"), [("op/k.ptx", "unknown"), ("modules/compute_80/staging.ptx", "damaged")]
)
def test_ptx_past_the_address_space_ends_in_a_verdict(tmp_path, name, rule):
    path = tmp_path / "op.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        if rule == "damaged":
            archive.writestr("modules/manifest.json", stored.files()["manifest.json"])
        with archive.open(name, "w") as member:
            member.write(ptx("compute_80", ["k"]))
            for _ in range(90):
                member.write(b" " * MIB)
    command = [sys.executable, "-c", AUDIT_IN_LITTLE_MEMORY, path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    findings = json.loads(done.stdout)["findings"]
    assert [found["rule"] for found in findings if "more memory" in found["message"]] == [rule]
