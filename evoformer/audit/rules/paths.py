"""Findings about what was not read."""

from collections.abc import Iterator

from evoformer.audit.inventory import Inventory
from evoformer.audit.policy import Finding, Severity

# The reader's other reasons carry their own cure.
_SIGNS_OF_A_BAD_COPY = ("cut off", "corrupt", "is empty", "cannot be read", "it is not a")


def check_paths(inventory: Inventory) -> Iterator[Finding]:
    for path, fault in inventory.unusable.items():
        message = f"{fault}."
        if any(sign in fault for sign in _SIGNS_OF_A_BAD_COPY):
            message += " Check the path, or copy or download the file again."
        yield Finding(Severity.ERROR, "unusable", path, message, package=path)
    for path, reason in inventory.skipped_links.items():
        yield Finding(Severity.NOTE, "link", path, f"this link was not followed: {reason}.")
    for file in inventory.unread_data:
        message = f"{file.reason}. By its name, it holds no device code."
        yield Finding(Severity.WARNING, "unreadable", file.path, message, package=file.package)
