"""A digest of all the code that a class's forward can reach, read from the live objects.

The model's own functions count by their source. A library's count by name, since their source
changes with every release: one that was patched has another name or package.
"""

import functools
import hashlib
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from evoformer.compat.models import source
from evoformer.compat.models.watch import Watch

# Calling a module runs these, whether or not its code names them.
_IMPLIED = ("__call__", "_wrapped_call_impl", "_call_impl", "__getattr__", "__getattribute__")
# These wrap a function only to say how it is compiled.
_COMPILER = ("torch._dynamo.", "torch._compile")
# EVOFORMER_REPLACE decides which of these a kernel comes from.
_KERNELS = ("cuequivariance_torch", "evoformer")
# Programs patch these to silence them, which changes no result.
_VOICES = ("warnings", "logging")
# JAX's functions move between these from release to release.
_SAME = {"jaxlib": "jax"}

# Each of our forwards: the class that it is on, and what it hides there, unless that is inherited.
wrappers: dict[object, tuple[type, object]] = {}


class Reading(NamedTuple):
    digest: str
    names: frozenset[str]  # all the attributes that the code can ask a layer for
    watch: Watch


class Scope(NamedTuple):
    sources: tuple[str, ...]  # these start the names of the modules that are the model's own
    tensors: tuple[type, ...] = ()  # the classes whose methods a program may have patched
    constants: tuple[type, ...] = ()  # those whose values count, as numbers do
    unread: frozenset[str] = frozenset()  # the globals whose values do not


_readings: dict[tuple[type, int], tuple[object, Reading]] = {}


def read(kind: type, forward: object, sources: tuple[str, ...]) -> Reading:
    """Of a model that is written in torch."""
    import torch

    return read_within(kind, forward, Scope(sources, (torch.Tensor,), (torch.dtype,)))


def read_within(kind: type, forward: object, scope: Scope) -> Reading:
    key = kind, id(forward)
    if key not in _readings or not _readings[key][1].watch.holds():
        reader = _Reader(kind, scope)
        digest = hashlib.sha256(reader.text(forward).encode()).hexdigest()[:16]
        _readings[key] = forward, Reading(digest, frozenset(reader.names), reader.watch)
    return _readings[key][1]


def definitions(classes: tuple[type, ...], name: str, watch: Watch) -> Iterator[tuple[type, Any]]:
    """Of an attribute, in the order that Python looks for it."""
    for kind in classes:
        if kind is not object:
            space = _space_of(kind)
            watch.size(space)
            if name in space:
                yield kind, watch.entry(space, name)


@functools.cache
def _space_of(kind: type) -> Any:
    """Always the same view, so that a watch has each fact once."""
    return vars(kind)


class _Reader:
    def __init__(self, kind: type, scope: Scope) -> None:
        self._kind, self._scope = kind, scope
        self._numbers: dict[int, int] = {}
        self.names: set[str] = set(_IMPLIED)
        self.watch = Watch()

    def text(self, forward: object) -> str:
        lines = [self._value(forward)]
        done: set[str] = set()
        while left := sorted(self.names - done):
            done.update(left)
            for name in left:
                lines += self._members(name)
        return "\n".join(lines)

    def _members(self, name: str) -> Iterator[str]:
        """What the name may mean after `self.`, `super().` or a tensor."""
        classes = *self._kind.__mro__, *self._scope.tensors
        for kind, value in definitions(classes, name, self.watch):
            counts = self._is_own(kind.__module__) or name == "forward"
            if counts or self._is_patch(value, kind.__module__):
                yield f"{name}: {self._value(value)}"

    def _value(self, value: Any) -> str:
        if isinstance(value, bool):
            return "a switch"  # such as whether a library is installed
        if value is None or isinstance(value, (int, float, str, *self._scope.constants)):
            return ascii(value)
        if isinstance(value, tuple):
            return f"({','.join(map(self._value, value))})"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            options = tuple(sorted(value.keywords.items()))
            return f"partial{self._value((value.func, value.args, options))}"
        if isinstance(value, staticmethod | classmethod | MethodType):
            return f"{type(value).__name__} {self._value(value.__func__)}"
        if isinstance(value, property):
            return f"property {self._value(value.fget)}"
        if isinstance(value, FunctionType) and value in wrappers:
            owner, hidden = wrappers[value]
            inherited = definitions(owner.__mro__[1:], "forward", self.watch)
            return self._value(hidden or next(inherited)[1])
        if not callable(value):
            return f"a {type(value).__name__}"  # such as a cache
        if self._is_own(_home(value)) and isinstance(value, type | FunctionType):
            return self._own(value)
        return self._foreign(value)

    def _own(self, value: type | FunctionType) -> str:
        if id(value) in self._numbers:
            return f"#{self._numbers[id(value)]}"
        self._numbers[id(value)] = len(self._numbers)
        if isinstance(value, FunctionType):
            return self._function(value)
        space = _space_of(value)
        self.watch.size(space)
        methods = sorted(n for n in space if isinstance(space[n], FunctionType | staticmethod))
        # Python 3.14 keeps annotations in a function.
        members = [(n, self.watch.entry(space, n)) for n in methods if "__annotate" not in n]
        return f"class{self._value((value.__bases__, *members))}"

    def _function(self, function: FunctionType) -> str:
        code = self.watch.attribute(function, "__code__")
        definition = source.definition(function)
        if definition is None:
            return f"unreadable {code.co_name}"
        self.names |= definition.attributes
        defaults = [*(self.watch.attribute(function, "__defaults__") or ())]
        if options := function.__kwdefaults__:
            self.watch.attribute(function, "__kwdefaults__")
            defaults += [self.watch.entry(options, name) for name in sorted(options)]
        lines = [
            definition.text,
            *(str(d) if type(d) is bool else self._value(d) for d in defaults),
        ]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, *attributes in definition.outer_names:
            if name in cells:
                found = self._follow(self.watch.attribute(cells[name], "cell_contents"), attributes)
            elif name in self._scope.unread:
                found = "a switch"
            elif name in definition.optional:
                found = definition.optional[name]
            elif name in function.__globals__:
                value = self.watch.entry(function.__globals__, name)
                # A program may put a stand-in in sys.modules for a library that it lacks.
                is_stand_in = not isinstance(value, ModuleType) and value is sys.modules.get(
                    name, sys
                )
                found = name if is_stand_in else self._follow(value, attributes)
            else:
                self.watch.absence(function.__globals__, name)
                found = "built in"
            lines.append(f"{name}: {found}")
        return "{" + "\n".join(lines) + "}"

    def _follow(self, value: object, attributes: list[str]) -> str:
        """A name and what comes after its dots. A library may lack one in some versions."""
        if not (isinstance(value, ModuleType) and attributes):
            return self._value(value)
        module, (name, *rest) = value.__name__, attributes
        if not self._is_own(module):
            return module + self._patches(value, attributes)
        if name not in vars(value):
            self.watch.absence(vars(value), name)
            return "absent"
        return self._follow(self.watch.entry(vars(value), name), rest)

    def _patches(self, module: ModuleType, attributes: list[str]) -> str:
        """Nothing, if the name in a library is as that library made it."""
        name, *rest = attributes
        if name not in vars(module) or module.__name__ in _VOICES:
            return ""
        value = self.watch.entry(vars(module), name)
        if isinstance(value, ModuleType):
            return self._patches(value, rest) if rest else ""
        is_renamed = callable(value) and getattr(value, "__name__", name) != name
        is_patch = is_renamed or self._is_patch(value, module.__name__)
        return f" with {name} as {self._value(value)}" if is_patch else ""

    def _foreign(self, value: Any) -> str:
        home, name = _home(value), getattr(value, "__name__", type(value).__name__)
        if _package(home) in _KERNELS:
            return "a kernel"
        inner = getattr(value, "__wrapped__", None)
        if inner is not None and home.startswith(_COMPILER):
            return self._value(inner)
        if inner is not None and self._is_patch(value, home):
            return f"{_package(home)} around {self._value(inner)}"
        if name != "forward" or not isinstance(value, FunctionType):
            return f"{_package(home)} {name}"
        # One of torch's layers, which only calls a function such as F.linear.
        names = value.__code__.co_names
        modules = [m for m in map(value.__globals__.get, names) if isinstance(m, ModuleType)]
        patches = (self._patches(module, [name]) for module in modules for name in names)
        return f"{_package(home)} {value.__qualname__}{''.join(patches)}"

    def _is_patch(self, value: object, holder: str) -> bool:
        """Whether a function in a library's module or class comes from elsewhere."""
        if isinstance(value, property):
            value = value.fget
        if not callable(value):
            return False
        inner = getattr(value, "__wrapped__", None)
        if inner is not None and self._is_patch(inner, holder):
            return True
        if isinstance(value, functools.partial):
            return True
        return _package(_home(value)) not in (_package(holder), "python")

    def _is_own(self, module: str) -> bool:
        return module.startswith(self._scope.sources)


def _home(value: object) -> str:
    """Not a function's __module__, which functools.wraps copies."""
    if isinstance(value, MethodType):
        return _home(value.__func__)
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    if hasattr(value, "__wrapped__") or not isinstance(getattr(value, "__module__", None), str):
        return type(value).__module__
    return value.__module__


def _package(module: str) -> str:
    package = module.partition(".")[0]
    return "python" if package in sys.stdlib_module_names else _SAME.get(package, package)
