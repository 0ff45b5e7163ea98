"""Reads what Slurm prints about its nodes, and what its configuration files say of them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from evoformer.archs import entries, gres
from evoformer.errors import ArchListError

SAVE_WITH = "Save the output of `scontrol show nodes`, or of `sinfo -N -o '%N|%P|%T|%G|%f'`."


class Row(NamedTuple):
    """A field is empty where the listing does not have it."""

    nodes: str = ""  # a range, such as gpu[01-04]
    partitions: str = ""
    gres: str = ""
    features: str = ""
    state: str = ""
    reason: str = ""
    host: str = ""
    gres_used: str = ""
    is_part: bool = False  # a line of gres.conf, which the node's other lines add to

    @property
    def place(self) -> str:
        return self.nodes or (self.partitions and f"partition {self.partitions.rstrip('*')}")


_HEADINGS = {
    **dict.fromkeys(("NODELIST", "NODENAME"), "nodes"),
    **dict.fromkeys(("AVAIL_FEATURES", "FEATURES", "ACTIVE_FEATURES"), "features"),
    **{"PARTITION": "partitions", "GRES": "gres", "GRES_USED": "gres_used", "STATE": "state"},
    **{"REASON": "reason", "HOSTNAMES": "host"},
}
_HEADING_WORD = re.compile(r"[A-Z][A-Z_:/()]*")
_KEYS = {
    **dict.fromkeys(("feature", "features", "availablefeatures"), "features"),
    **{"nodename": "nodes", "partitions": "partitions", "gres": "gres", "state": "state"},
    **{"nodehostname": "host", "gresused": "gres_used", "reason": "reason"},
}
_RECORD = re.compile(r"(?<!\S)(?=(?:nodename|partitionname|nodeset)=)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)(\w+)=("[^"\n]*"|\S*)')
_NODE_FIELD = re.compile(r" (AvailableFeatures|Gres|GresUsed|NodeHostName|Partitions|State)=(\S*)")
_GRES_LINE = re.compile(r"(?<!\S)name=gpu\b", re.IGNORECASE)
_REASON = re.compile(r" Reason=(.*?)(?: \[[^\]]*@[^\]]*\]| +\w+=|$)", re.MULTILINE)
_FREE_TEXT = re.compile(r"(?<!\S)(?:Reason|Comment|Extra)=.*")


def read_listing(text: str) -> list[Row]:
    """The rows of a listing that says what its fields are. Empty for any other text."""
    if _RECORD.search(text) or _GRES_LINE.search(text):
        return _read_records(text)
    return list(_read_table([line for line in text.splitlines() if re.search(r"\w", line)]))


def read_headless(text: str) -> list[Row]:
    """The rows of `sinfo --noheader`. Empty for any other text, such as a mixed list."""
    lines = [re.sub(r"(?i)\b(?:gres|\w*tres)=", "", line) for line in text.splitlines()]
    table = [line.replace("|", " ").split() for line in lines if line.strip()]
    rows = []
    others: list[str] = []
    for words in table:
        resources = [word for word in words if gres.is_gres(word)]
        rest = [word for word in words if word not in resources]
        if not resources or any(re.search(r";|(?<![\w.])\d+\.\d|gpu:", word) for word in rest):
            return []
        name = rest.pop(0).rstrip(":") if rest and rest[0] == words[0] else ""
        rows.append(Row(nodes=name, gres=",".join(resources), features=",".join(rest)))
        others += filter(None, [name, *rest])
    gpus = [gpu for row in rows for gpu in gres.gpus_of(row.gres, "")]
    are_gpus = [_names_gpus(word) for word in others]
    if not all(gpu.targets for gpu in gpus):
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


def _read_table(lines: list[str]) -> Iterator[Row]:
    start = next((n for n, line in enumerate(lines) if _is_heading(line)), None)
    if start is None:
        return
    heading, *body = _unfolded(lines[start:])
    # Above the heading stands a title or a date, or else rows that `sort` has put there.
    above = [line for line in lines[:start] if re.search(r"(?i)\bgpu:|\(null\)", line)]
    _refuse_other_gpus([line for line in lines[:start] if line not in above])
    body += above
    border = next((mark for mark in "|;\t," if mark in heading), None)
    names = [name.strip() for name in heading.split(border)]
    if "GRES" not in names:
        raise ArchListError(f"This output of sinfo has no GRES column. {SAVE_WITH}")
    for line in body:
        if line.split() != heading.split() and not line.startswith(("CLUSTER: ", "sinfo: ")):
            cells = zip(names, _cells(line, heading, border), strict=True)
            fields = {_HEADINGS[n]: cell for n, cell in reversed(list(cells)) if n in _HEADINGS}
            _refuse_cut_off(fields["gres"], line)
            yield _row(fields)


def _is_heading(line: str) -> bool:
    words = set(re.split(r"[\s|;,]+", line))
    return "GRES" in words or {"PARTITION", "NODELIST"} <= words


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


def _refuse_cut_off(cell: str, line: str) -> None:
    """sinfo ends each resource with a count, and gpu:a10 may be all that it kept of gpu:a100:4."""
    if not re.search(r"(?:\)|:\d+[kmgtp]?|^gpu|^n/a)$", cell.lower()):
        raise ArchListError(
            f"The GRES of the row {line.strip()[:80]!r} is missing or cut short. {SAVE_WITH}"
        )


def _row(fields: dict[str, str]) -> Row:
    kept = {name: value for name, value in fields.items() if value not in ("(null)", "none")}
    return Row._make([*(kept.get(name, "") for name in Row._fields[:-1]), False])


def _read_records(text: str) -> list[Row]:
    """`scontrol show nodes`, slurm.conf and gres.conf all write KEY=VALUE."""
    is_scontrols = "CPUTot=" in text
    if not is_scontrols:  # which has no comments, but prints "#1 SMP"
        text = re.sub(r"#.*|\\\n", "", text)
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
        yield _row(fields | {"nodes": name, "reason": reason[1] if reason else ""})


def _read_slurm_conf(text: str) -> list[Row]:
    rows, members = [], []
    node_defaults: dict[str, str] = {}
    sets, partition_default = {}, ""
    for record in _RECORD.split(text)[1:]:
        keys = _keys(record)
        if keys.get("nodename", "").upper() == "DEFAULT":
            node_defaults |= keys
        elif "nodename" in keys:
            keys = node_defaults | keys
            rows.append(_row({field: keys[key] for key, field in _KEYS.items() if key in keys}))
        elif "nodeset" in keys:
            featured = [r.nodes for r in rows if keys.get("feature") in r.features.split(",")]
            sets[keys["nodeset"]] = ",".join([keys.get("nodes", ""), *featured])
        elif keys["partitionname"].upper() == "DEFAULT":
            partition_default = keys.get("nodes", partition_default)
        else:
            members.append((keys["partitionname"], keys.get("nodes", partition_default), keys))
    sets["ALL"] = ",".join(row.nodes for row in rows)
    for name, nodes, keys in members:
        nodes = ",".join(sets.get(word, word) for word in nodes.split(","))
        # `scontrol show partitions` gives one total, which says nothing of any one node.
        total = "" if sets["ALL"] else keys.get("tres", "")
        rows.append(_row({"nodes": "" if total else nodes, "partitions": name, "gres": total}))
    return rows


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
