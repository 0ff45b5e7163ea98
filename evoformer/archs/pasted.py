"""Strips what surrounds a list of GPUs that was pasted from another tool."""

import re
import unicodedata

from evoformer.archs import counts
from evoformer.errors import ArchListError

_DECORATIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"#(?: .*)?$",  # a comment; a spreadsheet's #N/A is a missing GPU, and must be refused
        r"\\$",
        r"\bgpu \d+:|\(uuid: [^)]*\)",  # nvidia-smi -L
        r"\bmig (?:\dc\.)?\dg\.\S+ +device +\d+:",  # a slice of the GPU above it
        r"^-{5,}\n.*\n-{5,}$",  # the node names that clush -b and dshbak print
        r"^ *- ",  # a YAML list
        r"(?:-gencode|--generate-code)[ =]+arch=compute_\w+,code=",  # what counts is `code`
        r"(?<!\S)\+cuda\b",
        r"(?:\bexport +)?(?<![\w-])[\w-]*(?:arch|capabilit|compute_cap)[\w-]*[\"']? *(?::?=|:)",
    )
]
_PROMPT = r"(?:\[.*\]|\S*)[$#%>] *"
_COMMAND_OR_FENCE = re.compile(
    rf"^(?:(?:{_PROMPT})?(?:nvidia-smi|sinfo|scontrol|srun|bhosts|lshosts|pbsnodes)"
    rf"|{_PROMPT}(?:clush|pdsh|cat|grep))"
    r"(?: .*)?$|^```\w*$",
    re.MULTILINE | re.IGNORECASE,
)
_QUOTES_AND_BRACKETS = re.compile(r"[\"'`\u2018\u2019\u201c\u201d()\[\]{}]")
_CELL_BORDER = re.compile(r"[,;\t|]")
_COLUMNS = ("compute_cap", "name", "gpu_name")  # nvidia-smi's, the most exact first


def plain(text: str) -> str:
    """The text without what an editor, a terminal or `uniq -c` added to it."""
    text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"[\ufeff\u200b]|\x1b\[[\d;]*[mK]", "", re.sub(r"[\u2010-\u2015]", "-", text))
    return counts.drop_line_counts(_COMMAND_OR_FENCE.sub("", "\n".join(text.splitlines())))


def clean(text: str) -> str:
    """The entries of a plain text alone, in lower case, with their separators."""
    text = text.lower()
    text = re.sub(r"\bcompute cap(?:ability)?\b", "compute_cap", text)
    for decoration in _DECORATIONS:
        text = decoration.sub(" ", text)
    text = counts.drop_bracketed_counts(counts.drop_node_labels(text))
    text = _keep_gpu_column(_QUOTES_AND_BRACKETS.sub(" ", text))
    # A shell's unquoted $(nvidia-smi ...) puts the heading on the same line as the values.
    text = re.sub(r"\bcompute_cap\b", " ", text)
    return counts.drop_counts(re.sub(r"[ \t]+", " ", text))


def _keep_gpu_column(text: str) -> str:
    """Under a heading of nvidia-smi's CSV, drops the other columns: an index is not a GPU."""
    kept = []
    column, width = 0, 0
    for line in text.splitlines():
        cells = [cell.strip() for cell in _CELL_BORDER.split(line)]
        heading = next((name for name in _COLUMNS if name in cells), None)
        if heading and not any(re.search(r"\d\.?\d", cell) for cell in cells):
            column, width = cells.index(heading), len(cells)
        elif len(cells) == width and cells[column]:
            kept.append(cells[column])
        elif width > 1 and len(cells) > 1 and any(cells):
            raise ArchListError(
                f"The row {line.strip()[:80]!r} does not fit its heading. Mend it, or paste "
                "`nvidia-smi --query-gpu=compute_cap --format=csv`."
            )
        else:
            kept.append(line)
    return "\n".join(kept)
