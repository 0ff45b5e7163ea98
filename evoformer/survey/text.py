"""A survey on one screen, whatever the size of the cluster."""

import textwrap
from typing import NamedTuple

from evoformer._table import format_table
from evoformer.audit.terminal import printable
from evoformer.survey import summary, usage
from evoformer.survey.model import Problem, Survey
from evoformer.survey.problems import NO_CURE, by_cure

LINES, COLUMNS = 50, 110
_CAUSES_SHOWN = 3
_WIDEST = (16, 32, 6, 16, 40)  # of the columns before the nodes
_LONGEST_PLACE, _LONGEST_MESSAGE = 70, 330


class _Section(NamedTuple):
    heading: list[str]
    items: list[list[str]]  # each is shown whole or not at all, the first ones first
    noun: str
    weight: int = 1  # its share of the screen


def as_text(survey: Survey, problems: list[Problem], details: bool) -> str:
    """With `details`, nothing is left out or cut short."""
    layout = _Layout(details)
    head = summary.describe_what_if(survey), summary.describe_cluster(survey)
    head_lines = [*filter(None, [*head, summary.describe_software(survey)])]
    notes = [layout.wrap("Note: ", note, 200) for note in summary.list_notes(survey)]
    sections = [
        layout.kinds(survey),
        layout.usage(survey),
        layout.problems(problems),
        layout.changes(survey),
        _Section([], notes, "note"),
    ]
    sections = [section for section in sections if section.heading or section.items]
    room = LINES - len(head_lines) - 2 - sum(len(section.heading) + 2 for section in sections)
    counts = [len(section.items) for section in sections] if details else _share(sections, room)
    blocks = [head_lines]
    for section, count in zip(sections, counts, strict=True):
        blocks.append(section.heading + [line for item in section.items[:count] for line in item])
        if left := len(section.items) - count:
            blocks[-1].append(
                f"... and {summary.counted(left, f'more {section.noun}')}; -v shows all."
            )
    blocks.append([summary.describe_verdict(survey, problems)])
    return "\n\n".join(map("\n".join, blocks))


def _share(sections: list[_Section], room: int) -> list[int]:
    """How many items of each fit, if the section furthest below its share takes the next."""
    counts, lines = [0] * len(sections), [0] * len(sections)
    while wanting := [
        index
        for index, section in enumerate(sections)
        if counts[index] < len(section.items)
        and len(section.items[counts[index]]) <= room - sum(lines)
    ]:
        index = min(wanting, key=lambda index: lines[index] / sections[index].weight)
        lines[index] += len(sections[index].items[counts[index]])
        counts[index] += 1
    return counts


class _Layout:
    def __init__(self, details: bool) -> None:
        self._details = details

    def kinds(self, survey: Survey) -> _Section:
        kinds = sorted(summary.list_kinds(survey), key=lambda kind: not kind.has_failure)
        rows = [[*map(self._cut, kind.cells, _WIDEST), printable(kind.cells[-1])] for kind in kinds]
        # The nodes are added after, so that one long range pads no other row.
        heading, *lines = format_table(summary.HEADING, [[*r[:-1], "|"] for r in rows]).split("\n")
        room = max(20, COLUMNS - heading.index(summary.HEADING[-1]))
        items = [
            [line[:-1] + self._cut(row[-1], room)] for line, row in zip(lines, rows, strict=True)
        ]
        return _Section([heading] if rows or not survey.usage else [], items, "kind")

    def usage(self, survey: Survey) -> _Section:
        rows = [[self._cut(cell, 24) for cell in usage.cells(row)] for row in survey.usage]
        heading, *lines = format_table(usage.HEADING, rows).split("\n")
        return _Section([heading] if rows else [], [[line] for line in lines], "row")

    def problems(self, problems: list[Problem]) -> _Section:
        items = []
        for (is_error, cure), these in by_cure(problems).items():
            lines = self.wrap("Fix: " if is_error else "Advice: ", cure or NO_CURE)
            shown = these if self._details else these[:_CAUSES_SHOWN]
            for problem in shown:
                lines += self._placed(problem.where, problem.cause)
            if len(these) > len(shown):
                lines.append(f"  ... and {len(these) - len(shown):,} more with this cure.")
            items.append(lines)
        return _Section([], items, "cure", weight=2)

    def changes(self, survey: Survey) -> _Section:
        if not survey.compared_with:
            return _Section([], [], "")
        start = "Changes" if survey.changes else "Nothing differs"
        heading = (
            f"{start} from {self._cut(survey.compared_with, 80)}{':' if survey.changes else '.'}"
        )
        return _Section(
            [heading], [self._placed(c.where, c.what) for c in survey.changes], "change"
        )

    def wrap(self, start: str, text: str, longest: int = _LONGEST_MESSAGE) -> list[str]:
        return textwrap.wrap(
            start + self._cut(text, longest),
            COLUMNS,
            subsequent_indent="    ",
            break_on_hyphens=False,
            break_long_words=not self._details,
        )

    def _placed(self, where: str, text: str) -> list[str]:
        return self.wrap(f"  {self._cut(where, _LONGEST_PLACE)}: " if where else "  ", text)

    def _cut(self, text: str, width: int) -> str:
        text = printable(text)
        return text if self._details or len(text) <= width else text[: width - 3] + "..."
