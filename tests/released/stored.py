"""Unpacks the modules that 6aee3c4 built, and gives them a launcher for this CPU."""

import functools
import hashlib
import json
import subprocess
import tarfile
from pathlib import Path

from evoformer.runtime.manifest import hash_launcher
from tests.standin.compiler import compile_cached


@functools.cache
def files():
    """By their names in the native directory."""
    with tarfile.open(Path(__file__).with_name("modules.tar.xz")) as archive:
        return {
            member.name.removeprefix("modules/"): archive.extractfile(member).read()
            for member in archive
            if member.isfile()
        }


@functools.cache
def launcher(abi_hash):
    source = f'extern "C" const char* evo_abi_hash() {{ return "{abi_hash}"; }}'
    return compile_cached("stub.so", source, ["-shared"]).read_bytes()


def install(folder, has_loaded_hash=False):
    """`has_loaded_hash` adds the manifest's second hash of the launcher, which came later."""
    manifest = json.loads(files()["manifest.json"])
    image = launcher(manifest["abi_hash"])
    for name, data in (files() | {"libevoformer.so": image}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    code = b"".join(_section(folder / "libevoformer.so", name) for name in (".text", ".rodata"))
    manifest["launcher"]["code_sha256"] = hashlib.sha256(code).hexdigest()
    if has_loaded_hash:
        manifest["launcher"]["loaded_sha256"] = hash_launcher(image).loaded
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n")
    return folder


def _section(library, name):
    """By binutils, so that a change to our own reader cannot move both sides of the test."""
    copy = library.with_name("section")
    subprocess.run(["objcopy", "-O", "binary", f"--only-section={name}", library, copy], check=True)
    data = copy.read_bytes()
    copy.unlink()
    return data
