"""Container archives: layers, whiteouts, links, and several images in one."""

import json
import os

import pytest

from evoformer.audit.reader import limits
from evoformer.audit.reader.scan import scan
from tests.audit.made_up import fatbin, library, write_tree
from tests.audit.packed import (
    FOLDER,
    Oci,
    docker,
    docker_files,
    gzipped,
    hard_link,
    link,
    oci_files,
    tar,
)

OLD, NEW = library(fatbin("sm_70")), library(fatbin("sm_80"))


@pytest.fixture
def found(tmp_path):
    """Each binary's target or fault, by its path below the archive's."""

    def run(data):
        path = str(write_tree(tmp_path, {"image": data}) / "image")
        inventory = scan([path])
        return {
            binary.path.removeprefix(path): (binary.faults or [str(binary.images[0].target)])[0]
            for binary in inventory.binaries
        } or inventory.unusable.get(path, {})

    return run


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"a.so": OLD}, {"./a.so": NEW}], {"/a.so": "sm_80"}),
        ([{"a.so": NEW}, {"a.so": OLD}], {"/a.so": "sm_70"}),
        ([{"a.so": OLD, "b.so": NEW}, {".wh.a.so": b""}], {"/b.so": "sm_80"}),
        ([{"d/e/a.so": OLD}, {".wh.d": b""}], {}),
        ([{"a.so": OLD}, {".wh.a.so": b""}, {"a.so": NEW}], {"/a.so": "sm_80"}),
        ([{"a.so": OLD}, {"a.so": NEW, ".wh.a.so": b""}], {"/a.so": "sm_80"}),
        ([{"d/e/a.so": OLD}, {"d/b.so": NEW, "d/.wh..wh..opq": b""}], {"/d/b.so": "sm_80"}),
        ([{"d/a.so": OLD}, {"d": FOLDER}], {"/d/a.so": "sm_70"}),
        ([{"d/a.so": OLD}, {"d": b"a file"}], {}),
        ([{"d": OLD}, {"d": FOLDER, "d/a.so": NEW}], {"/d/a.so": "sm_80"}),
        ([{"usr/a.so": OLD, "lib": link("/usr")}, {"lib/a.so": NEW}], {"/usr/a.so": "sm_80"}),
        (
            [{"usr/a.so": OLD, "lib": link("usr")}, {"lib": FOLDER, "lib/.wh..wh..opq": b""}],
            {"/usr/a.so": "sm_70"},
        ),
        ([{"a.so": OLD, "b.so": hard_link("a.so")}], {"/a.so": "sm_70"}),
        (
            [{"a.so": OLD, "b.so": hard_link("./a.so")}, {"a.so": NEW}],
            {"/a.so": "sm_80", "/b.so": "sm_70"},
        ),
        ([{"a.so": OLD}, {"b.so": hard_link("a.so")}, {".wh.a.so": b""}], {"/b.so": "sm_70"}),
        (
            [{"a.so": OLD, "site-packages/p/b.so": link("/a.so")}, {"a.so": NEW}],
            {"/a.so": "sm_80", "/site-packages/p/b.so": "sm_80"},
        ),
        ([{}, {"../../a.so": NEW}], {"/a.so": "sm_80"}),
    ],
)
def test_layers_are_applied_in_order(found, layers, expected):
    layers = list(map(tar, layers))
    assert found(docker(*layers)) == expected
    assert found(gzipped(tar(oci_files(*map(gzipped, layers))))) == expected


def test_a_plain_tar_file_has_no_whiteouts(found):
    assert found(tar({"tool": NEW, ".wh.tool": b""})) == {"/tool": "sm_80"}


def test_a_layer_needs_no_end_mark(found):
    assert found(docker(tar({"a.so": NEW})[:-1024], b"")) == {"/a.so": "sm_80"}


def test_no_link_leads_to_this_machines_files(found, tmp_path):
    outside = write_tree(tmp_path, {"outside/a.so": OLD}) / "outside"
    members = {
        "absolute.so": link(outside / "a.so"),
        "relative.so": link("../outside/a.so"),
        "folder": link(outside),
        "loop": link("loop"),
        "hard.so": hard_link(outside / "a.so"),
    }
    assert found(tar(members)).keys() == {"/hard.so"}
    inventory = scan([str(tmp_path / "image")])
    assert "which its archive lacks" in inventory.binaries[0].faults[0]
    assert set(map(os.path.basename, inventory.skipped_links)) == members.keys() - {"hard.so"}


def test_each_image_in_an_archive_is_a_package(found):
    base, update = tar({"a.so": OLD}), tar({"a.so": NEW})
    images = {"op:1": [base], "op:2": [base, update], None: [update]}
    expected = {"[op:1]/a.so": "sm_70", "[op:2]/a.so": "sm_80", "[#3]/a.so": "sm_80"}
    assert found(tar(docker_files(images))) == expected


def test_each_saved_platform_is_a_package(found):
    layout = Oci()
    platforms = [
        layout.image(tar({"a.so": OLD}), platform={"os": "linux", "architecture": "amd64"}),
        layout.image(tar({"a.so": NEW}), platform={"os": "linux", "architecture": "arm64"}),
        Oci().image(b"not saved"),
        layout.image(b"{}", media_type="application/vnd.in-toto+json"),
    ]
    index = layout.index(*platforms, annotations={"io.containerd.image.name": "op:1"})
    expected = {"[op:1 linux/amd64]/a.so": "sm_70", "[op:1 linux/arm64]/a.so": "sm_80"}
    assert found(tar(layout.files(index, index))) == expected


def test_a_platform_whose_layers_were_never_pulled_is_left_out(found):
    layout, shared, own = Oci(), tar({"data": b""}), [tar({"a.so": OLD}), tar({"a.so": NEW})]
    extra = tar({"more": b""})
    platforms = layout.image(shared, own[0]), layout.image(shared, own[1], extra)
    files = layout.files(layout.index(*platforms))

    def without(*layers):
        return tar({name: data for name, data in files.items() if data not in layers})

    assert found(without(own[1], extra)) == {"/a.so": "sm_70"}
    assert "save the image again" in found(without(extra))["[#2]"]


def test_an_unpacked_layout_is_an_image_too(tmp_path):
    write_tree(tmp_path / "op", oci_files(tar({"a.so": OLD}), gzipped(tar({"a.so": NEW}))))
    (binary,) = scan([str(tmp_path)]).binaries
    assert (binary.package, str(binary.images[0].target)) == (str(tmp_path / "op"), "sm_80")


def without(files, data):
    return {name: member for name, member in files.items() if member != data}


LAYER = tar({"a.so": NEW})
FILES = oci_files(tar({"b.so": NEW}), LAYER)
ENCRYPTED = "application/vnd.oci.image.layer.v1.tar+gzip+encrypted"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (without(FILES, LAYER), "layer 2 of 2 was not read: it is not in the archive"),
        ({name: data[:-1024] or data for name, data in FILES.items()}, "the manifest's size"),
        (oci_files(b"LZIP" * 200), "layer 1 of 1 was not read"),
        (oci_files(b"secret", media_type=ENCRYPTED), "encrypted"),
        (without(FILES, FILES["index.json"]), "lacks index.json"),
        (FILES | {"index.json": b"{"}, "not JSON"),
        (FILES | {"index.json": b"[]"}, "not of the right form"),
        (FILES | {"index.json": json.dumps({"manifests": []}).encode()}, "lists no image"),
        (docker_files({"op": [LAYER] * (limits.MAX_CONTAINER_IMAGES + 1)}), "256 layers"),
    ],
    ids=range(9),
)
def test_an_image_that_is_not_whole_is_unusable(found, files, cause):
    assert cause in found(tar(files))


def test_one_broken_image_does_not_hide_another(found):
    files = docker_files({"op:1": [LAYER], "op:2": [tar({"a.so": OLD})]})
    result = found(tar(without(files, LAYER)))
    assert result["[op:2]/a.so"] == "sm_70"
    assert "not in the archive" in result["[op:1]"]
