"""Reads what ptxas reports of each kernel under --verbose."""

import re
from typing import NamedTuple


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    static_shared_bytes: int


def read_assembler_log(log: str) -> dict[str, Resources]:
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: Resources(
            _number(r"Used (\d+) registers", report),
            _number(r"(\d+) bytes spill stores", report),
            _number(r"(\d+) bytes smem", report),
        )
        for name, report in zip(parts[::2], parts[1::2], strict=True)
    }


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return int(match[1]) if match else 0
