"""The layers' benchmark. This file is how its cases are shown, which needs no torch."""

from typing import Any

AXES = {"N": "tokens", "C": "channels"}
SWEPT = "N"
WORK = "pair"


def work(case: dict[str, Any]) -> int:
    return int(case["tokens"] ** 2)
