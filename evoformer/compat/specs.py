"""Module specs of three kinds: a library's own, its own with a change, and a stand-in."""

import dis
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from evoformer.compat import find_without_hook

Change = Callable[[ModuleType], None]

_IMPORT_MACHINERY = ("evoformer.compat.", "importlib", "_frozen_importlib")


def real(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """What Python would find without the hook. A bare folder of that name is not the library."""
    spec = find_without_hook(name, path)
    return spec if spec and spec.origin else None


def changed(name: str, path: Sequence[str] | None, change: Change) -> ModuleSpec | None:
    """The library's module, changed in memory before any importer sees it."""
    spec = real(name, path)
    if spec:
        loader: Any = _ChangingLoader(spec.loader, change)
        spec.loader = loader
    return spec


def stand_in(name: str, fill: Change | None, absence: str) -> ModuleSpec:
    """A package that holds what `fill` puts in it. `absence` explains any other name."""
    loader: Any = _StandInLoader(fill, absence)
    return ModuleSpec(name, loader, origin=__file__, is_package=True)


def is_being_imported(*modules: str) -> bool:
    """Whether the import under way is of one of these modules, or of something inside them.

    Python asks a finder for a top package in the same words whether a program wants a module
    deep inside it or only probes for it. The difference is on the stack.
    """
    names, frame = _import_under_way()
    if frame:
        # `import a.b` asks for `a` once more, after the frames that loaded `a.b` have gone.
        names += [
            instruction.argval
            for instruction in dis.get_instructions(frame.f_code)
            if instruction.offset == frame.f_lasti and instruction.opname == "IMPORT_NAME"
        ]
    return any(f"{name}.".startswith(f"{module}.") for name in names for module in modules)


def importing_package() -> str:
    """That of the code which makes the import, or the probe, that is under way."""
    _, frame = _import_under_way()
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def _import_under_way() -> tuple[list[str], FrameType | None]:
    """The modules that are being loaded for it, and the frame that asked."""
    frame: FrameType | None = sys._getframe()
    names = []
    while frame and frame.f_globals.get("__name__", "").startswith(_IMPORT_MACHINERY):
        if frame.f_code.co_name == "_find_and_load":
            names.append(frame.f_locals["name"])
        frame = frame.f_back
    return names, frame


class _ChangingLoader:
    def __init__(self, loader: Any, change: Change) -> None:
        self._loader = loader
        self._change = change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change(module)


class _StandInLoader:
    def __init__(self, fill: Change | None, absence: str) -> None:
        self._fill = fill
        self._absence = absence

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def explain(attribute: str) -> None:
            raise AttributeError(f"{module.__name__} has no {attribute!r}. {self._absence}")

        # Python's own "cannot import name" shows the file, and so whose module this is.
        vars(module).update(__getattr__=explain, __file__=__file__)
        if self._fill:
            self._fill(module)
