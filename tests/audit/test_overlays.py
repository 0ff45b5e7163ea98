"""What a SIF's overlay, or a later layer of an OCI-SIF, hides."""

import contextlib
import hashlib
import random
import tarfile
import tempfile
from pathlib import Path

import pytest

from evoformer.audit.reader.limits import Unreadable
from evoformer.audit.reader.opaque import opaque_folders
from evoformer.audit.reader.sources import Memory
from tests.audit import packed
from tests.audit.made_up import fatbin, library, write_tree
from tests.audit.packed import OVERLAY, PRIMARY, SQUASHFS

VOLTA, HOPPER = library(fatbin("sm_70")), library(fatbin("sm_90"))
SQUASHFS_LAYER = "application/vnd.sylabs.image.layer.v1.squashfs"
LAST_OF_MANY = "many/folder-with-a-long-name-399"


def overlay(compression):
    """Only root can set these attributes, so mksquashfs 4.5.1 made each once, of empty folders.

    opt/op has trusted.overlay.opaque=y, and the last of 400 under many/ has user.overlay.opaque=y.
    opt/merged has the value x, and opt/other another attribute.
    """
    with tarfile.open(Path(__file__).parent / "images/opaque-overlays.tar.gz") as archive:
        return archive.extractfile(compression).read()


@pytest.fixture
def layer(tmp_path):
    def make(files, *options):
        return packed.squashfs(write_tree(Path(tempfile.mkdtemp(dir=tmp_path)), files), *options)

    return make


def oci_sif(*layers, states_digests=True, media_type=SQUASHFS_LAYER):
    files = packed.oci_files(*layers, media_type=media_type)
    objects = [(0x400A, files["index.json"], b"")]
    for name, blob in files.items():
        if name.startswith("blobs/"):
            digest = f"sha256:{hashlib.sha256(blob).hexdigest()}".encode()
            objects.append((0x400B, blob, digest * states_digests))
    return packed.sif_of_objects(*objects)


def names(outcome):
    return sorted(file["path"].partition("input/")[2] for file in outcome.files)


@pytest.mark.parametrize("compression", ["gzip", "xz", "lz4", "zstd"])
def test_an_opaque_folder_hides_what_is_below_it(audit, layer, compression):
    folders = "opt/op", "opt/op/deeper", "opt/other", "opt/merged", LAST_OF_MANY
    base = layer({f"{folder}/a.so": VOLTA for folder in folders})
    image = packed.sif((base, SQUASHFS, PRIMARY), (overlay(compression), SQUASHFS, OVERLAY))
    kept = ["opt/merged/a.so", "opt/other/a.so"]
    assert names(audit(image)) == names(audit(oci_sif(base, overlay(compression)))) == kept


def test_a_gpu_is_not_served_by_a_library_that_is_hidden(audit, layer):
    layers = layer({"opt/op/a.so": VOLTA}), overlay("gzip"), layer({"opt/op/b.so": HOPPER})
    image = packed.sif(*zip(layers, [SQUASHFS] * 3, (PRIMARY, OVERLAY, OVERLAY), strict=True))
    assert [audit(image, f"--require={gpu}").status for gpu in ("V100", "H100")] == [1, 0]


def test_an_overlay_whose_marks_cannot_be_read_is_not_guessed_at(audit, layer):
    base = layer({"a.so": VOLTA}), SQUASHFS, PRIMARY
    outcome = audit(packed.sif(base, (overlay("lzo"), SQUASHFS, OVERLAY)))
    assert "pack it with gzip" in outcome.finding("unusable")["message"]


@pytest.mark.parametrize("states_digests", [True, False])
def test_an_oci_sifs_layers_are_applied_in_their_manifests_order(audit, layer, states_digests):
    def status(gpu, *layers):
        return audit(oci_sif(*layers, states_digests=states_digests), f"--require={gpu}").status

    old, new = layer({"op.so": VOLTA}), layer({"op.so": HOPPER})
    assert [status("H100", old, new), status("H100", new, old)] == [0, 1]
    deleting = layer({"notes.txt": b"x"}, "-p", "op.so c 0 0 0 0 0")
    assert [status("V100", old), status("V100", old, deleting)] == [0, 1]


def test_an_oci_sifs_writable_overlay_is_not_passed_over(audit):
    image = oci_sif(bytes(99), media_type=SQUASHFS_LAYER.replace("squashfs", "ext3"))
    assert "seal the overlay" in audit(image).finding("unusable")["message"]


@pytest.mark.parametrize("compression", ["gzip", "lz4"])
def test_a_corrupt_table_is_read_or_refused(compression):
    rng, sound, outcomes = random.Random(0), overlay(compression), set()
    for _ in range(150):
        data = bytearray(sound)
        data[rng.randrange(4, len(data))] = rng.randrange(256)
        found = None
        with contextlib.suppress(Unreadable):
            found = tuple(opaque_folders(Memory(data)))
        outcomes.add(found is None)
    assert outcomes == {True, False}
