"""Mutated files must end in a verdict, never in an exception.

FUZZ_ROUNDS and FUZZ_SEED make a longer or another run.
"""

import functools
import hashlib
import json
import os
import random
import struct
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from evoformer._ops import registry
from evoformer.archs.gpus import Version
from evoformer.audit import report
from evoformer.audit.policy import Demand
from evoformer.audit.reader.scan import scan
from evoformer.audit.verdict import judge
from evoformer.runtime.manifest import hash_launcher
from tests.audit import packed
from tests.audit.made_up import (
    cubin,
    entry,
    fatbin,
    library,
    ptx,
    static_library,
    wheel,
    write_tree,
)
from tests.audit.packed import COMPRESSIONS, gzipped, hard_link, link, tar
from tests.released import stored

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
SEED = os.environ.get("FUZZ_SEED", "0")
MOST_BYTES = 64 << 20

# Tiny kernels, so that most mutations land in a header or a table.
TINY = {"k": 6, "j": 9}
CUBIN, PTX = cubin("sm_80", TINY), ptx("compute_80", TINY)
LARGE_CUBIN = cubin("sm_80", {"k": 200_000, "j": 9})
FATBIN = fatbin(
    entry("sm_70", TINY, "lz4"), entry("sm_80", TINY), entry("compute_80", TINY, "zstd")
)
LIBRARY = library(FATBIN, fatbin(entry("sm_80", TINY, "zstd")))
LAUNCHER = stored.launcher("an ABI hash")
UNIT = {"file": "unit.cubin", "sha256": hashlib.sha256(CUBIN).hexdigest(), "kernels": {}}
MANIFEST = {
    "abi_hash": "an ABI hash",
    "format": 1,
    "source_hash": "s",
    "launcher": {"code_sha256": hash_launcher(LAUNCHER).code},
    "modules": [{"target": "sm_80", "family": "sm80", "compiler": "12.9", "units": {"u": UNIT}}],
}


def own_wheel(manifest=None, launcher=LAUNCHER):
    manifest = manifest or json.dumps(MANIFEST).encode()
    files = {"manifest.json": manifest, "libevoformer.so": launcher, "unit.cubin": CUBIN}
    files = {f"evoformer/_native/{name}": data for name, data in files.items()}
    return wheel(files | {"evoformer/archs/families.py": b"another version"})


def mutate(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at = rng.randrange(min(len(data), within or len(data)) or 1)
        step = rng.randrange(8)
        if step < 3:
            data[at : at + 1] = rng.randbytes(1)
        elif step < 6:
            width = rng.choice((2, 4, 8))
            edges = 0, 1, len(data), 1 << 29, 2 ** (8 * width - 1), 2 ** (8 * width) - 1
            at -= at % width
            data[at : at + width] = struct.pack("<Q", rng.choice(edges))[:width]
        elif step == 6:
            start = rng.randrange(len(data) or 1)
            data[at : at + rng.choice((0, 64))] = data[start : start + 64]
        else:
            del data[at + 1 :]
    return bytes(data)


def mutate_json(value, rng):
    if isinstance(value, (dict, list)) and value and rng.random() < 0.85:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(value[key], rng)
        return value
    return rng.choice([None, 0, -1.5, "", "\x1b[2J", "sm_999f", "compute_10", "1.2", [], [[]], {}])


# Mutating before compressing reaches the code behind the checksums.
CASES = {
    "cubin": lambda rng: mutate(CUBIN, rng),
    "ptx": lambda rng: mutate(PTX, rng),
    "fatbin": lambda rng: mutate(FATBIN, rng),
    "library": lambda rng: mutate(LIBRARY, rng),
    "archive": lambda rng: mutate(static_library({"/": b"a.o/\n", "a.o": LIBRARY}), rng, 200),
    "wheel": lambda rng: mutate(wheel({"a.so": LIBRARY}), rng),
    "stored wheel": lambda rng: mutate(wheel({"é.ptx": PTX}, zipfile.ZIP_STORED), rng),
    "library in a wheel": lambda rng: wheel({"a.so": mutate(LIBRARY, rng)}),
    "start of a cubin": lambda rng: fatbin(
        entry("sm_80", compression="zstd", data=mutate(LARGE_CUBIN, rng, 320))
    ),
    "manifest": lambda rng: own_wheel(json.dumps(mutate_json(MANIFEST, rng)).encode()),
    "launcher": lambda rng: own_wheel(launcher=mutate(LAUNCHER, rng)),
    "start of a launcher": lambda rng: own_wheel(launcher=mutate(LAUNCHER, rng, 1500)),
}

TAR = tar({"é/a.so": LIBRARY, "b.so": link("é/a.so")})
NAMES = (
    "a.so",
    "d",
    "d/a.so",
    "d/e/..",
    "/",
    "../d",
    ".wh.d",
    "d/.wh..wh..opq",
    ".wh.",
    "d/.wh.a.so",
)
OCI = packed.oci_files(gzipped(TAR))
DOCKER = packed.docker_files({"op:1": [TAR]})


@functools.cache
def squashfs():
    """Not compressed, so that mutations reach its tables."""
    with tempfile.TemporaryDirectory() as folder:
        tree = write_tree(Path(folder, "tree"), {"d/a.so": LIBRARY, "a.txt": b"a"})
        return packed.squashfs(tree, "-noI", "-noD", "-noF", "-nopad", "-all-root")


def tangled_layer(rng):
    def member():
        target = rng.choice(NAMES)
        return rng.choice([LIBRARY, LIBRARY, packed.FOLDER, link(target), hard_link(target)])

    return tar({name: member() for name in rng.sample(NAMES, 4)})


def with_mutant_json(files, rng):
    name = rng.choice([name for name, data in files.items() if data[:1] in (b"{", b"[")])
    return tar(files | {name: json.dumps(mutate_json(json.loads(files[name]), rng)).encode()})


def mutate_sif(rng):
    return mutate(packed.sif((squashfs(), packed.SQUASHFS, packed.PRIMARY)), rng, 400)


# These are slower, and some start programs, so they get a fifth of the rounds.
PACKAGE_CASES = {
    "tar": lambda rng: mutate(TAR, rng),
    "compressed tar": lambda rng: mutate(rng.choice(list(COMPRESSIONS.values()))(TAR), rng, 40),
    "tar in a stream": lambda rng: gzipped(mutate(TAR, rng)),
    "conda": lambda rng: tar({"a.conda": mutate(packed.conda(TAR), rng)}),
    "layers": lambda rng: packed.docker(tangled_layer(rng), tangled_layer(rng)),
    "docker manifest": lambda rng: with_mutant_json(DOCKER, rng),
    "oci manifest": lambda rng: with_mutant_json(OCI, rng),
    "squashfs": lambda rng: mutate(squashfs(), rng),
    "sif": mutate_sif,
}


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("case", CASES | PACKAGE_CASES)
def test_mutants_end_in_a_verdict(case, tmp_path, monkeypatch, peak_bytes):
    monkeypatch.setattr(report, "demangle", lambda names: {name: name for name in names})
    monkeypatch.setattr("evoformer.audit.reader.fatbin._SKIM_FROM_BYTES", 0)
    monkeypatch.setitem(registry.UNITS, "sm80", [])  # so that MANIFEST's one unit is enough
    path, verdicts = tmp_path / "mutant", set()  # after a failure, the file is the culprit
    demand = Demand((Version(8, 0),), Version(12, 9))
    for index in range(ROUNDS if case in CASES else ROUNDS // 5):
        path.write_bytes((CASES | PACKAGE_CASES)[case](random.Random(f"{SEED} {case} {index}")))
        verdict = judge(scan([str(path)]), demand)
        assert report.as_text(verdict, details=True).replace("\n", "").isprintable()
        assert json.loads(json.dumps(report.as_json(verdict, details=True)))["ok"] == verdict.ok
        assert verdict.covers(Version(8, 0)) or not verdict.ok
        assert peak_bytes() < MOST_BYTES
        verdicts.add(verdict.ok)
    assert verdicts == {True, False}, "the mutations should be neither all fatal nor all harmless"
