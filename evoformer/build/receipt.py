"""Records how a step ended and what it wrote. As a program, it runs the step and records it.

It imports nothing from the package, so that ninja can start it by path in a bare interpreter.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def vouches_for(receipt: Path, key: str, outputs: Iterable[Path]) -> bool:
    """Whether the step with this key succeeded, and its outputs are still as it wrote them."""
    try:
        return _read(receipt) == _record(key, 0, outputs)
    except OSError:
        return False


def exit_status(receipt: Path) -> int:
    """Minus the signal's number if one ended the step, and 0 if the step never ran."""
    return int(_read(receipt).get("status", 0))


def _read(receipt: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(receipt.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _record(key: str, status: int, outputs: Iterable[Path]) -> dict[str, Any]:
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in outputs}
    return {"key": key, "status": status, "sha256": hashes}


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs COMMAND, and writes RECEIPT.")
    parser.add_argument("--output", type=Path, action="append", default=[])
    parser.add_argument("receipt", type=Path)
    parser.add_argument("key")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    try:
        status = subprocess.run(arguments.command, check=False).returncode
        record = _record(arguments.key, status, [] if status else arguments.output)
        arguments.receipt.write_text(json.dumps(record))
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main())
