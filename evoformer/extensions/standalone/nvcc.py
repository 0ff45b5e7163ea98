"""Stands in front of nvcc, and replaces the targets of each call. Usage: nvcc.py SETTINGS ARG..."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

_TARGET_OPTIONS = {
    *("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
}
_THREAD_OPTIONS = {"-t", "--threads"}
_FILE_OPTIONS = {"-optf", "--options-file"}
# The next word is a file's name or another program's option, whatever it looks like.
_TAKES_A_WORD = re.compile(r"-X[a-z]+|--[a-z]+-options|-o|--output-file")
_QUESTIONS = {
    *("-V", "--version", "-h", "--help"),
    *("-arch-ls", "--list-gpu-arch", "-code-ls", "--list-gpu-code"),
}
# nvcc refuses several targets for these outputs.
_CUBIN = {"-cubin", "--cubin"}
_VIRTUAL = {"-ptx", "--ptx", "-optix-ir", "--optix-ir", "-ltoir", "--ltoir"}
_TEXT = {
    *("-E", "--preprocess", "-M", "--generate-dependencies"),
    *("-MM", "--generate-nonsystem-dependencies"),
}
_LTO = {"-dlto", "--dlink-time-opt", "-lto", "--lto"}
_COMPILES = {"-c", "--compile", "-dc", "--device-c"}
_TARGET = re.compile(r"(sm|compute|lto)_(\d+)([af]?)")


class Target(NamedTuple):
    kind: str
    number: int
    suffix: str

    def __str__(self) -> str:
        return f"{self.kind}_{self.number}{self.suffix}"

    def as_option(self) -> str:
        return f"-gencode=arch={self._replace(kind='compute')},code={self}"

    def serves(self, gpu: int) -> bool:
        """For a target with a suffix: "a" is one GPU, and "f" its family from there on."""
        is_kin = self.suffix == "f" and gpu // 10 == self.number // 10 and gpu > self.number
        return gpu == self.number or is_kin


class Call(NamedTuple):
    arguments: list[str]  # with no option for threads
    targets: list[Target]
    threads: int = 1  # 0 for any number
    is_for_one_architecture: bool = False  # so it kept its own targets
    is_cut_short: bool = False  # its output holds one target, where the list has more


def targets_in(text: str) -> list[Target]:
    return [Target(kind, int(number), suffix) for kind, number, suffix in _TARGET.findall(text)]


def rewrite(arguments: list[str], wanted: list[Target]) -> Call:
    rest, asked, threads = _take_apart(arguments)
    flags = set(rest)
    if flags & _QUESTIONS or not rest:
        return Call(arguments, [])
    own = targets_in(" ".join(asked))
    if own and all(target.suffix for target in own):
        # It must compile even if no GPU of the list can load it, or the package would not link.
        gpus = {target.number for target in wanted}
        used = [one for one in asked if _serves_any(targets_in(one), gpus)]
        kept = used if used and all("arch=compute" in one for one in asked) else asked
        return Call([*kept, *rest], targets_in(" ".join(kept)), threads, True)
    # A file that asks for sm_100a among others has code that needs that suffix.
    suffixes = {target.number: target.suffix for target in own if target.suffix}
    targets = [
        target._replace(suffix=target.suffix or suffixes.get(target.number, ""))
        if target.kind == "sm"
        else target
        for target in wanted
    ]
    if flags & (_CUBIN | _VIRTUAL | _TEXT):
        machine = [target for target in targets if target.kind == "sm"]
        named = [target for target in machine if any(o.number == target.number for o in own)]
        one = (named or machine)[0]
        one = one if flags & _CUBIN else Target("compute", one.number, "")
        is_cut_short = len(machine) > 1 and bool(flags & _CUBIN)
        return Call([f"-arch={one}", *rest], [one], threads, is_cut_short=is_cut_short)
    if flags & _COMPILES and (flags & _LTO or any(target.kind == "lto" for target in own)):
        rest = [word for word in rest if word not in _LTO]  # nvcc refuses it beside -gencode
        # Machine code too, since the link may not ask for link-time optimisation.
        targets += [target._replace(kind="lto") for target in targets if target.kind == "sm"]
    return Call([*(target.as_option() for target in targets), *rest], targets, threads)


def _serves_any(targets: list[Target], gpus: set[int]) -> bool:
    return any(target.serves(gpu) for target in targets for gpu in gpus)


def _take_apart(arguments: list[str]) -> tuple[list[str], list[str], int]:
    """The other words, each option that names targets as one word, and the threads asked for."""
    rest, asked, threads = [], [], 1
    words = iter(arguments)
    for word in words:
        name, equals, value = re.sub(r"^-t(?=\d+$)", "-t=", word).partition("=")
        if name not in _TARGET_OPTIONS | _THREAD_OPTIONS | _FILE_OPTIONS:
            rest.append(word)
            if _TAKES_A_WORD.fullmatch(word):
                rest.append(next(words, ""))
            continue
        value = value if equals else next(words, "")
        if name in _TARGET_OPTIONS:
            asked.append(f"{name}={value}")
        elif name in _THREAD_OPTIONS:
            threads = int(value)
        else:
            for path in value.split(","):
                inside = shlex.split(Path(path).read_text())
                others, named, _ = _take_apart(inside)
                # CMake uses these files for lists that are too long for a command line.
                rest += others if named else [f"--options-file={path}"]
                asked += named
    return rest, asked, threads


def _free_slots(folder: str, count: int) -> Iterator[IO[str]]:
    for number in range(count):
        slot = open(os.path.join(folder, f"slot-{number}"), "w")  # noqa: SIM115 (held until exit)
        try:
            fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            slot.close()
        else:
            yield slot


def _take_slots(folder: str, count: int, most: int) -> list[IO[str]]:
    """Holds nvcc to MAX_JOBS, whatever `make -j` and --threads say. Each can take gigabytes."""
    while not (slots := [slot for _, slot in zip(range(most), _free_slots(folder, count))]):  # noqa: B905
        time.sleep(0.1)
    return slots


def main(settings_path: str, *arguments: str) -> int:
    settings = json.loads(Path(settings_path).read_text())
    environment = dict(os.environ)
    before, after = (
        shlex.split(environment.pop(name, ""))
        for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    )
    # They are there for calls that pass us by, and are not the package's own choice.
    after = [word for word in after if word not in settings["appended"]]
    # Without our folder, a site's wrapper that looks for nvcc on PATH finds the real one.
    environment["PATH"] = os.pathsep.join(
        folder for folder in os.get_exec_path() if not folder.startswith(settings["prefix"])
    )
    words = [word.replace(settings["prefix"], "") for word in (*before, *arguments, *after)]
    call = rewrite(words, targets_in(settings["targets"]))
    most = max(1, min(call.threads or len(call.targets), len(call.targets)))
    slots = _take_slots(os.path.dirname(settings_path), settings["jobs"], most)
    threads = [f"--threads={len(slots)}"] if len(slots) > 1 else []
    command = [settings["nvcc"], *threads, *call.arguments]
    status = subprocess.call(command, env=environment, close_fds=False)
    sources = [word for word in call.arguments if word.endswith((".cu", ".cpp", ".cc", ".c"))]
    if status == 0 and call.targets and sources and "CMake" not in os.path.basename(sources[0]):
        record = {
            "file": os.path.basename(sources[0]),
            "targets": [str(target) for target in call.targets if target.kind == "sm"],
            "is_for_one_architecture": call.is_for_one_architecture,
            "is_cut_short": call.is_cut_short,
        }
        with open(settings["calls"], "a") as calls:
            calls.write(json.dumps(record) + "\n")
    if status < 0:
        print(f"nvcc was killed by signal {-status}", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
