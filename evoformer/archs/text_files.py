"""Reads a file that an admin saved, such as a list of nodes."""

import os
import sys

from evoformer.errors import EvoformerError

STANDARD_INPUT = "-"
MAX_BYTES = 512 << 20


def read_text_file(path: str) -> str:
    """One bad byte, in a node's Reason or a shared log, must not cost the rest of the file."""
    is_stdin = path == STANDARD_INPUT
    if is_stdin and sys.stdin is None:
        raise EvoformerError("standard input is closed. Name a file.")
    place = sys.stdin.fileno() if is_stdin else path
    with open(place, encoding="utf-8-sig", errors="replace", closefd=not is_stdin) as file:
        size, pieces = os.fstat(file.fileno()).st_size, []  # 0 for a pipe
        read = 0
        while max(size, read) <= MAX_BYTES and (piece := file.read(1 << 20)):
            pieces.append(piece)
            read += len(piece)
    if max(size, read) > MAX_BYTES:
        raise EvoformerError(f"it is over {MAX_BYTES >> 20} MiB, which is the limit. Split it.")
    text = "".join(pieces)
    if "\0" in text[:8].lstrip("\0"):
        raise EvoformerError("it is not text in UTF-8. If it is text, save it as UTF-8.")
    return text
