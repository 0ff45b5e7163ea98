"""Keeps the name `evoformer` free until a program needs us, since many have an evoformer.py.

The hook's own modules wait here, outside sys.modules.
"""

import os
import sys

from evoformer.compat import find_without_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

NAME = "evoformer"

_package = sys.modules[NAME]
_waiting: "dict[str, ModuleType]" = {}


def give_up() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        _waiting[name] = sys.modules.pop(name)


def clash() -> str | None:
    """A message, if the program has taken the name."""
    rival = _rival()
    return rival and f"nothing is replaced while {rival} has our package's name. Rename it."


def _rival() -> str | None:
    """The file that `import evoformer` gives this program, if that is not a copy of ours."""
    loaded = sys.modules.get(NAME)
    if loaded is _package:
        return None
    if loaded is not None:
        return str(getattr(loaded, "__file__", NAME))
    spec = find_without_hook(NAME)
    if not (spec and spec.origin):
        return None
    is_a_copy = os.path.isfile(os.path.join(os.path.dirname(spec.origin), "compat", "hook.py"))
    return None if is_a_copy else spec.origin


def find_spec() -> "ModuleSpec | None":
    """Of our package, even where only the start-up folder is on the path."""
    if _rival():
        return None
    own = _package.__spec__
    assert own is not None
    spec = type(own)(NAME, _Loader(), origin=own.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations = own.submodule_search_locations
    return spec


class _Loader:
    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        """An import returns whatever sys.modules then holds."""
        sys.modules.update(_waiting)
        # A program's own folder of that name, with no __init__.py, can share it with us.
        folder = find_without_hook(NAME)
        if folder and not folder.origin:
            places = folder.submodule_search_locations or ()
            _package.__path__.extend(set(places) - set(_package.__path__))
