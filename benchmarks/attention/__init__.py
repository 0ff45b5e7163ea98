"""Attention's benchmark. This file is how its cases are shown, which needs no torch."""

from typing import Any

AXES = {"N": "rows", "L": "length", "H": "heads", "D": "width"}
SWEPT = "L"
WORK = "logit"


def work(case: dict[str, Any]) -> int:
    return int(case["rows"] * case["heads"] * case["length"] ** 2)
