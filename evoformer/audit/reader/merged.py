"""Reads the manifest of a wheel in which `evoformer wheel` merged a build for each GPU."""

import json
import posixpath
import re
from collections.abc import Iterable

from evoformer.archs.gpus import Version
from evoformer.audit.inventory import MergedBuilds
from evoformer.audit.reader.limits import Unreadable
from evoformer.audit.reader.sources import Opener

MANIFEST_NAME = "gpu-builds.json"
FORMAT = 1
_PATH = re.compile(rf"(?:.*/)?_\w+_builds/{re.escape(MANIFEST_NAME)}", re.DOTALL)
_MOST_BYTES = 1 << 20


def find_manifests(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.endswith(MANIFEST_NAME) and _PATH.fullmatch(path)]


def read_manifest(path: str, opener: Opener, package: str) -> MergedBuilds:
    with opener() as source:
        text = source.head(_MOST_BYTES)

    def folder(name: str | None) -> str | None:
        return None if name is None else posixpath.join(posixpath.dirname(path), name)

    try:
        manifest = json.loads(text)
        if manifest["format"] != FORMAT:
            raise Unreadable(f"it is not of format {FORMAT}, so audit it with a newer evoformer")
        folders = {
            Version(*map(int, gpu.split("."))): folder(name)
            for gpu, name in manifest["gpus"].items()
        }
        return MergedBuilds(path, package, folders, folder(manifest["newer_gpus"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Unreadable("it is corrupt, so the package cannot pick its build") from None
