"""Finds the images in what `docker save` writes, in an OCI layout, and so in an OCI-SIF."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from evoformer.audit.reader.compression import decompressed
from evoformer.audit.reader.layers import Layer, below_root
from evoformer.audit.reader.limits import (
    MAX_CONTAINER_IMAGES,
    MAX_JSON_BYTES,
    Unreadable,
    check_count,
)
from evoformer.audit.reader.rootfs import RootFileSystem
from evoformer.audit.reader.sources import Opener
from evoformer.audit.reader.squashfs import MAGIC as SQUASHFS_MAGIC
from evoformer.audit.reader.squashfs import list_overlay
from evoformer.audit.reader.streams import on_disk
from evoformer.audit.reader.tar import list_tar

_OCI_MARK, _OCI_INDEX, _DOCKER_INDEX = "oci-layout", "index.json", "manifest.json"
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_SIF_LAYER = "application/vnd.sylabs.image.layer."
_MAX_MANIFESTS = 8 * MAX_CONTAINER_IMAGES  # indexes and attestations count too


@dataclass
class ContainerImage:
    name: str
    layers: list[str]  # paths, the lowest first
    index: str = ""  # the blob that lists it among an image's platforms


def find_layouts(files: Mapping[str, Opener]) -> list[str]:
    folders = set()
    for path, opener in files.items():
        folder, name = posixpath.split(path)
        if name == _OCI_MARK or (name == _DOCKER_INDEX and _is_docker_index(opener)):
            folders.add(folder)
    return sorted(folders)


def _is_docker_index(opener: Opener) -> bool:
    with suppress(Unreadable), opener() as source:
        start = source.head(4096)
        return start.lstrip().startswith(b"[") and b'"Config"' in start and b'"RepoTags"' in start
    return False


class Layout:
    """Raises Unreadable if its images cannot be listed. Their layers stay open on `stack`."""

    def __init__(self, folder: str, files: Mapping[str, Opener], stack: ExitStack) -> None:
        self._folder, self._files, self._stack = folder, files, stack
        self._seen: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._layers: dict[str, Layer | str] = {}  # or why it cannot be listed
        # Docker 25 and later write both indexes, and only the OCI one lists every platform.
        is_oci = self._path(_OCI_MARK) in files
        try:
            found = self._oci_images(self._json(_OCI_INDEX)) if is_oci else self._docker_images()
            self.images = self._pulled(list(found))
        except (AttributeError, LookupError, TypeError, RecursionError):
            raise Unreadable("it is corrupt: its list of images is not of the right form") from None
        if not self.images and not self._seen:
            raise Unreadable("it lists no image, so save it again")
        check_count(len(self.images), "images", MAX_CONTAINER_IMAGES)
        for image in self.images:
            check_count(len(image.layers), "layers", MAX_CONTAINER_IMAGES)
        self.layer_files = {path for image in self.images for path in image.layers}

    def roots(self) -> dict[str, ContainerImage]:
        """Each image by the path under which its files are reported."""
        if len(self.images) == 1:
            return {self._folder: self.images[0]}
        names = [image.name for image in self.images]
        roots = {}
        for number, image in enumerate(self.images, 1):
            is_clear = image.name and names.count(image.name) == 1
            label = image.name if is_clear else f"{image.name} #{number}".lstrip()
            roots[f"{self._folder}[{label}]"] = image
        return roots

    def file_system(self, image: ContainerImage, root: str) -> RootFileSystem:
        """Raises Unreadable if any layer is, since that one may delete what the others hold."""
        wanted = set(image.layers) - self._layers.keys()
        for path in filter(wanted.__contains__, self._files):  # in the archive's own order
            try:
                self._layers[path] = self._list_layer(path)
            except Unreadable as fault:
                self._layers[path] = str(fault)
        system = RootFileSystem(root)
        for number, path in enumerate(image.layers, 1):
            layer = self._layers.get(path, "it is not in the archive, so save the image again")
            if isinstance(layer, str):
                raise Unreadable(f"layer {number} of {len(image.layers)} was not read: {layer}")
            system.apply(layer, has_whiteouts=True)
        return system

    def _pulled(self, images: list[ContainerImage]) -> list[ContainerImage]:
        """Docker may keep every platform's manifest, though it fetched the layers of only one."""
        whole = [image for image in images if all(path in self._files for path in image.layers)]

        def is_left_out(image: ContainerImage) -> bool:
            siblings = [other for other in whole if image.index and other.index == image.index]
            own = set(image.layers).difference(*(other.layers for other in siblings))
            return bool(siblings and own) and own.isdisjoint(self._files)

        return [image for image in images if not is_left_out(image)]

    def _list_layer(self, path: str) -> Layer:
        source = self._stack.enter_context(self._files[path]())
        if self._sizes.get(path, source.size) != source.size:
            raise Unreadable("it is cut off or corrupt: it is not of the manifest's size")
        if SQUASHFS_MAGIC.match(source.head(32)):
            return list_overlay(self._stack.enter_context(on_disk(source)))
        return list_tar(decompressed(source), needs_end_mark=False)  # some builders write none

    def _docker_images(self) -> Iterator[ContainerImage]:
        for image in self._json(_DOCKER_INDEX):
            name = str((image.get("RepoTags") or [""])[0])
            yield ContainerImage(name, [self._path(layer) for layer in image["Layers"] or ()])

    def _oci_images(
        self, index: Any, name: str | None = None, index_blob: str = ""
    ) -> Iterator[ContainerImage]:
        entries = index["manifests"]
        if name is not None:  # an image's own index lists all its platforms, saved or not
            saved = [entry for entry in entries if self._path(_blob_name(entry)) in self._files]
            entries = saved or entries
        for entry in entries:
            if (blob := _blob_name(entry)) in self._seen:
                continue
            self._seen.add(blob)
            check_count(len(self._seen), "manifests", _MAX_MANIFESTS)
            manifest, label = self._json(blob), _label(entry, name)
            if "manifests" in manifest:
                yield from self._oci_images(manifest, label, blob)
            elif layers := self._layers_of(manifest):
                yield ContainerImage(label, layers, index_blob)

    def _layers_of(self, manifest: Any) -> list[str]:
        """Other blobs, such as an attestation or a SIF, are read as ordinary files."""
        paths = []
        for layer in manifest["layers"]:
            if ".tar" in layer["mediaType"] or layer["mediaType"].startswith(_SIF_LAYER):
                paths.append(self._path(_blob_name(layer)))
                self._sizes[paths[-1]] = layer["size"]
                if layer["mediaType"].endswith("+encrypted"):
                    self._layers[paths[-1]] = "it is encrypted, so decrypt the image first"
                elif layer["mediaType"].endswith(".ext3"):
                    self._layers[paths[-1]] = "it is ext3, so seal the overlay first"
        return paths

    def _json(self, name: str) -> Any:
        if self._path(name) not in self._files:
            raise Unreadable(f"it is cut off or corrupt: it lacks {name}")
        with self._files[self._path(name)]() as source:
            check_count(source.size, f"bytes in {name}", MAX_JSON_BYTES)
            try:
                return json.loads(source.whole())
            except ValueError:
                raise Unreadable(f"it is corrupt: {name} is not JSON") from None

    def _path(self, name: str) -> str:
        return posixpath.join(self._folder, below_root(name))


def _blob_name(descriptor: Any) -> str:
    return "blobs/" + str(descriptor["digest"].replace(":", "/"))


def _label(entry: Any, inherited: str | None) -> str:
    annotations, platform = entry.get("annotations") or {}, entry.get("platform") or {}
    name = inherited or next(filter(None, map(annotations.get, _NAME_KEYS)), "")
    parts = filter(None, map(platform.get, ("os", "architecture", "variant")))
    return f"{name} {'/'.join(parts)}".strip()
