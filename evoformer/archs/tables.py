"""Reads the tables that sinfo prints."""

import contextlib
import csv
import re
from collections.abc import Iterator

from evoformer.archs import gres
from evoformer.archs.rows import SAVE_WITH, Row, make_row
from evoformer.errors import ArchListError

_HEADINGS = {
    **dict.fromkeys(("NODELIST", "NODENAME"), "nodes"),
    **dict.fromkeys(("AVAIL_FEATURES", "FEATURES", "ACTIVE_FEATURES"), "features"),
    **{"PARTITION": "partitions", "GRES": "gres", "GRES_USED": "gres_used", "STATE": "state"},
    **{"REASON": "reason", "HOSTNAMES": "host", "CLUSTER": "cluster"},
}
_HEADING_WORD = re.compile(r"[A-Z][A-Z_:/()]*")
_CLUSTER = "CLUSTER: "  # which `sinfo --clusters` prints above each one's rows
_DEFAULT_WIDTH = 20  # of a column of `sinfo --Format`
_ROUND = 5  # people choose widths that are multiples of this


def is_heading(line: str) -> bool:
    words = set(re.split(r'[\s|;,"]+', line))
    is_retyped = {"NODELIST", "GRES"} <= set(map(str.upper, words))
    return "GRES" in words or {"PARTITION", "NODELIST"} <= words or is_retyped


def is_row(line: str) -> bool:
    """Of a line above the heading, where a title or a date may stand, or what `sort` put there."""
    return line.startswith(_CLUSTER) or bool(re.search(r"(?i)\bgpu:|\(null\)", line))


def read_table(above: list[str], lines: list[str]) -> Iterator[Row]:
    """`lines` start with the heading."""
    heading, *body = _unfolded(lines)
    border = next((mark for mark in "|;\t," if mark in heading), None)
    names = [name.strip().strip('"').upper() for name in heading.split(border)]
    if "GRES" not in names:
        raise ArchListError(f"This output of sinfo has no GRES column. {SAVE_WITH}")
    heading_words, cluster = heading.split(), ""
    for line in above + body:
        if line.startswith(_CLUSTER):
            cluster = line.removeprefix(_CLUSTER).strip()
        elif line.split() != heading_words and not line.startswith("sinfo: "):
            cells = list(zip(names, _cells(line, heading, border), strict=True))
            fields = {_HEADINGS[name]: cell for name, cell in cells[::-1] if name in _HEADINGS}
            row = make_row({"cluster": cluster} | fields)
            # gpu:a10 may be all that sinfo kept of gpu:a100:4.
            if not re.search(r"(?:\)|:\d+[kmgtp]?|^gpu|^n/a)$", fields["gres"].lower()):
                raise _cut_short("GRES", line)
            for index, (name, cell) in enumerate(cells):
                if _decides_gpus(name, row) and _is_full(cell, index, line, heading, border):
                    raise _cut_short(name, line)
            yield row


def refuse_full_last_cell(line: str, row: Row) -> None:
    """For a row of a padded table with no heading, whose columns may be of the default width."""
    last = line.split()[-1]
    if len(last) == _DEFAULT_WIDTH and len(line) % _DEFAULT_WIDTH == 0:
        name = "GRES" if gres.is_gres(last) else "FEATURES"
        if _decides_gpus(name, row):
            raise _cut_short(name, line)


def _unfolded(lines: list[str]) -> list[str]:
    """A shell's unquoted $(sinfo ...) puts the whole table on one line."""
    words = lines[0].split()
    width = next((n for n, word in enumerate(words) if not _HEADING_WORD.fullmatch(word)), 0)
    if len(lines) > 1 or not width:
        return lines
    return [" ".join(words[start : start + width]) for start in range(0, len(words), width)]


def _cells(line: str, heading: str, border: str | None) -> list[str]:
    names = heading.split(border)
    ends_in_text = names[-1].strip() == "REASON"
    cells = line.split(border, len(names) - 1 if ends_in_text else -1)
    if border and (line.startswith('"') or f'{border}"' in line):  # as a spreadsheet saves it
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=border, strict=True))
    if len(cells) != len(names) and not border:
        # Fixed columns, with a cell that is empty or has spaces. A full cell has been cut off.
        starts = [name.start() for name in re.finditer(r"\S+", heading)]
        spans = list(zip(starts, [*starts[1:], None], strict=True))
        if all(
            name == "REASON" or not line[end - 1 : end].strip()
            for name, (_, end) in zip(names, spans, strict=True)
            if end
        ):
            cells = [line[start:end] for start, end in spans]
    if len(cells) != len(names):
        raise ArchListError(
            f"The row {line.strip()[:80]!r} does not fit its heading; sinfo may have cut a column "
            f"short. {SAVE_WITH}"
        )
    return [cell.strip() for cell in cells]


def _decides_gpus(column: str, row: Row) -> bool:
    if _HEADINGS.get(column) == "features":
        return not all(gpu.is_one_product for gpu in gres.gpus_of(row.gres, ""))
    return column == "GRES"


def _is_full(cell: str, index: int, line: str, heading: str, border: str | None) -> bool:
    """sinfo cuts a cell at its column's width with no mark, so a full one cannot be trusted."""
    name = heading.split(border)[index]
    if len(cell) <= len(name.strip()) + 1:  # `--format=%all` puts a space after each heading
        return False
    if border:
        return len(cell) == len(name)
    spans = [word.span() for word in re.finditer(r"\S+", heading)]
    start, end = spans[index]
    is_round = len(cell) % _ROUND == 0
    if line.endswith(cell, 0, end):  # set to the right
        return is_round and end - len(cell) == (spans[index - 1][1] + 1 if index else 0)
    if not line.startswith(cell, start):
        return False
    if index + 1 < len(spans):  # `--format` puts a space after the column
        return is_round and start + len(cell) + 1 == spans[index + 1][0]
    if len(heading) > end:
        return start + len(cell) == len(heading)
    # An editor has stripped the spaces that showed the last column's width.
    return len(cell) == _DEFAULT_WIDTH and all(at % _ROUND == 0 for at, _ in spans)


def _cut_short(column: str, line: str) -> ArchListError:
    return ArchListError(
        f"The {column} of the row {line.strip()[:80]!r} is missing, or may be cut short. "
        + SAVE_WITH
    )
