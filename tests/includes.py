"""The rules for csrc's #include graph. Each takes the graph, and yields what breaks it."""

import graphlib
import re
from pathlib import PurePosixPath

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">]+)', re.MULTILINE)

# "host" is ops/<op>/host, and "kernels" the rest of ops/<op>.
_MAY_INCLUDE = {
    "common": {"common"},
    "include": {"common", "include"},
    "launcher": {"common", "include", "launcher"},
    "xla": {"common", "include", "launcher", "xla"},
    "host": {"common", "include", "launcher", "host", "kernels"},
    "device": {"common", "device"},
    "kernels": {"common", "device", "kernels"},
}


def read_graph(csrc):
    """What each file includes, whatever #if it stands under. System headers are left out."""
    return {
        path.relative_to(csrc).as_posix(): {
            name
            for bracket, name in _INCLUDE.findall(path.read_text())
            if bracket == '"' or (csrc / name).is_file()
        }
        for path in sorted(csrc.rglob("*"))
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter({node: graph[node] - {node} for node in graph}).prepare()
    except graphlib.CycleError as error:
        yield " -> ".join(reversed(error.args[1]))


def paths_start_at_csrc(graph):
    """The other rules would not see through a relative path."""
    for file, name in _edges(graph):
        if name not in graph:
            yield f"{file} includes {name}, which is no path from csrc"


def layers_go_one_way(graph):
    for file in graph:
        if _layer(file) not in _MAY_INCLUDE:
            yield f"{file} is in no layer"
    for file, name in _edges(graph):
        if _layer(name) not in _MAY_INCLUDE.get(_layer(file), ()):
            yield f"{file} may not include {name}"


def host_and_device_stay_apart(graph):
    for file in graph:
        for name in sorted(_reached(graph, file)):
            if file.endswith(".cpp") and name.endswith((".cuh", ".cu")):
                yield f"{file} reaches the device code {name}"
            if file.endswith(".cu") and _layer(name) in ("launcher", "xla", "host"):
                yield f"{file} reaches the host code {name}"


def files_have_no_cycle(graph):
    return cycle_in(graph)


def ops_and_their_folders_have_no_cycle(graph):
    for depth in 2, 3:  # ops/<op>, then ops/<op>/<folder>
        folders = {}
        for edge in _edges(graph):
            if all(name.startswith("ops/") for name in edge):
                user, used = ("/".join(PurePosixPath(name).parent.parts[:depth]) for name in edge)
                folders.setdefault(user, set()).add(used)
        yield from cycle_in(folders)


RULES = [
    paths_start_at_csrc,
    layers_go_one_way,
    host_and_device_stay_apart,
    files_have_no_cycle,
    ops_and_their_folders_have_no_cycle,
]


def _edges(graph):
    return [(file, name) for file in graph for name in sorted(graph[file])]


def _layer(file):
    top, *rest = file.split("/")
    if top != "ops":
        return top
    return "host" if rest[1:2] == ["host"] else "kernels"


def _reached(graph, file):
    found, pending = set(), [file]
    while pending:
        new = graph.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
