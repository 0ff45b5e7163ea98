"""Drops the counts, memory sizes and node names that stand beside the GPUs of a list."""

import re

from evoformer.archs import entries, products
from evoformer.archs.gpus import GPUS

_LINE_COUNT = re.compile(r" *\d+[ \t]+(?=[^\s+])")
_UNIQ_WIDTH = 8  # GNU's uniq -c pads a count to seven places, and a space follows
_LABEL = re.compile(r"(?<![^\s,;])([\w.-]+(?:\[[\d,-]+\])?):[ \t]*(?=(\d+(?![\w.]))?)")
_TIMES = r"[x\u00d7*]"
_INTEGER_END = r"(?![^\s,;|/])"
_BEFORE = re.compile(rf"(?<![^\s,;|/])(\d+)( ?{_TIMES} ?| )$")
_AFTER = re.compile(rf" (\d+){_INTEGER_END}")
_LAST_CELL = re.compile(r" ?, ?(\d+) ?$", re.MULTILINE)  # nvidia-smi --query-gpu=name,count
_CAPABILITIES = {10 * gpu.major + gpu.minor for gpu in GPUS}


def drop_line_counts(text: str) -> str:
    """Undoes `uniq -c`, whose padding may have been lost in pasting."""
    if not text.lstrip()[:1].isdigit():
        return text
    lines = [line for line in text.splitlines() if line.strip()]
    found = [count for line in lines if (count := _LINE_COUNT.match(line))]
    if len(found) < len(lines):
        return text
    rests = [count.string[count.end() :] for count in found]
    is_padded = found[-1].end() == _UNIQ_WIDTH
    is_column = len(lines) > 1 and not any(re.match(r"\d{1,3}(?![\w.])", rest) for rest in rests)
    return "\n".join(rests) if is_padded or is_column else text


def drop_node_labels(text: str) -> str:
    """Drops "node01:", as pdsh, clush and `srun --label` write it, and the 8 of "v100: 8"."""
    text = re.sub(r"(?m)^ *\d+: ", " ", text)

    def replace(label: re.Match[str]) -> str:
        name, rest = label[1], text[label.end() : label.end() + 8]
        if entries.identify(name):
            # A node can be called a10, but then a product follows.
            return f"{name} x" if label[2] else " " if _is_product(text, label.end()) else label[0]
        is_node = re.match(r"[a-z].*\d", name) or re.match(products.BRANDS, rest)
        return " " if is_node else label[0]

    return _LABEL.sub(replace, text)


def drop_bracketed_counts(text: str) -> str:
    """As in "V100 (8)". A list that is all in brackets stays."""
    return re.sub(rf"(?<=\w) *\((?:{_TIMES} ?)?\d+(?: ?{_TIMES}| nodes?| gpus?)?\)", " ", text)


def drop_counts(text: str) -> str:
    """Drops "4x" and "x4", and each whole number beside a product that is no capability.

    "A100 90" names two GPUs. But if one number before a product can only be a count, all such
    numbers are counts, and so for the numbers after a product.
    """
    text = re.sub(
        rf"(?<![^\s,;|/])\d+ ?{_TIMES} ?(?=\S)",
        lambda times: " " if _is_product(text, times.end()) else times[0],
        text,
    )
    text = re.sub(rf"(?<=\w)(?<!\b[rg]t) ?{_TIMES} ?\d{{1,3}}{_INTEGER_END}", "", text)
    before = []
    after: list[re.Match[str]] = []
    sizes: list[re.Match[str]] = []
    spans = _product_spans(text)
    for start, end in spans:
        if number := _BEFORE.search(text, max(0, start - 12), start):
            before.append(number)
        cell = _LAST_CELL.match(text, end) if re.match(products.BRANDS, text[start:end]) else None
        if number := _AFTER.match(text, end) or cell:
            owner = products.SIZES_LIKE_CAPABILITIES.get(int(number[1]))
            is_size = owner and re.search(owner, text[start:end])
            (sizes if is_size else after).append(number)
    # nvidia-smi's own names and a column of numbers both come from a table.
    is_branded = any(re.match(products.BRANDS, text[n.end() : n.end() + 8]) for n in before)
    is_column = 1 < len(after) == len([line for line in text.splitlines() if line.strip()])
    characters = list(text)
    for numbers, are_counts in (before, is_branded), (after, is_column), (sizes, True):
        if are_counts or any(int(number[1]) not in _CAPABILITIES for number in numbers):
            for number in numbers:
                characters[number.start(1) : number.end(1)] = " " * len(number[1])
    return re.sub(" +", " ", "".join(characters))


def _is_product(text: str, start: int) -> bool:
    return entries.product_end(text, start) is not None


def _product_spans(text: str) -> list[tuple[int, int]]:
    spans = [(0, 0)]
    for word in re.finditer(r"[^\s,;|/]+", text):
        if word.start() >= spans[-1][1] and (end := entries.product_end(text, word.start())):
            spans.append((word.start(), end))
    return spans[1:]
