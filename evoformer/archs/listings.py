"""Reads what a scheduler prints about its nodes, and what Slurm's configuration says of them."""

import re
from collections.abc import Iterator

from evoformer.archs import entries, gres, schedulers, tables
from evoformer.archs.rows import EVERY_NODE, Row, make_row
from evoformer.errors import ArchListError

_KEYS = {
    **dict.fromkeys(("feature", "features", "availablefeatures"), "features"),
    **{"nodename": "nodes", "partitions": "partitions", "gres": "gres", "state": "state"},
    **{"nodehostname": "host", "gresused": "gres_used", "reason": "reason", "arch": "cpu"},
}
_RECORD = re.compile(r"(?<!\S)(?=(?:nodename|partitionname|nodeset|downnodes)=)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)(\w+)=("[^"\n]*"|\S*)')
_NODE_FIELD = re.compile(
    r" (Arch|AvailableFeatures|Gres|GresUsed|NodeHostName|Partitions|State)=(\S*)"
)
_GRES_LINE = re.compile(r"(?<!\S)name=gpu\b", re.IGNORECASE)
_REASON = re.compile(r" Reason=(.*?)(?: \[[^\]]*@[^\]]*\]| +\w+=|$)", re.MULTILINE)
_FREE_TEXT = re.compile(r"(?<!\S)(?:Reason|Comment|Extra)=.*")
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+([^\s#]+)", re.IGNORECASE | re.MULTILINE)


def read_listing(text: str) -> list[Row]:
    """The rows of a listing that says what its fields are. Empty for any other text."""
    if rows := schedulers.read_other_listing(text):
        return rows
    if _RECORD.search(text) or _GRES_LINE.search(text):
        return _read_records(text)
    lines = [line for line in text.splitlines() if re.search(r"\w", line)]
    start = next((n for n, line in enumerate(lines) if tables.is_heading(line)), None)
    if start is None:
        return []
    _refuse_other_gpus([line for line in lines[:start] if not tables.is_row(line)])
    return list(tables.read_table(list(filter(tables.is_row, lines[:start])), lines[start:]))


def included_files(text: str) -> list[str]:
    """Those that slurm.conf or gres.conf names, and which may hold more nodes."""
    return _INCLUDE.findall(text)


def read_headless(text: str) -> list[Row]:
    """The rows of `sinfo --noheader`. Empty for any other text, such as a mixed list."""
    lines = [re.sub(r"(?i)\b(?:gres|\w*tres)=", "", line) for line in text.splitlines()]
    is_padded = any(re.search(r"\S  ", line) for line in lines)
    rows = []
    others: list[str] = []
    for line in filter(str.strip, lines):
        words = line.replace("|", " ").split()
        resources = [word for word in words if gres.is_gres(word)]
        rest = [word for word in words if word not in resources]
        if not resources or any(re.search(r";|(?<![\w.])\d+\.\d|gpu:", word) for word in rest):
            return []
        name = rest.pop(0).rstrip(":") if rest and rest[0] == words[0] else ""
        rows.append(Row(nodes=name, gres=",".join(resources), features=",".join(rest)))
        others += filter(None, [name, *rest])
        if is_padded:
            tables.refuse_full_last_cell(line, rows[-1])
    gpus = [gpu for row in rows for gpu in gres.gpus_of(row.gres, "")]
    are_gpus = [_names_gpus(word) for word in others]
    if not all(gpu.targets or gpu.is_foreign for gpu in gpus):
        return rows if len(rows) > 1 or len(gpus) == 1 or not others else []
    if len(rows) == 1:  # "node01 gpu:a100:4", but not a list that has a misspelt entry
        return rows if gpus and others in ([], [rows[0].nodes]) and not any(are_gpus) else []
    return rows if gpus and not (others and all(are_gpus)) else []


def _names_gpus(word: str) -> bool:
    try:
        return word.lower() not in ("all", "auto") and bool(list(entries.scan(word.lower())))
    except ArchListError:
        return False


def _refuse_other_gpus(words: list[str]) -> None:
    """What surrounds a listing is passed over, which must not befall a GPU."""
    for word in filter(_names_gpus, words):
        raise ArchListError(
            f"{word.strip()[:60]!r} stands beside a listing of Slurm's. Give the listing alone, or "
            "write all the GPUs as one list."
        )


def _read_records(text: str) -> list[Row]:
    """`scontrol show nodes`, slurm.conf and gres.conf all write KEY=VALUE."""
    is_scontrols = "CPUTot=" in text
    if not is_scontrols:  # which has no comments, but prints "#1 SMP"
        text = re.sub(r"#.*|\\[ \t]*\n", "", text)
    first, last = text.split(maxsplit=1)[:1], text.rstrip().rpartition("\n")[2]
    _refuse_other_gpus(first + _FREE_TEXT.sub("", last).split()[-1:])
    if is_scontrols:
        return list(_read_nodes(text))
    if _GRES_LINE.search(text):
        records = [record for line in text.splitlines() for record in _split_gres_line(line)]
        return [_gres_row(keys) for keys in map(_keys, records) if keys.get("name") == "gpu"]
    return _read_slurm_conf(text)


def _read_nodes(text: str) -> Iterator[Row]:
    for record in text.replace("\n", "\n ").replace("\t", " ").split("NodeName=")[1:]:
        # A reason or a comment can hold anything, and comes after the other fields.
        facts = record.partition(" Reason=")[0].partition(" Comment=")[0].partition(" Extra=")[0]
        # The first of each counts, since a listing of partitions may follow the last node.
        fields = {_KEYS[key.lower()]: value for key, value in _NODE_FIELD.findall(facts)[::-1]}
        reason = _REASON.search(record, len(facts))
        name = re.split(r"\s", facts, maxsplit=1)[0]
        yield make_row(fields | {"nodes": name, "reason": reason[1] if reason else ""})


def _read_slurm_conf(text: str) -> list[Row]:
    # Only `scontrol show partitions` has records of several lines, and it indents them.
    records = [_keys(re.split(r"\n(?=\S)", record)[0]) for record in _RECORD.split(text)[1:]]
    nodes = [
        make_row({field: keys[key] for key, field in _KEYS.items() if key in keys})
        for keys in _with_defaults(records, "nodename")
    ]
    sets = {}
    for keys in _with_defaults(records, "nodeset"):
        featured = [row.nodes for row in nodes if keys.get("feature") in row.features.split(",")]
        sets[keys["nodeset"]] = ",".join([keys.get("nodes", ""), *featured])

    def named(words: str) -> str:
        if words.upper() == EVERY_NODE:
            return EVERY_NODE
        return ",".join(sets.get(word, word) for word in words.split(","))

    rows = list(nodes)
    for keys in _with_defaults(records, "partitionname"):
        # `scontrol show partitions` gives one total, which says nothing of any one node.
        total = "" if nodes else keys.get("tres", "")
        members = "" if total else named(keys.get("nodes", ""))
        rows.append(
            make_row({"nodes": members, "partitions": keys["partitionname"], "gres": total})
        )
    for keys in _with_defaults(records, "downnodes"):
        state, reason = keys.get("state", "DOWN"), keys.get("reason", "")
        rows.append(Row(nodes=named(keys["downnodes"]), state=state, reason=reason))
    return rows


def _with_defaults(records: list[dict[str, str]], kind: str) -> Iterator[dict[str, str]]:
    """The records of one kind. One that is named DEFAULT holds for those after it."""
    defaults: dict[str, str] = {}
    for keys in records:
        if keys.get(kind, "").upper() == "DEFAULT":
            defaults |= keys
        elif kind in keys:
            yield defaults | keys


def _split_gres_line(line: str) -> list[str]:
    """One record, unless a shell has joined the lines."""
    if len(_GRES_LINE.findall(line)) < 2:
        return [line]
    return _RECORD.split(line) if _RECORD.search(line) else re.split(r"(?i) (?=name=)", line)


def _keys(record: str) -> dict[str, str]:
    return {key.lower(): value.strip('"') for key, value in _PAIR.findall(record)}


def _gres_row(keys: dict[str, str]) -> Row:
    files = 0
    for path in re.split(r",(?![^\[]*\])", keys.get("file", "")):
        ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", "".join(re.findall(r"\[.*\]", path)))
        files += sum(int(last or first) - int(first) + 1 for first, last in ranges) or 1
    resource = ":".join(filter(None, ["gpu", keys.get("type"), keys.get("count", str(files))]))
    return Row(nodes=keys.get("nodename", ""), gres=resource, is_part=True)
