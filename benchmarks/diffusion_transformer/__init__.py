"""The diffusion transformer's benchmark. This file shows its cases, and needs no torch."""

from typing import Any

AXES = {"N": "tokens", "S": "samples", "C": "channels", "layers": "layers"}
SWEPT = "N"
WORK = "token"


def work(case: dict[str, Any]) -> int:
    return int(case["tokens"] * case["samples"])
