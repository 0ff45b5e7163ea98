"""A survey as one HTML page, which loads nothing else and reads in full without its script."""

import base64
import hashlib
import html
from collections.abc import Iterable

from evoformer.audit.terminal import printable
from evoformer.survey import summary, usage
from evoformer.survey.model import Cell, Problem, Status, Survey
from evoformer.survey.problems import NO_CURE, by_cure, short_names

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --ok: #2a92; --warning: #eb24; --fails: #e445 }
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem auto; padding: 0 1rem;
  max-width: 90rem }
h1 { font-size: 1.5rem; margin-bottom: .3rem } h2 { font-size: 1.15rem; margin: 1.6rem 0 .5rem }
p { margin: .3rem 0 } ul { margin: .2rem 0 } small { opacity: .75 }
li, p { overflow-wrap: anywhere }
.scroll { overflow: auto; max-height: 80vh } table { border-collapse: separate; border-spacing: 0 }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top; white-space: nowrap;
  border: solid var(--line); border-width: 0 1px 1px 0 }
thead th { position: sticky; top: 0; z-index: 1; background: Canvas }
tbody th { position: sticky; left: 0; background: Canvas; font-weight: 500 }
tbody th, #kinds td:last-child { white-space: normal; overflow-wrap: anywhere; min-width: 12rem }
.ok { background: var(--ok) } .warning, .unknown { background: var(--warning) }
.fails { background: var(--fails) } td.fails summary { font-weight: 600 }
summary { cursor: pointer } details p { white-space: normal; width: 22rem; font-size: .9em }
.box { padding: .4rem .8rem; margin: .5rem 0; border-radius: .3rem }
#filter { display: flex; flex-wrap: wrap; gap: .5rem 1.2rem; align-items: center; margin: .5rem 0 }
#filter[hidden] { display: none } input { font: inherit }
"""
_SCRIPT = """
const filter = document.getElementById("filter");
if (filter) {
  const [heading, ...rows] = document.getElementById("grid").rows;
  const plain = name => name.toLowerCase().replace(/[-_.]+/g, "-"); // as pip compares names
  const matches = (cell, id) => {
    const words = plain(document.getElementById(id).value).split(/[\\s,]+/).filter(Boolean);
    return !words.length || words.some(word => plain(cell.dataset.name).includes(word));
  };
  const update = () => {
    const columns = [...heading.cells].map((cell, n) => !n || matches(cell, "partition"));
    const onlyGaps = document.getElementById("gaps").checked;
    for (const row of [heading, ...rows])
      [...row.cells].forEach((cell, n) => { cell.hidden = !columns[n]; });
    for (const row of rows) {
      const [name, ...cells] = row.cells;
      const hasGap = cells.some(cell => !cell.hidden && cell.className != "ok");
      row.hidden = !matches(name, "package") || (onlyGaps && !hasGap);
    }
    const shown = rows.filter(row => !row.hidden).length;
    document.getElementById("shown").value = `${shown} of ${rows.length} packages`;
  };
  filter.hidden = false;
  filter.addEventListener("input", update);
  update();
}
"""
_FILTER = """<div id="filter" hidden>
<label>Package <input id="package" type="search"></label>
<label>Partition <input id="partition" type="search"></label>
<label><input id="gaps" type="checkbox"> Only packages with problems</label>
<output id="shown"></output></div>"""


def as_html(survey: Survey, problems: list[Problem]) -> str:
    status = "fails" if any(problem.is_error for problem in problems) else "ok"
    if status == "ok" and not survey.is_health_asked:
        status = "warning"
    head = summary.describe_what_if(survey), summary.describe_cluster(survey)
    notes = summary.list_notes(survey)
    # Only this page's own style and script may run, whatever a name holds.
    policy = f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}"
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Cluster survey</title><style>{_STYLE}</style></head><body>",
        f"<h1>Cluster survey <small>{_text(survey.created)}</small></h1>",
        f'<p class="box {status}"><b>{_text(summary.describe_verdict(survey, problems))}</b></p>',
        *(f"<p>{_text(line)}</p>" for line in head if line),
        *_software(survey),
        *_kinds(survey),
        *_usage(survey),
        *_problems(problems),
        *_changes(survey),
        *(["<h2>Notes</h2>", _list(("", note) for note in notes)] if notes else []),
        f"<script>{_SCRIPT}</script></body></html>\n",
    ]
    return "\n".join(parts)


def _software(survey: Survey) -> Iterable[str]:
    if not survey.software:
        return
    partitions = list(dict.fromkeys(name for cells in survey.software.values() for name in cells))
    yield f"<h2>Software</h2><p>{_text(summary.describe_software(survey))}</p>{_FILTER}"
    yield '<div class="scroll"><table id="grid"><thead><tr><th>Package</th>'
    yield from (f'<th data-name="{_text(name)}">{_text(name)}</th>' for name in partitions)
    yield "</tr></thead><tbody>"
    for path, name in short_names(survey.software).items():
        cells = "".join(_cell(survey.software[path].get(partition)) for partition in partitions)
        yield f'<tr><th data-name="{_text(name)}" title="{_text(path)}">{_text(name)}</th>'
        yield f"{cells}</tr>"
    yield "</tbody></table></div>"


def _cell(cell: Cell | None) -> str:
    if not cell:
        return "<td></td>"
    # Colour is not the only sign of a cell's status.
    mark = {Status.OK: "", Status.FAILS: "fails: "}.get(
        cell.status, "warning: " if cell.gaps else ""
    )
    content = _text(mark + cell.label)
    content += f"<br><small>{cell.scope}</small>" if cell.scope else ""
    if cell.gaps or cell.waivers:
        gaps = [
            f"<p><b>{_text(gap.nodes)}</b> {_text(gap.gpu)}, "
            f"driver {_text(gap.driver or 'unknown')}: {_text(gap.message)}</p>"
            for gap in cell.gaps
        ]
        gaps += [f"<p><b>Waived:</b> {_text(reason)}</p>" for reason in cell.waivers]
        content = f"<details><summary>{content}</summary>{''.join(gaps)}</details>"
    return f'<td class="{cell.status.value}">{content}</td>'


def _kinds(survey: Survey) -> Iterable[str]:
    heading = "".join(f"<th>{name}</th>" for name in summary.HEADING)
    yield f'<h2>Nodes</h2><div class="scroll"><table id="kinds"><thead><tr>{heading}</tr></thead>'
    for kind in summary.list_kinds(survey):
        status = "fails" if kind.has_failure else "ok" if kind.has_passed else "unknown"
        *facts, health, nodes = map(_text, kind.cells)
        cells = "".join(f"<td>{fact}</td>" for fact in facts)
        yield f'<tr>{cells}<td class="{status}">{health}</td><td>{nodes}</td></tr>'
    yield "</table></div>"


def _usage(survey: Survey) -> Iterable[str]:
    if survey.usage:
        heading = "".join(f"<th>{name}</th>" for name in usage.HEADING)
        yield f'<h2>Jobs</h2><div class="scroll"><table><thead><tr>{heading}</tr></thead>'
        for row in survey.usage:
            yield f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in usage.cells(row))}</tr>"
        yield "</table></div>"


def _problems(problems: list[Problem]) -> Iterable[str]:
    if problems:
        yield "<h2>Problems, by their cure</h2>"
    for (is_error, cure), these in by_cure(problems).items():
        status, word = ("fails", "Fix") if is_error else ("warning", "Advice")
        causes = _list((problem.where, problem.cause) for problem in these)
        yield f'<p class="box {status}"><b>{word}:</b> {_text(cure or NO_CURE)}</p>{causes}'


def _changes(survey: Survey) -> Iterable[str]:
    if survey.compared_with:
        yield f"<h2>Changes from {_text(survey.compared_with)}</h2>"
        yield _list([(change.where, change.what) for change in survey.changes] or [("", "None.")])


def _list(items: Iterable[tuple[str, str]]) -> str:
    lines = (
        f"<li><b>{_text(where)}</b>: {_text(text)}</li>" if where else f"<li>{_text(text)}</li>"
        for where, text in items
    )
    return f"<ul>{''.join(lines)}</ul>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
