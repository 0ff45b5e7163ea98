"""A survey as JSON. Every later version must read what this one writes."""

from typing import Any

from evoformer.doctor.report import build_json
from evoformer.errors import EvoformerError
from evoformer.survey import hostlist, records, usage
from evoformer.survey.model import (
    Cell,
    Gap,
    Gpu,
    Health,
    Node,
    Problem,
    Status,
    Survey,
    group_alike,
)
from evoformer.survey.records import strings, typed

KEY, FORMAT = "survey_format", 1


def as_json(survey: Survey, problems: list[Problem]) -> dict[str, Any]:
    return {
        KEY: FORMAT,
        "created": survey.created,
        "ok": not any(problem.is_error for problem in problems),
        "health_asked": survey.is_health_asked,
        "what_if": {"driver": _text(survey.driver), "gpus": list(map(str, survey.added_gpus))},
        "kinds": [_kind_json(node, names) for node, names in group_alike(survey.nodes).items()],
        "software": [
            {"path": path, "partitions": {name: _cell_json(cell) for name, cell in cells.items()}}
            for path, cells in survey.software.items()
        ],
        "problems": [problem._asdict() for problem in problems],
        "software_problems": [problem._asdict() for problem in survey.software_problems],
        "file_problems": [problem._asdict() for problem in survey.file_problems],
        "notes": survey.notes,
        "usage": [row._asdict() for row in survey.usage],
        "compared_with": survey.compared_with,
        "changes": [change._asdict() for change in survey.changes],
    }


def is_survey(record: dict[str, Any]) -> bool:
    return KEY in record


def read_survey(record: dict[str, Any]) -> Survey:
    if record[KEY] != FORMAT:
        raise EvoformerError(
            f"it is a survey of format {str(record[KEY])[:20]!r}, and this version reads format "
            f"{FORMAT}. Update evoformer."
        )
    try:
        what_if = record["what_if"]
        return Survey(
            typed(record["created"], str),
            [node for kind in record["kinds"] for node in _read_kind(kind)],
            typed(record["health_asked"], bool),
            records.version(what_if["driver"]),
            tuple(filter(None, map(records.version, what_if["gpus"]))),
            {
                typed(package["path"], str): {
                    name: _read_cell(cell) for name, cell in package["partitions"].items()
                }
                for package in record["software"]
            },
            list(map(_read_problem, record["software_problems"])),
            list(map(_read_problem, record["file_problems"])),
            list(strings(record["notes"])),
            list(map(usage.read_row, record.get("usage", []))),
        )
    except records.MALFORMED as error:
        raise EvoformerError(
            f"it is a damaged survey ({type(error).__name__}: {error}). Save it again."
        ) from None


def _kind_json(node: Node, names: list[str]) -> dict[str, Any]:
    return {
        "range": hostlist.fold(names),
        "nodes": [name for name in names if name],
        "partitions": node.partitions,
        "gpus": [
            {"name": gpu.name, "capability": _text(gpu.capability), "count": gpu.number}
            for gpu in node.gpus
        ],
        "health": node.health.summary,
        "reason": None if node.health.is_checked else node.health.value,
        "detail": node.detail,
        "driver": _text(node.driver),
        "torch": build_json(node.torch) if node.torch else None,
        "version": node.version,
        "problems": node.problems,
        **({"cpu": node.cpu} if node.cpu else {}),
    }


def _read_kind(kind: dict[str, Any]) -> list[Node]:
    node = Node(
        "",
        strings(kind["partitions"]),
        tuple(
            Gpu(typed(g["name"], str), records.version(g["capability"]), typed(g["count"], int))
            for g in kind["gpus"]
        ),
        Health(kind["reason"] or kind["health"]),
        typed(kind["detail"], str),
        records.version(kind["driver"]),
        records.torch_build(kind["torch"]),
        records.optional_text(kind["version"]),
        strings(kind["problems"]),
        records.optional_text(kind.get("cpu")),
    )
    return [node._replace(name=name) for name in strings(kind["nodes"])] or [node]


def _cell_json(cell: Cell) -> dict[str, Any]:
    gaps = [gap._asdict() for gap in cell.gaps]
    fields = cell._asdict() | {"status": cell.status.value, "gaps": gaps}
    return {key: value for key, value in fields.items() if value or key != "waivers"}


def _read_cell(cell: dict[str, Any]) -> Cell:
    gaps = tuple(
        Gap(
            typed(gap["gpu"], str),
            records.optional_text(gap["driver"]),
            typed(gap["nodes"], str),
            typed(gap["rule"], str),
            typed(gap["is_error"], bool),
            typed(gap["message"], str),
        )
        for gap in cell["gaps"]
    )
    counts = typed(cell["affected"], int), typed(cell["total"], int)
    waivers = strings(cell.get("waivers", []))
    return Cell(Status(cell["status"]), typed(cell["label"], str), *counts, gaps, waivers)


def _read_problem(problem: dict[str, Any]) -> Problem:
    texts = strings([problem["cure"], problem["cause"], problem["where"]])
    return Problem(typed(problem["is_error"], bool), *texts)


def _text(value: object) -> str | None:
    return None if value is None else str(value)
